"""CPU per chat call in LiteLLM, beside our keyed, metered one. It is skipped without LiteLLM."""

import json
import os
import shutil
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import partial
from pathlib import Path
from typing import Any

from benchmarks import chats, peers
from benchmarks.measure import TESTED_CORE, Result, free_port, running
from benchmarks.peers import HERE, Peer
from benchmarks.turns import interleaved


def run(folder: Path) -> Iterator[Result]:
    path = os.pathsep.join([os.environ["PATH"], str(HERE.parent / ".tools/litellm/bin")])
    if (program := shutil.which("litellm", path=path)) is None:
        return
    with (
        peers.app(folder, "llm_app.py") as app,
        chats.seller(folder, app) as seller,
        _litellm(program, app, folder, seller.key) as theirs,
    ):
        pair = {"metered": seller.peer, "LiteLLM": theirs}
        cost = interleaved(pair, partial(chats.calls, seller.key, seconds=6), rounds=2)
    yield Result("chat call: LiteLLM, with one key and no database", cost.of("LiteLLM") * 1e6, "µs")
    yield Result("LiteLLM / our metered call", cost.ratio("LiteLLM", "metered"), "x")


@contextmanager
def _litellm(program: str, app: str, folder: Path, key: str) -> Iterator[Peer]:
    upstream = {"model": "openai/bench", "api_base": f"{app}/v1", "api_key": "none"}
    settings: dict[str, Any] = {
        "model_list": [{"model_name": "bench", "litellm_params": upstream}],
        "general_settings": {"master_key": key},
        "litellm_settings": {"telemetry": False},
    }
    (file := folder / "litellm.yaml").write_text(json.dumps(settings))
    offline = ("MODEL_COST_MAP", "ANTHROPIC_BETA_HEADERS", "BLOG_POSTS", "POLICY_TEMPLATES")
    port, env = free_port(), [f"LITELLM_LOCAL_{name}=True" for name in offline]
    options = ["--config", file, "--host", "127.0.0.1", "--port", port, "--telemetry", "False"]
    url, log, deadline = f"http://127.0.0.1:{port}", folder / "litellm.log", time.monotonic() + 120
    with running(["env", *env, program, *options], log, TESTED_CORE) as process:
        while process.poll() is None and time.monotonic() < deadline:
            with suppress(OSError):
                peers.post(url + chats.CHAT, chats.question(), chats.request(key).headers)
                break
            time.sleep(0.1)
        else:
            raise RuntimeError(f"LiteLLM did not start:\n{log.read_text()}")
        yield Peer(process.pid, [url])
