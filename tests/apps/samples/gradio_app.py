import sys

import gradio

root = sys.argv[2] if len(sys.argv) > 2 else None
gradio.Interface(lambda name: f"Hello, {name}", "text", "text", flagging_mode="never").launch(
    server_port=int(sys.argv[1]), root_path=root, ssr_mode=False, quiet=True
)
