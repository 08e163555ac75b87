# LangChain, with its OpenAI, Anthropic and Ollama clients.
if ! cmp -s tests/llm/requirements.txt .tools/langchain/installed; then
    python3 -m venv --clear .tools/langchain
    .tools/langchain/bin/pip install -q --no-compile -r tests/llm/requirements.txt
    cp tests/llm/requirements.txt .tools/langchain/installed
fi
