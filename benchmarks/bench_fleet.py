"""Several runners behind one address: the cost of choosing, fairness, and the prompt cache."""

import asyncio
import os
import shutil
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from pathlib import Path
from statistics import median

import aiohttp
import uvloop
from aiohttp import web

from benchmarks import chats, choosing, conversations, llm_app, peers
from benchmarks.measure import Result, free_port, gateway
from benchmarks.peers import HERE, Peer
from benchmarks.turns import interleaved
from ce_gateway.testing import serving

CALL_SECONDS, HOG_CALLS, LIGHT_BUYERS, SLOTS = 0.2, 200, 9, 4


def run(folder: Path) -> Iterator[Result]:
    yield from _routed_calls(folder)
    yield from choosing.results()
    yield from uvloop.run(_fairness(folder))
    yield from conversations.results(folder)


def _routed_calls(folder: Path) -> Iterator[Result]:
    with ExitStack() as stack:
        start = stack.enter_context
        apps = [start(peers.app(folder, "llm_app.py")) for _ in range(2)]
        runners = [{"url": url, "capacity": 64} for url in apps]
        seller = start(chats.seller(folder, "", apps={"chat": {"runners": runners}}))
        running = {"Caddy": start(peers.caddy(folder, apps[0])), "routed": seller.peer}
        path = os.pathsep.join([os.environ["PATH"], str(HERE.parent / ".tools/router/bin")])
        if program := shutil.which("vllm-router", path=path):
            running["vllm-router"] = start(_router(program, apps, folder))
        cost = interleaved(running, partial(chats.calls, seller.key, seconds=2 * len(running)), 5)
        seller.require_charged(llm_app.ANSWER_TOKENS)
    for name in cost.names:
        yield Result(f"Chat call over two runners: {name}", cost.of(name) * 1e6, "µs")
    yield Result(
        "routed, keyed and metered / Caddy", cost.ratio("routed", "Caddy"), "x", at_most=1.6
    )
    if program:
        yield Result(
            "vllm-router, free and cache-aware / Caddy", cost.ratio("vllm-router", "Caddy"), "x"
        )


@contextmanager
def _router(program: str, apps: list[str], folder: Path) -> Iterator[Peer]:
    port = free_port()
    listeners = ["--host", "127.0.0.1", "--port", port, "--prometheus-host", "127.0.0.1"]
    options = ["--prometheus-port", free_port(), "--log-level", "error", "--policy", "cache_aware"]
    command = [program, *listeners, *options, "--worker-urls", *apps]
    with peers.server(command, port, folder) as peer:
        yield peer


async def _fairness(folder: Path) -> list[Result]:
    """Each light buyer sends five calls, one after another, with pauses between."""

    async def work(request: web.Request) -> web.Response:
        await asyncio.sleep(CALL_SECONDS)
        return web.Response()

    async def wait_of(buyer: int) -> float:
        began = time.perf_counter()
        async with http.get(url, headers={"X-Forwarded-For": f"192.0.2.{buyer}"}) as answer:
            answer.raise_for_status()
        return (time.perf_counter() - began) / CALL_SECONDS - 1

    async def light(buyer: int) -> list[float]:
        waits = []
        for turn in range(5):
            await asyncio.sleep(CALL_SECONDS * (buyer * 0.7 if turn == 0 else 6))
            waits.append(await wait_of(buyer))
        return waits

    app = web.Application()
    app.router.add_get("/", work)
    async with (
        serving(app) as app_url,
        aiohttp.ClientSession(connector=aiohttp.TCPConnector(limit=0)) as http,
    ):
        settings = {
            "sidecar": {"app": app_url, "capacity": SLOTS},
            "orchestrator": {"listen": "127.0.0.1:0"},
            "proxy": {"trusted_proxies": ["127.0.0.1"]},
        }
        with gateway(folder / "fair", settings) as tested:
            url = tested.urls["orchestrator"]
            hog = asyncio.gather(*(wait_of(100) for _ in range(HOG_CALLS)))
            by_buyer = await asyncio.gather(*map(light, range(1, LIGHT_BUYERS + 1)))
            hogs, waits = await hog, [wait for own in by_buyer for wait in own]
    return [
        Result("Wait of nine light buyers beside a hog, median", median(waits), "calls", at_most=1),
        Result("The same, longest", max(waits), "calls", at_most=1.5),
        Result("Wait of the hog, median", median(hogs), "calls"),
    ]
