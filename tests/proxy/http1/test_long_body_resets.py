"""A peer that resets in a long body. Each case runs copied too, which shows what is expected."""

import asyncio
import os
import socket
import struct
from contextlib import suppress

import pytest
from yarl import URL

from ce_gateway.proxy.http1 import splice
from tests.proxy.http1.test_long_bodies import DATA, GET, SIZED, post
from tests.support.waiting import eventually
from tests.support.wire import connect, read_head


@pytest.fixture(autouse=True, params=["copied", "spliced"])
def way(request, monkeypatch):
    if request.param == "copied":
        monkeypatch.setattr(splice, "MAX_AT_ONCE", 0)


async def reset(writer, last=b""):
    """Send `last` and a reset, so that both are there when the gateway next looks."""
    with socket.socket(fileno=os.dup(writer.get_extra_info("socket").fileno())) as twin:
        twin.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))
        writer.transport.abort()
        await asyncio.sleep(0.05)
        twin.send(last)


async def test_an_app_that_resets_behind_unread_bytes_ends_the_answer(sidecar, raw):
    async def dying(reader, writer):
        await read_head(reader)
        writer.write(SIZED + DATA[:10])
        await asyncio.sleep(0.1)
        await reset(writer, DATA[10:20])

    async with connect(await sidecar(await raw(dying))) as (reader, writer):
        writer.write(GET)
        await read_head(reader)
        assert await asyncio.wait_for(reader.read(), 30) == DATA[:20]


async def test_a_client_that_resets_behind_unread_bytes_frees_the_slot(orchestrator, raw):
    asked = asyncio.Event()

    async def patient(reader, writer):
        await read_head(reader)
        await reader.readexactly(10)
        asked.set()
        await reader.read()

    orch = await orchestrator(sections={"proxy": {"response_header_timeout": "1s"}})
    await orch.register(runner_url=await raw(patient))
    url, proxy = URL((await orch.reserve()).app_url), orch.gateway.proxy
    async with connect(url) as (_, writer):
        writer.write(post(url.path) + DATA[:10])
        await asked.wait()
        await reset(writer, DATA[10:20])
    await eventually(lambda: (proxy.streams, proxy.apps.splicer.running) == (0, 0))


async def test_an_unframed_answer_cut_by_a_reset_in_an_upload_is_not_passed_as_whole(sidecar, raw):
    async def dying(reader, writer):
        await read_head(reader)
        writer.transport.pause_reading()
        writer.write(b"HTTP/1.1 200 OK\r\n\r\nhalf")
        await asyncio.sleep(0.3)  # The upload backs up.
        await reset(writer)

    async with connect(await sidecar(await raw(dying))) as (reader, writer):
        head = b"POST / HTTP/1.1\r\nHost: a\r\nContent-Length: %d\r\n\r\n" % (4 * len(DATA))
        writer.write(head + DATA[:10])
        await reader.readuntil(b"half\r\n")
        writer.write(DATA * 3)
        rest = b""
        with suppress(ConnectionError):
            rest = await asyncio.wait_for(reader.read(5), 30)
        assert rest != b"0\r\n\r\n"
