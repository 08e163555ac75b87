#!/bin/sh
# Usage: conda-install.sh NAME PROGRAM SPEC
# Installs a conda-forge package into .tools/NAME, unless it is there, and links its program.
set -eu
cd "$(dirname "$0")/.."
if ! command -v micromamba >/dev/null; then
    echo "$2 was not installed: it needs micromamba." >&2
    exit 0
fi
mkdir -p .tools/bin
version="$(echo "$3" | cut -d= -f2)"
if [ "$(cat ".tools/$1/installed" 2>/dev/null)" != "$version" ]; then
    rm -rf ".tools/$1"
    micromamba create -q -y -p "$PWD/.tools/$1" -c conda-forge "$3"
    echo "$version" >".tools/$1/installed"
fi
ln -sf "../$1/bin/$2" ".tools/bin/$2"
