"""Plugins that meter usage, collect late, or sell something of their own."""

import asyncio
from fractions import Fraction

import aiohttp
import pytest

from ce_gateway import hookimpl
from ce_gateway.payments import (
    Collected,
    Cost,
    NotCollected,
    Payment,
    open_attempts,
    record_credit,
    resolve_attempt,
)
from ce_gateway.routing import json_response
from tests.payments.test_billing import FIXED
from tests.support.books import charges, paying, settled_books
from tests.support.waiting import eventually


class Bytes:
    """A cent for each byte of the answer, which it puts in capitals."""

    ceiling = Fraction(1)

    def __init__(self, fails_in=""):
        self.count, self.fails_in = 0, fails_in

    def read(self, response):
        def count(chunk):
            assert self.fails_in != "read"
            self.count += len(chunk)
            return chunk.upper()

        return count

    def cost(self):
        assert self.fails_in != "cost"
        return Cost(Fraction(self.count, 100), {"bytes": self.count})


class ByTheByte:
    @hookimpl
    def meter_usage(self, flow):
        return Bytes(flow.request.headers.get("Fail"))


@pytest.mark.parametrize(
    ("path", "fails_in", "body", "amount"),
    [
        ("/events?data=a&data=b", "", b"DATA: A\n\nDATA: B\n\n", "18"),
        ("/status?is=200", "", b"", "0"),
        ("/events?data=" + "a" * 200, "", b"DATA: " + b"A" * 200 + b"\n\n", "100"),
        ("/breaks?after=half", "", None, "4"),
        ("/events?data=a", "read", None, "0"),
        ("/events?data=a", "cost", b"DATA: A\n\n", "0"),
    ],
)
async def test_usage_is_charged_up_to_its_ceiling(paid, path, fails_in, body, amount):
    orch = await paid(None, "single-shot", ByTheByte())
    assert (await orch.runners())[0]["cents"] == 100
    assert (await (await orch.call()).json())["unit"] == "usage"
    try:
        answer = await orch.call(path, headers=paying(100) | {"Fail": fails_in})
        seen = await answer.read() if answer.ok else None
    except aiohttp.ClientPayloadError:
        seen = None
    await settled_books(orch)
    (entry,) = await charges(orch.gateway.store)
    assert (seen, entry["amount"], Fraction(entry["usd"]) * 100) == (body, amount, int(amount))


class Late:
    """`Promise: NAME` pays the price, or `Amount`, once `outcome` has a result."""

    def __init__(self):
        self.outcome, self.asked = asyncio.get_running_loop().create_future(), 0

    @hookimpl
    def accept_payment(self, flow, quote):
        if (name := flow.request.headers.get("Promise")) is None:
            return None
        terms, guard = quote.issue("late", quote.price.convert(100)), {f"promise/{name}": None}
        amount = int(flow.request.headers.get("Amount", terms.price))
        return Payment(terms, "carol", amount, name, guard, collect=self.collect, note=name)

    async def collect(self):
        self.asked += 1
        return await self.outcome


@pytest.fixture
async def late():
    return Late()


ARRIVED = Collected("0xabc", {"Receipt": "0xabc"})


@pytest.mark.parametrize("mode", ["single-shot", "persistent"])
async def test_nothing_goes_out_until_the_money_is_collected(paid, late, mode):
    orch = await paid(FIXED, mode, late)
    ask = orch.call if mode == "single-shot" else orch.try_reserve
    call = asyncio.ensure_future(ask(headers={"Promise": "1"}))
    await eventually(lambda: late.asked)
    assert [each.note for each in await open_attempts(orch.gateway.store, "late")] == ["1"]
    assert not call.done()
    late.outcome.set_result(ARRIVED)
    assert ((await call).status, (await call).headers["Receipt"]) == (200, "0xabc")
    assert (await settled_books(orch))["late", "carol"].available == 0
    (entry,) = await charges(orch.gateway.store)
    assert (entry["amount"], entry["reference"]) == ("100", "0xabc")
    assert await open_attempts(orch.gateway.store, "late") == []


async def test_an_apps_error_collects_nothing(paid, late):
    orch = await paid(FIXED, "single-shot", late)
    assert (await orch.call("/status?is=500", headers={"Promise": "1"})).status == 500
    assert (late.asked, (await settled_books(orch))["late", "carol"].paid_in) == (0, 0)


async def test_a_failed_collection_withholds_the_answer_and_leaves_the_proof_good(paid, late):
    orch = await paid(FIXED, "single-shot", late)
    late.outcome.set_exception(NotCollected(402, "no funds"))
    assert [(await orch.call(headers={"Promise": "1"})).status for _ in range(2)] == [402, 402]
    assert (await settled_books(orch))["late", "carol"].paid_in == 0
    assert await open_attempts(orch.gateway.store, "late") == []


async def test_an_unknown_outcome_is_503_and_money_found_later_buys_the_next_call(paid, late):
    orch = await paid(FIXED, "single-shot", late)
    late.outcome.set_exception(TimeoutError())
    assert (await orch.call(headers={"Promise": "1"})).status == 503
    store = orch.gateway.store
    (attempt,) = await open_attempts(store, "late")
    for _ in range(2):
        await store.transact(lambda tx: resolve_attempt(tx, attempt, "0xabc"))
    assert (await settled_books(orch))["late", "carol"].available == 100
    assert ((await orch.call(headers={"Promise": "2"})).status, late.asked) == (200, 1)


@pytest.mark.parametrize("mode", ["single-shot", "persistent"])
async def test_two_late_payments_cannot_lean_on_the_same_balance(paid, late, mode):
    orch = await paid(FIXED, mode, late)
    ask = orch.call if mode == "single-shot" else orch.try_reserve
    await orch.gateway.store.transact(lambda tx: record_credit(tx, "late", "carol", 99, 1))
    first = asyncio.ensure_future(ask(headers={"Promise": "1", "Amount": "1"}))
    await eventually(lambda: late.asked)
    second = asyncio.ensure_future(ask(headers={"Promise": "2", "Amount": "1"}))
    await eventually(lambda: second.done() or late.asked == 2)
    late.outcome.set_result(ARRIVED)
    assert [(await first).status, (await second).status] == [200, 402]
    assert (await settled_books(orch))["late", "carol"].charged == 100


async def test_a_collection_that_another_call_has_spent_serves_nothing(paid, late):
    orch = await paid(FIXED, "single-shot", late)
    first, store = asyncio.ensure_future(orch.call(headers={"Promise": "1"})), orch.gateway.store
    await eventually(lambda: late.asked)
    (attempt,) = await open_attempts(store, "late")
    await store.transact(lambda tx: resolve_attempt(tx, attempt, "0xabc"))
    assert (await orch.call(headers={"Promise": "2"})).status == 200
    late.outcome.set_result(ARRIVED)
    assert (await first).status == 503
    assert (await settled_books(orch))["late", "carol"].charged == 100


async def test_a_reservation_lost_while_collecting_does_not_free_its_proof(paid, late):
    orch = await paid(FIXED, "persistent", late)
    first = asyncio.ensure_future(orch.try_reserve(headers={"Promise": "1"}))
    await eventually(lambda: late.asked)
    index = orch.gateway.orchestrator.sessions
    index.unclaimed.update(index.open.values())  # As the sweep finds one whose process has died.
    await eventually(lambda: not index.open)
    late.outcome.set_result(ARRIVED)
    assert (await first).status == 503
    assert (await orch.try_reserve(headers={"Promise": "1"})).status == 409


async def test_a_client_that_leaves_during_its_collection_is_charged_once(paid, late):
    orch = await paid(FIXED, "single-shot", late)
    call = asyncio.ensure_future(orch.call(headers={"Promise": "1"}))
    await eventually(lambda: late.asked)
    call.cancel()
    await asyncio.sleep(0.2)
    late.outcome.set_result(ARRIVED)
    balance = (await settled_books(orch))["late", "carol"]
    assert (balance.charged, balance.available, late.asked) == (100, 0, 1)


class Shop:
    @hookimpl
    def startup(self, gateway):
        async def buy(request):
            def deliver(tx):
                assert "broken" not in request.query
                record_credit(tx, "shop", "dave", int(usd), usd)
                return "delivered"

            usd = Fraction(request.query["usd"])
            result, headers = await gateway.orchestrator.sell(request, "voucher", usd, deliver)
            return json_response(result, headers=headers)

        async def sign(request):
            names, headers = await gateway.orchestrator.sell_to(
                request, "guest-book", Fraction(1), lambda tx, rail, payer: [rail, payer]
            )
            return json_response(names, headers=headers)

        gateway.orchestrator.routes.add("POST", "/buy", buy)
        gateway.orchestrator.routes.add("POST", "/sign", sign)


async def test_a_plugin_can_learn_who_has_paid_it(paid, http):
    orch = await paid(FIXED, "single-shot", Shop())
    answer = await http.post(f"{orch.url}/sign", headers=paying(100, "bob"))
    assert (await answer.json(), answer.headers["Cache-Control"]) == (["test", "bob"], "no-store")


async def test_a_plugins_sale_moves_money_and_earns_nothing(paid, late, http):
    orch = await paid(FIXED, "single-shot", Shop(), late)
    url = f"{orch.url}/buy?usd="
    cheap = (await (await http.post(f"{url}1")).json())["manifest"]
    assert (await http.post(f"{url}5", headers=paying(100, manifest=cheap))).status == 403
    assert (await http.post(f"{url}5", headers=paying(100))).status == 402
    assert (await http.post(f"{url}5&broken", headers=paying(400))).status == 500
    await settled_books(orch)
    assert await (await http.post(f"{url}5", headers=paying(1))).json() == "delivered"
    late.outcome.set_result(ARRIVED)
    assert (await http.post(f"{url}2", headers={"Promise": "1"})).headers["Receipt"] == "0xabc"
    books = await settled_books(orch)
    assert (books["test", "alice"].available, books["shop", "dave"].available) == (1, 7)
    assert await charges(orch.gateway.store) == []
