import asyncio
from contextlib import AsyncExitStack

import pytest
from aiohttp import web

from ce_gateway import hookimpl
from ce_gateway.testing import serving
from ce_gateway_tickets.chain.network import network_of
from tests.payer.money import earned, paid_in
from tests.support.credits import LIVE
from tests.support.orchestrator import BOOTSTRAP, Orchestrator
from tests.support.programs import free_port
from tests.support.waiting import eventually


class Watch:
    def __init__(self):
        self.started, self.ended = [], []

    @hookimpl
    def session_started(self, session):
        self.started.append(session.id)

    @hookimpl
    def session_ended(self, reason):
        self.ended.append(reason)


async def session_id(http, proxy):
    return (await (await http.get(proxy.url)).json())["headers"]["Livepeer-Session-Id"]


async def is_paid_more(seller):
    before = await paid_in(seller)

    async def more():
        return await paid_in(seller) > before

    await eventually(more)


async def test_requests_share_a_session_which_is_replaced_when_it_ends(rail, http):
    seller = await rail.seller(watch := Watch(), mode="persistent")
    proxy = await rail.proxy(seller.runner_url)
    (first,) = set(await asyncio.gather(*(session_id(http, proxy) for _ in range(8))))
    await http.post(f"{seller.runner_url}/{first}/stop")
    assert watch.started == [first] and await session_id(http, proxy) != first
    assert int(proxy.budget.spent) == 2 * rail.fee


@pytest.mark.parametrize("generated", [False, True], ids=["session", "proxy"])
async def test_a_session_that_the_orchestrator_has_forgotten_is_replaced(tickets, http, generated):
    seller = await tickets.seller(mode="persistent", proxy=generated)
    proxy = await tickets.proxy(seller.runner_url)
    first = await session_id(http, proxy)
    await seller.gateway.store.transact(lambda tx: tx.delete(f"session/{first}"))
    assert await session_id(http, proxy) != first


async def test_an_apps_404_that_has_a_reason_does_not_buy_another_session(tickets, http, app):
    async def missing(request):
        return web.json_response(own, status=404)

    own, app.handlers["/worker"] = {"error": "the worker has gone", "reason": "idle"}, missing
    proxy = await tickets.proxy((await tickets.seller(mode="persistent")).runner_url)
    first = await session_id(http, proxy)
    answer = await http.get(f"{proxy.url}/worker")
    assert (answer.status, await answer.json()) == (404, own)
    assert (await session_id(http, proxy), int(proxy.budget.spent)) == (first, tickets.fee)


@pytest.mark.parametrize("fault", ["not ready", "unreachable"])
async def test_a_session_whose_runner_goes_down_is_left_for_another_runner(tickets, http, fault):
    async def route():
        return (await (await http.get(proxy.url)).json())["headers"]["Livepeer-Runner-Route"]

    async def first_app(request):
        return web.json_response({"headers": dict(request.headers)})

    seller, application = await tickets.seller(unit="free", app="other"), web.Application()
    application.router.add_get("/", first_app)
    async with AsyncExitStack() as running:
        fields = {
            "runner_id": "r2",
            "runner_url": await running.enter_async_context(serving(application)),
        }
        secret = (await seller.register(**fields))["heartbeat_secret"]
        await seller.register(runner_id="r3")
        proxy = await tickets.proxy(app="echo", discovery=seller.url)
        assert await route() == "r2"
        if fault == "unreachable":
            await running.aclose()
        else:
            await seller.register(secret=secret, status="busy", **fields)
        assert await route() == "r3"


async def test_a_live_session_is_funded_while_in_use_and_stopped_when_idle(rail, http):
    seller = await rail.seller(watch := Watch(), mode="persistent", unit="hour")
    proxy = await rail.proxy(seller.runner_url, idle_timeout="300ms")
    async with http.get(f"{proxy.url}/events"):
        await is_paid_more(seller)
        assert watch.ended == []
    assert await eventually(lambda: watch.ended) == ["client_stop"]
    assert 0 < await earned(seller) < await paid_in(seller) == proxy.budget.spent


async def test_a_live_call_outlasts_its_first_payment_and_ends_with_the_budget(credits, http):
    seller = await credits.seller(watch := Watch(), unit="hour")
    proxy = await credits.proxy(seller.runner_url, budget=credits.fees(9))
    async with http.get(f"{proxy.url}/events"):
        await is_paid_more(seller)
        assert len(await eventually(lambda: watch.ended, within=30)) == 1
    assert proxy.budget.spent == await earned(seller) == 8 * credits.fee


async def test_expiring_ticket_parameters_are_refreshed_during_a_call(tickets, http):
    seller = await tickets.seller(unit="hour")
    proxy = await tickets.proxy(seller.runner_url)
    async with http.get(f"{proxy.url}/events"):
        for gateway in (seller.gateway, tickets.signer):
            (await network_of(gateway)).chain.advance(100)
        await is_paid_more(seller)
    assert await seller.metric("http_requests_total", operation="refresh_payment") == 1


async def test_a_call_outlasts_a_top_up_that_expired_before_the_signer_knew(tickets, http):
    seller = await tickets.seller(watch := Watch(), unit="hour")
    proxy = await tickets.proxy(seller.runner_url)
    async with http.get(f"{proxy.url}/events"):
        (await network_of(seller.gateway)).chain.advance(41)
        await is_paid_more(seller)
        assert watch.ended == []
    assert await seller.metric("refusals_total", reason="params_expired") == 1


async def test_a_long_call_spends_its_change_and_then_signs_again(rail, http):
    seller = await rail.seller(watch := Watch(), unit="hour")
    proxy = await rail.proxy(seller.runner_url, budget=rail.fees(40))
    assert (await http.get(proxy.url)).status == 200
    opening = proxy.budget.spent
    async with http.get(f"{proxy.url}/events") as stream:
        assert proxy.budget.spent == opening
        # Past the change, and on credits past the first channel too.
        await stream.content.readuntil(
            b"data: 100\n\n" if rail.name == "credits" else b"data: 65\n\n"
        )
        assert watch.ended == ["completed"]
    assert (
        opening < await earned(seller) < proxy.budget.spent <= await earned(seller) + 17 * rail.fee
    )


async def test_an_older_sellers_ended_session_is_told_from_its_apps_404(tickets, start, http, app):
    class Older:
        @hookimpl
        def responseheaders(self, flow):
            for name in [name for name in flow.response.headers if name.startswith("Gateway-")]:
                del flow.response.headers[name]

    public = f"127.0.0.1:{free_port()}"
    seller = await tickets._orchestrator(
        sections=tickets.sections, service_url=f"http://{public}", heartbeat_ttl="1h"
    )
    await seller.register(price_info={"price": 0.001, "unit": "fixed"}, capacity=5)
    await start(
        {"edge": {"listen": public, "routes": [{"prefix": "/", "upstream": seller.url}]}}, [Older()]
    )
    proxy = await tickets.proxy(f"http://{public}/apps/r1/session")
    first = await session_id(http, proxy)
    assert (await http.get(f"{proxy.url}/status?is=404")).status == 404
    assert await session_id(http, proxy) == first
    await http.post(f"{seller.url}/apps/r1/session/{first}/stop")
    assert await session_id(http, proxy) != first


async def test_a_full_runner_gives_way_and_a_lost_one_is_left(tickets, http):
    seller = await tickets.seller(mode="persistent", unit="free", capacity=1)
    secrets = {
        name: (await seller.register(runner_id=name))["heartbeat_secret"] for name in ("r2", "r3")
    }
    proxy = await tickets.proxy(app="echo", discovery=seller.url)
    await seller.reserve("r1")

    async def route():
        return (await (await http.get(proxy.url)).json())["headers"]["Livepeer-Runner-Route"]

    assert await route() == "r2"
    await http.post(f"{seller.url}/runners/r2/unregister", headers={"Authorization": secrets["r2"]})
    assert await route() == "r3"


async def test_a_live_session_and_its_funding_outlast_kill_9(credits, spawn, http, app):
    listener = {"listen": f"127.0.0.1:{free_port()}", "runner_grants": ["127.0.0.1"]}
    process = await spawn(
        {**credits.sections, "orchestrator": listener | {"heartbeat_ttl": "1h"}},
        env={"CE_GATEWAY_ORCHESTRATOR__BOOTSTRAP_SECRET": BOOTSTRAP},
    )
    await Orchestrator(process.urls, http, app).register(price_info=LIVE)
    proxy = await credits.proxy(f"{process.urls['orchestrator']}/apps/r1/session")
    first = await session_id(http, proxy)
    await process.kill()
    assert (await http.get(proxy.url)).status == 502
    before = proxy.budget.spent
    await process.start()
    seller = Orchestrator(process.urls, http, app)

    async def topped_up():
        held = await seller.metric("unredeemed_value", rail="credits")
        return held == proxy.budget.spent > before

    await eventually(topped_up)
    assert await session_id(http, proxy) == first
