#!/bin/sh
# Usage: python312.sh NAME REQUIREMENTS
# Installs a tool that needs Python 3.12 or later into an environment of its own, .tools/NAME.
set -eu
cd "$(dirname "$0")/.."
home="$PWD/.tools/$1"
cmp -s "$2" "$home/installed" && exit 0
rm -rf "$home"
for python in python3.12 python3.13 python3.14 python3 \
    "${PYENV_ROOT:-$HOME/.pyenv}"/versions/3.1[2-9]*/bin/python; do
    if "$python" -c 'import sys; sys.exit(sys.version_info < (3, 12))' 2>/dev/null; then
        "$python" -m venv "$home" && break
    fi
done
if [ ! -x "$home/bin/pip" ]; then
    if ! command -v micromamba >/dev/null; then
        echo "$1 was not installed: it needs Python 3.12 or later, or micromamba." >&2
        exit 0
    fi
    rm -rf "$home"
    micromamba create -q -y -p "$home" -c conda-forge python=3.12 pip
fi
"$home/bin/python" -m pip install -q -r "$2"
cp "$2" "$home/installed"
