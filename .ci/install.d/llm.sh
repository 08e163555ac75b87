# llama-server and a small chat model, for the tests that sell tokens.
model=12fd25f77366fa6b3b4b768ec3050bf629380bac
sh .ci/conda-install.sh llama llama-server 'llama.cpp=9222=cpu*'
[ -x .tools/bin/llama-server ] || exit 0
mkdir -p .tools/models
if [ "$(cat .tools/models/installed 2>/dev/null)" != "$model" ]; then
    python3 -m venv --clear .tools/gguf
    .tools/gguf/bin/pip install -q gguf==0.19.0 huggingface_hub==2.8.0 numpy==2.4.6
    HF_HUB_DISABLE_TELEMETRY=1 HF_HUB_DISABLE_PROGRESS_BARS=1 \
        .tools/gguf/bin/python .ci/install.d/llm.py "$model" .tools/models/smollm2.gguf
    echo "$model" >.tools/models/installed
fi
