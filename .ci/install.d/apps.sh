# FastAPI, Gradio, JupyterLab, MCP, gRPC and Playwright.
if ! cmp -s tests/apps/requirements.txt .tools/apps/installed; then
    python3 -m venv --clear .tools/apps
    .tools/apps/bin/pip install -q --no-compile -r tests/apps/requirements.txt
    cp tests/apps/requirements.txt .tools/apps/installed
fi
