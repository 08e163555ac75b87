# Ollama, as a server and as a client. The tests give it the model that llm.sh makes.
sh .ci/conda-install.sh ollama ollama 'ollama=0.24.0=cpu*'
