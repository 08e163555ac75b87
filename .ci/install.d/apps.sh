# FastAPI, Gradio, JupyterLab, MCP, gRPC and Playwright.
sh .ci/venv-install.sh apps tests/apps/requirements.txt
