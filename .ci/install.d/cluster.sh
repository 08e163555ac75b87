# Valkey for the tests of replicas. Without micromamba, Debian's Redis serves as well.
valkey=9.1.0
mkdir -p .tools/bin
if command -v micromamba >/dev/null; then
    if [ "$(cat .tools/valkey/installed 2>/dev/null)" != "$valkey" ]; then
        rm -rf .tools/valkey
        micromamba create -q -y -p "$PWD/.tools/valkey" -c conda-forge "valkey-server=$valkey"
        echo "$valkey" >.tools/valkey/installed
    fi
    ln -sf ../valkey/bin/valkey-server .tools/bin/valkey-server
else
    apt-get install -y -qq --no-install-recommends redis-server >/dev/null
    ln -sf "$(command -v redis-server)" .tools/bin/valkey-server
fi
