# anvil, and the compiler for the stand-in contracts that the tests deploy on it.
packages="@foundry-rs/anvil@1.7.1 solc@0.8.30"
if [ "$(cat .tools/ethereum/installed 2>/dev/null)" != "$packages" ]; then
    npm install --prefix .tools/ethereum --silent --no-audit --no-fund --no-package-lock $packages
    echo "$packages" >.tools/ethereum/installed
fi
# The program itself: killing npm's launcher would leave it running.
mkdir -p .tools/bin
(cd .tools/bin && ln -sf ../ethereum/node_modules/@foundry-rs/anvil-*/bin/anvil anvil)
ln -sf ../ethereum/node_modules/.bin/solcjs .tools/bin/solcjs
