"""Calls that wait for a slot."""

import asyncio
import random
import time

import pytest
from msgspec.structs import replace

from ce_gateway import hookimpl
from ce_gateway.calls import calls as open_calls
from tests.apps.conftest import KeepsVipOut, connect
from tests.payments.test_billing import FIXED
from tests.support.books import Rail, charges, paying, settled_books
from tests.support.valkey import store_sections, valkey  # noqa: F401
from tests.support.waiting import eventually


class Named:
    """Takes a caller's word for who it is, and for its priority."""

    @hookimpl
    def requestheaders(self, flow):
        flow.payer = flow.request.query.get("who")
        flow.priority = int(flow.request.query.get("priority", 0))


async def occupied(chat, box, count=1, query="", **options):
    calls = [chat.send(f"/hold?{query}", **options) for _ in range(count)]
    await eventually(lambda: len(box.held) >= count)
    return calls


async def next_served(box):
    """Free one slot, and say which call gets it."""
    seen = len(box.seen)
    box.let_go(1)
    await eventually(lambda: len(box.seen) > seen and box.held)
    return box.seen[seen][0].partition("?")[2]


async def test_a_burst_is_served_whole_and_no_runner_is_overbooked(front, boxes):
    fleet = await boxes("ab")
    chat = await front([box.listed(2) for box in fleet], Rail(), **FIXED)
    burst = await asyncio.gather(
        *(chat.send("/?sleep=0.03", headers=paying(100)) for _ in range(30))
    )
    assert [each.status for each in burst] == [200] * 30
    assert [box.most for box in fleet] == [2, 2]
    assert (await settled_books(chat))["test", "alice"].charged == 3000


@pytest.mark.parametrize("capacity", [1, 3])
async def test_a_light_buyer_gets_the_next_slot_past_a_hog(front, boxes, capacity):
    (box,) = await boxes("a")
    chat = await front([box.listed(capacity)], Named())
    await occupied(chat, box, capacity, "who=hog")
    for who in ("hog", "hog", "hog", "light"):
        await chat.queued(f"/hold?who={who}")
    assert [await next_served(box) for _ in range(2)] == ["who=light", "who=hog"]


async def test_priority_comes_first_and_age_last(front, boxes):
    (box,) = await boxes("a")
    chat = await front([box.listed()], Named())
    await occupied(chat, box, 1, "who=hog")
    queries = ["who=b&priority=-1", "who=c", "who=d", "who=hog&priority=2"]
    for query in queries:
        await chat.queued(f"/hold?{query}")
    assert [await next_served(box) for _ in queries] == [queries[n] for n in (3, 1, 2, 0)]


async def test_free_callers_count_by_address_and_ipv6_by_its_network(front, boxes):
    (box,) = await boxes("a")
    chat = await front([box.listed()], sections={"proxy": {"trusted_proxies": ["127.0.0.1"]}})
    await occupied(chat, box, headers={"X-Forwarded-For": "2001:db8::1"})
    for address in ("2001:db8::2", "192.0.2.1"):
        await chat.queued(f"/hold?{address}", headers={"X-Forwarded-For": address})
    assert await next_served(box) == "192.0.2.1"


@pytest.mark.parametrize("seed", range(3))
async def test_each_freed_slot_goes_by_the_rule(front, boxes, seed):
    rng, (box,) = random.Random(seed), await boxes("a")
    chat, holding, waiting = await front([box.listed(3)], Named()), ["x"] * 3, []
    await occupied(chat, box, 3, "who=x")
    for number in range(40):
        if not waiting or rng.random() < 0.6:
            who, priority = rng.choice("xxyz"), rng.choice([0, 0, 0, 1])
            query = f"who={who}&priority={priority}&n={number}"
            waiting.append((priority, who, query, await chat.queued(f"/hold?{query}")))
        elif rng.random() < 0.3:
            waiting.pop(rng.randrange(len(waiting)))[3].cancel()
            await eventually(lambda: chat.waiting == len(waiting))
        else:
            waiting.remove(due := min(waiting, key=lambda w: (-w[0], holding.count(w[1]))))
            assert await next_served(box) == due[2]
            holding = [*holding[1:], due[1]]


async def test_past_its_limits_the_queue_answers_429(front, boxes):
    (box,) = await boxes("a")
    chat = await front([box.listed()], Named(), max_queue=3, max_queue_per_payer=2)
    await occupied(chat, box)
    for who, waits in (("a", True), ("a", True), ("a", False), ("b", True), ("c", False)):
        if waits:
            await chat.queued(f"/?who={who}")
            continue
        answer = await chat.send(f"/?who={who}")
        assert (answer.status, answer.refusal) == (429, "queue_full")
        assert answer.headers["Retry-After"] == "1"


async def test_a_wait_that_runs_out_leaves_its_proof_good(front, boxes):
    (box,) = await boxes("a")
    chat, proof = await front([box.listed()], Rail(), max_wait="100ms", **FIXED), paying(100)
    (first,) = await occupied(chat, box, headers=paying(100))
    assert ((late := await chat.send(headers=proof)).status, late.refusal) == (429, "queue_timeout")
    box.let_go()
    await first
    assert (await chat.send(headers=proof)).status == 200
    assert (await settled_books(chat))["test", "alice"].charged == 200


async def test_a_wait_does_not_outlive_its_proof(front, boxes):
    class Expiring(Rail):
        @hookimpl
        def accept_payment(self, flow, quote):
            return replace(super().accept_payment(flow, quote), expires_at=time.time() + 10.2)

    (box,) = await boxes("a")
    chat = await front([box.listed()], Expiring(), max_wait="1h", **FIXED)
    await occupied(chat, box, headers=paying(100))
    assert (await chat.send(headers=paying(100))).refusal == "queue_timeout"


@pytest.mark.parametrize("size", [0, 100, 1 << 20])
async def test_one_who_leaves_the_queue_costs_nothing_and_never_runs(front, boxes, size):
    (box,) = await boxes("a")
    chat = await front([box.listed()], Rail(), **FIXED)
    (first,) = await occupied(chat, box, headers=paying(100))
    (
        await chat.queued("/left", method="POST", data=bytes(size), headers=paying(100, "bob"))
    ).cancel()
    await eventually(lambda: not chat.waiting)
    box.let_go()
    await first
    assert (await chat.send(headers=paying(100))).status == 200
    assert [path for path, _ in box.seen] == ["/hold", "/"]
    assert (await settled_books(chat)).keys() == {("test", "alice")}


async def test_a_key_with_no_money_is_told_at_once_and_one_with_money_held_waits(front, boxes):
    (box,) = await boxes("a")
    chat = await front([box.listed()], sections={"customers": {}}, price="6", unit="fixed")
    _, ada = await chat.operator.customer()
    poor = await chat.operator.ask("POST", "customers", json={"name": "bo", "credit_usd": "1"})
    (first,) = await occupied(chat, box, headers=ada)
    assert (await chat.send(headers={"X-Api-Key": poor["key"]})).refusal == "underpaid"
    second = await chat.queued(headers=ada)
    await box.kill()
    assert [(await each).status for each in (first, second)] == [502, 503]


async def test_those_who_wait_hear_at_once_that_every_runner_is_down(front, boxes):
    (box,) = await boxes("a")
    chat = await front([box.listed()], max_wait="1h")
    await occupied(chat, box)
    waiting = [await chat.queued() for _ in range(3)]
    await box.kill()
    assert {(each.status, each.refusal) for each in await asyncio.gather(*waiting)} == {
        (503, "runner_down")
    }


async def promise_a_body(chat, stack, framing, path="/"):
    reader, writer = await connect(chat, stack)
    writer.write(f"POST {path} HTTP/1.1\r\nHost: x\r\n{framing}\r\n\r\n".encode())
    return reader, writer


@pytest.mark.parametrize("path", ["/", "/_ce/apps/a/app"])
async def test_a_request_takes_no_slot_until_its_small_body_has_come(front, boxes, stack, path):
    (box,) = await boxes("a")
    chat = await front([box.listed()], max_wait="0")
    silent = [await promise_a_body(chat, stack, "Content-Length: 2", path) for _ in range(50)]
    await eventually(lambda: chat.gateway.proxy.streams == 50)
    assert (await chat.send()).status == 200
    reader, writer = silent[0]
    writer.write(b"hi")
    assert (await reader.readline(), box.seen[-1][1]) == (b"HTTP/1.1 200 OK\r\n", b"hi")


@pytest.mark.parametrize("framing", ["Content-Length: 999999999", "Transfer-Encoding: chunked"])
async def test_a_body_that_never_comes_loses_its_slot_once_others_wait(
    front, boxes, stack, framing, monkeypatch
):
    monkeypatch.setattr(open_calls, "UPLOAD_SECONDS", 0)
    (box,) = await boxes("a")
    chat = await front([box.listed()])
    reader, _ = await promise_a_body(chat, stack, framing)
    await eventually(lambda: box.most)
    await chat.gateway.orchestrator.calls.evict_stalled()
    assert (await chat.runner("a"))["sessions"] == 1
    assert (await chat.send()).status == 200
    assert b" 408 " in await reader.readline()


async def test_a_narrowed_waiter_takes_a_runner_that_comes_back(front, boxes):
    a, b = await boxes("ab")
    await b.kill()
    chat = await front([a.listed(), b.listed()], KeepsVipOut(), max_wait="10s")
    chat.send("/hold")
    await eventually(lambda: a.held)
    waiting = await chat.queued()
    await b.start()
    assert (await waiting).said == "b"


async def test_one_byte_of_a_chunked_body_does_not_hold_a_slot(front, boxes, stack, monkeypatch):
    monkeypatch.setattr(open_calls, "UPLOAD_SECONDS", 0)
    (box,) = await boxes("a")
    chat = await front(
        [box.listed()], sections={"customers": {}}, max_wait="10s", price="0.01", unit="fixed"
    )
    (_, hog), (_, ada) = [await chat.operator.customer(name) for name in ("hog", "ada")]
    _, writer = await connect(chat, stack)
    head = f"POST / HTTP/1.1\r\nHost: x\r\nAuthorization: {hog['Authorization']}\r\n"
    writer.write(f"{head}Transfer-Encoding: chunked\r\n\r\n1\r\nx\r\n".encode())
    await eventually(lambda: box.most)
    assert (await chat.send(headers=ada)).status == 200


async def test_a_fast_start_does_not_buy_a_long_stall(front, boxes, stack, monkeypatch):
    monkeypatch.setattr(open_calls, "UPLOAD_SECONDS", 0)
    (box,) = await boxes("a")
    chat = await front([box.listed()], max_wait="10s")
    _, writer = await connect(chat, stack)
    writer.write(b"POST / HTTP/1.1\r\nHost: x\r\nContent-Length: 9000000\r\n\r\n" + bytes(1 << 20))
    await eventually(lambda: box.most)
    assert (await chat.send()).status == 200


async def test_one_who_leaves_the_queue_after_a_chunked_body_never_runs(front, boxes, stack):
    size = 600_000
    (box,) = await boxes("a")
    chat = await front([box.listed()], Rail(), **FIXED)
    first = chat.send("/hold", headers=paying(100))
    await eventually(lambda: box.held)
    _, writer = await connect(chat, stack)
    proof = "".join(f"{n}: {v}\r\n" for n, v in paying(100, "bob").items())
    head = (
        f"POST /left HTTP/1.1\r\nHost: x\r\n{proof}Transfer-Encoding: chunked\r\n\r\n{size:x}\r\n"
    )
    writer.write(head.encode())
    await eventually(lambda: chat.waiting)
    writer.write(bytes(size) + b"\r\n0\r\n\r\n")
    writer.close()
    await writer.wait_closed()
    await eventually(lambda: not chat.waiting)
    box.let_go()
    await first
    books = await settled_books(chat)
    bob = books.get(("test", "bob"))
    assert ([path for path, _ in box.seen], bob and bob.charged) == (["/hold"], None)


async def test_another_apps_queue_does_not_hold_back_an_idle_apps_upload(front, boxes, stack):
    a, b = await boxes("ab")
    apps = {"chat": {"runners": [a.listed()]}, "art": {"runners": [b.listed()], "paths": ["/art"]}}
    chat = await front([], sections={"apps": apps})
    chat.send("/hold")
    await eventually(lambda: a.held)
    await chat.queued()
    _, writer = await connect(chat, stack)
    writer.write(b"POST /art HTTP/1.1\r\nHost: x\r\nContent-Length: 3000000\r\n\r\n" + bytes(9999))
    assert await eventually(lambda: b.most) == 1


@pytest.mark.parametrize("is_chunked", [False, True])
@pytest.mark.parametrize("ends_while_waiting", [False, True])
async def test_a_large_body_that_has_waited_arrives_whole(
    front, boxes, is_chunked, ends_while_waiting
):
    async def pieces():
        yield body[:700_000]
        await go_on.wait()
        yield body[700_000:]

    (box,), body, go_on = await boxes("a"), random.Random(0).randbytes(3 << 20), asyncio.Event()
    chat, length = (
        await front([box.listed()]),
        {} if is_chunked else {"Content-Length": str(3 << 20)},
    )
    await occupied(chat, box)
    call = await chat.queued(method="POST", data=pieces(), headers=length)
    if ends_while_waiting:
        go_on.set()
    await asyncio.sleep(0.1)
    box.let_go()
    await eventually(lambda: not chat.waiting)
    go_on.set()
    assert ((await call).status, box.seen[-1][1] == body) == (200, True)


async def test_the_bodies_of_waiting_calls_stay_within_the_budget(front, boxes):
    (box,) = await boxes("a")
    chat = await front([box.listed()], sections={"proxy": {"max_buffered_total": "1MiB"}})
    await occupied(chat, box)
    calls = [chat.send(method="POST", data=bytes(200_000)) for _ in range(12)]
    await eventually(lambda: sum(each.done() for each in calls) + chat.waiting == 12)
    assert 1 <= chat.waiting <= 5
    box.let_go()
    answers = await asyncio.gather(*calls, return_exceptions=True)
    assert {getattr(each, "refusal", "buffers_full") for each in answers} == {None, "buffers_full"}


async def test_the_seller_sees_the_queue_and_each_flows_wait(front, boxes):
    (box,) = await boxes("a")
    chat = await front([box.listed()], Rail(), **FIXED)
    await occupied(chat, box, headers=paying(100))
    waiting = await chat.queued("/second", headers=paying(100))
    await asyncio.sleep(0.05)
    (flow,) = await chat.operator.flows(q="second")
    assert (flow["wait_ms"] >= 50, flow["tries"]) == (True, 0)
    assert await chat.metric("app_queue_length", app="chat") == 1
    assert (await chat.operator.get("apps"))["apps"][0]["waiting"] == 1
    await chat.gateway.orchestrator.activity.look()
    box.let_go()
    await waiting
    await settled_books(chat)
    (flow,) = await chat.operator.flows(q="second")
    assert (flow["wait_ms"] >= 50, flow["tries"], flow["runner"]) == (True, 1, "a")
    assert await chat.metric("app_queue_wait_seconds_count", app="chat") == 1
    assert await chat.metric("runner_revenue_usd_total", runner_id="a") == 2
    runner = await chat.runner("a")
    assert (runner["usd_per_hour"], runner["busy_percent"] > 0) == ("2", True)


async def test_a_call_that_waits_at_the_end_of_a_drain_is_refused_free(front, boxes):
    (box,) = await boxes("a")
    chat = await front([box.listed()], Rail(), sections={"shutdown_timeout": "0"}, **FIXED)
    await occupied(chat, box, headers=paying(100))
    waiting = await chat.queued(headers=paying(100, "bob"))
    await chat.gateway.drain()
    assert (await waiting).refusal == "draining"
    assert len(box.seen) == len(await eventually(lambda: charges(chat.gateway.store))) == 1


@pytest.fixture
def replicas(front, valkey):  # noqa: F811
    async def replicas(*given, **keys):
        return [await front(*given, sections=valkey.sections(), **keys) for _ in range(2)]

    return replicas


@pytest.mark.parametrize("store_sections", ["local"], indirect=True)
class TestOnReplicas:
    async def test_no_runner_is_overbooked_while_one_dies_under_a_burst(self, replicas, boxes):
        fleet = await boxes("abc")
        pair = await replicas([box.listed(2) for box in fleet], Rail(), **FIXED)
        burst = [chat.send("/?sleep=0.03", headers=paying(100)) for chat in pair * 40]
        await eventually(lambda: len(fleet[0].seen) > 4)
        await fleet[0].kill()
        assert [each.status for each in await asyncio.gather(*burst)] == [200] * 80
        assert max(box.most for box in fleet) == 2
        assert (await settled_books(pair[0]))["test", "alice"].charged == 8000
        assert await pair[0].gateway.store.scan("slots") == {}

    async def test_a_hog_on_one_does_not_starve_a_buyer_on_the_other(self, replicas, boxes):
        (box,) = await boxes("a")
        busy, quiet = await replicas([box.listed(2)], Named())
        await occupied(busy, box, 2, "who=hog")
        for _ in range(3):
            await busy.queued("/hold?who=hog")
        await quiet.queued("/hold?who=light")
        await eventually(lambda: busy.gateway.orchestrator.fleet.queue.rivals.waiting)
        assert [await next_served(box) for _ in range(2)] == ["who=light", "who=hog"]
