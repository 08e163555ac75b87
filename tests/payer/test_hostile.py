"""Servers that ask for more than they should."""

import asyncio
from types import SimpleNamespace

import pytest
from aiohttp import web

from ce_gateway.testing import serving
from ce_gateway_tickets.chain.network import network_of
from ce_gateway_tickets.protocol import wire
from ce_gateway_tickets.protocol.wire_pb2 import OrchestratorInfo
from tests.support.programs import free_port
from tests.support.waiting import eventually


@pytest.fixture
def greedy(stack, http):
    """Answers with a real seller's challenge, as its own, after `edit`. `paid` answers proofs."""

    async def greedy(rail, edit=lambda challenge: None, unit="fixed", paid=None):
        seller, server = await rail.seller(unit=unit), SimpleNamespace(proofs=[])

        async def handle(request):
            if request.path == "/discovery":
                text = await (await http.get(f"{seller.url}/discovery")).text()
                return web.Response(text=text.replace(seller.url, url))
            if proof := request.headers.get("CE-Cumulative") or request.headers.get(wire.PAYMENT):
                server.proofs.append(proof)
                if paid:
                    return await paid(request)
            payer = {wire.PAYER: request.headers.get(wire.PAYER, "")}
            challenge = await (await seller.call(headers=payer)).json()
            offer = challenge.get("credits", challenge)
            offer["payment_url"] = offer["payment_url"].replace(seller.url, url)
            edit(offer)
            return web.json_response(challenge, status=402)

        application = web.Application()
        application.router.add_route("*", "/{path:.*}", handle)
        url = await stack.enter_async_context(serving(application))
        server.url = f"{url}/apps/r1/app"
        return server

    return greedy


async def underpaid(request):
    headers = {"Gateway-Refusal": "underpaid", "Gateway-Balance": "0", "Gateway-Hold": "0"}
    return web.json_response({}, status=402, headers=headers)


def understate(offer):
    info = wire.decode(OrchestratorInfo, offer["payment_params"])
    info.price_info.pricePerUnit = 1
    offer["payment_params"] = wire.encode(info)


async def test_a_second_402_is_not_paid_and_refused_proofs_count(rail, greedy, http):
    server = await greedy(rail)
    proxy = await rail.proxy(server.url)
    for proofs in (1, 2):
        assert (await http.get(proxy.url)).status == 402
        assert (len(set(server.proofs)), int(proxy.budget.spent)) == (proofs, proofs * rail.fee)


async def test_a_seller_that_keeps_asking_gets_one_ceiling_for_a_call(rail, greedy, http):
    server = await greedy(rail, paid=underpaid)
    proxy = await rail.proxy(server.url, max_price=rail.fees(2.5))
    assert ((await http.get(proxy.url)).status, int(proxy.budget.spent)) == (402, 2 * rail.fee)


@pytest.mark.parametrize(("unit", "fees"), [("fixed", 1), ("hour", 10)])
@pytest.mark.parametrize("calls", [1, 4])
async def test_dear_tickets_for_a_low_price_count_toward_the_ceiling_in_full(
    tickets, greedy, http, unit, fees, calls
):
    server = await greedy(tickets, understate, unit, paid=underpaid)
    proxy = await tickets.proxy(server.url)
    answers = await asyncio.gather(*(http.get(proxy.url) for _ in range(calls)))
    assert {answer.headers["Gateway-Refusal"] for answer in answers} == {"too_dear"}
    assert 0 < int(proxy.budget.spent) <= calls * fees * tickets.fee


async def test_a_challenge_above_the_listed_price_is_refused(credits, greedy, http):
    server = await greedy(credits, lambda offer: offer.update(price=str(49 * 10**18)))
    discovery = server.url.removesuffix("/apps/r1/app")
    for found in ({"url": server.url}, {"app": "echo", "discovery": discovery}):
        proxy = await credits.proxy(**found)
        answer = await http.get(proxy.url)
        assert (answer.status, proxy.budget.spent) == (402, 0)
        assert "ceiling of 0.1 credits" in (await answer.json())["error"]["message"]


async def test_a_seller_of_the_first_release_is_paid_but_not_for_long_if_it_fails(
    rail, greedy, http
):
    async def paid(request):
        if server.proofs.count(server.proofs[-1]) > 1:
            return web.json_response({"error": "used"}, status=403)
        return web.Response(status=int(request.query["is"]))

    def without_unit(offer):
        if rail.name == "tickets":
            del offer["unit"], offer["price_usd"]

    server = await greedy(rail, without_unit, paid=paid)
    proxy = await rail.proxy(server.url)
    statuses = [(await http.get(f"{proxy.url}?is={s}")).status for s in [200] * 2 + [500] * 6]
    assert statuses == [200, 200, 500, 500, 503, 503, 503, 503]
    assert int(proxy.budget.spent) == 4 * rail.fee


async def test_nothing_is_signed_for_another_origin(rail, greedy, http, app):
    server = await greedy(rail, lambda offer: offer.update(payment_url=f"{app.url}/pay"))
    proxy = await rail.proxy(server.url)
    answer = await http.get(proxy.url)
    assert (answer.status, "origin" in (await answer.json())["error"]["message"]) == (502, True)
    assert (server.proofs, app.requests, proxy.budget.spent) == ([], [], 0)


async def test_a_top_up_is_repeated_unchanged_and_follows_no_redirect(rail, greedy, http, app):
    async def paid(request):
        if not request.path.endswith("/payment"):
            await asyncio.Event().wait()
        status = 503 if len(server.proofs) < 3 else 307
        return web.Response(status=status, headers={"Location": app.url})

    server = await greedy(rail, unit="hour", paid=paid)
    call = asyncio.ensure_future(http.get((await rail.proxy(server.url)).url))
    await eventually(lambda: len(server.proofs) == 3)
    await asyncio.sleep(0.2)
    call.cancel()
    assert server.proofs[0] != server.proofs[1] == server.proofs[2]
    assert app.requests == []


async def test_a_low_price_is_no_cover_for_a_dear_ticket(tickets, greedy, http):
    server = await greedy(tickets, understate)
    for limit in ("max_price", "budget"):
        proxy = await tickets.proxy(server.url, **{limit: tickets.fees(0.5)})
        assert ((await http.get(proxy.url)).status, proxy.budget.spent) == (402, 0)
    assert b"livepeer_signer_tickets_total{" not in await tickets.signer.metrics.render()


async def test_a_malformed_challenge_is_named_and_costs_nothing(credits, greedy, http):
    change = {}
    server = await greedy(credits, lambda offer: offer.update(change))
    proxy = await credits.proxy(server.url)
    for name, value in [
        ("price", "-1"),
        ("price", "0"),
        ("price", 1.5),
        ("unit", "pixel"),
        ("host", "me"),
        ("manifest_id", "a\r\nX-More: 1"),
        ("payment_url", "file:///pay"),
    ]:
        change = {name: value}
        answer = await http.get(proxy.url)
        assert (answer.status, name in (await answer.json())["error"]["message"]) == (502, True)
    assert (proxy.budget.spent, await credits.buyer.amount("locked_channels")) == (0, 0)


async def test_a_server_cannot_lock_credits_in_channels_without_end(credits, greedy, http):
    async def paid(request):
        return web.Response()

    server = await greedy(credits, lambda offer: offer.update(channel_closed=True), paid=paid)
    proxy = await credits.proxy(server.url, budget=credits.fees(100))
    assert [(await http.get(proxy.url)).status for _ in range(6)] == [200] * 4 + [503] * 2
    assert len(await credits.buyer.get("/channels")) == 4


async def test_a_signer_or_node_that_cannot_be_used_is_named_and_costs_nothing(rail, http):
    absent = {"signer": f"http://127.0.0.1:{free_port()}"}
    flags, word = (absent, "signer") if rail.name == "tickets" else ({"node_token": "x"}, "token")
    proxy = await rail.proxy((await rail.seller()).runner_url, **flags)
    answer = await http.get(proxy.url)
    assert (answer.status, proxy.budget.spent) == (502, 0)
    assert word in (await answer.json())["error"]["message"]


async def test_a_receipt_is_sent_again_while_the_host_has_not_seen_its_channel(
    credits, greedy, http
):
    async def paid(request):
        if len(server.proofs) == 1:
            return web.json_response({"reason": "unknown_channel"}, status=403)
        return web.Response(body=await request.read())

    async def chunks():
        for index in range(8):
            yield bytes([index]) * 100_000
            await asyncio.sleep(0.01)

    server = await greedy(credits, paid=paid)
    answer = await http.post((await credits.proxy(server.url)).url, data=chunks())
    assert await answer.read() == b"".join([chunk async for chunk in chunks()])
    assert server.proofs == [str(credits.fee)] * 2


async def test_a_runner_listed_at_a_fixed_fee_cannot_charge_it_every_second(credits, greedy, http):
    server = await greedy(credits, lambda offer: offer.update(unit="seconds"))
    discovery = server.url.removesuffix("/apps/r1/app")
    proxy = await credits.proxy(app="echo", discovery=discovery, max_price=credits.fees(1))
    assert ((await http.get(proxy.url)).status, proxy.budget.spent) == (402, 0)


async def test_no_session_is_bought_for_clients_that_left_while_waiting(rail, greedy, http):
    async def paid(request):
        await answering.wait()
        return web.Response(status=500)

    answering = asyncio.Event()
    server = await greedy(rail, paid=paid)
    proxy = await rail.proxy(server.url.removesuffix("app") + "session")
    calls = [asyncio.ensure_future(http.get(proxy.url)) for _ in range(5)]
    await eventually(lambda: server.proofs)
    for call in calls:
        call.cancel()
    await asyncio.sleep(0.5)
    answering.set()
    assert (await http.get(proxy.url)).status == 500
    assert (len(server.proofs), int(proxy.budget.spent)) == (2, rail.fee)


@pytest.mark.parametrize("stall", ["unit", "refresh", "parameters"])
async def test_a_runner_that_stalls_before_anything_is_signed_gives_way(
    tickets, http, stack, stall
):
    async def handle(request):
        if request.path == "/list/discovery":
            return web.json_response([{"runners": [first, *await good.runners()]}])
        if request.path == "/discovery" or (request.path, stall) == ("/refresh-payment", "refresh"):
            return web.Response(body=bytes(17 << 20))
        status = 200 if request.path == "/refresh-payment" else 402
        return web.json_response(challenge, status=status)

    good, application = await tickets.seller(), web.Application()
    application.router.add_route("*", "/{path:.*}", handle)
    url = await stack.enter_async_context(serving(application))
    signed = await http.post(f"{tickets.flags['signer']}/sign-orchestrator-info", json={})
    payer = {wire.PAYER: (await signed.json())["address"]}
    challenge = await (await good.call(headers=payer)).json()
    challenge["payment_url"] = challenge["payment_url"].replace(good.url, url)
    for gateway in (good.gateway, tickets.signer):
        (await network_of(gateway)).chain.advance(100)
    first = {"app": "echo", "url": f"{url}/apps/r1/app"}
    if stall != "unit":
        first["price_info"] = {"unit": "fixed"}
    proxy = await tickets.proxy(app="echo", discovery=f"{url}/list")
    assert ((await http.get(proxy.url)).status, int(proxy.budget.spent)) == (200, tickets.fee)
