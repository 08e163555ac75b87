import asyncio
import dataclasses
import json
import os
import random
from fractions import Fraction

import msgspec
import pytest
from aiohttp import web

from ce_gateway import Refusal
from ce_gateway.payments import Terms
from ce_gateway.store import Transaction
from ce_gateway_credits import client, tabs
from ce_gateway_credits.identity import Identity
from ce_gateway_credits.wire import Receipt
from tests.support.books import settled_books
from tests.support.credits import CREDIT, FIXED
from tests.support.programs import free_port
from tests.support.sdk import sdk_script
from tests.support.tickets import Payer
from tests.support.waiting import eventually


async def outcome(request):
    response = await request
    return response.status, (await response.json()).get("reason")


async def test_a_challenge_names_the_host_and_a_receipt_buys_the_call(market, app):
    seller, channel = await market.seller(), await market.channel()
    response = await seller.call()
    offer = (await response.json())["credits"]
    manifest = offer["manifest_id"]
    terms = {"host": market.host.id, "price": str(CREDIT), "unit": "fixed"}
    url = f"{seller.url}/apps/r1/session/{manifest}/payment"
    assert (response.status, offer) == (402, terms | {"manifest_id": manifest, "payment_url": url})
    assert (await seller.runners())[0]["credits"] == terms

    seen = (await (await seller.call(headers=channel.receipt(1, Manifest=manifest))).json())[
        "headers"
    ]
    assert seen["Livepeer-Session-Id"] == manifest
    assert not [name for name in seen if name.upper().startswith("CE-")]
    assert await seller.metric("unredeemed_value", rail="credits") == CREDIT
    again = seller.call(headers=channel.receipt(2, Manifest=manifest))
    assert (await again).status == 402
    assert len(app.requests) == 1


async def test_a_bad_receipt_is_told_its_fault_and_never_reaches_the_app(market, app):
    seller, channel = await market.seller(), await market.channel()
    elsewhere = await market.channel(host=await market.network.node())
    expiring = await market.channel(expiry_height=market.network.height + 30)
    changed = dataclasses.replace
    assert (await seller.call(headers=channel.receipt(1))).status == 200
    good = channel.receipt(2)
    for headers, expected in [
        (channel.receipt(1), (403, "replay")),
        (channel.receipt(1.5), (402, "underpaid")),
        (channel.receipt(0), (402, "underpaid")),
        (channel.receipt(11), (403, "over_capacity")),
        (changed(channel, key=Identity(os.urandom(32))).receipt(2), (403, "bad_signature")),
        (changed(channel, host=elsewhere.host).receipt(2), (403, "bad_signature")),
        (good | {"CE-Cumulative": str(3 * CREDIT)}, (403, "bad_signature")),
        (elsewhere.receipt(1), (403, "foreign_channel")),
        (changed(channel, id="ab" * 32).receipt(1), (403, "unknown_channel")),
        (expiring.receipt(1), (403, "channel_expiring")),
        (good | {"CE-Cumulative": "2e18"}, (400, "bad_receipt")),
        (good | {"CE-Cumulative": "9" * 60}, (400, "bad_receipt")),
        (good | {"CE-Channel": "0x" + channel.id}, (400, "bad_receipt")),
        ({"CE-Cumulative": "1", "CE-Channel": channel.id}, (400, "bad_receipt")),
    ]:
        assert await outcome(seller.call(headers=headers)) == expected
    invented = await seller.call(headers=good | {"CE-Manifest": "session_mine"})
    assert (invented.status, "manifest" in (await invented.json())["error"]) == (403, True)
    assert len(app.requests) == 1

    respelt = {name: value.upper() for name, value in good.items()}
    assert (await seller.call(headers=respelt)).status == 200
    padded = good | {"CE-Cumulative": "00" + good["CE-Cumulative"]}
    assert await outcome(seller.call(headers=padded)) == (403, "replay")


async def test_concurrent_receipts_in_any_order_are_each_served_once(market, app):
    seller, channel = await market.seller(), await market.channel(100)
    order = [*range(1, 65)] * 2
    random.Random(6).shuffle(order)
    answers = await asyncio.gather(*(seller.call(headers=channel.receipt(n)) for n in order))
    served = sorted(n for n, answer in zip(order, answers, strict=True) if answer.status == 200)
    assert served == [*range(1, 65)]
    assert len(app.requests) == 64


async def test_a_high_receipt_does_not_pay_for_more_calls_than_it_covers(market):
    seller, channel = await market.seller(), await market.channel()
    statuses = [(await seller.call(headers=channel.receipt(n))).status for n in (2.5, 0.25, 0.5)]
    assert statuses == [200, 200, 402]


async def test_a_live_session_runs_as_long_as_its_channel_has_paid(market, http):
    seller, channel, other = (
        await market.seller(),
        await market.channel(200),
        await market.channel(),
    )
    offer = (await (await seller.try_reserve("live")).json())["credits"]
    manifest, url = offer["manifest_id"], offer["payment_url"]
    session = await seller.reserve("live", headers=channel.receipt(60, Manifest=manifest))
    assert (session.session_id, offer["unit"]) == (manifest, "seconds")
    assert (await http.post(url, headers=other.receipt(5, Manifest=manifest))).status == 200
    assert (await http.post(url, headers=channel.receipt(115))).status == 200
    assert await outcome(http.post(url, headers=channel.receipt(115))) == (403, "replay")
    await seller.skip(90)
    assert await session.end_reason() is None
    await seller.skip(32)
    assert await session.end_reason() is not None


async def test_a_session_that_overtakes_a_call_leaves_it_its_share(market):
    seller, channel = await market.seller(), await market.channel(100)
    await seller.reserve("live", headers=channel.receipt(31, Amount=30 * CREDIT))
    assert (await seller.call(headers=channel.receipt(1))).status == 200
    greedy = await seller.try_reserve("live", headers=channel.receipt(33, Amount=3 * CREDIT))
    assert (greedy.headers["Gateway-Hold"], greedy.headers["Gateway-Balance"]) == (
        str(2 * CREDIT),
        "0",
    )


async def test_a_fee_whose_call_never_reached_the_app_outlasts_its_channel(market, app):
    seller, channel = await market.seller(), await market.channel(1)
    fields = {"runner_id": "late", "mode": "single-shot", "price_info": FIXED}
    down = await seller.register(runner_url=f"http://127.0.0.1:{free_port()}", **fields)
    assert (await seller.call(runner_id="late", headers=channel.receipt(1))).status == 502

    async def closed():
        await market.network.seal()
        return await seller.metric("credit_channel_closes_total", outcome="confirmed")

    await eventually(closed)
    await seller.register(secret=down["heartbeat_secret"], **fields)
    assert (await seller.call(runner_id="late", headers=channel.receipt(1))).status == 200
    again = seller.call(runner_id="late", headers=channel.receipt(1))
    assert await outcome(again) == (403, "channel_closed")


async def test_one_challenge_carries_both_rails_and_either_pays(market):
    seller = await market.seller({"chain": {"network": "dev"}, "tickets": {}})
    payer, channel = Payer(), await market.channel()
    response = await seller.call(headers=payer.headers)
    assert {"credits", "payment_params"} <= (await response.json()).keys()
    assert (await seller.call(headers=(await payer.challenged(response)).pay())).status == 200
    assert (await seller.call(headers=channel.receipt(1))).status == 200


async def test_the_livepeer_sdk_pays_a_challenge_that_offers_credits_too(market, start):
    chain = {"chain": {"network": "dev"}}
    signer = (await start({**chain, "signer": {"listen": "127.0.0.1:0"}})).urls["signer"]
    seller = await market.seller({**chain, "tickets": {}})
    await seller.register(runner_id="fixed", app="fixed", mode="single-shot", price_info=FIXED)
    arguments = {"scene": "fixed", "signer": signer, "orchestrator": seller.url}
    async with sdk_script("payer", **arguments) as script:
        assert json.loads((await script.next())["body"]) == {"prompt": "hi"}
    assert await seller.metric("revenue_total", rail="tickets")


def spend(stored, tab, cumulative, price):
    tx, trial = Transaction(stored.get), tabs.decode(msgspec.json.encode(tab))
    terms = Terms("credits", "m", "r1", "", price, "fixed", 0)
    try:
        tabs.admit(tx, trial, Receipt(b"", cumulative, b"", None), terms)
    except Refusal:
        return None
    stored.update({key: entry and entry.value for key, entry in tx.writes.items()})
    return trial


def new_tab():
    return tabs.Tab(tabs.VERSION, client.Channel("a" * 64, "b" * 64, "c" * 64, str(10**30), 1000))


@pytest.mark.parametrize("seed", range(5))
def test_no_order_of_honest_receipts_loses_one_and_none_is_spent_twice(seed):
    rng, stored, tab, total, receipts = random.Random(seed), {}, new_tab(), 0, []
    for _ in range(400):
        price = rng.choice([1, 7, 10**20])
        total += price
        receipts.append((total, price))
    arrivals, served = [r for r in receipts if rng.random() < 0.97] * 2, set()
    arrivals.sort(key=lambda receipt: receipts.index(receipt) + rng.uniform(0, 30))
    for cumulative, price in arrivals:
        after = spend(stored, tab, cumulative, price)
        assert (after is None) == (cumulative in served)
        served.add(cumulative)
        tab = after or tab
        assert tab.spent <= tab.highest == max(served)


def test_a_lost_receipt_does_not_make_the_record_grow_for_ever():
    stored, tab = {}, new_tab()
    for cumulative in range(2, 3000):
        tab = spend(stored, tab, cumulative, 1)
    assert sum(map(len, stored.values())) == 16 * 1024
    assert not any(spend(stored, tab, cumulative, 1) for cumulative in range(1, 3000))


async def test_change_belongs_to_the_payer_and_not_to_its_channel(market, app):
    async def fail(request):
        return web.Response(status=500)

    app.handlers["/fail"] = fail
    seller, first, second = await market.seller(), await market.channel(), await market.channel()
    assert (await seller.call("/fail", headers=first.receipt(1))).status == 500

    async def asks_for_one_unit():
        answer = await (await seller.call(headers={"CE-Channel": second.id})).json()
        return answer["credits"]["price"] == "1" and answer["credits"]

    offer = await eventually(asks_for_one_unit)
    paid = await seller.call(
        headers=second.receipt(Fraction(1, CREDIT), Manifest=offer["manifest_id"])
    )
    assert (paid.status, paid.headers["Gateway-Balance"]) == (200, "1")
    assert (await settled_books(seller))["credits", market.buyer.id].charged == CREDIT
