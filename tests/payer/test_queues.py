"""A seller whose queue turns a request away has not taken its proof, nor asked its app."""

import pytest

from ce_gateway import Refusal, hookimpl
from ce_gateway_payer.spending import funding
from tests.payer.money import FullQueue, earned

REASONS = ["queue_full", "queue_timeout"]


@pytest.fixture
def queue():
    return FullQueue("Livepeer-Payment", "CE-Cumulative", "Gateway-Balance-Token")


@pytest.mark.parametrize("reason", REASONS)
async def test_the_payment_is_kept_for_the_next_call(rail, queue, http, reason):
    seller, queue.reason = await rail.seller(queue), reason
    proxy = await rail.proxy(seller.runner_url, budget=rail.fees(1))
    for _ in range(4):
        answer = await http.get(proxy.url)
        told = answer.headers["Gateway-Refusal"], answer.headers["Retry-After"]
        assert (answer.status, *told) == (429, reason, "2")
    queue.reason = None
    assert (await http.get(proxy.url)).status == 200
    assert int(proxy.budget.spent) == await earned(seller) == rail.fee


@pytest.mark.parametrize("reason", [*REASONS, "rate_limited"])
async def test_an_unpaid_request_moves_to_another_seller(tickets, listing, http, reason):
    class Full:
        @hookimpl
        def requestheaders(self, flow):
            if flow.kind == "call":
                raise Refusal(429, "no room", reason=reason)

    full, free = await tickets.seller(Full()), await tickets.seller()
    proxy = await tickets.proxy(**await listing(*await full.runners(), *await free.runners()))
    assert (await http.get(proxy.url)).status == (200 if reason in REASONS else 429)


async def test_the_next_try_of_a_paid_request_goes_to_another_seller(tickets, queue, listing, http):
    full, free = await tickets.seller(queue), await tickets.seller()
    proxy = await tickets.proxy(**await listing(*await full.runners(), *await free.runners()))
    assert [(await http.get(proxy.url)).status for _ in range(2)] == [429, 200]


async def test_no_seconds_are_signed_for_the_wait(credits, queue, http, monkeypatch):
    monkeypatch.setattr(funding, "SHORTEST", 0.05)
    monkeypatch.setattr(funding.SessionFunder, "_due_in", 0)
    proxy = await credits.proxy((await credits.seller(queue, unit="hour")).runner_url)
    queue.reason, queue.seconds = "queue_timeout", 0.5
    assert (await http.get(proxy.url)).status == 429
    assert proxy.budget.spent == 6 * credits.fee
