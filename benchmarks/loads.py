"""Loads on loopback. Each checks what comes back, and returns how many units of work it did."""

import asyncio
import http.client
import re
import socket
import subprocess
import tempfile
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, closing, contextmanager
from functools import partial
from typing import NamedTuple, Protocol
from urllib.parse import urlsplit

import uvloop

from benchmarks import app
from benchmarks.measure import cpu_seconds
from benchmarks.peers import HERE, Peer, program

GIB = 1 << 30
CONNECTIONS = 64
#: As many requests at once as over HTTP/1.1.
HTTP2_CONNECTIONS = HTTP2_STREAMS = 8
EVENT_STREAMS = 1000
Load = Callable[[Peer], float]


class TimedLoad(Protocol):
    def __call__(self, peer: Peer, *, seconds: int) -> float: ...


class Request(NamedTuple):
    method: str
    path: str
    headers: Mapping[str, str]
    body: bytes | None
    expected: bytes


_ABOUT = ("Lang", "Package-Version", "OS", "Arch", "Runtime", "Runtime-Version", "Retry-Count")
#: With wrk's own, 17 headers in all, like those of OpenAI's Python client.
_LLM_HEADERS = {f"X-Stainless-{name}": "1.2.3" for name in (*_ABOUT, "Async")} | {
    "Accept-Encoding": "gzip, deflate",
    "Authorization": f"Bearer {'k' * 48}",
    "Connection": "keep-alive",
    "Content-Type": "application/json",
}
SMALL_GET = Request("GET", "/small", {}, None, app.SMALL)
LLM_POST = Request("POST", "/small", _LLM_HEADERS, app.SMALL, app.SMALL)


def wrk(url: str, script: str, seconds: int, connections: int, *arguments: str) -> int:
    options = ["-t1", f"-c{connections}", f"-d{seconds}s", "--timeout", "30s", "-s", HERE / script]
    command = [program("wrk"), *map(str, options), url, "--", *arguments]
    report = subprocess.check_output(command, text=True)
    counts = re.search(r"answers (\d+) wrong 0\b", report)
    if counts is None or not int(counts[1]):
        raise RuntimeError(f"wrong answers from {url}:\n{report}")
    return int(counts[1])


def small_requests(
    peer: Peer, seconds: int = 12, connections: int = CONNECTIONS, request: Request = SMALL_GET
) -> float:
    with tempfile.NamedTemporaryFile("w") as paths:
        paths.writelines(f"{urlsplit(url).path}{request.path}\n" for url in peer.urls)
        paths.flush()
        headers = [word for header in request.headers.items() for word in header]
        return wrk(
            peer.urls[0], "check.lua", seconds, connections, paths.name, request.method, *headers
        )


llm_posts = partial(small_requests, request=LLM_POST)


def multiplexed(peer: Peer, count: int) -> float:
    options = [f"-n{count}", f"-c{HTTP2_CONNECTIONS}", f"-m{HTTP2_STREAMS}", "-t1"]
    command = [program("h2load"), *options, f"{peer.urls[0]}/small"]
    report = subprocess.check_output(command, text=True, timeout=600)
    wanted = ("protocol: h2c", f"codes: {count} 2xx", rf"\({count * len(app.SMALL)}\) data")
    _require(all(re.search(each, report) for each in wanted), peer)
    return count


def paced(rate: int, seconds: int, request: Request, peer: Peer) -> float:
    url, began = urlsplit(peer.urls[0]), time.monotonic()
    with closing(http.client.HTTPConnection(url.netloc, timeout=60)) as connection:
        for number in range(rate * seconds):
            time.sleep(max(began + number / rate - time.monotonic(), 0))
            connection.request(
                request.method, url.path + request.path, request.body, request.headers
            )
            _require(connection.getresponse().read() == request.expected, peer)
    return rate * seconds


async def event_costs(running: Mapping[str, Peer], seconds: int) -> dict[str, float]:
    """The app paces the events, so the proxies cannot take short turns."""
    return {name: await _event_cost(peer, seconds) for name, peer in running.items()}


async def _event_cost(peer: Peer, seconds: int) -> float:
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
    for _ in range(EVENT_STREAMS):
        transport, _reader = await loop.create_connection(Reader, "127.0.0.1", url.port or 80)
        transport.write(f"GET {url.path}/tokens HTTP/1.1\r\nHost: {url.netloc}\r\n\r\n".encode())
        transports.append(transport)
    async with asyncio.timeout(60):
        while len(flowing) < EVENT_STREAMS:
            await asyncio.sleep(0.05)
    before, events = cpu_seconds(peer.pid), 0
    await asyncio.sleep(seconds)
    cost = (cpu_seconds(peer.pid) - before) / events
    for transport in transports:
        transport.abort()
    await asyncio.sleep(0.5)
    return cost


def download(peer: Peer, path: str = "/download") -> float:
    url, received = urlsplit(peer.urls[0]), 0
    with closing(http.client.HTTPConnection(url.netloc, timeout=60)) as connection:
        connection.request("GET", url.path + path)
        response, buffer = connection.getresponse(), bytearray(1 << 20)
        while size := response.readinto(buffer):
            received += size
            _require(buffer[0] == buffer[size - 1] == app.PIECE[0], peer)
    _require((response.status, received) == (200, app.BULK), peer)
    return received / GIB


def chunked_download(peer: Peer) -> float:
    return download(peer, "/chunked")


def upload(peer: Peer) -> float:
    url = urlsplit(peer.urls[0])
    with closing(http.client.HTTPConnection(url.netloc, timeout=60)) as connection:
        headers = {"Content-Length": str(app.BULK)}
        connection.request("POST", f"{url.path}/upload", [app.PIECE] * app.PIECES, headers)
        _require(connection.getresponse().read() == app.SMALL, peer)
    return app.BULK / GIB


def websocket_echoes(peer: Peer, each: int = 500) -> float:
    async def converse() -> None:
        url = urlsplit(peer.urls[0])
        reader, writer = await asyncio.open_connection(url.hostname, url.port)
        writer.write(
            f"GET {url.path}/ws HTTP/1.1\r\nHost: {url.netloc}\r\nConnection: Upgrade\r\n"
            "Upgrade: websocket\r\nSec-WebSocket-Version: 13\r\n"
            "Sec-WebSocket-Key: AAAAAAAAAAAAAAAAAAAAAA==\r\n\r\n".encode()
        )
        _require(b" 101 " in await reader.readuntil(b"\r\n\r\n"), peer)
        for _ in range(each):
            writer.write(app.FRAME_TO_APP)
            echo = await reader.readexactly(len(app.FRAME_TO_CLIENT))
            _require(echo == app.FRAME_TO_CLIENT, peer)
        writer.close()

    async def all_at_once() -> None:
        await asyncio.wait_for(asyncio.gather(*(converse() for _ in range(CONNECTIONS))), 120)

    uvloop.run(all_at_once())
    return CONNECTIONS * each


@contextmanager
def open_requests(url: str, count: int, until: bytes = b"") -> Iterator[None]:
    """Hold `count` GETs open, each once it has received `until`."""
    target = urlsplit(url)
    request = f"GET {target.path} HTTP/1.1\r\nHost: {target.netloc}\r\n\r\n".encode()
    with ExitStack() as stack:
        for start in range(0, count, 50):
            batch = [stack.enter_context(_dial(url)) for _ in range(min(50, count - start))]
            for sock in batch:
                sock.sendall(request)
            for sock in batch:
                seen = b""
                while until not in seen:
                    seen += (more := sock.recv(4096))
                    if not more or not b"HTTP/1.1 200".startswith(seen[:12]):
                        raise RuntimeError(f"stream {start} was refused: {seen!r}")
        yield


def _dial(url: str) -> socket.socket:
    return socket.create_connection((urlsplit(url).hostname, urlsplit(url).port or 80), timeout=30)


def _require(right: bool, peer: Peer) -> None:
    if not right:
        raise RuntimeError(f"a wrong answer from {peer.urls[0]}")
