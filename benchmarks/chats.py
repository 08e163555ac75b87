"""A gateway that sells chat by the token, and loads on it."""

import asyncio
import json
import tempfile
import urllib.request
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from fractions import Fraction
from functools import partial
from pathlib import Path
from typing import NamedTuple
from urllib.parse import urlsplit

from benchmarks import llm_app, loads, peers
from benchmarks.loads import CONNECTIONS
from benchmarks.measure import cpu_seconds, free_port, gateway
from benchmarks.peers import DIRECT, Peer

CHAT = "/v1/chat/completions"
PROMPT = "What is the capital of France, and why? " * 10
#: Source code, as agents send it: it has quotes and line ends to escape.
LONG_PROMPT = 'def greet(name):\n    return f"Hello, {name}!"  # Say it once, and kindly.\n' * 1280
PRICES = {"usd_per_million_input": "0.10", "usd_per_million_output": "0.40"}
_compact = partial(json.dumps, separators=(",", ":"))


class Seller(NamedTuple):
    peer: Peer
    key: str
    admin: str
    operator: dict[str, str]

    def require_charged(self, output: int) -> None:
        """wrk hangs up on its last calls, so those are not looked at."""
        asked = urllib.request.Request(f"{self.admin}/charges?limit=150", None, self.operator)
        with DIRECT.open(asked) as answer:
            served = [each for each in json.load(answer)["charges"] if each["outcome"] == "served"]
        if {Fraction(each["usd"]) for each in served} != {Fraction(37 + 4 * output, 10**7)}:
            raise RuntimeError(f"wrong charges: {served[:3]}")


@contextmanager
def seller(folder: Path, app: str, **sections: object) -> Iterator[Seller]:
    settings: dict[str, object] = {
        "sidecar": {"app": app},
        "orchestrator": {"listen": "127.0.0.1:0"},
        "customers": {},
        "llm": {"models": {"bench": PRICES | {"max_input_tokens": 128_000}}},
    }
    settings = {name: each for name, each in (settings | sections).items() if each is not None}
    if "apps" in settings:
        del settings["sidecar"]
    with gateway(folder := folder / f"seller{free_port()}", settings) as paid:
        token = (folder / "data" / "admin.token").read_text().strip()
        admin, operator = f"{paid.urls['admin']}/api", {"Authorization": f"Bearer {token}"}
        key = peers.post(f"{admin}/customers", {"name": "a", "credit_usd": 9999}, operator)["key"]
        yield Seller(Peer(paid.pid, [paid.urls["orchestrator"]]), key, admin, operator)


def question(prompt: str = PROMPT) -> dict[str, object]:
    return {"model": "bench", "messages": [{"role": "user", "content": prompt}], "max_tokens": 1000}


def request(key: str) -> loads.Request:
    headers = {"Content-Type": "application/json", "Authorization": f"Bearer {key}"}
    return loads.Request("POST", CHAT, headers, _compact(question()).encode(), llm_app.ANSWER)


def calls(
    key: str, peer: Peer, seconds: int, connections: int = CONNECTIONS, prompt: str = PROMPT
) -> float:
    with tempfile.NamedTemporaryFile("w") as body:
        body.write(_compact(question(prompt)))
        body.flush()
        return loads.wrk(peer.urls[0] + CHAT, "llm.lua", seconds, connections, key, body.name)


async def event_costs(running: Mapping[str, Peer], key: str) -> dict[str, float]:
    """The app paces the events, so the proxies cannot take short turns."""
    body = _compact({**question(), "stream": True})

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

    costs = {}
    for name, peer in running.items():
        before = cpu_seconds(peer.pid)
        async with asyncio.timeout(120):
            await asyncio.gather(*(stream(peer.urls[0]) for _ in range(CONNECTIONS)))
        costs[name] = (cpu_seconds(peer.pid) - before) / (CONNECTIONS * llm_app.EVENTS)
    return costs
