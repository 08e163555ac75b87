#!/bin/sh
# Gives the official Livepeer SDK an environment of its own, since it needs Python 3.12 or later.
set -eu
cd "$(dirname "$0")/../.."
cmp -s tests/sdk/requirements.txt .tools/sdk/installed && exit 0
rm -rf .tools/sdk
for python in python3.12 python3.13 python3.14 python3 "${PYENV_ROOT:-$HOME/.pyenv}"/versions/3.1[2-9]*/bin/python; do
    if "$python" -c 'import sys; sys.exit(sys.version_info < (3, 12))' 2>/dev/null; then
        "$python" -m venv .tools/sdk && break
    fi
done
if [ ! -x .tools/sdk/bin/pip ]; then
    if ! command -v micromamba >/dev/null; then
        echo "No Python 3.12+ or micromamba found: the SDK tests will be skipped." >&2
        exit 0
    fi
    rm -rf .tools/sdk
    micromamba create -q -y -p "$PWD/.tools/sdk" -c conda-forge python=3.12 pip
fi
.tools/sdk/bin/python -m pip install -q -r tests/sdk/requirements.txt
cp tests/sdk/requirements.txt .tools/sdk/installed
