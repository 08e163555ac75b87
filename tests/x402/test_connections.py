"""Whether a settlement may have reached the facilitator, and that it does so only once."""

import asyncio
import logging
import re
import socket

import pytest
from aiohttp import web

from ce_gateway.proxy import destinations
from ce_gateway.proxy.http1.app_side import MAX_IDLE_SECONDS
from ce_gateway_x402.facilitators import remote
from tests.support.admin import Operator
from tests.support.apps import raw_app
from tests.support.waiting import eventually
from tests.x402.parties import hanging_up, refusal

APPROVAL = b'{"isValid":true,"kinds":[]}'


async def read_request(reader):
    head = await reader.readuntil(b"\r\n\r\n")
    if length := re.search(rb"Content-Length: (\d+)", head):
        await reader.readexactly(int(length[1]))
    return head


async def approve_and_close(reader, writer):
    await read_request(reader)
    writer.write(b"HTTP/1.1 200 OK\r\nConnection: close\r\n\r\n" + APPROVAL)
    writer.close()


@pytest.mark.parametrize("fault", ["refused", "timed out"])
async def test_a_settlement_that_cannot_connect_is_not_unknown(
    seller, app, payer, http, stack, monkeypatch, caplog, fault
):
    async def answers_once_the_facilitator_is_gone(request):
        server.close()
        if fault == "timed out":
            # A listener whose queue is full ignores further connections.
            stack.enter_context(socket.create_server(address, backlog=0))
            stack.enter_context(socket.create_connection(address, timeout=1))
        return web.Response()

    monkeypatch.setattr(destinations, "CONNECT_TIMEOUT", 1)
    server = await asyncio.start_server(approve_and_close, "127.0.0.1", 0)
    stack.callback(server.close)
    address = server.sockets[0].getsockname()
    gateway = await seller(facilitator_url=f"http://127.0.0.1:{address[1]}")
    app.handlers["/"], headers = answers_once_the_facilitator_is_gone, payer.headers()

    assert refusal(await http.get(gateway.url, headers=headers)) == (503, "facilitator_down")
    assert len(app.requests) == 1
    assert "unavailable: cannot connect" in caplog.text
    assert ("no answer in time" in caplog.text) == (fault == "timed out")
    assert (await Operator.of(gateway, http).get("x402/unknown"))["unknown"] == []
    assert await gateway.store.scan("collection") == {}


async def redirecting(request):
    raise web.HTTPTemporaryRedirect(request.path)


async def breaking_off(request):
    response = web.StreamResponse(headers={"Content-Length": "100"})
    await response.prepare(request)
    await response.write(b'{"success":false}')
    request.transport.close()
    return response


async def too_long(request):
    return web.Response(body=b'{"success":false}' + b" " * remote.MAX_ANSWER)


async def stalling(request):
    await web.StreamResponse().prepare(request)
    await asyncio.Event().wait()


@pytest.mark.parametrize("fault", [hanging_up, redirecting, breaking_off, too_long, stalling])
async def test_a_settlement_that_may_have_arrived_is_unknown_and_is_not_sent_again(
    seller, facilitator, payer, http, monkeypatch, fault
):
    monkeypatch.setattr(remote, "VERIFY_SECONDS", 1)
    monkeypatch.setattr(remote, "SETTLE_SECONDS", 1.5)
    facilitator.settle, gateway = fault, await seller()
    response = await http.get(gateway.url, headers=payer.headers())
    assert refusal(response) == (503, "collection_unknown")
    assert len(facilitator.asked["settle"]) == 1
    assert len((await Operator.of(gateway, http).get("x402/unknown"))["unknown"]) == 1


@pytest.mark.parametrize("pause", ["none", "long", "the facilitator closes"])
async def test_a_connection_is_reused_only_while_it_is_fresh_and_open(
    seller, facilitator, app, payer, http, pause
):
    connections = []

    def watched(handler):
        def watch(request):
            connections.append(request.transport)
            return handler(request)

        return watch

    async def works(request):
        if pause == "long":
            await asyncio.sleep(MAX_IDLE_SECONDS + 0.1)
        elif pause == "the facilitator closes":
            connections[0].close()
        return web.Response()

    facilitator.verify, facilitator.settle = map(watched, (facilitator.verify, facilitator.settle))
    app.handlers["/"], gateway = works, await seller()
    # The check of /supported leaves a connection, which a second one would take turns with.
    await eventually(lambda: facilitator.has_listed)
    await asyncio.sleep(0.1)
    assert (await http.get(gateway.url, headers=payer.headers())).status == 200
    verified_on, settled_on = connections
    assert (verified_on is settled_on) == (pause == "none")


async def test_the_facilitator_gets_no_cookie_and_is_asked_not_to_compress(
    seller, facilitator, payer, http
):
    async def sets_a_cookie(request):
        return web.json_response({"isValid": True}, headers={"Set-Cookie": "a=b"})

    facilitator.verify = sets_a_cookie
    assert (await http.get((await seller()).url, headers=payer.headers())).status == 200
    assert "Cookie" not in facilitator.headers
    assert facilitator.headers["Accept-Encoding"] == "identity"
    assert facilitator.headers["Content-Type"] == "application/json"


@pytest.mark.parametrize(
    "before", [b"", b"HTTP/1.1 200 OK\r\nTransfer-Encoding: chunked\r\n\r\n"], ids=["head", "body"]
)
async def test_credentials_stay_out_of_the_log_when_an_answer_is_not_http(
    seller, payer, http, stack, tmp_path, caplog, monkeypatch, before
):
    async def echoes_the_key(reader, writer):
        key = re.search(rb"X-Key: .*\n", await read_request(reader))[0]
        writer.write(before)
        await asyncio.sleep(0.05)
        writer.write(key)

    caplog.set_level(logging.DEBUG)
    monkeypatch.setattr(remote, "VERIFY_SECONDS", 1)
    (file := tmp_path / "headers").write_text("X-Key: hunter2")
    url = await stack.enter_async_context(raw_app(echoes_the_key))
    gateway = await seller(facilitator_url=f"{url}/hunter2", facilitator_headers_file=str(file))
    response = await http.get(gateway.url, headers=payer.headers())
    assert refusal(response) == (503, "facilitator_down")
    assert "the facilitator is unavailable" in caplog.text
    assert "hunter2" not in caplog.text + await response.text()
