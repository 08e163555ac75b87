# LangChain, with its OpenAI, Anthropic and Ollama clients.
sh .ci/venv-install.sh langchain tests/llm/requirements.txt
