# The official x402 clients, facilitator and middleware, which only tests use.
sh .ci/venv-install.sh x402/python tests/x402/official/requirements.txt
packages="@x402/evm@2.29.0 @x402/fetch@2.29.0 viem@2.58.13 x402-fetch@1.2.0 x402@1.2.0"
if [ "$(cat .tools/x402/node/installed 2>/dev/null)" != "$packages" ]; then
    npm install --prefix .tools/x402/node --silent --no-audit --no-fund --no-package-lock \
        --ignore-scripts --legacy-peer-deps --save-exact $packages
    echo "$packages" >.tools/x402/node/installed
fi
# Tests know by this link that the packages are there.
ln -sf "$(command -v node)" .tools/x402/node/node
