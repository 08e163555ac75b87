# Pebble, which is Let's Encrypt's test authority, and its DNS server.
pebble=v2.10.3
if ! command -v go >/dev/null; then
    echo "Pebble was not installed: it needs Go." >&2
    exit 0
fi
mkdir -p .tools/bin
if [ "$(cat .tools/pebble.installed 2>/dev/null)" != "$pebble" ]; then
    GOBIN="$PWD/.tools/bin" go install "github.com/letsencrypt/pebble/v2/cmd/...@$pebble"
    echo "$pebble" >.tools/pebble.installed
fi
