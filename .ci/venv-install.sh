#!/bin/sh
# Usage: venv-install.sh NAME REQUIREMENTS
# Installs Python packages into an environment of their own, .tools/NAME, unless they are there.
set -eu
cd "$(dirname "$0")/.."
cmp -s "$2" ".tools/$1/installed" && exit 0
python3 -m venv --clear ".tools/$1"
".tools/$1/bin/pip" install -q --no-compile -r "$2"
cp "$2" ".tools/$1/installed"
