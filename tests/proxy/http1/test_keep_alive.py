"""Where one request on a connection ends, and the next begins."""

import asyncio
from contextlib import suppress

import pytest
from aiohttp import web

from ce_gateway import hookimpl
from tests.support.waiting import eventually
from tests.support.wire import connect, read_head, read_message, status

HOST = b" HTTP/1.1\r\nHost: a\r\n"
GET = b"GET /first" + HOST + b"\r\n"
SMUGGLED = b"GET /smuggled" + HOST + b"\r\n"
H2C = b"Connection: Upgrade, HTTP2-Settings\r\nUpgrade: h2c\r\nHTTP2-Settings: AA\r\n"
WEBSOCKET = b"Connection: Upgrade\r\nUpgrade: websocket\r\n"


def seen(app):
    return [f"{request.method} {request.path}" for request in app.requests]


async def rest_of(reader):
    return await asyncio.wait_for(reader.read(), 3)


async def test_the_rest_of_a_pipelined_head_is_never_taken_for_a_request(sidecar, app):
    async with connect(await sidecar(app.url)) as (reader, writer):
        writer.write(GET + b"GET /second HTTP/1.1\r\nX-Note: ")
        await read_message(reader)
        writer.write(b"PURGE /smuggled" + HOST + b"\r\n")
        assert status((await read_message(reader))[0]) == 400
    assert seen(app) == ["GET /first"]


async def test_a_pipelined_request_may_be_split_inside_its_method(sidecar, app):
    async with connect(await sidecar(app.url)) as (reader, writer):
        writer.write(GET + b"PO")
        await read_message(reader)
        writer.write(b"ST /second" + HOST + b"\r\n")
        await read_message(reader)
    assert seen(app) == ["GET /first", "POST /second"]


async def test_an_unusual_method_may_follow_a_body_whose_last_chunk_came_alone(sidecar, raw):
    lines = []

    async def answer(reader, writer):
        while line := await reader.readline():
            lines.append(line)
            if line == b"0\r\n" or line.startswith(b"CUSTOM"):
                writer.write(b"HTTP/1.1 204 No Content\r\n\r\n")

    async with connect(await sidecar(await raw(answer))) as (reader, writer):
        writer.write(b"POST /" + HOST + b"Transfer-Encoding: chunked\r\n\r\n1\r\na\r\n")
        await eventually(lambda: b"a\r\n" in lines)
        writer.write(b"0\r\n\r\n")
        await read_head(reader)
        writer.write(b"CUSTOM /" + HOST + b"\r\n")
        assert status(await read_head(reader)) == 204


async def test_a_body_behind_an_offer_of_h2c_is_never_taken_for_a_request(sidecar, app):
    post = b"POST /second" + HOST + b"Content-Length: %d\r\n\r\n" % len(SMUGGLED)
    async with connect(await sidecar(app.url)) as (reader, writer):
        writer.write(b"GET /first" + HOST + H2C + b"\r\n" + post)
        assert b"Connection: close" in (await read_message(reader))[0]
        assert await rest_of(reader) == b""
    assert seen(app) == ["GET /first"]


async def test_a_client_that_always_offers_h2c_keeps_its_connection(sidecar, app):
    async def echo(request):
        return web.Response(body=await request.read())

    app.handlers["/post"] = echo
    post = b"POST /post" + HOST + H2C + b"Content-Length: 4\r\n\r\n"
    async with connect(await sidecar(app.url)) as (reader, writer):
        writer.write(b"GET /first" + HOST + H2C + b"\r\n")
        await read_message(reader)
        writer.write(post + b"ab")
        await asyncio.sleep(0.05)
        writer.write(b"cd" + post + b"efgh")
        async with asyncio.timeout(3):
            assert [(await read_message(reader))[1] for _ in range(2)] == [b"abcd", b"efgh"]


async def test_a_refused_websocket_whose_body_comes_late_ends_its_connection(sidecar, app):
    async with connect(await sidecar(app.url)) as (reader, writer):
        writer.write(b"POST /first" + HOST + WEBSOCKET + b"Content-Length: 1\r\n\r\n")
        await asyncio.sleep(0.05)
        writer.write(b"a")
        assert b"Connection: close" in (await read_message(reader))[0]
        assert await rest_of(reader) == b""


async def test_a_websocket_whose_handshake_a_plugin_spoils_ends_its_connection(sidecar, raw):
    class Spoiler:
        @hookimpl
        def responseheaders(self, flow):
            flow.response.headers["X"] = "a\r\nb"

    async def accept(reader, writer):
        await read_head(reader)
        writer.write(b"HTTP/1.1 101 Switching Protocols\r\n" + WEBSOCKET + b"\r\n")
        await reader.read()

    async with connect(await sidecar(await raw(accept), Spoiler())) as (reader, writer):
        writer.write(b"GET /" + HOST + WEBSOCKET + b"\r\n")
        assert status((await read_message(reader))[0]) == 500
        assert await rest_of(reader) == b""


@pytest.mark.parametrize("before", [GET, b"PURGE /first" + HOST + b"\r\n"])
@pytest.mark.parametrize("target", [b"/tunnel", b"a:1"])
async def test_connect_reaches_no_app_and_ends_its_connection_at_once(sidecar, app, before, target):
    async with connect(await sidecar(app.url)) as (reader, writer):
        writer.write(before + b"CONNECT " + target + HOST + b"Content-Length: 1\r\n\r\na")
        assert b"HTTP/1.1 400 " in await rest_of(reader)
    assert not any(request.method == "CONNECT" for request in app.requests)


async def test_a_client_that_pipelines_is_read_no_faster_than_it_is_served(sidecar, app):
    async def discard(reader):
        while await reader.read(1 << 16):
            pass

    flood = GET * ((48 << 20) // len(GET))
    async with connect(await sidecar(app.url)) as (reader, writer):
        # The parser miscounts its queue by one after a body that came behind its head.
        writer.write(b"POST /first" + HOST + b"Content-Length: 1\r\n\r\n")
        await asyncio.sleep(0.05)
        writer.write(b"a")
        await read_message(reader)
        writer.write(flood)
        reading = asyncio.create_task(discard(reader))
        await eventually(lambda: len(app.requests) > 200)
        unsent = writer.transport.get_write_buffer_size()
        await eventually(lambda: len(app.requests) > 1500)
        assert unsent - writer.transport.get_write_buffer_size() < 4 << 20
        reading.cancel()


@pytest.mark.parametrize(("server", "connections"), [(b"llama.cpp", 2), (b"uvicorn", 1)])
async def test_a_connection_on_which_llama_cpp_has_streamed_is_not_used_again(
    sidecar, raw, http, server, connections
):
    served = set()

    async def stream(reader, writer):
        with suppress(asyncio.IncompleteReadError, ConnectionError):
            while await reader.readuntil(b"\r\n\r\n"):
                served.add(writer)
                writer.write(b"HTTP/1.1 200 OK\r\nServer: %s\r\n" % server)
                writer.write(b"Transfer-Encoding: chunked\r\n\r\n1\r\na\r\n0\r\n\r\n")

    url = await sidecar(await raw(stream))
    for _ in range(2):
        assert await (await http.post(url)).read() == b"a"
    assert len(served) == connections
