"""CPU per GiB of trickle, from one publisher to 50 readers."""

import asyncio
from collections.abc import AsyncIterator, Iterator
from pathlib import Path

import aiohttp
import uvloop

from benchmarks import peers
from benchmarks.loads import GIB
from benchmarks.measure import Result
from benchmarks.trickle import new_channel
from benchmarks.turns import interleaved

READERS = 50
SEGMENTS = 10
#: Two seconds of 4 Mbit/s video at 30 frames a second, written a frame at a time.
FRAMES, FRAME = 60, b"x" * (16 << 10)


async def broadcast(channel: str) -> float:
    async with aiohttp.ClientSession(connector=aiohttp.TCPConnector(limit=0)) as http:
        for index in range(SEGMENTS):
            await _segment(http, f"{channel}/{index}")
    return READERS * SEGMENTS * FRAMES * len(FRAME) / GIB


async def _segment(http: aiohttp.ClientSession, url: str) -> None:
    # Each frame waits for every reader, as at a live pace; a burst would be sent in fewer writes.
    in_step = asyncio.Barrier(READERS + 1)

    async def frames() -> AsyncIterator[bytes]:
        for _ in range(FRAMES):
            yield FRAME
            await in_step.wait()

    async def read() -> None:
        async with http.get(url, raise_for_status=True) as response:
            for _ in range(FRAMES):
                if await response.content.readexactly(len(FRAME)) != FRAME:
                    raise RuntimeError("a reader got the wrong bytes")
                await in_step.wait()
            await response.read()

    publish = http.post(url, data=frames(), raise_for_status=True)
    await asyncio.wait_for(asyncio.gather(publish, *(read() for _ in range(READERS))), 60)


def run(folder: Path) -> Iterator[Result]:
    with peers.app(folder) as app, peers.ours(folder, app, "session") as peer:
        root = peer.urls[0].partition("/apps/")[0]
        cost = interleaved({"ours": peer}, lambda _: uvloop.run(broadcast(new_channel(root, app))))
    yield Result("trickle to 50 readers, per GiB delivered", cost.of("ours"), "s/GiB")
