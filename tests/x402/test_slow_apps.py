"""An app that works for longer than a proof lasts."""

import asyncio

import pytest
from aiohttp import web

from ce_gateway.calls import calls
from tests.support.books import settled_books
from tests.support.waiting import eventually
from tests.x402.parties import answering


@pytest.fixture
async def slow(app, monkeypatch):
    """Every proof is about to expire. Set the result of this to let the app answer."""
    monkeypatch.setattr(calls, "COLLECT_AHEAD", 3600)
    status = asyncio.get_running_loop().create_future()

    async def works(request):
        return web.Response(status=await status)

    app.handlers["/slow"] = works
    return status


@pytest.mark.parametrize(("status", "charged"), [(200, 10_000), (500, 0)])
async def test_the_proof_is_settled_in_time_and_pays_only_for_a_good_answer(
    seller, payer, http, slow, status, charged
):
    gateway = await seller()
    call = asyncio.ensure_future(http.get(f"{gateway.url}/slow", headers=payer.headers()))
    await eventually(lambda: any(e.sale.held == 10_000 for e in gateway.orchestrator.calls.open))
    slow.set_result(status)
    assert ((answer := await call).status, "Payment-Response" in answer.headers) == (status, True)
    (balance,) = (await settled_books(gateway)).values()
    assert (balance.paid_in, balance.charged) == (10_000, charged)


async def test_the_call_ends_if_that_settlement_fails(seller, payer, http, slow, facilitator, app):
    gateway = await seller()
    facilitator.settle = answering(success=False, errorReason="insufficient_funds")
    assert (await http.get(f"{gateway.url}/slow", headers=payer.headers())).status == 402
    await eventually(lambda: not app.open_requests)
    (balance,) = (await settled_books(gateway)).values()
    assert balance.paid_in == 0
