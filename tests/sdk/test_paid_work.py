"""The official SDK, unmodified, pays our orchestrator through our signer."""

import asyncio
import json
from collections import Counter

import pytest
from aiohttp import web

from ce_gateway import Refusal, hookimpl
from ce_gateway_tickets.chain.network import network_of
from ce_gateway_tickets.protocol.keys import parse_address
from tests.support.anvil import running_anvil
from tests.support.sdk import sdk_script
from tests.support.signer import SIGNER, Recorder
from tests.support.waiting import eventually
from tests.tickets.prices import FEE


@pytest.fixture
def paid(orchestrator):
    async def paid(*plugins, **tickets):
        sections = {"chain": SIGNER["chain"], "tickets": tickets, "settle_interval": "200ms"}
        return await orchestrator(*plugins, sections=sections, heartbeat_ttl="5m")

    return paid


async def offer(orch, app, usd, unit="hour", **fields):
    await orch.register(runner_id=app, app=app, price_info={"price": usd, "unit": unit}, **fields)


async def sdk(scene, service, **arguments):
    async with sdk_script("payer", scene=scene, signer=service.url, **arguments) as script:
        return await script.next()


@pytest.mark.xdist_group("kafka")
async def test_fixed_and_live_work_is_paid_redeemed_and_accounted_for(paid, signer, kafka):
    # Most tickets win, and parameters expire in the middle of the live session.
    worth, topic = 10**11, await kafka.topic()
    orch = await paid(face_value=worth, ticket_ev=worth, params_lifetime_blocks=8)
    await offer(orch, "fixed", "0.001", "fixed", mode="single-shot")
    await offer(orch, "live", "1")
    service = await signer(
        sections={"kafka": {"broker": kafka.url, "topic": topic}},
        orchestrators=[orch.url],
        discovery_grants=["127.0.0.1"],
    )
    seen = await sdk("fixed_and_live", service)
    assert json.loads(seen["fixed"]["body"]) == {"prompt": "hi"}
    assert not {"Livepeer-Payment", "Livepeer-Segment"} & seen["fixed"]["headers"].keys()
    assert seen["live"]["path"] == "/late"

    payments = await service.metric("signer_payments_total", outcome="success")

    async def all_events():
        records = await kafka.records(topic)
        return len(records) == payments and [json.loads(each.value)["data"] for each in records]

    fixed, *live = await eventually(all_events)
    assert (fixed["pipeline"], fixed["computed_fee_usd"]) == ("fixed", "0.001")
    assert {event["manifest_id"] for event in live} == {seen["live"]["session"]}
    assert [event["sequence_number"] for event in live] == list(range(len(live)))
    assert len(live) >= 3 and len({event["pm_session_id"] for event in live}) >= 2

    # The SDK may stop its session with one last payment still on the way.
    tickets = [event["num_tickets"] for event in (fixed, *live)]
    accepted = await orch.metric("tickets_accepted_total")
    assert accepted in (sum(tickets), sum(tickets[:-1]))
    chain, recipient = (await network_of(orch.gateway)).chain, parse_address(fixed["orch_address"])
    winners = await orch.metric("ticket_winners_total")
    assert winners >= sum(tickets[1:-1])
    chain.advance(8)

    async def all_redeemed():
        return await chain.earned_fees(recipient) == winners * worth

    await eventually(all_redeemed, within=40)


async def test_a_call_is_paid_and_its_winner_redeemed_over_json_rpc(
    orchestrator, signer, stack, tmp_path
):
    anvil, worth = await stack.enter_async_context(running_anvil()), 5 * 10**11 + 1
    chain, files = anvil.section(rpc_url=anvil.url), [tmp_path / "payer", tmp_path / "payee"]
    _, payee = [await anvil.account(file) for file in files]
    tickets = {"face_value": worth, "ticket_ev": worth, "keystore_file": str(files[1])}
    sections = {"chain": chain, "tickets": tickets, "settle_interval": "200ms"}
    orch = await orchestrator(sections=sections, heartbeat_ttl="5m")
    await offer(orch, "fixed", "0.001", "fixed", mode="single-shot")
    service = await signer(sections={"chain": chain}, keystore_file=str(files[0]))
    assert (await sdk("fixed", service, orchestrator=orch.url))["method"] == "POST"
    await anvil.mine(41)
    assert await eventually(lambda: anvil.fees(payee.address), within=40) == worth


async def test_the_sdks_ceiling_holds_while_its_payer_has_change(paid, signer, app):
    async def fails(request):
        return web.Response(status=500)

    app.handlers["/fails"] = fails
    orch, service = await paid(), await signer(recorder := Recorder())
    await offer(orch, "fixed", "0.001", "fixed", mode="single-shot")
    assert await sdk("with_change", service, orchestrator=orch.url) == [500, 481, 200]
    assert [event["data"]["computed_fee"] for event in recorder.events] == [str(FEE), "1"]
    assert await eventually(lambda: orch.metric("revenue_total")) == FEE


class LosesOnePayment:
    def __init__(self):
        self.top_ups = Counter()

    @hookimpl
    def accept_payment(self, quote):
        if quote.session is not None:
            self.top_ups[quote.runner.id] += 1
            if self.top_ups[quote.runner.id] == 1:
                raise Refusal(503, "lost on the way")


async def test_a_live_session_survives_one_lost_payment_at_any_price(paid, signer):
    prices = ["0.000000000001", "0.0003", "1", "3.7", "13", "100"]
    orch = await paid(network := LosesOnePayment(), ticket_ev=3 * 10**12)
    for number, usd in enumerate(prices):
        await offer(orch, f"app{number}", usd)
    service = await signer(max_hourly_price="101", max_batch_ev=10**15)
    apps = [f"app{number}" for number in range(len(prices))]
    seen = await sdk("many_sessions", service, orchestrator=orch.url, apps=apps)
    assert [session["path"] for session in seen] == ["/late"] * len(prices)
    assert all(network.top_ups[app] >= 3 for app in apps)


async def test_a_streamed_call_survives_an_app_that_takes_30_s_to_answer(paid, signer, app):
    async def slow(request):
        await asyncio.sleep(30)
        response = web.StreamResponse(headers={"Content-Type": "text/event-stream"})
        await response.prepare(request)
        await response.write(b"data: first\n\n")
        await asyncio.sleep(7)
        await response.write(b"data: last\n\n")
        return response

    app.handlers["/slow"] = slow
    orch, service = await paid(), await signer(recorder := Recorder())
    await offer(orch, "slow", "1", mode="single-shot")
    assert await sdk("slow_stream", service, orchestrator=orch.url) == ["data: first", "data: last"]
    assert recorder.events[1]["data"]["billable_secs"] > 30
