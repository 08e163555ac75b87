sh tests/sdk/install.sh
