# Stripe's own mock, which checks requests against the API's description.
mock=v0.208.0
if ! command -v go >/dev/null; then
    echo "stripe-mock was not installed: it needs Go." >&2
    exit 0
fi
mkdir -p .tools/bin
if [ "$(cat .tools/stripe-mock.installed 2>/dev/null)" != "$mock" ]; then
    GOBIN="$PWD/.tools/bin" go install "github.com/stripe/stripe-mock@$mock"
    echo "$mock" >.tools/stripe-mock.installed
fi
