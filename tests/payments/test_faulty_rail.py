"""A rail's bug is its own payment's trouble, and not that of the group around it."""

import asyncio

import pytest

from ce_gateway import hookimpl
from ce_gateway.payments import Payment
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
