"""The core's side of payment, on a rail whose proofs the test writes by hand."""

import asyncio
import itertools
import random
from types import SimpleNamespace

import aiohttp
import pytest
from aiohttp import web

from ce_gateway import Price, Refusal, hookimpl
from ce_gateway.livepeer.session import decode_record
from ce_gateway.payments.manifests import MAX_PRICE, Manifests
from ce_gateway.payments.types import Offer
from tests.support.books import paying, settled_books, token_of
from tests.support.programs import free_port
from tests.support.waiting import eventually

FIXED = {"price": 1, "unit": "fixed"}
LIVE = {"price": 3600, "unit": "hour"}


async def manifest(response):
    assert response.status == 402
    return (await response.json())["manifest"]


def pay(manifest_id, serial, amount):
    return {"headers": {"Pay": f"{manifest_id} {serial} {amount}"}}


async def test_a_fixed_call_is_served_once_for_its_fee(paid, rail, app):
    orch = await paid(FIXED, "single-shot")
    assert (await orch.runners())[0]["cents"] == 100
    quoted = await manifest(await orch.call())
    statuses = [
        (await orch.call(**pay(quoted, serial, amount))).status
        for serial, amount in ((1, 99), (1, 99), (2, 1), (2, 1), (3, 100))
    ]
    assert statuses == [402, 403, 200, 403, 402]
    assert len(app.requests) == 1
    assert await eventually(lambda: rail.ended) == [("completed", 100)]
    assert await orch.metric("revenue_total", app="echo", rail="test") == 100


async def test_of_racing_copies_one_is_served(paid, app):
    orch = await paid(FIXED, "single-shot", capacity=100)
    proof = pay(await manifest(await orch.call()), 1, 100)
    answers = await asyncio.gather(*(orch.call(**proof) for _ in range(20)))
    assert sorted(answer.status for answer in answers) == [200] + [403] * 19
    assert len(app.requests) == 1


async def test_a_fee_for_a_request_that_never_reached_the_app_can_be_used_again(paid, rail):
    orch = await paid(FIXED, "single-shot", runner_url=f"http://127.0.0.1:{free_port()}")
    proof = pay(await manifest(await orch.call()), 1, 100)
    assert [(await orch.call(**proof)).status for _ in range(2)] == [502, 502]
    secret = orch.registration["heartbeat_secret"]
    await orch.register(secret=secret, price_info=FIXED, mode="single-shot", capacity=10)
    assert [(await orch.call(**proof)).status for _ in range(2)] == [200, 403]
    await eventually(lambda: len(rail.ended) == 3)
    assert await orch.metric("revenue_total") == 100
    assert sum(charged for _, charged in rail.ended) == 100


async def test_a_full_runner_answers_503_before_any_402(paid):
    orch = await paid(FIXED, "persistent", capacity=1)
    await orch.reserve(**pay(await manifest(await orch.try_reserve()), 1, 100))
    assert (await orch.try_reserve()).status == 503


async def test_a_manifest_buys_nothing_on_another_runner(paid):
    orch = await paid(FIXED, "single-shot")
    await orch.register(runner_id="r2", price_info=FIXED, mode="single-shot")
    quoted = await manifest(await orch.call())
    assert (await orch.call(runner_id="r2", **pay(quoted, 1, 100))).status == 403
    for forged in (quoted[:-1], quoted[:20] + quoted[20:].swapcase(), "session_", quoted + "A"):
        assert (await orch.call(**pay(forged, 1, 100))).status == 403


async def test_a_cheap_quote_cannot_buy_dear_work(paid):
    class ByPath:
        @hookimpl
        def quote_price(self, flow):
            usd = {"/cheap": "0.01", "/dear": "5", "/free": "0"}.get(flow.request.path)
            return usd and Price.of(usd, "fixed")

    orch = await paid(FIXED, "single-shot", ByPath())
    assert (await orch.call("/free")).status == 200
    cheap, listed = await manifest(await orch.call("/cheap")), await manifest(await orch.call())
    for path, quoted in (("/dear", cheap), ("/", cheap), ("/dear", listed)):
        assert (await orch.call(path, **pay(quoted, 1, 100))).status == 403
    assert (await orch.call("/cheap", **pay(cheap, 1, 1))).status == 200


@pytest.mark.parametrize(
    "change",
    [
        {"app": "dearer"},
        {"price_info": LIVE},
        {"price_info": FIXED | {"price": "0.999999999999"}},
        {"mode": "persistent"},
    ],
    ids=["app", "unit", "cut", "mode"],
)
async def test_a_challenge_is_void_once_its_offer_has_changed(paid, app, change):
    orch = await paid(FIXED, "single-shot")
    token = token_of(await orch.call(headers=paying(300)))
    quoted, before = await manifest(await orch.call()), await settled_books(orch)
    secret = orch.registration["heartbeat_secret"]
    await orch.register(secret=secret, **{"price_info": FIXED, "mode": "single-shot"} | change)
    ask = orch.try_reserve if "mode" in change else orch.call
    for headers in (paying(100, manifest=quoted), token | {"Gateway-Manifest": quoted}):
        answer = await ask(headers=headers)
        assert (answer.status, answer.headers["Gateway-Refusal"]) == (409, "stale_manifest")
    assert (len(app.requests), await settled_books(orch)) == (1, before)
    assert (await ask(**pay(await manifest(await ask()), 1, 100))).status == 200


async def test_a_challenge_is_void_once_a_plugin_has_cut_its_price(paid):
    class Discount:
        @hookimpl
        def quote_price(self):
            return prices[-1]

    prices = [None]
    orch = await paid(FIXED, "single-shot", Discount())
    for usd in ("0.5", "0.25"):
        quoted = await manifest(await orch.call())
        prices.append(Price.of(usd, "fixed"))
        assert (await orch.call(**pay(quoted, 1, 100))).status == 409


@pytest.mark.parametrize("price", [1, 2**64, MAX_PRICE])
def test_a_manifest_carries_any_price_for_any_id(price):
    manifests, view = Manifests(b"key"), Offer("~chat", "chat", price=Price.of("1e30", "fixed"))
    terms = manifests.issue("test", view, view.price, price, "alice")
    assert manifests.verify("test", terms.manifest_id, view, view.price, "alice") == terms


def test_a_manifest_of_version_1_can_still_be_paid(monkeypatch):
    monkeypatch.setattr("ce_gateway.payments.manifests.time", SimpleNamespace(time=lambda: 0))
    runner = Offer("r1", "echo", price=Price.of(1, "fixed"))
    issued = "session_Af3bnMS8C7uoAGs48qoBrA1E02lsAAAAAAAAAABkPjM-eBUPzoeQZ52n"
    assert Manifests(b"key").verify("test", issued, runner, runner.price, "alice").price == 100


async def test_a_higher_list_price_leaves_a_quote_alone(paid):
    orch = await paid(FIXED, "single-shot")
    quoted = await manifest(await orch.call())
    secret = orch.registration["heartbeat_secret"]
    await orch.register(secret=secret, price_info={**FIXED, "price": 2}, mode="single-shot")
    assert (await orch.call(**pay(quoted, 1, 100))).status == 200


async def test_a_live_session_lasts_as_long_as_its_credit(paid, rail, http):
    orch = await paid(LIVE, "persistent")
    quoted = await manifest(await orch.try_reserve())
    session = await orch.reserve(**pay(quoted, 1, "30001/3"))
    assert session.session_id == quoted
    stream = await session.get("/events")
    await orch.skip(80)
    payment_url = f"{session.control_url}/payment"
    assert (await http.post(payment_url, **pay(quoted, 2, "30299/3"))).status == 200
    assert (await http.post(payment_url, **pay(quoted, 2, 1))).status == 403
    await orch.skip(100)
    assert await session.end_reason() is None
    await orch.skip(22)
    assert await session.end_reason() == "insufficient_funds"
    assert rail.ended == [("insufficient_funds", 20100)]
    with pytest.raises(aiohttp.ClientError):
        await stream.read()
    assert (await http.post(payment_url, **pay(quoted, 3, 100))).status == 404


@pytest.mark.parametrize("seed", range(3))
async def test_a_session_is_charged_for_its_seconds_and_nothing_after_its_release(
    paid, rail, http, seed
):
    draw, orch = random.Random(seed), await paid(LIVE, "persistent")
    now, serials, sessions = 1000, itertools.count(), []
    orch.gateway.clock.now = lambda: now
    for _ in range(6):
        quoted, credit = await manifest(await orch.try_reserve()), draw.randrange(300, 3000)
        url = (await orch.reserve(**pay(quoted, next(serials), credit))).control_url
        sessions.append(SimpleNamespace(id=quoted, url=url, credit=credit, charged=None))

    for step in range(60):
        now += draw.randrange(1500) if step < 50 else 60_000
        await orch.skip(0)
        owed = (now - 1000) // 1000 * 100
        for each in sessions:
            if each.charged is None and owed > each.credit:
                each.charged = each.credit // 100 * 100
        chosen, amount = draw.choice(sessions), draw.randrange(1, 500)
        if draw.random() < 0.15:
            await http.post(f"{chosen.url}/stop")
            begun = min(-((1000 - now) // 1000), chosen.credit // 100) * 100
            chosen.charged = begun if chosen.charged is None else chosen.charged
        else:
            paying = await http.post(
                f"{chosen.url}/payment", **pay(chosen.id, next(serials), amount)
            )
            assert paying.status == (200 if chosen.charged is None else 404)
            chosen.credit += amount * (chosen.charged is None)

    for each in sessions:
        record = decode_record(await orch.gateway.store.get(f"session/{each.id}"))
        assert (record.sale.held, record.charged) == (each.credit, each.charged)
    assert sorted(charged for _, charged in rail.ended) == sorted(each.charged for each in sessions)


async def test_a_top_up_must_fit_its_session(paid, http):
    orch = await paid(LIVE, "persistent")
    first, second = [await manifest(await orch.try_reserve()) for _ in range(2)]
    url = (await orch.reserve(**pay(first, 1, 10000))).control_url + "/payment"
    assert (await http.post(url)).status == 402
    assert (await http.post(url, **pay(second, 2, 100))).status == 403
    assert (await http.post(url, headers={"Pay": f"{first} 2 100", "Payer": "bob"})).status == 403
    assert (await settled_books(orch))["test", "alice"].paid_in == 10000


async def test_a_fixed_session_takes_no_top_up(paid, http):
    orch = await paid(FIXED, "persistent")
    session = await orch.reserve(**pay(await manifest(await orch.try_reserve()), 1, 100))
    url = f"{session.control_url}/payment"
    assert (await http.post(url, **pay(session.session_id, 2, 100))).status == 409


@pytest.fixture
async def slow_call(paid, app):
    """A live single-shot call with ten seconds of credit, whose app answers when told."""
    answer = asyncio.Event()

    async def slow(request):
        await answer.wait()
        return web.Response(text="the result")

    app.handlers["/slow"] = slow
    orch = await paid(LIVE, "single-shot")
    quoted = await manifest(await orch.call())
    call = asyncio.ensure_future(orch.call("/slow", **pay(quoted, 1, 1000)))
    await eventually(lambda: app.open_requests)
    return orch, quoted, call, answer


async def test_an_overdrawn_answer_is_held_until_the_debt_is_paid(slow_call, http):
    orch, quoted, call, answer = slow_call
    await orch.skip(30)
    answer.set()
    response = await call
    body = asyncio.ensure_future(response.text())
    url = f"{orch.url}/apps/r1/session/{quoted}"
    assert (await http.post(f"{url}/payment", **pay(quoted, 2, 500))).status == 200
    assert (await http.get(f"{url}/app")).status == 404
    assert not body.done()
    assert (await http.post(f"{url}/payment", **pay(quoted, 3, 3000))).status == 200
    assert await body == "the result"


async def test_an_overdrawn_answer_that_is_never_paid_is_never_seen(slow_call, rail):
    orch, _, call, answer = slow_call
    await orch.skip(30)
    answer.set()
    response = await call
    await orch.skip(5)
    with pytest.raises(aiohttp.ClientPayloadError):
        await response.read()
    assert response.content.total_bytes == 0
    assert await eventually(lambda: rail.ended) == [("insufficient_funds", 1000)]


async def test_a_call_overdraws_by_a_minute_at_most(slow_call, app):
    orch, _, call, _ = slow_call
    await orch.skip(71)
    assert (await (await call).json())["reason"] == "insufficient_funds"
    await eventually(lambda: app.open_requests == 0)


async def test_a_failing_rail_refuses_and_does_not_silence_another(paid, app):
    class Broken:
        @hookimpl
        def payment_challenge(self):
            raise Refusal(503, "the rate is stale")

        @hookimpl
        async def accept_payment(self, flow):
            if "Other" in flow.request.headers:
                raise RuntimeError("a bug")

    orch = await paid(FIXED, "single-shot", Broken())
    assert await manifest(await orch.call())
    assert (await orch.call(headers={"Other": "proof"})).status == 500
    assert not app.requests


async def test_without_a_rail_a_priced_runner_is_free_and_says_so(orchestrator, caplog, http):
    orch = await orchestrator()
    await orch.register(price_info=LIVE)
    session = await orch.reserve()
    assert "no payment rail is on" in caplog.text
    assert (await http.post(f"{orch.url}/refresh-payment", json={})).status == 404
    assert "price_info" not in (await orch.runners())[0]
    assert (await http.post(f"{session.control_url}/payment")).status == 404


async def test_a_reservation_that_the_client_abandons_serves_nothing_and_keeps_no_fee(
    paid, app, http, monkeypatch
):
    orch = await paid(FIXED, "persistent")
    quoted, store = await manifest(await orch.try_reserve()), orch.gateway.store
    committed, go_on, transact = asyncio.Event(), asyncio.Event(), store.transact

    async def slow_to_return(change):
        result = await transact(change)
        if "_opening" in change.__qualname__:
            committed.set()
            await go_on.wait()
        return result

    monkeypatch.setattr(store, "transact", slow_to_return)
    reserving = asyncio.ensure_future(orch.try_reserve(**pay(quoted, 1, 100)))
    await committed.wait()
    reserving.cancel()
    await eventually(lambda: not orch.gateway.proxy.streams)
    assert (await http.get(f"{orch.url}/apps/r1/session/{quoted}/app")).status == 404
    go_on.set()

    async def reserved_again():
        return (await orch.try_reserve(**pay(quoted, 1, 100))).status == 200

    await eventually(reserved_again)
    assert (await orch.try_reserve(**pay(quoted, 1, 100))).status == 403
    assert (app.requests, await orch.metric("revenue_total")) == ([], 100)
    assert (await http.get(f"{orch.url}/apps/r1/session/{quoted}/app")).status == 200
