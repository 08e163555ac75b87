#!/bin/sh
# Usage: go-install.sh NAME PACKAGE@VERSION
# Builds a Go package's programs into .tools/bin, unless that version is there.
set -eu
cd "$(dirname "$0")/.."
if ! command -v go >/dev/null; then
    echo "$1 was not installed: it needs Go." >&2
    exit 0
fi
mkdir -p .tools/bin
if [ "$(cat ".tools/$1.installed" 2>/dev/null)" != "${2##*@}" ]; then
    GOBIN="$PWD/.tools/bin" go install "$2"
    echo "${2##*@}" >".tools/$1.installed"
fi
