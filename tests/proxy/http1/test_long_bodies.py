"""Bodies of a known length over 1 MiB, which cross inside the kernel."""

import asyncio
import os
import random
import socket
from contextlib import suppress
from types import SimpleNamespace

import pytest
import trustme
from aiohttp import web
from yarl import URL

from ce_gateway import hookimpl
from ce_gateway.proxy.http1 import splice
from ce_gateway.proxy.http1.receiver import READ_BUFFER
from tests.proxy.test_streaming import MIB, mirror
from tests.support.waiting import eventually
from tests.support.wire import connect, read_head, read_message, status

DATA = random.Random(2).randbytes(6 * MIB + 7)
SIZED = b"HTTP/1.1 200 OK\r\nContent-Length: %d\r\n\r\n" % len(DATA)
GET = b"GET /next HTTP/1.1\r\nHost: a\r\n\r\n"


def post(path):
    return f"POST {path} HTTP/1.1\r\nHost: a\r\nContent-Length: {len(DATA)}\r\n\r\n".encode()


@pytest.fixture
def spliced(monkeypatch):
    """The size of each piece that the kernel has moved, into a pipe or out of it."""
    pieces, real = [], os.splice

    def counted(*arguments, **options):
        pieces.append(real(*arguments, **options))
        return pieces[-1]

    monkeypatch.setattr(os, "splice", counted)
    return pieces


@pytest.fixture
def front(start):
    async def front(upstream, **listener):
        listener["listen"] = "127.0.0.1:0"
        gateway = await start({"sidecar": {"app": upstream}, "orchestrator": listener})
        return gateway.urls["orchestrator"], gateway.proxy.apps.splicer

    return front


async def test_both_directions_are_exact_counted_and_leave_the_connection_in_step(
    orchestrator, app, spliced
):
    app.handlers["/mirror"] = mirror
    orch = await orchestrator()
    await orch.register()
    url = URL((await orch.reserve()).app_url)
    async with connect(url) as (reader, writer):
        writer.write((post(f"{url.path}/mirror") + DATA) * 2)
        for _ in range(2):
            assert (await read_message(reader))[1] == DATA
    assert sum(spliced) > 6 * len(DATA)
    for direction in ("in", "out"):
        counted = await orch.metric("stream_transfer_bytes_total", direction=direction)
        assert counted == 2 * len(DATA)


async def test_more_bodies_than_pipes_all_arrive_and_leak_no_descriptor(front, raw, monkeypatch):
    monkeypatch.setattr(splice, "MAX_AT_ONCE", 2)
    go_on = asyncio.Event()

    async def send(reader, writer):
        await read_head(reader)
        writer.write(SIZED + DATA[:10])
        await go_on.wait()
        writer.write(DATA[10:])
        await writer.drain()

    async def fetch():
        async with connect(url) as (reader, writer):
            writer.write(GET)
            heads.append(await read_head(reader))
            return await reader.readexactly(len(DATA))

    (url, splicer), heads = await front(await raw(send)), []
    before = len(os.listdir("/proc/self/fd"))
    bodies = asyncio.gather(*(fetch() for _ in range(5)))
    await eventually(lambda: len(heads) == 5)
    assert splicer.running == 2
    go_on.set()
    assert await bodies == [DATA] * 5
    await eventually(lambda: not splicer.running and len(os.listdir("/proc/self/fd")) <= before)


async def test_tls_to_the_client_is_not_bypassed(front, app, http, tmp_path, spliced):
    ca, app.handlers["/mirror"] = trustme.CA(), mirror
    ca.issue_cert("127.0.0.1").private_key_and_cert_chain_pem.write_to_path(tmp_path / "a.pem")
    url, _ = await front(app.url, tls_cert_file=tmp_path / "a.pem")
    response = await http.post(f"{url}/mirror", data=DATA[: 2 * MIB], ssl=False)
    assert (await response.read() == DATA[: 2 * MIB], spliced) == (True, [])


async def test_an_app_that_dies_in_a_long_body_cuts_it_short(front, raw, spliced):
    async def dying(reader, writer):
        await read_head(reader)
        writer.write(SIZED + DATA[: 3 * MIB])
        await writer.drain()

    url, splicer = await front(await raw(dying))
    async with connect(url) as (reader, writer):
        writer.write(GET)
        await read_head(reader)
        assert await reader.read() == DATA[: 3 * MIB]
    assert spliced and not splicer.running


async def test_bytes_past_a_long_body_reach_nobody(front, raw):
    async def surplus(reader, writer):
        await read_head(reader)
        writer.write(SIZED + DATA + b"HTTP/1.1 200 OK\r\nContent-Length: 6\r\n\r\nforged")
        await reader.read()

    async with connect((await front(await raw(surplus)))[0]) as (reader, writer):
        writer.write(GET * 2)
        for _ in range(2):
            assert (await read_message(reader))[1] == DATA


@pytest.mark.parametrize("uploading", [False, True])
async def test_a_client_that_leaves_a_long_body_frees_the_app(front, raw, uploading):
    closed = asyncio.Event()

    async def patient(reader, writer):
        await read_head(reader)
        writer.write(b"" if uploading else SIZED + DATA[:10])
        with suppress(ConnectionError):
            await reader.read()
        closed.set()

    url, splicer = await front(await raw(patient))
    async with connect(url) as (_, writer):
        writer.write(post("/") + DATA[:10] if uploading else GET)
        await eventually(lambda: splicer.running)
    await eventually(lambda: closed.is_set() and not splicer.running)


async def test_stopping_a_session_cuts_a_long_body(orchestrator, raw):
    async def endless(reader, writer):
        await read_head(reader)
        writer.write(SIZED + DATA[:10])
        await reader.read()

    orch = await orchestrator()
    await orch.register(runner_url=await raw(endless))
    session = await orch.reserve()
    async with connect(session.app_url) as (reader, writer):
        writer.write(GET.replace(b"/next", URL(session.app_url).path.encode()))
        await eventually(lambda: orch.gateway.proxy.apps.splicer.running)
        await session.stop()
        assert (await reader.read()).endswith(b"\r\n\r\n" + DATA[:10])


async def test_a_bad_upload_ends_the_long_answer_to_it(front, raw):
    async def eager(reader, writer):
        await read_head(reader)
        writer.write(SIZED + DATA[:10])
        await reader.read()

    url, splicer = await front(await raw(eager))
    async with connect(url) as (reader, writer):
        writer.write(b"POST / HTTP/1.1\r\nHost: a\r\nTransfer-Encoding: chunked\r\n\r\n1\r\na\r\n")
        await eventually(lambda: splicer.running)
        writer.write(b"not a chunk\r\n")
        assert (await reader.read()).endswith(DATA[:10])


async def test_an_early_refusal_of_a_long_upload_leaves_the_connection_in_step(front, app):
    async def refuse(request):
        await request.content.readexactly(MIB)
        return web.Response(status=413, text="too much")

    app.handlers["/small"] = refuse
    async with connect((await front(app.url))[0]) as (reader, writer):
        writer.write(post("/small") + DATA[: 2 * MIB])
        assert status((await read_message(reader))[0]) == 413
        writer.write(DATA[2 * MIB :] + GET)
        assert b'"/next"' in (await read_message(reader))[1]


async def test_urgent_data_in_an_upload_hands_it_back_to_the_transports(front, app):
    app.handlers["/mirror"] = mirror
    url, splicer = await front(app.url)
    async with connect(url) as (reader, writer):
        writer.write(post("/mirror") + DATA[:10])
        await eventually(lambda: splicer.running)
        with socket.socket(fileno=os.dup(writer.get_extra_info("socket").fileno())) as twin:
            twin.send(b"!", socket.MSG_OOB)
        writer.write(DATA[10:])
        assert (await read_message(reader))[1] == DATA


async def test_what_a_transport_still_holds_goes_before_spliced_bytes():
    loop, counts = asyncio.get_running_loop(), []
    (sender, inward), (outward, receiver) = socket.socketpair(), socket.socketpair()
    source, _ = await loop.create_connection(asyncio.Protocol, sock=inward)
    sink, _ = await loop.create_connection(asyncio.Protocol, sock=outward)
    (_, writer), (reader, idle) = [
        await asyncio.open_connection(sock=s) for s in (sender, receiver)
    ]
    sink.write(DATA[: 3 * MIB])
    rest = DATA[3 * MIB :]
    side = SimpleNamespace(socket=sink, filled=int, emptied=int)
    moving = asyncio.ensure_future(
        splice.Splicer().move(source, side, len(rest), counts.append, loop.create_future())
    )
    await asyncio.sleep(0)
    writer.write(rest)
    assert await reader.readexactly(len(DATA) - 1) == DATA[:-1]
    await moving
    assert sum(counts) == len(rest) - 1
    for each in (source, sink, writer, idle):
        each.close()


async def test_an_upload_ends_after_more_small_chunks_than_are_buffered(start, app):
    class Slow:
        @hookimpl
        async def requestheaders(self, flow):
            await asyncio.sleep(0.2)

    async def count(request):
        size = 0
        async for chunk in request.content.iter_any():
            if (size := size + len(chunk)) == chunks:
                has_all.set()
        return web.Response(text=str(size))

    # The last of these asks the parser to pause, which it does only at the next chunk.
    chunks, has_all, app.handlers["/count"] = READ_BUFFER // 16 + 1, asyncio.Event(), count
    settings = {"sidecar": {"app": app.url}, "orchestrator": {"listen": "127.0.0.1:0"}}
    gateway = await start(settings, [Slow()])
    async with asyncio.timeout(5), connect(URL(gateway.urls["orchestrator"])) as (reader, writer):
        writer.write(b"POST /count HTTP/1.1\r\nHost: a\r\nTransfer-Encoding: chunked\r\n\r\n")
        writer.write(b"1\r\na\r\n" * chunks)
        await has_all.wait()
        writer.write(b"1\r\nb\r\n1\r\nc\r\n0\r\n\r\n")
        assert int((await read_message(reader))[1]) == chunks + 2
