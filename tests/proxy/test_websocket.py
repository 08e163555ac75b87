import asyncio
import random

import aiohttp
import pytest
from aiohttp import web
from wsproto.frame_protocol import ParseFailed
from yarl import URL

from ce_gateway import WebSocketMessage, hookimpl
from ce_gateway.proxy.websocket.frames import Direction
from tests.support.waiting import eventually
from tests.support.wire import connect, read_head


class Observer:
    @hookimpl
    def websocket_message(self):
        pass


@pytest.fixture(params=[(), (Observer(),)], ids=["bytes", "messages"])
def plugins(request):
    return request.param


@pytest.fixture
def closes(app):
    closes = []

    async def chat(request):
        if "refuse" in request.query:
            return web.Response(status=403, text="members only", headers={"X-Why": "rules"})
        socket = web.WebSocketResponse(protocols=["v2"], max_msg_size=0)
        await socket.prepare(request)
        while (message := await socket.receive()).type is aiohttp.WSMsgType.BINARY:
            await socket.send_bytes(message.data)
        if message.type is aiohttp.WSMsgType.TEXT:
            await socket.close(code=4001, message=b"app says bye")
        closes.append(message.data)
        return socket

    app.handlers["/chat"] = chat
    return closes


async def test_the_app_decides_the_handshake_and_the_close(via, app, http, plugins, closes):
    url = await via(app.url, *plugins)
    with pytest.raises(aiohttp.WSServerHandshakeError) as refusal:
        await http.ws_connect(f"{url}/chat?refuse")
    assert (refusal.value.status, refusal.value.headers["X-Why"]) == (403, "rules")

    options = {"protocols": ["v1", "v2"], "compress": 15, "max_msg_size": 0}
    socket = await http.ws_connect(f"{url}/chat", **options)
    assert socket.protocol == "v2"
    for size in (0, 125, 126, 70_000, 3_000_000):
        data = random.Random(size).randbytes(size)
        await socket.send_bytes(data)
        assert await socket.receive_bytes() == data
    await socket.send_str("quit")
    closing = await socket.receive()
    assert (closing.data, closing.extra) == (4001, "app says bye")

    await (await http.ws_connect(f"{url}/chat")).close(code=4002)
    await eventually(lambda: 4002 in closes and app.open_requests == 0)


async def test_bytes_right_behind_either_handshake_are_kept(via, raw, plugins):
    async def eager(reader, writer):
        await read_head(reader)
        writer.write(
            b"HTTP/1.1 101 x\r\nConnection: upgrade\r\nUpgrade: websocket\r\n\r\n\x81\x02hi"
        )
        (early,) = Direction(True, 99).feed(await reader.readexactly(11))
        writer.write(b"\x81\x05" + early.content)

    url = URL(await via(await raw(eager), *plugins))
    async with connect(url) as (reader, writer):
        head = f"GET {url.path} HTTP/1.1\r\nHost: a\r\n"
        head += "Connection: upgrade\r\nUpgrade: WebSocket\r\n\r\n"
        writer.write(head.encode() + b"\x81\x85\0\0\0\0early")
        await read_head(reader)
        assert await reader.read() == b"\x81\x02hi\x81\x05early"


async def test_a_client_that_vanishes_closes_the_apps_side(via, app, http, plugins):
    socket = await http.ws_connect(f"{await via(app.url, *plugins)}/ws")
    socket._response.close()
    await eventually(lambda: app.open_requests == 0)


async def test_a_client_that_stops_reading_stops_the_app(sidecar, app, http, plugins):
    sent = []

    async def flood(request):
        socket = web.WebSocketResponse()
        await socket.prepare(request)
        for _ in range(300):
            sent.append(await socket.send_bytes(bytes(1 << 20)))
        return socket

    app.handlers["/flood"] = flood
    socket = await http.ws_connect(f"{await sidecar(app.url, *plugins)}/flood")
    await asyncio.sleep(1)
    assert len(sent) < 100
    for _ in range(len(sent) + 5):
        assert len(await socket.receive_bytes()) == 1 << 20


async def test_a_plugin_edits_and_drops_messages_and_its_failure_closes(sidecar, app, http):
    class Editor:
        @hookimpl
        async def websocket_message(self, message):
            if message.content == b"secret":
                message.drop()
            message.content += b">" if message.from_client else b"<"
            assert b"boom" not in message.content

    url = await sidecar(app.url, Editor(), max_buffered_body=1000)
    socket = await http.ws_connect(f"{url}/ws")
    for text in ("secret", "hello"):
        await socket.send_str(text)
    assert await socket.receive_str() == "HELLO><"
    await socket.send_str("boom")
    assert (await socket.receive()).data == 1011
    socket = await http.ws_connect(f"{url}/ws")
    await socket.send_str("x" * 1001)
    assert (await socket.receive()).data == 1009


def test_fragments_are_reassembled_around_control_frames_wherever_the_bytes_are_cut():
    stream = b"\x01\x02ab\x89\x01p\x00\x00\x80\x7e\x00\x80" + b"c" * 128
    reader = Direction(from_client=False, limit=1000)
    found = [message for byte in stream for message in reader.feed(bytes([byte]))]
    assert found == [b"\x89\x01p", WebSocketMessage(b"ab" + b"c" * 128, False, True)]


@pytest.mark.parametrize(
    "data", [b"\x80\x00", b"\x01\x00\x01\x00", b"\xc1\x00", b"\x83\x00", b"\x09\x00"]
)
def test_a_frame_that_breaks_the_protocol_is_refused(data):
    with pytest.raises(ParseFailed):
        list(Direction(from_client=False, limit=1000).feed(data))
