"""A seller whose offer has changed since its challenge takes nothing, and is asked again."""

from ce_gateway import Refusal, hookimpl
from tests.payer.money import earned, paid_in

PAYING = ("Livepeer-Payment", "CE-Cumulative", "Gateway-Balance-Token")


class Changes:
    """Runs `change` as each of the next `times` paid requests arrives."""

    times = 0

    async def change(self):
        raise Refusal(409, "the offer has changed", reason="stale_manifest")

    @hookimpl
    async def requestheaders(self, flow):
        if self.times and any(name in flow.request.headers for name in PAYING):
            self.times -= 1
            await self.change()


async def test_a_call_is_served_at_a_price_that_was_cut_after_its_challenge(rail, app, http):
    seller = await rail.seller(changes := Changes())
    secret, half = seller.registration["heartbeat_secret"], {"price": 0.0005, "unit": "fixed"}
    changes.times = 1
    changes.change = lambda: seller.register(secret=secret, mode="single-shot", price_info=half)
    proxy = await rail.proxy(seller.runner_url)
    assert (await http.post(proxy.url, data=bytes(300_000))).status == 200
    assert await seller.metric("refusals_total", reason="stale_manifest") == 1
    assert (len(app.requests), await earned(seller)) == (1, rail.fee // 2)
    void = rail.fee if rail.name == "tickets" else 0
    assert round(proxy.budget.spent - await paid_in(seller)) == void


async def test_change_is_drawn_under_the_new_offer(rail, http):
    seller = await rail.seller(changes := Changes())
    proxy = await rail.proxy(seller.runner_url)
    assert (await http.get(f"{proxy.url}/status?is=500")).status == 500
    spent, changes.times = proxy.budget.spent, 1
    assert (await http.get(proxy.url)).status == 200
    assert (changes.times, proxy.budget.spent) == (0, spent)


async def test_a_receipt_outlasts_a_seller_that_keeps_changing(credits, http):
    seller = await credits.seller(changes := Changes())
    proxy, changes.times = await credits.proxy(seller.runner_url), 3
    assert [(await http.get(proxy.url)).status for _ in range(2)] == [409, 200]
    assert proxy.budget.spent == await earned(seller) == credits.fee


async def test_a_seller_cannot_get_two_ceilings_of_tickets_for_every_call(tickets, http):
    seller = await tickets.seller(changes := Changes())
    proxy, statuses = await tickets.proxy(seller.runner_url, max_price=tickets.fees(1.5)), []
    for _ in range(3):
        changes.times = 1
        statuses.append((await http.get(proxy.url)).status)
    assert (statuses, round(proxy.budget.spent / tickets.fee)) == ([200, 402, 402], 4)
