# Ollama, as a server and as a client. The tests give it the model that llm.sh makes.
ollama=0.24.0
if ! command -v micromamba >/dev/null; then
    echo "Ollama was not installed: it needs micromamba." >&2
    exit 0
fi
mkdir -p .tools/bin
if [ "$(cat .tools/ollama/installed 2>/dev/null)" != "$ollama" ]; then
    rm -rf .tools/ollama
    micromamba create -q -y -p "$PWD/.tools/ollama" -c conda-forge "ollama=$ollama=cpu*"
    echo "$ollama" >.tools/ollama/installed
fi
ln -sf ../ollama/bin/ollama .tools/bin/ollama
