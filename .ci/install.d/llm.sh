# llama-server and a small chat model, for the tests that sell tokens.
llama=9222
model=12fd25f77366fa6b3b4b768ec3050bf629380bac
if ! command -v micromamba >/dev/null; then
    echo "llama.cpp was not installed: it needs micromamba." >&2
    exit 0
fi
mkdir -p .tools/bin .tools/models
if [ "$(cat .tools/llama/installed 2>/dev/null)" != "$llama" ]; then
    rm -rf .tools/llama
    micromamba create -q -y -p "$PWD/.tools/llama" -c conda-forge "llama.cpp=$llama=cpu*"
    echo "$llama" >.tools/llama/installed
fi
ln -sf ../llama/bin/llama-server .tools/bin/llama-server
if [ "$(cat .tools/models/installed 2>/dev/null)" != "$model" ]; then
    python3 -m venv --clear .tools/gguf
    .tools/gguf/bin/pip install -q gguf==0.19.0 huggingface_hub==2.8.0 numpy==2.4.6
    HF_HUB_DISABLE_TELEMETRY=1 HF_HUB_DISABLE_PROGRESS_BARS=1 \
        .tools/gguf/bin/python .ci/install.d/llm.py "$model" .tools/models/smollm2.gguf
    echo "$model" >.tools/models/installed
fi
