"""A rail's bug is its own payment's trouble, and not that of the group around it."""

import asyncio

import pytest
from msgspec.structs import replace

from ce_gateway import hookimpl
from ce_gateway.payments import Payment
from tests.support.books import paying, settled_books
from tests.support.waiting import eventually


@pytest.fixture
def store_sections():
    return {}


class Rail:
    """The payer "stranger" meets a `next()` that finds nothing."""

    @hookimpl
    def accept_payment(self, flow, quote):
        payer = flow.request.headers["Payer"]

        def update(tx):
            next(known for known in ["alice"] if known == payer)

        return Payment(quote.issue("test", 100), payer, 100, payer, update=update)


async def test_a_rail_that_raises_stop_iteration_strands_no_other_payment(orchestrator, app):
    orch = await orchestrator(Rail(), heartbeat_ttl="1h")
    await orch.register(price_info={"price": 1, "unit": "fixed"}, mode="single-shot", capacity=2)
    store, state = orch.gateway.store, orch.gateway.orchestrator
    runner, transact, both = state.fleet.runners["r1"], store.transact, asyncio.Event()

    async def together(change):
        await both.wait()
        return await transact(change)

    async def status(payer):
        try:
            async with asyncio.timeout(30):
                return (await orch.call(headers={"Payer": payer})).status
        except TimeoutError:
            return "no answer"

    store.transact, calls = together, []
    for payer in ("stranger", "alice"):
        calls.append(asyncio.create_task(status(payer)))
        while runner.used < len(calls):
            await asyncio.sleep(0.005)
    both.set()
    answers = await asyncio.gather(*calls)
    assert (answers, len(app.requests)) == ([500, 200], 1)
    await eventually(lambda: not runner.used)


@pytest.mark.parametrize("mode", ["single-shot", "persistent"])
async def test_a_rail_whose_metrics_fail_still_sells(paid, rail, mode, caplog):
    class Failing:
        @hookimpl(tryfirst=True)
        def accept_payment(self, flow, quote):
            return replace(rail.accept_payment(flow, quote), on_credit=lambda: 1 / 0)

    orch = await paid({"price": 1, "unit": "fixed"}, mode, Failing())
    ask = orch.call if mode == "single-shot" else orch.try_reserve
    assert (await ask(headers=paying(100))).status == 200
    assert (await settled_books(orch))["test", "alice"].charged == 100
    assert "on_credit failed" in caplog.text
