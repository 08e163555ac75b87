# The linter and formatter of the console's scripts.
npm install --silent --no-audit --no-fund --no-save --prefix .tools/biome @biomejs/biome@2.6.12
ln -sf ../biome/node_modules/.bin/biome .tools/bin/biome
