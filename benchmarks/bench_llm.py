"""CPU per metered SSE event beside Caddy, and per keyed, metered chat call beside a free one."""

import asyncio
import json
import os
import re
import shutil
import subprocess
import sys
import time
import urllib.request
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from fractions import Fraction
from functools import partial
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit

import uvloop

from benchmarks import llm_app, peers
from benchmarks.loads import CONNECTIONS
from benchmarks.measure import (
    LOAD_CORE,
    TESTED_CORE,
    Result,
    cpu_seconds,
    free_port,
    gateway,
    running,
)
from benchmarks.peers import DIRECT, HERE, Peer
from benchmarks.turns import Costs, interleaved

CHAT = "/v1/chat/completions"
QUESTION = {"role": "user", "content": "What is the capital of France, and why? " * 10}
ASK = {"model": "bench", "messages": [QUESTION], "max_tokens": 1000}
PRICES = {"usd_per_million_input": "0.10", "usd_per_million_output": "0.40"}
_compact = partial(json.dumps, separators=(",", ":"))


def run(folder: Path) -> Iterator[Result]:
    with ExitStack() as stack:
        port = free_port()
        command = [sys.executable, HERE / "llm_app.py", port]
        app = stack.enter_context(_server(command, port, folder, LOAD_CORE)).urls[0]
        sidecar = {"sidecar": {"app": app}, "orchestrator": {"listen": "127.0.0.1:0"}}
        free = stack.enter_context(gateway(folder / "free", sidecar))
        selling = {**sidecar, "customers": {}, "llm": {"models": {"bench": PRICES}}}
        paid = stack.enter_context(gateway(folder / "paid", selling))
        token = (folder / "paid" / "data" / "admin.token").read_text().strip()
        admin, operator = f"{paid.urls['admin']}/api", {"Authorization": f"Bearer {token}"}
        key = peers.post(f"{admin}/customers", {"name": "a", "credit_usd": 9999}, operator)["key"]
        ours = {
            "free": Peer(free.pid, [free.urls["orchestrator"]]),
            "metered": Peer(paid.pid, [paid.urls["orchestrator"]]),
        }

        streamers = {"Caddy": stack.enter_context(peers.caddy(folder, app)), **ours}
        # The app paces the events, so they cannot be stopped and continued in turns.
        cost = Costs([_event_costs(streamers, key) for _ in range(4)][1:])
        _require_charged(admin, operator, llm_app.EVENTS)
        for name in streamers:
            yield Result(f"SSE event: {name}", cost.of(name) * 1e6, "µs")
        yield Result("metered event / Caddy", cost.ratio("metered", "Caddy"), "x", at_most=1.1)

        cost = interleaved(ours, partial(_calls, key))
        _require_charged(admin, operator, 56)
        for name in ours:
            yield Result(f"chat call: {name}", cost.of(name) * 1e6, "µs")
        yield Result("keyed, metered call / free", cost.ratio("metered", "free"), "x", at_most=4)

        path = os.pathsep.join([os.environ["PATH"], str(HERE.parent / ".tools/litellm/bin")])
        if program := shutil.which("litellm", path=path):
            pair = {
                "free": ours["free"],
                "LiteLLM": stack.enter_context(_litellm(program, app, folder, key)),
            }
            cost = interleaved(pair, partial(_calls, key), rounds=2)
            yield Result(
                "chat call: LiteLLM, with one key and no database", cost.of("LiteLLM") * 1e6, "µs"
            )
            yield Result("LiteLLM / our free call", cost.ratio("LiteLLM", "free"), "x")


def _calls(key: str, peer: Peer) -> float:
    options = ["-t1", f"-c{CONNECTIONS}", "-d6s", "--timeout", "30s", "-s", str(HERE / "llm.lua")]
    command = [peers.program("wrk"), *options, peer.urls[0] + CHAT, "--", key, _compact(ASK)]
    report = subprocess.check_output(command, text=True)
    counts = re.search(r"answers (\d+) wrong 0\b", report)
    if counts is None or not int(counts[1]):
        raise RuntimeError(f"wrong answers from {peer.urls[0]}:\n{report}")
    return int(counts[1])


def _event_costs(streamers: dict[str, Peer], key: str) -> dict[str, float]:
    body = _compact({**ASK, "stream": True})

    async def stream(url: str) -> None:
        reader, writer = await asyncio.open_connection(urlsplit(url).hostname, urlsplit(url).port)
        writer.write(
            f"POST {CHAT} HTTP/1.1\r\nHost: bench\r\nAuthorization: Bearer {key}\r\n"
            f"Connection: close\r\nContent-Length: {len(body)}\r\n\r\n{body}".encode()
        )
        seen = await reader.read()
        writer.close()
        if seen.count(b" capital") != llm_app.EVENTS or b"[DONE]" not in seen:
            raise RuntimeError(f"a wrong stream from {url}: {seen[:500]!r}")

    async def all_at_once(url: str) -> None:
        await asyncio.wait_for(asyncio.gather(*(stream(url) for _ in range(CONNECTIONS))), 120)

    costs = {}
    for name, peer in streamers.items():
        before = cpu_seconds(peer.pid)
        uvloop.run(all_at_once(peer.urls[0]))
        costs[name] = (cpu_seconds(peer.pid) - before) / (CONNECTIONS * llm_app.EVENTS)
    return costs


def _require_charged(admin: str, headers: dict[str, str], output: int) -> None:
    """wrk hangs up on its last calls, so those are not looked at."""
    with DIRECT.open(urllib.request.Request(f"{admin}/charges?limit=500", None, headers)) as answer:
        served = [each for each in json.load(answer)["charges"] if each["outcome"] == "served"]
    if {Fraction(each["usd"]) for each in served} != {Fraction(37 + 4 * output, 10**7)}:
        raise RuntimeError(f"wrong charges: {served[:3]}")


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
    with _server(["env", *env, program, *options], port, folder, TESTED_CORE, key) as peer:
        yield peer


@contextmanager
def _server(
    command: Sequence[object], port: int, folder: Path, core: int, key: str = ""
) -> Iterator[Peer]:
    url, log = f"http://127.0.0.1:{port}", folder / f"{port}.log"
    headers = {"Content-Type": "application/json", "Authorization": f"Bearer {key}"}
    with running(command, log, core) as process:
        deadline = time.monotonic() + 120
        while process.poll() is None and time.monotonic() < deadline:
            with suppress(OSError):
                peers.post(url + CHAT, ASK, headers)
                break
            time.sleep(0.1)
        else:
            raise RuntimeError(f"{command[0]} did not start:\n{log.read_text()}")
        yield Peer(process.pid, [url])
