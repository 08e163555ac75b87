"""Loads on loopback. Each checks what comes back, and returns how many units of work it did."""

import asyncio
import http.client
import re
import socket
import subprocess
import tempfile
from collections.abc import Callable, Iterator
from contextlib import ExitStack, closing, contextmanager
from urllib.parse import urlsplit

import uvloop

from benchmarks import app
from benchmarks.peers import HERE, Peer, program

GIB = 1 << 30
CONNECTIONS = 64
Load = Callable[[Peer], float]


def small_requests(peer: Peer, method: str = "GET", **headers: str) -> float:
    with tempfile.NamedTemporaryFile("w") as paths:
        paths.writelines(f"{urlsplit(url).path}/small\n" for url in peer.urls)
        paths.flush()
        options = ["-t1", f"-c{CONNECTIONS}", "-d12s", "--timeout", "10s", "-s", HERE / "check.lua"]
        command = [program("wrk"), *map(str, options), peer.urls[0], "--", paths.name, method]
        command += [word for header in headers.items() for word in header]
        report = subprocess.check_output(command, text=True)
    counts = re.search(r"answers (\d+) wrong 0\b", report)
    if counts is None or not int(counts[1]):
        raise RuntimeError(f"wrong answers from {peer.urls[0]}:\n{report}")
    return int(counts[1])


def llm_posts(peer: Peer) -> float:
    """17 headers in all, like those of OpenAI's Python client."""
    about = ("Lang", "Package-Version", "OS", "Arch", "Runtime", "Runtime-Version", "Retry-Count")
    headers = {f"X-Stainless-{name}": "1.2.3" for name in (*about, "Async")} | {
        "Accept-Encoding": "gzip, deflate",
        "Authorization": f"Bearer {'k' * 48}",
        "Connection": "keep-alive",
        "Content-Type": "application/json",
    }
    return small_requests(peer, "POST", **headers)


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
