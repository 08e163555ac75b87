# Pebble, which is Let's Encrypt's test authority, and its DNS server.
sh .ci/go-install.sh pebble github.com/letsencrypt/pebble/v2/cmd/...@v2.10.3
