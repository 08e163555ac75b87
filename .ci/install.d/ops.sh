# Compose, to read compose.yaml. That needs no engine.
sh .ci/conda-install.sh compose docker-compose docker-compose=5.5.1
