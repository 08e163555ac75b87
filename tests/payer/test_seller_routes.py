"""A seller's `/balance` and `/top-up`, through a proxy that pays in tickets or credits."""

from tests.customers.shop import bearer
from tests.support.admin import Operator
from tests.support.books import settled_books


async def test_top_ups_of_any_size_credit_a_customer_at_a_runners_seller(rail, http, app):
    rail.sections["customers"] = {}
    seller = await rail.seller()
    operator, proxy = Operator.of(seller.gateway, http), await rail.proxy(seller.runner_url)
    ada = await operator.ask("POST", "customers", 200, json={"name": "ada"})
    for usd, total in ("0.01", "0.01"), ("0.02", "0.03"):
        answer = await http.post(f"{proxy.url}/_ce/top-up?usd={usd}", headers=bearer(ada["key"]))
        assert await answer.json() == {"id": ada["id"], "balance_usd": total}
    assert (int(proxy.budget.spent), app.requests) == (30 * rail.fee, [])


async def test_only_a_payer_that_is_one_buyer_can_recover_a_key(rail, http):
    rail.sections["customers"] = {}
    proxy = await rail.proxy((await rail.seller()).runner_url)
    url = f"{proxy.url}/_ce/top-up?usd=0.01"
    assert (await http.post(url)).status == 200
    again = await (await http.post(f"{url}&recover=true")).json()
    assert again["recovered"] == (rail.name == "credits")


async def test_the_balance_is_the_change_and_asking_for_it_is_free(rail, http):
    seller = await rail.seller()
    proxy = await rail.proxy(app="echo", discovery=seller.url)
    assert (await http.get(f"{proxy.url}/status?is=500")).status == 500
    await settled_books(seller)
    told = await (await http.get(f"{proxy.url}/_ce/balance")).json()
    assert (told["rail"], told["balance_usd"]) == (rail.name, "0.001")
    assert int(proxy.budget.spent) == rail.fee


async def test_a_key_goes_to_none_of_several_sellers(tickets, listing, http):
    records = [record for _ in range(2) for record in await (await tickets.seller()).runners()]
    proxy = await tickets.proxy(**await listing(*records))
    answer = await http.post(f"{proxy.url}/_ce/top-up?usd=1", headers=bearer("sk-ce-1"))
    assert (answer.status, answer.headers["Gateway-Refusal"]) == (409, "several_sellers")
