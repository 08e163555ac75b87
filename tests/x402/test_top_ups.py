"""A seller's `/balance` and `/top-up`, through `ce-gateway pay --wallet`."""

from contextlib import AsyncExitStack

import pytest
from aiohttp import web

from ce_gateway.gateway import Gateway, load_config
from ce_gateway_payer.command import paying_proxy
from ce_gateway_x402.wallet.kind import X402
from tests.customers.shop import bearer
from tests.support.admin import Operator
from tests.support.books import settled_books
from tests.x402.parties import PAY_TO, PRICE, USDC, encoded, refusal

CUSTOMERS = {"customers": {}}


async def add_customer(gateway, http):
    return await Operator.of(gateway, http).ask("POST", "customers", 200, json={"name": "ada"})


@pytest.mark.parametrize(("root", "base"), [("", "/_ce"), ("/v1", "/_ce"), ("/_ce", "")])
async def test_a_top_up_credits_the_customer_whose_key_it_has(seller, buyer, app, http, root, base):
    gateway = await seller(sections=CUSTOMERS)
    ada, proxy = await add_customer(gateway, http), await buyer(gateway.url + root)
    url = proxy.url + base
    for usd, headers in ("0.1", bearer(ada["key"])), ("0.2", {"X-Api-Key": ada["key"]}):
        answer = await http.post(f"{url}/top-up?usd={usd}", headers=headers)
        assert (await answer.json())["id"] == ada["id"]
        assert "Gateway-Balance-Token" not in answer.headers
    told = await http.get(f"{proxy.url}/_ce/balance", headers=bearer(ada["key"]))
    balance = await told.json()
    assert (balance["balance_usd"], proxy.budget.spent, app.requests) == ("0.3", 300_000, [])


async def test_a_top_up_with_a_wrong_key_or_amount_costs_nothing(seller, buyer, http):
    gateway = await seller(sections=CUSTOMERS)
    key, proxy = (
        (await add_customer(gateway, http))["key"],
        await buyer(gateway.url, max_price="0.5"),
    )
    for query, headers, expected in [
        ("usd=0.1", bearer(key[:-1]), (401, "wrong_key")),
        ("usd=0.1", bearer(key) | {"X-Api-Key": key[:-1]}, (400, "two_keys")),
        ("usd=0.001", bearer(key), (400, "bad_amount")),
        ("usd=lots", bearer(key), (400, "bad_amount")),
        ("", bearer(key), (400, "bad_amount")),
        ("usd=0.6", bearer(key), (402, "too_dear")),
    ]:
        answer = await http.post(f"{proxy.url}/_ce/top-up?{query}", headers=headers)
        assert refusal(answer) == expected
    assert proxy.budget.spent == 0


async def test_a_top_up_and_the_calls_around_it_each_have_their_own_ceiling(seller, buyer, http):
    proxy = await buyer((await seller(sections=CUSTOMERS)).url)
    assert (await http.get(proxy.url)).status == 200
    bought = await http.post(f"{proxy.url}/_ce/top-up?usd=0.5", headers=bearer("unused"))
    assert (await bought.json())["key"].startswith("sk-ce-")
    assert ((await http.get(proxy.url)).status, proxy.budget.spent) == (200, 500_000 + 2 * PRICE)


async def test_a_top_up_costs_no_more_than_it_buys(app, buyer, http):
    async def balance(request):
        return web.Response(status=401, headers={"Gateway-Refusal": "unknown_payer"})

    async def top_up(request):
        offer = {"scheme": "exact", "amount": "100001", "payTo": PAY_TO, "maxTimeoutSeconds": 60}
        offer |= {"network": "eip155:84532", "asset": USDC}
        required = encoded({"x402Version": 2, "accepts": [offer]})
        return web.Response(status=402, headers={"PAYMENT-REQUIRED": required})

    app.handlers |= {"/_ce/balance": balance, "/_ce/top-up": top_up}
    proxy = await buyer(app.url)
    assert refusal(await http.post(f"{proxy.url}/_ce/top-up?usd=0.1")) == (402, "too_dear")


async def test_a_seller_that_is_no_gateway_gets_no_key(app, buyer, http):
    proxy, key = await buyer(app.url), "sk-ce-" + "1" * 48
    answer = await http.post(f"{proxy.url}/_ce/top-up?usd=0.1", headers=bearer(key))
    assert refusal(answer) == (404, "no_balance")
    assert key not in str([request.headers for request in app.requests])


async def test_the_balance_is_that_of_the_key_which_any_run_has_bought(
    seller, keystore, http, tmp_path
):
    async def run_proxy():
        proxy = paying_proxy({**flags, "url": gateway.url}, [X402])
        config = load_config(None, {"data_dir": str(tmp_path / "kept")}, [proxy])
        return (await run.enter_async_context(Gateway(config))).urls["pay"]

    async def balance():
        answer = await http.get(f"{url}/_ce/balance", headers=bearer("unused"))
        assert "sk-ce" not in await answer.text()
        return (await answer.json()).get("balance_usd", refusal(answer))

    gateway = await seller("0.0005", "fixed", CUSTOMERS)
    flags = {"listen": "127.0.0.1:0", "wallet": keystore, "network": "dev", "budget": "1"}
    async with AsyncExitStack() as run:
        url = await run_proxy()
        assert await balance() == (404, "no_balance")
        assert (await http.get(url)).status == 200
        await settled_books(gateway)
        assert await balance() == "0.2495"
    async with AsyncExitStack() as run:
        url = await run_proxy()
        assert await balance() == "0.2495"
