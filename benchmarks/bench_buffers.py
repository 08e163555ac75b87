"""Peak memory under `proxy.max_buffered_total`, at a load and at ten times that load."""

import asyncio
import json
import re
from collections.abc import Awaitable, Callable, Iterator
from contextlib import suppress
from pathlib import Path
from urllib.parse import urlsplit

import uvloop

from benchmarks import chats, peers
from benchmarks.measure import Result, free_port, resident_bytes

MIB = 1 << 20
CAP = 128 * MIB
#: The budget, one body that is being rewritten, and what each open request needs besides.
MOST_ADDED = 3 * CAP / MIB
SECTIONS = {
    "proxy": {"max_buffered_total": CAP},
    "plugins": {"paths": [peers.HERE / "loop_waits.py"]},
}
_IMAGE = {"image_url": {"url": "data:image/png;base64," + "A" * 25_000_000}}
LARGE = json.dumps({"model": "bench", "messages": [{"content": [_IMAGE]}]}).encode()
SMALL = json.dumps(chats.question()).encode()
MANY_VALUES = b'{"model": "bench", "messages": [%b0]}' % (b"[]," * 10_500_000)
ANSWER = b'{"choices": [{"message": {"content": "%b"}}]}' % (b"word " * 8_000_000)
_END = b"Connection: close\r\nContent-Length: %d\r\n\r\n"
_OK = b"HTTP/1.1 200 OK\r\nContent-Type: application/json\r\n" + _END
_NOT_FOUND = b"HTTP/1.1 404 Not Found\r\n" + _END % 0


class Scene:
    """A seller, and an app that reads each request and then answers with `answer`."""

    seller: chats.Seller

    def __init__(self) -> None:
        self.answer, self.pause = b"{}", 0.0

    async def app(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        with suppress(asyncio.IncompleteReadError, ConnectionError, RuntimeError):
            head = await reader.readuntil(b"\r\n\r\n")
            if head.startswith(b"GET") and not head.startswith(b"GET /health "):
                writer.write(_NOT_FOUND)  # The gateway asks what kind of server it is.
                return writer.close()
            length = re.search(rb"Content-Length: (\d+)", head)
            left = int(length[1]) if length else 0
            while left and (chunk := await reader.read(MIB)):
                left -= len(chunk)
            await asyncio.sleep(self.pause)
            await _send(writer, _OK % len(self.answer), self.answer)
        writer.close()

    async def post(self, body: bytes, has_key: bool = True) -> int:
        """On a new connection. Returns the status, or 0 if the gateway has hung up."""
        reader, writer = await self.connect()
        key = f"Authorization: Bearer {self.seller.key}\r\n" * has_key
        head = f"POST {chats.CHAT} HTTP/1.1\r\nHost: a\r\nConnection: close\r\n{key}"
        status = 0
        with suppress(ConnectionError, RuntimeError, IndexError):
            await _send(writer, f"{head}Content-Length: {len(body)}\r\n\r\n".encode(), body)
            status = int((await reader.readline()).split()[1])
            while await reader.read(MIB):
                pass
        writer.close()
        return status

    async def connect(self) -> tuple[asyncio.StreamReader, asyncio.StreamWriter]:
        url = urlsplit(self.seller.peer.urls[0])
        return await asyncio.open_connection(url.hostname, url.port)


async def _send(writer: asyncio.StreamWriter, head: bytes, body: bytes) -> None:
    writer.write(head)
    for start in range(0, len(body), MIB):
        writer.write(memoryview(body)[start : start + MIB])
        await writer.drain()


def _require(statuses: list[int], *allowed: int) -> None:
    if allowed[0] not in statuses or not set(statuses) <= set(allowed):
        raise RuntimeError(f"wrong answers: {statuses}")


async def one_at_a_time(scene: Scene, count: int) -> None:
    _require([await scene.post(LARGE) for _ in range(count)], 200)
    _require([await scene.post(LARGE, has_key=False) for _ in range(count)], 402)


async def waiting_at_the_app(scene: Scene, count: int) -> None:
    async def arrive(turn: int) -> int:
        await asyncio.sleep(turn * 0.08)
        return await scene.post(LARGE)

    scene.pause = count * 0.08 + 1
    _require(await asyncio.gather(*map(arrive, range(count))), 200, 503, 0)


async def all_at_once(scene: Scene, count: int) -> None:
    _require(await asyncio.gather(*(scene.post(LARGE) for _ in range(count))), 200, 503, 0)


async def large_answers(scene: Scene, count: int) -> None:
    scene.answer = ANSWER
    _require(await asyncio.gather(*(scene.post(SMALL) for _ in range(count))), 200, 503, 0)


async def stalled_http2(scene: Scene, count: int) -> None:
    """Each connection asks for 50 large answers, and opens no window."""
    scene.answer, fields = ANSWER, b"\x82\x86\x04\x07/health\x01\x01a"
    streams = (len(fields).to_bytes(3) + b"\1\5" + n.to_bytes(4) + fields for n in range(1, 100, 2))
    opening = b"PRI * HTTP/2.0\r\n\r\nSM\r\n\r\n\0\0\0\4\0\0\0\0\0" + b"".join(streams)
    writers = [(await scene.connect())[1] for _ in range(count)]
    for writer in writers:
        writer.write(opening)
    await asyncio.sleep(3 + count / 10)
    for writer in writers:
        writer.transport.abort()


Work = Callable[[Scene, int], Awaitable[None]]
WORK: list[tuple[str, Work, int]] = [
    ("25 MB chats in turn, served and refused", one_at_a_time, 10),
    ("25 MB chats waiting at the app", waiting_at_the_app, 10),
    ("25 MB chats arriving at once", all_at_once, 10),
    ("40 MB answers at once", large_answers, 10),
    ("HTTP/2 connections of 50 stalled downloads", stalled_http2, 10),
]


async def _measured(folder: Path, work: Work, count: int) -> float:
    """The most memory that the work has added, in MiB."""
    scene, port = Scene(), free_port()
    async with await asyncio.start_server(scene.app, "127.0.0.1", port, backlog=4096):
        with chats.seller(folder, f"http://127.0.0.1:{port}", **SECTIONS) as seller:
            scene.seller, pid = seller, seller.peer.pid
            before = resident_bytes(pid)
            await work(scene, count)
            peak = re.findall(r"VmHWM:\s+(\d+)", Path(f"/proc/{pid}/status").read_text())
    return (int(peak[0]) * 1024 - before) / MIB


def _longest_wait(name: str, body: bytes, has_key: bool, status: int, waits: list[Result]) -> Work:
    async def work(scene: Scene, count: int) -> None:
        url = f"{scene.seller.peer.urls[0]}/_ce/longest-wait"
        await asyncio.to_thread(peers.post, url)
        statuses = await asyncio.gather(*(scene.post(body, has_key) for _ in range(count)))
        _require(statuses, status, 503, 0)
        longest = await asyncio.to_thread(peers.post, url) * 1000
        waits.append(Result(f"the loop's longest wait, {count} {name}", longest, "ms", at_most=50))

    return work


def run(folder: Path) -> Iterator[Result]:
    for name, work, usual in WORK:
        for count in (usual, 10 * usual):
            added = uvloop.run(_measured(folder, work, count))
            yield Result(f"{count} {name}", added, "MiB", at_most=MOST_ADDED)
    waits: list[Result] = []
    for case in (
        ("of 32 MB with no key", MANY_VALUES, False, 402),
        ("of 10 million values", MANY_VALUES, True, 400),
        ("images of 25 MB", LARGE, True, 200),
    ):
        uvloop.run(_measured(folder, _longest_wait(*case, waits), 16))
    yield from waits
