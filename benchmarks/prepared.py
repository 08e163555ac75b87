"""Requests that are each good once, such as payments, made ahead and sent by a thin client."""

import asyncio
import json
import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from statistics import median
from typing import NamedTuple
from urllib.parse import urlsplit

from benchmarks.loads import CONNECTIONS
from benchmarks.measure import Result, cpu_seconds
from benchmarks.peers import Peer

CADDY_REQUESTS = 4000
_LENGTH = re.compile(rb"\r\nContent-Length: (\d+)\r\n")


class Cost(NamedTuple):
    """CPU seconds for one request, and for the signature operations that it cannot avoid."""

    whole: float
    bare: float
    #: Caddy's, for a free request from the same client just after.
    caddy: float


def request(url: str, headers: Mapping[str, object] = {}, body: object = None) -> bytes:
    """A GET, or a POST of `body` as JSON."""
    method, content = ("GET", "") if body is None else ("POST", json.dumps(body))
    if content:
        headers = {**headers, "Content-Type": "application/json", "Content-Length": len(content)}
    lines = "".join(f"{name}: {value}\r\n" for name, value in headers.items())
    target = urlsplit(url)
    head = f"{method} {target.path} HTTP/1.1\r\nHost: {target.netloc}\r\n{lines}"
    return f"{head}\r\n{content}".encode()


async def send(
    url: str, requests: Iterable[bytes], status: int = 200, connections: int = CONNECTIONS
) -> list[bytes]:
    """The answers' bodies. Any other status raises."""
    target, queue, bodies = urlsplit(url), iter(requests), []

    async def converse() -> None:
        reader, writer = await asyncio.open_connection(target.hostname, target.port)
        for each in queue:
            writer.write(each)
            head = await reader.readuntil(b"\r\n\r\n")
            length = _LENGTH.search(head)
            if length is None or not head.startswith(b"HTTP/1.1 %d" % status):
                raise RuntimeError(f"{url} answered {head!r} {await reader.read(200)!r}")
            bodies.append(await reader.readexactly(int(length[1])))
        writer.close()

    await asyncio.gather(*(converse() for _ in range(connections)))
    return bodies


async def measured(
    pid: int, url: str, requests: Sequence[bytes], bare: Callable[[], float], caddy: Peer
) -> tuple[Cost, list[bytes]]:
    """`bare` is timed on either side of the load, since the machine's speed drifts."""
    bare_before, before = bare(), cpu_seconds(pid)
    bodies = await send(url, requests)
    whole = (cpu_seconds(pid) - before) / len(requests)
    before, free = cpu_seconds(caddy.pid), [request(f"{caddy.urls[0]}/small")] * CADDY_REQUESTS
    await send(caddy.urls[0], free)
    yardstick = (cpu_seconds(caddy.pid) - before) / CADDY_REQUESTS
    return Cost(whole, (bare_before + bare()) / 2, yardstick), bodies


def to_caddy(what: str, rounds: Iterable[Cost]) -> Result:
    return Result(f"{what} / Caddy", median(cost.whole / cost.caddy for cost in rounds), "x")
