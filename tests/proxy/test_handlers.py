"""aiohttp's handlers behind the adapter, on both versions of HTTP."""

import asyncio
import gzip
import os

import aiohttp
import pytest
from aiohttp import web

from ce_gateway import hookimpl
from tests.support.wire import connect, read_message

DATA = os.urandom(700_000)


@pytest.fixture
def serve(orchestrator):
    async def serve(handler):
        class Plugin:
            @hookimpl
            def startup(self, gateway):
                for method in ("GET", "POST"):
                    gateway.orchestrator.routes.add(method, "/mine", handler)

        return (await orchestrator(Plugin())).url + "/mine"

    return serve


async def begun(request, **options):
    response = web.StreamResponse(**options)
    await response.prepare(request)
    await response.write(b"begun")
    return response


async def test_a_handler_sees_its_client_and_all_of_a_long_body(serve, http):
    async def handler(request):
        is_whole = await request.content.read() == DATA
        return web.json_response([request.remote, request.scheme, request.cookies["a"], is_whole])

    answer = await http.post(await serve(handler), data=DATA, headers={"Cookie": "a=1"})
    assert await answer.json() == ["127.0.0.1", "http", "1", True]


async def test_a_handler_may_set_several_cookies(serve, http):
    async def handler(request):
        response = web.Response(text="ok")
        response.set_cookie("a", "1")
        response.set_cookie("b", "2")
        return response

    answer = await http.get(await serve(handler))
    assert answer.headers.getall("Set-Cookie") == ["a=1; Path=/", "b=2; Path=/"]


async def test_a_file_is_served_whole_in_part_or_not_at_all(serve, http, tmp_path):
    async def handler(request):
        return web.FileResponse(tmp_path / "file")

    (tmp_path / "file").write_bytes(DATA)
    url = await serve(handler)
    whole = await http.get(url)
    assert await whole.read() == DATA
    part = await http.get(url, headers={"Range": "bytes=5-9"})
    assert (part.status, await part.read()) == (206, DATA[5:10])
    head = await http.head(url)
    assert (head.headers["Content-Length"], await head.read()) == (str(len(DATA)), b"")
    assert (await http.get(url, headers={"If-None-Match": whole.headers["ETag"]})).status == 304


@pytest.mark.parametrize("is_streamed", [False, True])
async def test_an_answer_may_be_compressed(serve, http, is_streamed):
    async def handler(request):
        response = web.StreamResponse() if is_streamed else web.Response(body=DATA)
        response.enable_compression()
        if is_streamed:
            await response.prepare(request)
            await response.write(DATA)
        return response

    answer = await http.get(await serve(handler), headers={"Accept-Encoding": "gzip"})
    assert gzip.decompress(await answer.read()) == DATA


async def test_a_handler_may_speak_websocket(serve, http):
    async def handler(request):
        socket = web.WebSocketResponse()
        await socket.prepare(request)
        await socket.send_bytes(await socket.receive_bytes())
        return socket

    async with http.ws_connect(await serve(handler), compress=15) as socket:
        await socket.send_bytes(DATA)
        assert await socket.receive_bytes() == DATA
        assert (await socket.receive()).data == 1000


async def test_a_handler_that_streams_to_a_head_request_lets_others_run(serve, http):
    written = 0

    async def handler(request):
        nonlocal written
        response = await begun(request)
        while written < 100_000:
            await response.write(b"more")
            written += 1
        return response

    assert (await http.head(await serve(handler))).status == 200
    assert written < 100_000


async def test_an_answer_that_is_shorter_than_it_said_breaks_off(serve, http):
    url = await serve(lambda request: begun(request, headers={"Content-Length": "9"}))
    with pytest.raises(aiohttp.ClientPayloadError):
        await (await http.get(url)).read()


@pytest.mark.parametrize("second", [{"text": "second"}, {"status": 204}])
async def test_a_second_answer_never_passes_for_the_rest_of_the_first(serve, http, second):
    async def handler(request):
        await begun(request, headers={"Content-Length": "30"})
        return web.Response(**second)

    url = await serve(handler)
    with pytest.raises(aiohttp.ClientPayloadError):
        await asyncio.wait_for((await http.get(url)).read(), 3)


async def test_a_body_that_fails_is_logged_and_never_looks_whole_on_http_1_0(serve, caplog):
    async def parts():
        yield b"begun"
        raise RuntimeError("no more")

    async def handler(request):
        return web.Response(body=parts())

    async with connect(await serve(handler)) as (reader, writer):
        writer.write(b"GET /mine HTTP/1.0\r\n\r\n")
        with pytest.raises(ConnectionResetError):
            await reader.read()
    assert "an answer could not be sent" in caplog.text


async def test_a_handler_that_writes_late_cannot_reach_the_next_request(serve):
    writers = []

    async def handler(request):
        writers.append(request.writer)
        return web.Response(text="ok")

    async with connect(await serve(handler)) as (reader, writer):
        for _ in range(2):
            writer.write(b"GET /mine HTTP/1.1\r\nHost: a\r\n\r\n")
            await read_message(reader)
        with pytest.raises(ConnectionResetError):
            await writers[0].write(b"late")
