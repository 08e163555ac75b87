"""`ce-gateway pay --wallet`."""

import asyncio
import os
import signal
from contextlib import AsyncExitStack

import aiohttp
import openai
import pytest
from aiohttp import web

from ce_gateway import ConfigError
from ce_gateway.gateway import Gateway, load_config
from ce_gateway_payer.command import paying_proxy
from ce_gateway_payer.spending import refilling
from ce_gateway_tickets.keystore import write_keystore
from ce_gateway_tickets.protocol.keys import Key
from ce_gateway_x402.wallet import api_keys
from ce_gateway_x402.wallet.kind import X402
from tests.payer.money import FullQueue
from tests.support.admin import Operator
from tests.support.books import charges, settled_books
from tests.support.process import COMMAND
from tests.support.waiting import eventually
from tests.x402.parties import OUT_OF_GAS, PAY_TO, PRICE, USDC, answering, decoded, encoded

HELLO = {"model": "parrot", "messages": [{"role": "user", "content": "hi"}]}
DEV = {"x402": {"network": "dev"}}


def settled(facilitator):
    return [int(each["paymentRequirements"]["amount"]) for each in facilitator.asked["settle"]]


async def reason(http, url):
    return (await http.get(url)).headers.get("Gateway-Refusal")


async def test_a_failed_call_costs_nothing_and_the_budget_ends_the_run(seller, buyer, http):
    gateway = await seller(sections=DEV)
    proxy = await buyer(gateway.url, budget="0.02")
    for path, status in [("/fail", 500)] * 3 + [("/work", 200)] * 2:
        assert (await http.get(proxy.url + path)).status == status
        (balance,) = (await settled_books(gateway)).values()
    assert await reason(http, proxy.url) == "budget_spent"
    assert proxy.budget.spent == balance.charged == 2 * PRICE


async def test_an_empty_wallet_does_not_use_up_the_budget(seller, facilitator, buyer, http):
    facilitator.verify = answering(isValid=False, invalidReason="insufficient_funds")
    proxy = await buyer((await seller()).url)
    assert [await reason(http, proxy.url) for _ in range(4)] == ["insufficient_funds"] * 4
    assert proxy.budget.spent == PRICE


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        ({"max_price": "0.009"}, "too_dear"),
        ({"network": "base"}, "wrong_rail"),
        ({"asset": PAY_TO, "asset_decimals": "6"}, "wrong_rail"),
    ],
)
@pytest.mark.parametrize("price", [("0.01", "fixed"), ("36", "hour")])
async def test_it_signs_nothing_too_dear_or_in_other_money(
    seller, facilitator, buyer, http, flags, cause, price
):
    proxy = await buyer((await seller(*price, {"customers": {}})).url, **flags)
    assert await reason(http, proxy.url) == cause
    assert (proxy.budget.spent, facilitator.asked["verify"]) == (0, [])


async def test_it_pays_a_seller_of_version_1_but_not_a_raised_price(app, buyer, payer, http):
    offer = {"scheme": "exact", "network": "base-sepolia", "asset": USDC, "payTo": PAY_TO}
    offer |= {"maxAmountRequired": "500", "maxTimeoutSeconds": 10**9}

    async def sells(request):
        if "X-PAYMENT" in request.headers:
            return web.json_response(decoded(request.headers["X-PAYMENT"]))
        others = [None, offer | {"scheme": "upto"}, offer | {"maxAmountRequired": "-1"}]
        return web.json_response({"x402Version": 1, "accepts": [*others, offer]}, status=402)

    app.handlers["/"] = sells
    proxy = await buyer(app.url)
    proof = await (await http.get(proxy.url, headers={"X-PAYMENT": encoded({})})).json()
    signed = proof["payload"]["authorization"]
    numbers = {name: int(signed[name]) for name in ("value", "validAfter", "validBefore")}
    assert proof["payload"] == payer.proof(**numbers, nonce=signed["nonce"])["payload"]
    assert (numbers["value"], numbers["validBefore"] - numbers["validAfter"]) == (500, 4200)
    offer["maxAmountRequired"] = "501"
    assert await reason(http, proxy.url) == "too_dear"


async def test_it_tops_up_by_itself_for_a_price_by_the_token(seller, facilitator, llm, buyer):
    gateway = await seller(sections=llm)
    proxy = await buyer(gateway.url, budget="0.3", top_up="0.1")
    async with openai.AsyncOpenAI(base_url=f"{proxy.url}/v1", api_key="x", max_retries=0) as client:
        await asyncio.gather(*(client.chat.completions.create(**HELLO) for _ in range(3)))
        with pytest.raises(openai.APIStatusError, match="the budget cannot cover"):
            for _ in range(100):
                await client.chat.completions.create(**HELLO)
    assert (settled(facilitator), proxy.budget.spent) == ([100_000] * 3, 300_000)
    books = await settled_books(gateway)
    (key,) = (balance for (rail, _), balance in books.items() if rail == "customers")
    assert key.charged > 0.23e18


async def test_a_key_outlasts_the_run_that_bought_it(seller, facilitator, keystore, http, tmp_path):
    gateway = await seller("0.0005", "fixed", {"customers": {}})
    flags = {"listen": "127.0.0.1:0", "wallet": keystore, "network": "dev", "budget": "1"}
    for _ in range(2):
        proxy = paying_proxy({**flags, "url": gateway.url}, [X402])
        config = load_config(None, {"data_dir": str(tmp_path / "kept")}, [proxy])
        async with AsyncExitStack() as run:
            url = (await run.enter_async_context(Gateway(config))).urls["pay"]
            assert "sk-ce" not in await (response := await http.get(url)).text()
            assert response.status == 200
    assert (settled(facilitator), proxy.budget.spent) == ([250_000], 0)


async def test_a_stream_by_the_second_is_topped_up_as_it_goes(
    seller, facilitator, buyer, http, monkeypatch
):
    monkeypatch.setattr(refilling, "REFILL_SECONDS", 0.1)
    proxy = await buyer((await seller("3.6", "hour", {"customers": {}})).url, top_up="0.01")
    async with http.get(f"{proxy.url}/events") as response:
        await eventually(lambda: len(facilitator.transactions) > 1, within=30)
        assert await response.content.readuntil(b"\n\n") == b"data: 1\n\n"
    assert settled(facilitator)[:2] == [20_000, 10_000]


async def test_a_session_by_the_second_is_bought_with_a_key_and_stopped_when_idle(
    orchestrator, buyer, http
):
    orch = await orchestrator(sections=DEV | {"customers": {}})
    await orch.register(price_info={"price": 3.6, "unit": "hour"})
    proxy = await buyer(f"{orch.url}/apps/r1/session", idle_timeout="300ms")
    assert (await http.get(proxy.url)).status == 200
    (entry,) = await eventually(lambda: charges(orch.gateway.store))
    assert (entry["rail"], entry["outcome"]) == ("customers", "client_stop")


async def test_the_command_unlocks_a_keystore_and_prints_its_total(seller, http, tmp_path, stack):
    write_keystore(tmp_path / "locked.json", Key.generate(), "open sesame", light=True)
    process = await asyncio.create_subprocess_exec(
        *(*COMMAND, "pay", "--listen=127.0.0.1:0", "--wallet=locked.json", "--network=dev"),
        *("--budget=1", "--state-dir=state", f"--url={(await seller(sections=DEV)).url}"),
        stdout=asyncio.subprocess.PIPE,
        env=os.environ | {"CE_WALLET_PASSWORD": "open sesame"},
        cwd=tmp_path,
    )
    stack.callback(lambda: process.returncode is None and process.kill())
    assert (await http.get((await process.stdout.readline()).decode().split()[-1])).status == 200
    process.send_signal(signal.SIGINT)
    assert (await process.communicate())[0] == b"In all, spent 0.01 USD of 1 USD\n"


async def test_a_seller_that_keeps_top_ups_gets_only_one(app, buyer, http):
    async def top_up(request):
        if "PAYMENT-SIGNATURE" in request.headers:
            return web.json_response({"key": "sk-ce-1"})
        offer = {"scheme": "exact", "amount": "250000", "payTo": PAY_TO, "maxTimeoutSeconds": 60}
        required = encoded({"x402Version": 2, "accepts": [offer | money]})
        return web.Response(status=402, headers={"PAYMENT-REQUIRED": required})

    money = {"network": "eip155:84532", "asset": USDC}
    pointer = money | {"top_up_url": f"{app.url}/top-up"}
    app.handlers |= {"/top-up": top_up, "/balance": answering(balance_usd="0")}
    app.handlers["/"] = answering(402, x402=pointer, price_usd="0.0001", unit="fixed")
    proxy = await buyer(app.url)
    assert [await reason(http, proxy.url) for _ in range(3)][1:] == ["keeps_fees"] * 2
    assert proxy.budget.spent == 250_000


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ({"network": None}, "--network: Field required"),
        ({"network": "bsae"}, 'did you mean "base"'),
        ({"network": "eip155:1"}, "--asset and --asset-decimals"),
        ({"wallet_password": "wrong"}, "put it in CE_WALLET_PASSWORD"),
    ],
)
async def test_a_wrong_flag_says_what_to_change(buyer, app, flags, message):
    with pytest.raises(ConfigError, match=message):
        await buyer(app.url, **flags)


async def breaks_off(request):
    response = web.StreamResponse()
    await response.prepare(request)
    await asyncio.sleep(0.3)
    request.transport.abort()
    return response


async def leave_a_balance(http, app, url):
    """A call that is settled at its headers, and then not served."""
    app.handlers["/breaks"] = breaks_off
    with pytest.raises(aiohttp.ClientPayloadError):
        await (await http.get(f"{url}/breaks")).read()


async def test_a_call_that_the_balance_pays_for_takes_nothing_from_the_budget(
    seller, facilitator, app, buyer, http
):
    gateway = await seller()
    proxy = await buyer(gateway.url, budget="0.01")
    await leave_a_balance(http, app, proxy.url)
    for path, status in [("/fail", 500), ("/fail", 500), ("/work", 200)]:
        assert (await http.get(proxy.url + path)).status == status
    (balance,) = (await settled_books(gateway)).values()
    assert proxy.budget.spent == balance.charged == sum(settled(facilitator)) == PRICE


async def test_a_transfer_that_only_named_the_payer_pays_for_a_later_call(
    seller, facilitator, app, buyer, http
):
    gateway = await seller()
    await leave_a_balance(http, app, (await buyer(gateway.url)).url)
    await settled_books(gateway)
    without_token = await buyer(gateway.url, budget="0.01")
    for path, status in [("/fail", 500), ("/work", 200), ("/work", 200)]:
        assert (await http.get(without_token.url + path)).status == status
        await settled_books(gateway)
    assert (without_token.budget.spent, settled(facilitator)) == (PRICE, [PRICE] * 2)


async def test_a_facilitator_that_cannot_settle_does_not_use_up_the_budget(
    seller, facilitator, buyer, http, no_pause
):
    facilitator.settle = OUT_OF_GAS
    proxy = await buyer((await seller()).url, budget="0.01")
    assert [await reason(http, proxy.url) for _ in range(4)] == ["facilitator_down"] * 4
    facilitator.settle = facilitator.settled
    assert ((await http.get(proxy.url)).status, proxy.budget.spent) == (200, PRICE)


@pytest.mark.parametrize(("price", "spent"), [("0.01", PRICE), ("0.0005", 250_000)])
async def test_a_full_queue_does_not_use_up_the_budget(start, selling, buyer, http, price, spent):
    queue = FullQueue("PAYMENT-SIGNATURE", "Gateway-Balance-Token")
    gateway = await start(selling(price, "fixed", {"customers": {}}), [queue])
    proxy = await buyer(gateway.urls["orchestrator"])
    assert [await reason(http, proxy.url) for _ in range(4)] == ["queue_full"] * 4
    queue.reason = None
    assert ((await http.get(proxy.url)).status, proxy.budget.spent) == (200, spent)


async def test_a_first_top_up_whose_answer_is_lost_is_not_lost(
    seller, facilitator, buyer, http, monkeypatch
):
    async def slow(request):
        await mined.wait()
        return await facilitator.settled(request)

    mined, facilitator.settle = asyncio.Event(), slow
    gateway = await seller("0.0005", "fixed", {"customers": {"min_top_up": "0.001"}})
    proxy = await buyer(gateway.url, top_up="0.001")
    with monkeypatch.context() as patch:
        patch.setattr(api_keys, "TOP_UP_SECONDS", 0.5)
        assert await reason(http, proxy.url) == "no_answer"
    mined.set()
    await eventually(lambda: charges(gateway.store, "credit"))
    assert [(await http.get(proxy.url)).status for _ in range(4)] == [200] * 4
    assert (settled(facilitator), proxy.budget.spent) == ([1000] * 2, 2000)


async def test_an_empty_key_that_is_revoked_is_replaced(seller, facilitator, buyer, http):
    gateway = await seller("0.0005", "fixed", {"customers": {"min_top_up": "0.001"}})
    proxy, operator = await buyer(gateway.url, top_up="0.001"), Operator.of(gateway, http)
    assert [(await http.get(proxy.url)).status for _ in range(2)] == [200] * 2
    (customer,) = (await operator.get("customers"))["customers"]
    await operator.ask("DELETE", f"customers/{customer['id']}", 200)
    assert ((await http.get(proxy.url)).status, settled(facilitator)) == (200, [1000] * 2)
