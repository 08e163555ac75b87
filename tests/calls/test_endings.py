"""Endings that a client, or a frozen app, could turn to its advantage."""

import asyncio
import base64
import socket

import pytest
from aiohttp import web
from yarl import URL

from ce_gateway import hookimpl
from tests.calls.test_charging import only_charge
from tests.payments.test_billing import FIXED, LIVE
from tests.support.books import paying
from tests.support.waiting import eventually


async def leave(orch, app, path):
    call = asyncio.ensure_future(orch.call(path, headers=paying(1000)))
    await eventually(lambda: app.open_requests)
    call.cancel()


async def send_head(orch, line, *headers, receive_buffer=0):
    sock = socket.socket()
    if receive_buffer:
        sock.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, receive_buffer)
    sock.connect((URL(orch.url).host, URL(orch.url).port))
    reader, writer = await asyncio.open_connection(sock=sock)
    method, path = line.split()
    lines = f"{method} /apps/r1/app{path} HTTP/1.1", "Host: a", f"Pay: {paying(100)['Pay']}"
    writer.write("\r\n".join([*lines, *headers, "", ""]).encode())
    return reader, writer


@pytest.mark.parametrize("price", [FIXED, LIVE])
async def test_a_client_that_gives_up_on_a_frozen_app_pays_nothing(paid, app, price):
    orch = await paid(price, "single-shot")
    await leave(orch, app, "/silent")
    assert await only_charge(orch) == ("client_left", 0)
    await eventually(lambda: not app.open_requests)


@pytest.mark.parametrize(
    ("status", "expected"), [(200, ("client_left", 100)), (500, ("app_error", 0))]
)
async def test_a_job_that_starts_just_after_its_client_left_is_not_free(
    paid, app, status, expected
):
    async def starts_a_job(request):
        await asyncio.sleep(0.4)
        return web.json_response({"job": 1}, status=status)

    orch, app.handlers["/job"] = await paid(FIXED, "single-shot"), starts_a_job
    await leave(orch, app, "/job")
    assert await only_charge(orch) == expected


async def test_a_seller_can_charge_every_abandoned_call(orchestrator, rail, app):
    orch = await orchestrator(rail, sections={"pricing": {"charge_abandoned": True}})
    await orch.register(price_info=FIXED, mode="single-shot")
    await leave(orch, app, "/silent")
    assert await only_charge(orch) == ("client_left", 100)


@pytest.mark.parametrize(
    ("framing", "most"),
    [
        ("Content-Length: 300000", b"0123456789"),
        ("Transfer-Encoding: chunked", b"a\r\n0123456789\r\n"),
    ],
)
async def test_holding_back_the_last_byte_of_an_upload_does_not_make_its_results_free(
    paid, app, framing, most
):
    async def answers_as_it_reads(request):
        await (response := web.StreamResponse()).prepare(request)
        await response.write(b"result of " + await request.content.readexactly(10))
        await asyncio.sleep(0.8)
        request.transport.abort()
        return response

    orch, app.handlers["/duplex"] = await paid(FIXED, "single-shot"), answers_as_it_reads
    reader, writer = await send_head(orch, "POST /duplex", framing)
    writer.write(most)
    await reader.readuntil(b"result of 0123456789")
    assert await only_charge(orch) == ("client_stalled", 100)
    writer.close()


@pytest.mark.parametrize("headers", [{}, {"Content-Length": str(1 << 30)}])
async def test_reading_nothing_until_the_app_gives_up_does_not_make_a_download_free(
    paid, app, headers
):
    async def has_a_send_timeout(request):
        await (response := web.StreamResponse(headers=headers)).prepare(request)
        try:
            while True:
                await asyncio.wait_for(response.write(bytes(1 << 16)), 1)
        except TimeoutError:
            request.transport.abort()
            gave_up.set()
        return response

    orch, app.handlers["/large"] = await paid(FIXED, "single-shot"), has_a_send_timeout
    gave_up = asyncio.Event()
    reader, writer = await send_head(orch, "GET /large", receive_buffer=1 << 16)
    await gave_up.wait()
    assert len(await reader.read()) > 100_000
    assert await only_charge(orch) == ("client_stalled", 100)
    writer.close()


def frame(payload, flags=0):
    return bytes([flags]) + len(payload).to_bytes(4) + payload


@pytest.mark.parametrize("as_text", [False, True])
@pytest.mark.parametrize(
    ("messages", "status", "expected"),
    [(1, 0, ("served", 100)), (0, 13, ("app_error", 0)), (2, 13, ("app_error", 0))],
)
async def test_grpc_web_is_charged_by_the_status_in_its_last_frame(
    paid, app, as_text, messages, status, expected
):
    # A message may look like trailers.
    frames = [frame(frame(b"grpc-status: 13\r\n", 0x80))] * messages
    frames.append(frame(b"Grpc-Status:%d\r\ngrpc-message: x\r\n" % status, 0x80))
    body = b"".join(map(base64.b64encode, frames) if as_text else frames)

    async def service(request):
        kind = f"application/grpc-web{'-text' * as_text}+proto"
        await (response := web.StreamResponse(headers={"Content-Type": kind})).prepare(request)
        for start in range(0, len(body), 7):
            await response.write(body[start : start + 7])
            await asyncio.sleep(0.001)
        return response

    orch, app.handlers["/rpc"] = await paid(FIXED, "single-shot"), service
    answer = await orch.call("/rpc", method="POST", data=frame(b"hi"), headers=paying(100))
    assert await answer.read() == body
    assert await only_charge(orch) == expected


async def test_a_slow_commit_is_not_the_buyers_to_pay_for(paid, monkeypatch):
    orch, now = await paid(LIVE, "single-shot"), 1
    store, transact = orch.gateway.store, orch.gateway.store.transact
    orch.gateway.clock.now = lambda: now

    async def after_a_failover(change):
        nonlocal now
        result = await transact(change)
        now += 1500 * ("_opening" in change.__qualname__)
        return result

    monkeypatch.setattr(store, "transact", after_a_failover)
    await (await orch.call(headers=paying(1000))).read()
    assert (now, await only_charge(orch)) == (1501, ("served", 100))


async def test_the_entry_the_hooks_and_the_metrics_have_one_figure(paid):
    class Observer:
        @hookimpl
        def response(self, flow):
            seen.append((flow.rail, flow.payer, flow.charge_usd, flow.entry.amount))

        @hookimpl
        def charged(self, entry):
            seen.append((entry.rail, entry.payer, entry.usd, entry.amount))

    orch, seen = await paid(FIXED, "single-shot", Observer()), []
    await (await orch.call(headers=paying(100))).read()
    assert await orch.metric("revenue_usd_total") == 1
    assert (await only_charge(orch), seen) == (
        ("served", 100),
        [("test", "alice", 10**18, 100)] * 2,
    )
