"""Streams that share a client's connection: their limits, and their end."""

import asyncio
import signal

import ngh2
import pytest
from aiohttp import web

from ce_gateway.proxy.http2 import connection, link
from tests.proxy.test_hooks import plugin
from tests.proxy.test_streaming import MIB, settled
from tests.support.waiting import eventually
from tests.support.wire import connect, read_head, read_message, status

PREFACE = b"PRI * HTTP/2.0\r\n\r\nSM\r\n\r\n\0\0\0\4\0\0\0\0\0"


@pytest.fixture
def flood(app):
    """The app's /flood never ends. Returns how many bytes it has written."""
    sent = 0

    async def flood(request):
        nonlocal sent
        await (response := web.StreamResponse()).prepare(request)
        for _ in range(200):
            await response.write(bytes(MIB))
            sent += MIB
        await asyncio.Event().wait()

    async def deaf(request):
        await asyncio.Event().wait()

    app.handlers |= {"/flood": flood, "/deaf": deaf}
    return lambda: sent


async def test_stalled_streams_hold_up_no_other_and_go_on_later(sidecar, app, dial, flood):
    client = await dial(await sidecar(app.url))
    download, upload = await client.open("/flood").head(), client.open("/deaf", "POST", end=False)
    client.engine.send_data(upload.id, bytes(60 * MIB))
    client.flush()
    stalled_at = await settled(flood)
    assert stalled_at < 30 * MIB
    assert await settled(lambda: client.engine.queued_body_size(upload.id)) > 30 * MIB
    other = client.open("/", "POST", end=False)
    await other.send(b"x" * 300_000, end=True)
    assert len((await other.json())["body"]) == 300_000
    await download.readexactly(stalled_at + MIB)


async def test_a_stream_that_is_never_read_is_reset_alone(sidecar, app, dial, flood):
    client = await dial(await sidecar(app.url, write_timeout="1s"))
    quiet, stalled = await client.open("/events").head(), client.open("/flood")
    assert await stalled.closed() == ngh2.ErrorCode.CANCEL
    await eventually(lambda: app.open_requests == 1)
    assert quiet.code is None and (await client.open().head()).status == 200


async def test_answers_that_nobody_takes_share_one_budget(sidecar, app, dial):
    async def sized(request):
        return web.Response(body=bytes(int(request.query["size"])))

    def buffer(flow):
        flow.response.stream = False

    app.handlers["/"] = sized
    url = await sidecar(app.url, plugin(responseheaders=buffer), max_buffered_total="300KiB")
    client = await dial(url)
    larger = await client.open("/?size=250000").head()
    smaller = client.open("/?size=150000")
    assert await larger.closed() == ngh2.ErrorCode.CANCEL
    assert len(await smaller.read()) == 150_000


async def test_a_body_in_tiny_frames_arrives_in_order(sidecar, app, dial):
    client, text = await dial(await sidecar(app.url)), "".join(map(str, range(2000)))
    stream = client.open("/", "POST", end=False)
    for digit in text:
        await stream.send(digit.encode())
    stream.end()
    assert (await stream.json())["body"] == text


async def test_an_app_that_breaks_off_resets_its_stream(sidecar, raw, dial):
    async def dying(reader, writer):
        await read_head(reader)
        writer.write(b"HTTP/1.1 200 OK\r\nTransfer-Encoding: chunked\r\n\r\n4\r\npart\r\n")

    stream = (await dial(await sidecar(await raw(dying)))).open()
    assert await stream.closed() == ngh2.ErrorCode.INTERNAL_ERROR
    assert (stream.buffer, stream.complete) == (b"part", False)


async def test_an_upload_that_outlasts_its_answer_is_ended(sidecar, app, dial):
    stream = (await dial(await sidecar(app.url))).open("/_ce/nothing", "POST", end=False)
    assert (await stream.closed(), stream.status, stream.complete) == (0, 404, True)


async def test_streams_past_the_limit_are_refused_and_no_websocket_is_offered(start, app, dial):
    async def wait(flow):
        await asyncio.Event().wait()

    sections = {"sidecar": {"app": app.url}, "orchestrator": {"listen": "127.0.0.1:0"}}
    gateway = await start(sections, [plugin(requestheaders=wait)])
    client = await dial(gateway.urls["orchestrator"])
    *streams, last = [client.open() for _ in range(257)]
    assert await last.closed() == ngh2.ErrorCode.REFUSED_STREAM
    await eventually(lambda: gateway.proxy.streams == 256)
    assert {stream.code for stream in streams} == {None}
    assert ngh2.Setting.ENABLE_CONNECT_PROTOCOL not in client.settings
    client.transport.abort()
    await eventually(lambda: gateway.proxy.streams == 0)


@pytest.mark.parametrize(
    ("method", "path", "headers", "expected"),
    [
        ("GET", "/", [(f"x-{n}", "1") for n in range(257)], 431),
        ("GET", "/", [("a", "x" * 40_000), ("b", "x" * 40_000)], 431),
        ("post", "/", [], 400),
        ("GET", "/a#b", [], 400),
        ("GET", "/a/../b", [], 400),
        ("POST", "/", [("content-type", "a/b"), ("content-type", "c/d")], 400),
        ("PUT", "/", [("expect", "magic")], 417),
    ],
)
async def test_a_bad_head_is_refused_alone(sidecar, app, dial, method, path, headers, expected):
    client = await dial(await sidecar(app.url))
    assert (await client.open(path, method, headers).head()).status == expected
    assert (await client.open().head()).status == 200
    assert len(app.requests) == 1


async def test_a_head_far_past_the_limit_ends_the_connection(sidecar, app, dial):
    client = await dial(await sidecar(app.url))
    client.open("/", "GET", [("a", "x" * 3000)] * 100)
    await client.until(lambda: client.lost)
    assert not app.requests


async def test_rapid_resets_end_the_connection(sidecar, app, dial, monkeypatch):
    monkeypatch.setattr(connection, "MAX_RESETS", (link.MAX_RESETS[0], 0))
    client = await dial(await sidecar(app.url))
    for batch in range(11):
        assert (await client.open().head()).status == 200, batch
        for _ in range(100):
            client.open("/events").close()
    await client.until(lambda: client.lost)
    assert client.goaways[-1][1] == ngh2.ErrorCode.ENHANCE_YOUR_CALM
    await eventually(lambda: app.open_requests == 0)


async def test_cookies_are_joined_and_the_authority_is_the_host(sidecar, app, dial):
    headers = [("Host", "gw.example"), ("cookie", "a=1"), ("cookie", "b=2")]
    await (await dial(await sidecar(app.url))).open("/", "GET", headers).head()
    seen = app.requests[0].headers
    assert (seen.getall("Cookie"), seen["X-Forwarded-Host"]) == (["a=1; b=2"], "gw.example")


async def test_expect_is_answered(sidecar, app, dial):
    client = await dial(await sidecar(app.url))
    stream = client.open("/", "PUT", {"expect": "100-continue"}, end=False)
    await client.until(lambda: stream.interim)
    await stream.send(b"data", end=True)
    assert (stream.interim[0][":status"], (await stream.json())["body"]) == ("100", "data")


async def test_the_version_is_told_from_first_bytes_that_come_one_by_one(sidecar, app):
    async def trickle(writer, data):
        for piece in (data[:1], data[1:2], data[2:3], data[3:]):
            writer.write(piece)
            await asyncio.sleep(0.02)

    url = await sidecar(app.url)
    async with connect(url) as (reader, writer):
        await trickle(writer, PREFACE)
        assert (await reader.readexactly(9))[3] == 4  # SETTINGS
    async with connect(url) as (reader, writer):
        await trickle(writer, b"PROPFIND / HTTP/1.1\r\nHost: a\r\n\r\n")
        assert status((await read_message(reader))[0]) == 200


async def test_a_control_route_streams_its_answer(start, app, dial, http):
    gateway = await start({"sidecar": {"app": app.url}, "orchestrator": {"listen": "127.0.0.1:0"}})
    token = (gateway.config.core.data_dir / "admin.token").read_text().strip()
    client = await dial(gateway.urls["admin"])
    feed = await client.open(
        "/api/flows/stream", "GET", {"authorization": f"Bearer {token}"}
    ).head()
    await http.get(gateway.urls["orchestrator"] + "/seen")
    assert (await feed.readuntil(b"/seen")).endswith(b"/seen")
    assert "x-request-id" in feed.headers


async def test_an_idle_connection_makes_room_and_a_busy_one_does_not(start, app, dial):
    gateway = await start({"sidecar": {"app": app.url}, "orchestrator": {"listen": "127.0.0.1:0"}})
    idle, busy = [await dial(gateway.urls["orchestrator"]) for _ in range(2)]
    await idle.open().read()
    stream = await busy.open("/events").head()
    gateway.proxy.descriptors = -100
    await idle.until(lambda: idle.lost)
    assert idle.goaways and (busy.lost, stream.code) == (False, None)


async def test_sigterm_sends_goaway_and_lets_a_slow_reader_finish(spawn, app, dial):
    async def late(request):
        await release.wait()
        return web.Response(body=bytes(200_000))

    release, app.handlers["/late"] = asyncio.Event(), late
    process = await spawn({}, "--app", app.url, "--listen", "127.0.0.1:0")
    client = await dial(process.urls["orchestrator"])
    stream = client.open("/late")
    await eventually(lambda: app.open_requests)
    process.process.send_signal(signal.SIGTERM)
    await client.until(lambda: client.goaways)
    release.set()
    # By the second GOAWAY the app is done, and most of its answer still waits for the window.
    await client.until(lambda: len(client.goaways) == 2)
    assert client.goaways == [(2**31 - 1, 0), (stream.id, 0)]
    assert len(await stream.read()) == 200_000
    assert await process.process.wait() == 0
