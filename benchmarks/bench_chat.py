"""CPU beside Caddy for an LLM's kind of traffic: POSTs, kept TLS connections and small events."""

import asyncio
from collections.abc import Iterator
from contextlib import ExitStack
from pathlib import Path
from urllib.parse import urlsplit

import trustme
import uvloop

from benchmarks import app, peers
from benchmarks.loads import llm_posts, small_requests
from benchmarks.measure import Result, cpu_seconds
from benchmarks.peers import HERE, Peer
from benchmarks.turns import Costs, interleaved

STREAMS, SECONDS = 1000, 2


def run(folder: Path) -> Iterator[Result]:
    pem = folder / "tls.pem"
    trustme.CA().issue_cert("localhost").private_key_and_cert_chain_pem.write_to_path(pem)
    with ExitStack() as stack:
        start, url = stack.enter_context, stack.enter_context(peers.app(folder))
        plain = {"Caddy": start(peers.caddy(folder, url)), "ours": start(peers.ours(folder, url))}
        yield from _results("POST", interleaved(plain, llm_posts, 3), ours=0.7)
        secure = {
            "Caddy": start(peers.caddy(folder, url, pem)),
            "ours": start(peers.ours(folder, url, "edge", tls=pem)),
        }
        yield from _results("Request on TLS", interleaved(secure, small_requests, 3), ours=0.75)
        plain["hooked"] = start(peers.ours(folder, url, plugins=[HERE / "event_policy.py"]))
        # The app paces the events, so they cannot be stopped and continued in turns.
        rounds = [
            {name: uvloop.run(_event(each)) for name, each in plain.items()} for _ in range(5)
        ]
        yield from _results("SSE event", Costs(rounds), ours=0.85, hooked=1.0)


def _results(work: str, cost: Costs, **targets: float) -> Iterator[Result]:
    for name in ("Caddy", *targets):
        yield Result(f"{work}: {name}", cost.of(name) * 1e6, "µs")
    for name, target in targets.items():
        yield Result(f"{work}, {name} / Caddy", cost.ratio(name, "Caddy"), "x", at_most=target)


async def _event(peer: Peer) -> float:
    """One event's CPU, once all the streams are open."""
    loop, url, events = asyncio.get_running_loop(), urlsplit(peer.urls[0]), 0
    flowing: set[asyncio.Protocol] = set()

    class Reader(asyncio.Protocol):
        def data_received(self, data: bytes) -> None:
            nonlocal events
            if count := data.count(app.TOKEN):
                events += count
                flowing.add(self)

    transports = []
    for _ in range(STREAMS):
        transport, _reader = await loop.create_connection(Reader, "127.0.0.1", url.port or 80)
        transport.write(f"GET {url.path}/tokens HTTP/1.1\r\nHost: {url.netloc}\r\n\r\n".encode())
        transports.append(transport)
    async with asyncio.timeout(60):
        while len(flowing) < STREAMS:
            await asyncio.sleep(0.05)
    before, events = cpu_seconds(peer.pid), 0
    await asyncio.sleep(SECONDS)
    cost = (cpu_seconds(peer.pid) - before) / events
    for transport in transports:
        transport.abort()
    await asyncio.sleep(0.5)
    return cost
