# Valkey for the tests of replicas. Without micromamba, Debian's Redis serves as well.
mkdir -p .tools/bin
if command -v micromamba >/dev/null; then
    sh .ci/conda-install.sh valkey valkey-server valkey-server=9.1.0
else
    apt-get install -y -qq --no-install-recommends redis-server >/dev/null
    ln -sf "$(command -v redis-server)" .tools/bin/valkey-server
fi
