"""What was signed and not charged buys later calls."""

import asyncio
from types import SimpleNamespace

import openai
import pytest
from aiohttp import web

from ce_gateway import Price, Refusal, hookimpl
from ce_gateway_credits.client import NodeClient, NodeError
from tests.payer.money import Prices, earned, paid_in
from tests.support.books import charges
from tests.support.programs import free_port
from tests.support.waiting import eventually


async def status(http, url):
    async with http.get(url, allow_redirects=False) as answer:
        await answer.read()
        return answer.status


@pytest.mark.parametrize("failure", [429, 500])
async def test_the_openai_clients_retries_earn_nothing_and_sign_one_fee(rail, http, app, failure):
    async def fails(request):
        return web.Response(status=failure, headers={"Retry-After-Ms": "1"})

    app.handlers["/v1/models"] = fails
    seller = await rail.seller()
    proxy = await rail.proxy(seller.runner_url)
    async with openai.AsyncOpenAI(base_url=f"{proxy.url}/v1", api_key="unused") as client:
        with pytest.raises(openai.APIStatusError):
            await client.models.list()
    assert (len(app.requests), await earned(seller)) == (3, 0)
    answer = await http.get(proxy.url)
    assert (answer.status, "Gateway-Balance-Token" in answer.headers) == (200, False)
    assert int(proxy.budget.spent) == await earned(seller) == rail.fee


async def test_a_dead_app_does_not_drain_the_budget(rail, http, app):
    seller = await rail.seller(runner_url=f"http://127.0.0.1:{(port := free_port())}")
    proxy = await rail.proxy(seller.runner_url, budget=rail.fees(20))
    assert {await status(http, proxy.url) for _ in range(23)} == {502, 503}
    assert (int(proxy.budget.spent), await earned(seller)) == (rail.fee, 0)
    runner = web.AppRunner(application := web.Application())
    application.router.add_get("/", app.handlers["/slow"])
    await runner.setup()
    await web.TCPSite(runner, "127.0.0.1", port).start()
    try:
        assert await status(http, proxy.url) == 200
    finally:
        await runner.cleanup()
    assert int(proxy.budget.spent) == await earned(seller) == rail.fee


async def test_the_gateways_timeout_and_a_redirect_for_a_slash_cost_nothing(rail, http, app):
    async def add_slash(request):
        return web.Response(status=307, headers={"Location": f"{app.url}/items/"})

    app.handlers["/items"] = add_slash
    rail.sections["proxy"] = {"response_header_timeout": "1s"}
    seller = await rail.seller()
    proxy = await rail.proxy(seller.runner_url)
    assert await status(http, f"{proxy.url}/silent") in (502, 504)
    assert await status(http, f"{proxy.url}/items") == 307
    assert await earned(seller) == 0
    assert await status(http, f"{proxy.url}/items/") == 200
    assert int(proxy.budget.spent) == await earned(seller) == rail.fee


async def test_what_a_full_runner_did_not_take_buys_later_calls(rail, http, restartable):
    seller = await rail.seller(capacity=2)
    proxy = await restartable(rail, seller.runner_url)
    statuses = await asyncio.gather(*(status(http, f"{proxy.url}/slow") for _ in range(40)))
    served, signed = statuses.count(200), int(proxy.budget.spent)
    assert set(statuses) == {200, 503}
    assert await earned(seller) == served * rail.fee < signed <= 40 * rail.fee
    await proxy.stop()
    proxy = await restartable(rail, seller.runner_url)
    for _ in range(signed // rail.fee - served):
        assert await status(http, proxy.url) == 200
    assert (proxy.budget.spent, await earned(seller)) == (0, signed // rail.fee * rail.fee)


async def test_calls_while_the_payers_node_is_down_cost_nothing(credits, network, http):
    buyer = await network.process(listen=f"127.0.0.1:{free_port()}")
    await buyer.funded()
    seller = await credits.seller()
    proxy = await credits.proxy(seller.runner_url, node=buyer.url, node_token=buyer.token)

    async def client():
        return {await status(http, proxy.url) for _ in range(7)}

    assert await status(http, proxy.url) == 200
    await buyer.process.kill()
    assert await asyncio.gather(*(client() for _ in range(30))) == [{502}] * 30
    await buyer.process.start()
    assert await status(http, proxy.url) == 200
    assert proxy.budget.spent == await paid_in(seller) == await earned(seller) == 2 * credits.fee


async def test_a_short_call_by_the_hour_leaves_the_rest_for_the_next(rail, http):
    seller = await rail.seller(unit="hour")
    proxy = await rail.proxy(seller.runner_url)
    opening = {"tickets": 10, "credits": 6}[rail.name] * rail.fee
    for calls in range(1, 5):
        assert await status(http, f"{proxy.url}/slow") == 200
        assert (int(proxy.budget.spent), await earned(seller)) == (opening, calls * rail.fee)


async def test_a_price_by_usage_is_topped_up_with_only_what_is_missing(rail, http):
    seller = await rail.seller(Prices())
    proxy = await rail.proxy(seller.runner_url, max_price=rail.fees(4))
    for calls in range(1, 4):
        assert await status(http, f"{proxy.url}?price=usage") == 200
        assert int(proxy.budget.spent) == (calls + 3) * rail.fee
    urls = [f"{proxy.url}/slow?price=usage"] * 30
    for _ in range(3):
        assert set(await asyncio.gather(*(status(http, url) for url in urls))) == {200}
    assert await earned(seller) == 93 * rail.fee
    assert proxy.budget.spent <= (93 + 30 * 4) * rail.fee


@pytest.mark.parametrize("listed", ["hour", "free"])
async def test_a_quoted_fee_is_paid_once_whatever_is_listed(rail, http, listed):
    class Quote:
        @hookimpl
        def quote_price(self, flow):
            return Price.of("0.002", "fixed") if flow.kind == "call" else None

    seller = await rail.seller(Quote(), unit=listed)
    proxy = await rail.proxy(seller.runner_url)
    assert [await status(http, proxy.url) for _ in range(2)] == [200, 200]
    assert int(proxy.budget.spent) == await earned(seller) == 4 * rail.fee


async def test_change_does_not_hide_a_price_above_the_ceiling(rail, http):
    seller = await rail.seller(Prices())
    proxy = await rail.proxy(seller.runner_url, max_price=rail.fees(2))
    assert await status(http, f"{proxy.url}/status?is=500") == 500
    assert await status(http, f"{proxy.url}?price=dear") == 402
    assert (int(proxy.budget.spent), await earned(seller)) == (rail.fee, 0)


async def test_nor_does_it_once_the_balance_token_has_expired(rail, http, monkeypatch):
    seller = await rail.seller(Prices())
    proxy = await rail.proxy(seller.runner_url, max_price=rail.fees(2))
    assert await status(http, f"{proxy.url}/status?is=500") == 500
    monkeypatch.setattr("ce_gateway.payments.tokens.time", SimpleNamespace(time=lambda: 10**11))
    assert await status(http, f"{proxy.url}?price=dear") == 402
    assert (int(proxy.budget.spent), await earned(seller)) == (rail.fee, 0)


async def test_a_runner_that_lists_no_price_is_held_to_its_first(rail, http):
    proxy = await rail.proxy((await rail.seller(Prices(), unit="free")).runner_url)
    statuses = [await status(http, f"{proxy.url}?price={p}") for p in ("dear", "usage", "dear")]
    assert (statuses, int(proxy.budget.spent)) == ([200, 402, 200], 6 * rail.fee)


async def test_it_backs_off_from_a_seller_that_keeps_fees_for_failures(rail, http):
    class Keeps:
        @hookimpl
        def charges_status(self):
            return True

    async def is_served():
        return await status(http, proxy.url) == 200

    proxy = await rail.proxy((await rail.seller(Keeps())).runner_url)
    answers = [await http.get(f"{proxy.url}/status?is=500") for _ in range(6)]
    assert [answer.status for answer in answers] == [500] * 2 + [503] * 4
    assert answers[-1].headers["Gateway-Refusal"] == "keeps_fees"
    assert int(answers[-1].headers["Retry-After"]) > 0
    assert int(proxy.budget.spent) == 2 * rail.fee
    await eventually(is_served)


async def test_a_token_that_has_expired_is_replaced_for_one_unit(rail, http):
    class Expire:
        @hookimpl
        def requestheaders(self, flow):
            if "Gateway-Balance-Token" in flow.request.headers and not refused:
                refused.append(flow)
                raise Refusal(403, "too old", reason="balance_token_expired")

    refused, seller = [], await rail.seller(Expire())
    proxy = await rail.proxy(seller.runner_url)
    assert [await status(http, f"{proxy.url}/status?is={s}") for s in (500, 200)] == [500, 200]
    assert (len(refused), int(proxy.budget.spent)) == (1, rail.fee + 1)


async def test_a_fee_too_large_for_default_tickets_names_the_settings(tickets, http, caplog):
    seller = await tickets._orchestrator(sections=tickets.sections)
    await seller.register(mode="single-shot", price_info={"price": 0.5, "unit": "fixed"})
    proxy = await tickets.proxy(f"{seller.url}/apps/r1/app")
    warnings, answer = caplog.text, await http.get(proxy.url)
    assert (answer.status, proxy.budget.spent) == (402, 0)
    for text in (warnings, (await answer.json())["error"]["message"]):
        assert "ticket_ev" in text and "max_batch_ev" in text


async def test_a_channel_locks_a_part_of_the_budget_and_serves_the_next_run(
    credits, restartable, http
):
    seller = await credits.seller()
    for _ in range(2):
        proxy = await restartable(credits, seller.runner_url, budget=credits.fees(100))
        assert await status(http, proxy.url) == 200
        await proxy.stop()
        assert await credits.buyer.amount("locked_channels") == 25 * credits.fee
    assert await paid_in(seller) == await earned(seller) == 2 * credits.fee


@pytest.mark.parametrize("mishap", ["late", "unanswered"])
async def test_a_channel_that_comes_after_its_run_is_still_used(
    credits, restartable, http, monkeypatch, mishap
):
    async def held_back(node, *opening):

        channel_id = await open_channel(node, *opening)
        if mishap == "unanswered":
            raise NodeError("the connection broke")
        return channel_id

    async def none_yet(node):
        return []

    open_channel, seller = NodeClient.open_channel, await credits.seller()
    with monkeypatch.context() as patch:
        patch.setattr("ce_gateway_credits.wallet.channels.CONFIRM_SECONDS", 0.5)
        patch.setattr("ce_gateway_credits.wallet.channels.MAX_OPENINGS", 1)
        patch.setattr(NodeClient, "open_channel", held_back)
        patch.setattr(NodeClient, "channels", none_yet)
        proxy = await restartable(credits, seller.runner_url)
        assert await status(http, proxy.url) == {"late": 504, "unanswered": 502}[mishap]
        await proxy.stop()
    (channel,) = await eventually(lambda: credits.buyer.get("/channels"))
    assert await status(http, (await restartable(credits, seller.runner_url)).url) == 200
    assert await credits.buyer.get("/channels") == [channel]


async def test_a_dropped_opening_is_sent_again_and_is_used_too_if_it_comes_late(
    credits, http, monkeypatch
):
    async def first_is_hidden(node):
        return [each for each in await channels(node) if each.channel_id not in opened[:1]]

    async def noted(node, *opening):
        opened.append(await open_channel(node, *opening))
        return opened[-1]

    opened, open_channel, channels = [], NodeClient.open_channel, NodeClient.channels
    seller = await credits.seller()
    proxy = await credits.proxy(seller.runner_url, budget=credits.fees(4))
    monkeypatch.setattr(NodeClient, "open_channel", noted)
    with monkeypatch.context() as patch:
        patch.setattr(NodeClient, "channels", first_is_hidden)
        assert await status(http, proxy.url) == 200
    assert await status(http, proxy.url) == 200
    assert await earned(seller) == 2 * credits.fee
    assert [each["reference"] for each in await charges(seller.gateway.store)] == opened[::-1]


async def test_openings_that_are_never_listed_are_not_sent_without_end(credits, http, monkeypatch):
    async def dropped(node, *opening):
        openings.append(opening)
        if len(openings) == 3:
            monkeypatch.setattr("ce_gateway_credits.wallet.channels.CONFIRM_SECONDS", 1)
        return f"{len(openings):064x}"

    openings, proxy = [], await credits.proxy((await credits.seller()).runner_url)
    monkeypatch.setattr("ce_gateway_credits.wallet.channels.DROPPED_AFTER_BLOCKS", 0)
    monkeypatch.setattr(NodeClient, "open_channel", dropped)
    assert (await status(http, proxy.url), len(openings), len(set(openings))) == (504, 3, 3)


async def test_the_default_ceiling_allows_each_of_a_sellers_price_rules(rail, http):
    rules = [{"paths": ["/slow"], "price": "0.003", "unit": "fixed"}]
    rail.sections["pricing"] = {"rules": [*rules, {"paths": ["/free"], "price": "0"}]}
    seller = await rail.seller()
    proxy = await rail.proxy(seller.runner_url)
    paths = ("/status?is=500", "/slow", "/free", "/")
    assert [await status(http, proxy.url + path) for path in paths] == [500, 200, 200, 200]
    assert int(proxy.budget.spent) == await earned(seller) == 4 * rail.fee
