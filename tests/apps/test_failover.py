"""Calls that move to another runner, and runners that go down and come back."""

import asyncio

import aiohttp
import pytest
from aiohttp import web

from ce_gateway import hookimpl
from ce_gateway.payments import Meter, Rates
from tests.apps.conftest import connect
from tests.apps.test_choice import TAKES_HEARTBEATS
from tests.payments.test_billing import FIXED, LIVE
from tests.support.apps import raw_app
from tests.support.books import Rail, charges, paying, settled_books
from tests.support.orchestrator import BOOTSTRAP
from tests.support.valkey import store_sections  # noqa: F401
from tests.support.waiting import eventually

on_one_store = pytest.mark.parametrize("store_sections", ["local"], indirect=True)


async def hangs_up(request):
    request.transport.abort()
    return web.Response()


async def hangs_up_after_its_head(request):
    await (response := web.StreamResponse()).prepare(request)
    await asyncio.sleep(0.05)
    request.transport.abort()
    return response


def answers(status):
    async def answer(request):
        return web.Response(status=status, text="the app's own")

    return answer


async def chunks():
    yield b"first "
    await asyncio.sleep(0.02)
    yield b"second"


@pytest.mark.parametrize("body", [b"small", bytes(2 << 20), chunks], ids=["small", "large", "live"])
async def test_any_call_moves_from_a_dead_runner_and_is_charged_once(front, boxes, body):
    dead, twin = await boxes("ab")
    chat = await front([dead.listed(), twin.listed()], Rail(), **FIXED)
    await dead.kill()
    data, whole = (body(), b"first second") if callable(body) else (body, body)
    assert (await chat.send(method="POST", data=data, headers=paying(100))).said == "b"
    assert twin.seen == [("/", whole)]
    await settled_books(chat)
    assert [(e["runner"], e["amount"]) for e in await charges(chat.gateway.store)] == [("b", "100")]
    (flow,) = await chat.operator.flows()
    assert (flow["tries"], flow["failovers"]) == (2, [{"runner": "a", "reason": "unreachable"}])
    assert await chat.metric("app_failovers_total", runner_id="a", reason="unreachable") == 1
    assert await chat.gateway.store.scan("slots") == {}


@on_one_store
@pytest.mark.parametrize("fault", [hangs_up, answers(429), answers(502), answers(503)])
@pytest.mark.parametrize(
    ("method", "repeatable", "moves"),
    [("GET", False, True), ("POST", False, False), ("DELETE", False, False), ("POST", True, True)],
)
async def test_a_request_that_was_sent_moves_only_if_it_may_run_twice(
    front, boxes, fault, method, repeatable, moves
):
    failing, twin = await boxes("ab")
    chat, failing.handler = (
        await front([failing.listed(), twin.listed()], repeatable=repeatable),
        fault,
    )
    body = bytes(1 << 20) if method == "POST" else b""
    answer = await chat.send(method=method, data=body or None)
    assert (answer.status == 200, twin.seen) == (moves, [("/", body)] * moves)


@on_one_store
@pytest.mark.parametrize("status", [400, 404, 500, 504])
async def test_any_other_status_is_the_answer(front, boxes, status):
    first, twin = await boxes("ab")
    chat, first.handler = await front([first.listed(), twin.listed()]), answers(status)
    assert ((await chat.send()).status, twin.seen) == (status, [])


async def test_a_head_with_no_body_yet_has_not_begun_an_answer(front, boxes):
    failing, twin = await boxes("ab")
    chat = await front([failing.listed(), twin.listed()], Rail(), repeatable=True, **FIXED)
    failing.handler = hangs_up_after_its_head
    assert (await chat.send(method="POST", data=b"x", headers=paying(100))).said == "b"
    assert (await settled_books(chat))["test", "alice"].charged == 100


@on_one_store
async def test_an_answer_that_has_begun_does_not_move(front, boxes):
    async def breaks_off(request):
        await (response := web.StreamResponse()).prepare(request)
        await response.write(b"half")
        await asyncio.sleep(0.05)
        return await hangs_up(request)

    failing, twin = await boxes("ab")
    chat, failing.handler = await front([failing.listed(), twin.listed()]), breaks_off
    with pytest.raises(aiohttp.ClientPayloadError):
        await chat.send()
    assert twin.seen == []


@on_one_store
async def test_one_buyers_request_reaches_three_runners_at_most_and_takes_none_out(front, boxes):
    async def fails_on_poison(request):
        return await hangs_up(request) if request.path == "/poison" else web.Response(text="well")

    fleet = await boxes("abcde")
    chat = await front([box.listed() for box in fleet], repeatable=True)
    for box in fleet:
        box.handler = fails_on_poison
    assert (await chat.send("/poison", method="POST")).status == 502
    assert [len(box.seen) for box in fleet] == [1, 1, 1, 0, 0]
    runners = chat.gateway.orchestrator.fleet.runners.values()
    await eventually(lambda: not any(each.is_suspect for each in runners))
    assert await chat.metric("app_runners_up") == 5


@on_one_store
async def test_the_last_runners_own_refusal_reaches_the_client(front, boxes):
    fleet = await boxes("ab")
    chat = await front([box.listed() for box in fleet])
    for box in fleet:
        box.handler = answers(503)
    assert ((answer := await chat.send()).status, answer.said) == (503, "the app's own")
    assert [len(box.seen) for box in fleet] == [1, 1]


async def test_a_call_that_moves_may_wait_and_pays_by_the_hour_for_neither(front, boxes):
    dying, twin = await boxes("ab")
    chat = await front([dying.listed(), twin.listed()], Rail(), **LIVE)
    moved = chat.send("/hold", headers=paying(100_000))
    await eventually(lambda: dying.held)
    other = chat.send("/hold", headers=paying(100_000, "bob"))
    await eventually(lambda: twin.held)
    await dying.kill()
    await eventually(lambda: chat.waiting)
    chat.gateway.clock.advance(20)
    twin.let_go()
    await other
    await eventually(lambda: twin.held)
    twin.let_go()
    assert (await moved).said == "b"
    await settled_books(chat)
    seconds = {
        each["payer"]: each["usage"]["seconds"] for each in await charges(chat.gateway.store)
    }
    assert seconds["alice"] < 5 < 20 < seconds["bob"]


async def test_one_who_leaves_between_runners_pays_nothing(front, boxes):
    dying, twin = await boxes("ab")
    chat = await front([dying.listed(), twin.listed()], Rail(), **FIXED)
    moved = chat.send("/hold", headers=paying(100))
    await eventually(lambda: dying.held)
    other = chat.send("/hold", headers=paying(100, "bob"))
    await eventually(lambda: twin.held)
    await dying.kill()
    await eventually(lambda: chat.waiting)
    moved.cancel()
    await eventually(lambda: not chat.waiting)
    twin.let_go()
    await other
    books = await settled_books(chat)
    assert (books["test", "alice"].available, len(twin.seen)) == (100, 1)
    assert await chat.gateway.store.scan("slots") == {}


@on_one_store
async def test_an_upload_that_is_sent_twice_is_counted_once(front, boxes):
    class ByTheByte(Meter):
        def read_upload(self, chunk):
            self.counts["read"] += len(chunk)

        def count_bytes(self, received, sent):
            self.counts["received"] = received

    class Metered:
        @hookimpl
        def meter_usage(self):
            return ByTheByte(Rates({"read": "0.01"}), {"read": 100, "received": 100})

    failing, twin = await boxes("ab")
    chat = await front([failing.listed(), twin.listed()], Rail(), Metered(), repeatable=True)
    failing.handler = answers(503)
    await chat.send(method="POST", data=b"12345", headers=paying(100))
    (entry,) = await eventually(lambda: charges(chat.gateway.store))
    assert entry["usage"] == {"read": 5, "received": 5}


@on_one_store
async def test_a_websocket_and_a_preflight_pass_a_dead_runner(front, boxes, app, http):
    (dead,) = await boxes("a")
    chat = await front([dead.listed(), {"url": app.url}])
    await dead.kill()
    async with http.ws_connect(f"{chat.url}/ws") as socket:
        await socket.send_str("hi")
        assert await socket.receive_str() == "HI"
    asks = {"Origin": "https://page.test", "Access-Control-Request-Method": "PUT"}
    assert (await chat.send(method="OPTIONS", headers=asks)).status == 200


@on_one_store
async def test_a_dead_runner_is_named_with_no_traffic_and_cleared_when_it_is_back(front, boxes):
    (box,) = await boxes("a")
    chat = await front([box.listed()], orchestrator={"heartbeat_interval": "100ms"})
    admin = chat.gateway.urls["admin"]
    await box.kill()
    assert (await chat.becomes("a", "down"))["reason"] == "the app cannot be reached"
    assert await chat.metric("runner_hindered", runner_id="a", state="down") == 1
    assert (ready := await chat.http.get(f"{admin}/readyz")).status == 503
    assert (await ready.json())["failing"]["app chat"] == "a: the app cannot be reached"
    assert "app chat" in (await chat.operator.get("traffic"))["faults"]
    assert (await chat.send()).refusal == "runner_down"
    await box.start()
    await chat.becomes("a", "ready")
    assert await chat.metric("runner_hindered", runner_id="a", state="down") == 0
    assert await (await chat.http.get(f"{admin}/readyz")).json() == {"ready": True, "failing": {}}
    assert box.seen == []


@on_one_store
async def test_an_app_that_has_just_started_is_not_refused(front, boxes):
    (box,) = await boxes("a")
    await box.kill()
    chat = await front([box.listed()])
    assert (await chat.runner("a"))["state"] == "down"
    await box.start()
    assert (await chat.send()).said == "a"


@on_one_store
async def test_a_gateway_with_one_working_app_stays_ready(front, boxes):
    well, dead = await boxes("ab")
    await dead.kill()
    apps = {
        "chat": {"runners": [well.listed()]},
        "art": {"runners": [dead.listed()], "paths": ["/art"]},
    }
    chat = await front([], sections={"apps": apps})
    ready = await chat.http.get(f"{chat.gateway.urls['admin']}/readyz")
    assert (ready.status, list((await ready.json())["failing"])) == (200, ["app art"])


@on_one_store
async def test_a_tunnel_with_no_app_behind_it_is_taken_out(front, boxes, stack):
    async def closes(reader, writer):
        await asyncio.sleep(0.02)

    (twin,), tunnel = await boxes("b"), await stack.enter_async_context(raw_app(closes))
    chat = await front([{"url": tunnel, "id": "a"}, twin.listed()])
    assert (await chat.send()).said == "b"
    assert "closes each connection" in (await chat.becomes("a", "down"))["reason"]
    assert await chat.served_by(3, method="POST") == {"b": 3}


@on_one_store
async def test_calls_leave_a_frozen_runner_once_its_checks_fail(front, boxes):
    async def frozen(request):
        await asyncio.Event().wait()

    async def sick(request):
        return web.Response(status=500) if request.path == "/health" else await frozen(request)

    first, twin = await boxes("ab")
    quick = {"heartbeat_interval": "50ms"}
    chat = await front([first.listed(), twin.listed()], orchestrator=quick, health_url="/health")
    first.handler = sick
    assert await chat.served_by(2) == {"b": 2}
    assert (await chat.runner("a"))["reason"] == "its health check fails: it answered 500"
    assert await chat.metric("app_failovers_total", reason="lost") == 1


@on_one_store
async def test_calls_leave_a_runner_whose_heartbeats_have_stopped(front, boxes, http):
    listed, beating = await boxes("ab")
    chat = await front([listed.listed()], orchestrator=TAKES_HEARTBEATS)
    beat = {"runner_id": "b", "runner_url": beating.url, "app": "chat", "mode": "single-shot"}
    await http.post(
        f"{chat.url}/_ce/runners/heartbeat", json=beat, headers={"Authorization": BOOTSTRAP}
    )
    calls = [chat.send("/hold") for _ in range(2)]
    await eventually(lambda: listed.held and beating.held)
    chat.gateway.clock.advance(31)
    await eventually(lambda: chat.waiting)
    listed.handler = answers(200)
    listed.let_go()
    assert [each.status for each in await asyncio.gather(*calls)] == [200, 200]


@on_one_store
async def test_a_preflight_passes_a_runner_that_has_just_died(front, boxes):
    a, b = await boxes("ab")
    chat = await front([a.listed(), b.listed()])
    await a.kill()
    asks = {"Origin": "https://page.example", "Access-Control-Request-Method": "POST"}
    statuses = [(await chat.send(method="OPTIONS", headers=asks)).status for _ in range(3)]
    assert statuses == [200] * 3


@on_one_store
async def test_a_post_that_cannot_move_gets_its_head_at_once(front, boxes, stack):
    async def duplex(reader, writer):
        if await reader.read(1000):
            writer.write(b"HTTP/1.1 200 OK\r\nTransfer-Encoding: chunked\r\n\r\n")
            await reader.read(-1)
        writer.close()

    server = await asyncio.start_server(duplex, "127.0.0.1", 0)
    stack.callback(server.close)
    url = f"http://127.0.0.1:{server.sockets[0].getsockname()[1]}"
    chat = await front([{"url": url, "id": "a"}, {"url": url + "/b", "id": "b"}], repeatable=True)
    reader, writer = await connect(chat, stack)
    writer.write(b"POST / HTTP/1.1\r\nHost: x\r\nTransfer-Encoding: chunked\r\n\r\n1\r\nx\r\n")
    assert b"200" in await asyncio.wait_for(reader.readline(), 2)


@on_one_store
async def test_a_call_that_moves_keeps_its_place_in_a_full_queue(front, boxes):
    a, b = await boxes("ab")
    chat = await front([a.listed(), b.listed()], max_queue=1)
    moving = chat.send("/hold")
    await eventually(lambda: a.held)
    chat.send("/hold")
    await eventually(lambda: b.held)
    waiting = await chat.queued()
    await a.kill()
    await eventually(lambda: chat.waiting == 2)
    b.let_go()
    await eventually(lambda: len(b.seen) == 2 and b.held)
    b.let_go()
    assert [(await each).said for each in (moving, waiting)] == ["b", "b"]


@on_one_store
async def test_a_call_that_is_still_connecting_moves_when_its_runner_is_lost(front, boxes):
    class Slow:  # Stands for a connection that is not yet made.
        @hookimpl
        async def runner_chosen(self, flow):
            await connected.wait()

    (a, b), connected = await boxes("ab"), asyncio.Event()
    chat = await front([a.listed(), b.listed()], Slow())
    call, ours = chat.send(), chat.gateway.orchestrator
    await eventually(lambda: ours.calls.open)
    await ours.calls.cut("runner_unhealthy", ours.fleet.runners["a"])
    await a.kill()
    connected.set()
    assert (await call).said == "b"
