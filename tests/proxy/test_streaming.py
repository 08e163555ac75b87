import asyncio
import hashlib
import random

import aiohttp
import pytest
from aiohttp import web
from yarl import URL

from benchmarks.measure import resident_bytes
from tests.support.waiting import eventually
from tests.support.wire import connect, read_head, read_message

MIB = 1 << 20


async def mirror(request):
    response = web.StreamResponse(headers={"Content-Type": "application/json"})
    response.content_length = request.content_length
    await response.prepare(request)
    async for chunk in request.content.iter_any():
        await response.write(chunk)
    return response


async def test_both_directions_stream_at_once(via, app):
    app.handlers["/mirror"] = mirror
    url = URL(await via(app.url)) / "mirror"
    async with connect(url) as (reader, writer):
        writer.write(
            f"POST {url.path} HTTP/1.1\r\nHost: a\r\nTransfer-Encoding: chunked\r\n\r\n".encode()
        )
        await read_head(reader)
        for chunk in (b"3\r\none\r\n", b"3\r\ntwo\r\n", b"0\r\n\r\n"):
            writer.write(chunk)
            assert await reader.readexactly(len(chunk)) == chunk


@pytest.mark.parametrize("sized", [True, False])
async def test_large_bodies_arrive_intact_on_a_reused_connection(via, app, http, sized):
    app.handlers["/mirror"] = mirror
    url, data = await via(app.url), random.Random(1).randbytes(8 * MIB)

    async def pieces():
        for start in range(0, len(data), 100_003):
            yield data[start : start + 100_003]

    for _ in range(2):
        headers = {"Content-Length": str(len(data))} if sized else {}
        response = await http.post(f"{url}/mirror", data=pieces(), headers=headers)
        assert hashlib.sha256(await response.read()).digest() == hashlib.sha256(data).digest()


async def settled(count):
    """The value of `count()` once it has stopped rising."""
    last = -1
    while count() != last:
        last = count()
        await asyncio.sleep(0.4)
    return last


async def test_a_stalled_reader_of_a_gibibyte_costs_little_memory(spawn, raw, http):
    sent = 0

    async def flood(reader, writer):
        nonlocal sent
        await read_head(reader)
        writer.write(b"HTTP/1.1 200 OK\r\nContent-Length: %d\r\n\r\n" % (1024 * MIB))
        for _ in range(1024):
            writer.write(bytes(MIB))
            await writer.drain()
            sent += 1

    process = await spawn({}, "--app", await raw(flood), "--listen", "127.0.0.1:0")
    before = resident_bytes(process.process.pid)
    response = await http.get(process.urls["orchestrator"])
    stalled_at = await settled(lambda: sent)
    assert stalled_at < 100 and resident_bytes(process.process.pid) - before < 16 * MIB
    await response.content.readexactly((stalled_at + 20) * MIB)
    response.close()


async def test_an_app_that_stops_reading_stops_the_upload(via, raw, http):
    sent = 0

    async def deaf(reader, writer):
        await asyncio.Event().wait()

    async def flood():
        nonlocal sent
        for _ in range(300):
            yield bytes(MIB)
            sent += 1

    upload = asyncio.ensure_future(http.post(await via(await raw(deaf)), data=flood()))
    await eventually(lambda: sent)
    assert await settled(lambda: sent) < 100
    upload.cancel()


async def test_a_client_that_leaves_cancels_the_apps_request(via, app, http):
    async def silent(request):
        await asyncio.Event().wait()

    app.handlers["/silent"] = silent
    url = await via(app.url)
    stream, waiting = (
        await http.get(f"{url}/events"),
        asyncio.ensure_future(http.get(f"{url}/silent")),
    )
    await eventually(lambda: app.open_requests == 2)
    stream.close()
    waiting.cancel()
    await eventually(lambda: app.open_requests == 0)


@pytest.mark.parametrize(
    "framing", [b"Content-Length: 99\r\n\r\n", b"Transfer-Encoding: chunked\r\n\r\n63\r\n"]
)
@pytest.mark.parametrize("version", [aiohttp.HttpVersion11, aiohttp.HttpVersion10])
async def test_an_app_that_dies_mid_body_never_looks_complete(via, raw, framing, version):
    headers_seen = asyncio.Event()

    async def dying(reader, writer):
        await read_head(reader)
        writer.write(b"HTTP/1.1 200 OK\r\n" + framing + b"part")
        await headers_seen.wait()

    url = URL(await via(await raw(dying)))
    async with connect(url) as (reader, writer):
        writer.write(f"GET {url.path} HTTP/1.{version.minor}\r\nHost: a\r\n\r\n".encode())
        head = await read_head(reader)
        await reader.readuntil(b"part")
        headers_seen.set()
        if b"Content-Length: 99" in head or b"chunked" in head:
            assert await reader.read() in (b"", b"\r\n")
        else:
            with pytest.raises(ConnectionResetError):
                await reader.read()


async def test_an_early_refusal_reaches_a_client_that_is_still_uploading(via, app, http):
    async def refuse(request):
        return web.Response(status=413, text="too much")

    async def endless():
        for _ in range(3000):
            yield bytes(1000)
            await asyncio.sleep(0.01)

    app.handlers["/small"] = refuse
    url = await via(app.url)
    response = await http.post(f"{url}/small", data=endless())
    assert (response.status, await response.text()) == (413, "too much")
    assert (await (await http.post(url, data=b"next")).json())["body"] == "next"


async def test_streams_past_the_limit_get_503_and_heartbeats_get_through(orchestrator):
    orch = await orchestrator(sections={"proxy": {"max_streams": 300}})
    secret = (await orch.register())["heartbeat_secret"]
    session = await orch.reserve()
    streams = await asyncio.gather(*(session.get("/events") for _ in range(300)))
    assert {stream.status for stream in streams} == {200}
    assert (await session.get("/events")).status == 503
    assert (await orch.heartbeat(secret)).status == 200
    assert await orch.metric("http_admission_rejections_total", pool="streams") == 1


@pytest.mark.parametrize("path", ["/mirror", "/early"])
async def test_a_request_right_behind_a_slow_sized_body_is_served(sidecar, app, path):
    async def early(request):
        await request.content.readexactly(4)
        return web.Response(text="abcdef")

    app.handlers |= {"/mirror": mirror, "/early": early}
    async with connect(await sidecar(app.url)) as (reader, writer):
        writer.write(f"POST {path} HTTP/1.1\r\nHost: a\r\nContent-Length: 6\r\n\r\n".encode())
        for piece in (b"ab", b"cd", b"efGET /next HTTP/1.1\r\nHost: a\r\n\r\n"):
            await asyncio.sleep(0.05)
            writer.write(piece)
        assert (await read_message(reader))[1] == b"abcdef"
        assert b'"/next"' in (await read_message(reader))[1]
