"""What a meter can see, and how its counts are priced."""

import asyncio
from contextlib import nullcontext
from decimal import Decimal
from fractions import Fraction

import aiohttp
import pytest
from aiohttp import web

from ce_gateway import hookimpl
from ce_gateway.payments import Cost, Meter, Rates, record_credit
from ce_gateway.proxy.http1.splice import Splicer
from tests.payments.test_billing import FIXED
from tests.support.books import charges, paying, settled_books, token_of
from tests.support.waiting import eventually

#: One of the test rail's units each.
CENT_EACH = Rates({"things": "0.01"})


def selling(make, hook="meter_usage"):
    def ask(self, flow):
        return make() if flow.kind == "call" else None

    return type("Seller", (), {hook: hookimpl(ask)})()


def counter(most=1000, **members):
    return lambda: type("Counter", (Meter,), members)(CENT_EACH, {"things": most})


def add(meter, count):
    meter.counts["things"] += count


async def last_charge(orch):
    await eventually(lambda: charges(orch.gateway.store))
    await settled_books(orch)
    entry = (await charges(orch.gateway.store))[-1]
    return entry["outcome"], int(entry["amount"]), entry["usage"]


@pytest.mark.parametrize("half", [Decimal("0.5"), Fraction(1, 2), "0.5", 0.5])
async def test_a_cost_may_be_any_number(paid, half):
    meter = counter(cost=lambda self: Cost(half, {"frames": Decimal(3)}))
    orch = await paid(FIXED, "single-shot", selling(meter))
    await (await orch.call(headers=paying(1000))).read()
    assert await last_charge(orch) == ("served", 50, {"frames": 3})


@pytest.mark.parametrize("member", ["read", "cost", "count_bytes"])
async def test_a_meter_that_raises_is_recorded_as_a_failure(paid, member, caplog):
    orch = await paid(FIXED, "single-shot", selling(counter(**{member: lambda *_: 1 / 0})))
    await (await orch.call(headers=paying(1000))).read()
    assert await last_charge(orch) == ("meter_failed", 0, {})
    assert "ZeroDivisionError" in caplog.text


@pytest.mark.parametrize("is_streamed", [False, True])
async def test_a_meter_sees_an_upload_as_it_goes(paid, is_streamed):
    async def lines():
        for _ in range(7):
            yield b"a line\n"
            await asyncio.sleep(0.005)

    meter = counter(read_upload=lambda self, chunk: add(self, chunk.count(b"\n")))
    orch = await paid(FIXED, "single-shot", selling(meter))
    body = lines() if is_streamed else b"a line\n" * 7
    await (await orch.call(method="POST", data=body, headers=paying(1000))).read()
    assert await last_charge(orch) == ("served", 7, {"things": 7})


async def test_counting_bytes_does_not_cost_splicing(paid, app, monkeypatch):
    async def download(request):
        size = sum([len(chunk) async for chunk in request.content.iter_any()])
        return web.Response(body=bytes(2 * size))

    async def move(self, source, side, size, taken, stopped):
        return await real(
            self, source, side, size, lambda n: (spliced.append(n), taken(n)), stopped
        )

    def count_bytes(self, uploaded, downloaded):
        self.counts |= {"things": (uploaded + downloaded) >> 20, "up": uploaded, "down": downloaded}

    real, spliced, app.handlers["/both"] = Splicer.move, [], download
    monkeypatch.setattr(Splicer, "move", move)
    orch = await paid(FIXED, "single-shot", selling(counter(count_bytes=count_bytes)))
    answer = await orch.call("/both", method="POST", data=bytes(1 << 20), headers=paying(1000))
    await answer.read()
    assert await last_charge(orch) == ("served", 3, {"things": 3, "up": 1 << 20, "down": 2 << 20})
    assert sum(spliced) > 1 << 19


async def test_a_meter_sees_trailers(paid, app):
    async def reports_at_last(request):
        await (response := web.StreamResponse()).prepare(request)
        await response.write(b"frames")
        request.transport.write(b"0\r\nFrames: 24\r\n\r\n")
        await asyncio.Event().wait()

    meter = counter(read_trailers=lambda self, trailers: add(self, int(trailers["Frames"])))
    orch, app.handlers["/video"] = await paid(FIXED, "single-shot", selling(meter)), reports_at_last
    await (await orch.call("/video", headers=paying(1000))).read()
    assert await last_charge(orch) == ("served", 24, {"things": 24})


async def test_a_meter_sees_websocket_messages(paid, http):
    meter = counter(read_message=lambda self, message: add(self, 10 if message.from_client else 1))
    orch = await paid(FIXED, "single-shot", selling(meter))
    async with http.ws_connect(
        f"{orch.url}/apps/r1/app/ws", headers=paying(1000), compress=15
    ) as ws:
        for _ in range(3):
            await ws.send_str("hello")
            assert await ws.receive_str() == "HELLO"
    assert await last_charge(orch) == ("served", 33, {"things": 33})


async def test_a_call_on_a_session_is_charged_to_the_sessions_payer(paid):
    meter = counter(most=30, read=lambda self, response: add(self, 20))
    orch = await paid(FIXED, "persistent", selling(meter, "meter_session_call"))
    session = await orch.reserve(headers=paying(160))
    for status in (200, 200, 402):
        assert (await session.get()).status == status
        await settled_books(orch)
    assert [int(each["amount"]) for each in await charges(orch.gateway.store)] == [100, 20, 20]
    assert (await session.get(headers=paying(10))).status == 200


@pytest.mark.parametrize(
    ("balance", "expected"), [(500, ("served", 90)), (55, ("insufficient_funds", 50))]
)
async def test_a_hold_grows_from_the_balance_until_that_is_empty(paid, app, balance, expected):
    async def things(request):
        await (response := web.StreamResponse()).prepare(request)
        for _ in range(9):
            await response.write(b"x" * 10)
            await go_on.acquire()
        return response

    def read(self, response):
        return lambda chunk: (add(self, len(chunk)), chunk)[1]

    meter, go_on = counter(first_hold=Decimal("0.25"), read=read), asyncio.Semaphore(0)
    orch, app.handlers["/things"] = await paid(FIXED, "single-shot", selling(meter)), things
    token = token_of(await orch.call(headers=paying(1)))
    await orch.gateway.store.transact(lambda tx: record_credit(tx, "test", "alice", balance - 1, 0))
    answer = await orch.call("/things", headers=token)
    assert answer.headers["Gateway-Hold"] == "25"
    try:
        while await answer.content.readany():
            await orch.skip(0)
            go_on.release()
    except aiohttp.ClientPayloadError:
        assert expected[0] == "insufficient_funds"
    assert (await last_charge(orch))[:2] == expected


@pytest.mark.parametrize("member", ["read", "count_bytes"])
@pytest.mark.parametrize("words", [None, b"!"])
async def test_a_fast_answer_never_gets_ahead_of_its_balance(paid, app, member, words):
    async def things(request):
        await (response := web.StreamResponse()).prepare(request)
        for _ in range(90):
            await response.write(b"x" * 10)
            await asyncio.sleep(0.001)
        return response

    members = {
        "read": lambda self, response: lambda chunk: (add(self, len(chunk)), chunk)[1],
        "count_bytes": lambda self, uploaded, downloaded: self.counts.update(things=downloaded),
    }
    meter = counter(first_hold="0.25", last_words=lambda *_: words, **{member: members[member]})
    orch, app.handlers["/things"] = await paid(FIXED, "single-shot", selling(meter)), things
    token = token_of(await orch.call(headers=paying(1)))
    await orch.gateway.store.transact(lambda tx: record_credit(tx, "test", "alice", 304, 0))
    answer, body = await orch.call("/things", headers=token), b""
    with nullcontext() if words else pytest.raises(aiohttp.ClientPayloadError):
        async for chunk in answer.content.iter_any():
            body += chunk
    outcome, amount, _ = await last_charge(orch)
    assert (outcome, body) == ("insufficient_funds", b"x" * amount + (words or b""))
    assert 25 < amount <= 305


async def test_an_ample_balance_holds_the_ceiling_at_once(paid):
    orch = await paid(FIXED, "single-shot", selling(counter(first_hold="0.25")))
    token = token_of(await orch.call(headers=paying(20_000)))
    await settled_books(orch)
    assert (await orch.call(headers=token)).headers["Gateway-Hold"] == "1000"


async def test_a_hold_that_grows_covers_bytes_that_are_counted_at_the_end(paid):
    def count_bytes(self, uploaded, downloaded):
        self.counts["things"] = uploaded

    meter = counter(first_hold="0.1", count_bytes=count_bytes)
    orch = await paid(FIXED, "single-shot", selling(meter))
    token = token_of(await orch.call("/status?is=500", headers=paying(1000)))
    await settled_books(orch)
    await (await orch.call(method="POST", data=bytes(900), headers=token)).read()
    assert await last_charge(orch) == ("served", 900, {"things": 900})


async def test_a_meter_that_fails_when_its_client_leaves_charges_nothing(paid):
    meter = counter(read=lambda self, response: add(self, 5), client_left=lambda self: 1 / 0)
    orch = await paid(FIXED, "single-shot", selling(meter))
    (await orch.call("/events", headers=paying(1000))).close()
    assert await last_charge(orch) == ("meter_failed", 0, {})


@pytest.mark.parametrize(("price", "amount"), [(FIXED, 100), ({"price": 0}, 30)])
async def test_a_meter_does_not_make_a_reservation_free(paid, price, amount):
    class MetersEverything:
        @hookimpl
        def meter_usage(self):
            return counter(most=30)()

    orch = await paid(price, "persistent", MetersEverything())
    await orch.reserve(headers=paying(1000))
    assert await last_charge(orch) == ("reserved", amount, {})


async def test_a_metered_call_on_a_session_is_refused_with_no_rail(orchestrator):
    orch = await orchestrator(selling(counter(), "meter_session_call"))
    await orch.register()
    assert (await (await orch.reserve()).get()).headers["Gateway-Refusal"] == "no_rail"
