import asyncio

import pytest

from ce_gateway import ConfigError
from ce_gateway.gateway import load_config
from ce_gateway_credits.client import NodeClient
from tests.credits.careless import buried, ended, reason
from tests.support.credits import CREDIT, FIXED, payouts, section
from tests.support.orchestrator import Orchestrator, metric
from tests.support.valkey import valkey  # noqa: F401
from tests.support.waiting import eventually


async def settled(market, *sellers):
    async def done():
        await market.network.seal()
        return not any([await each.metric("unredeemed_value", rail="credits") for each in sellers])

    await eventually(done, within=30)
    return await payouts(market.host)


async def closing(seller):
    return await eventually(lambda: seller.metric("credit_channels", state="closing"))


async def test_a_spent_channel_is_closed_and_the_host_is_paid_less_the_burn(market):
    seller, channel = await market.seller(), await market.channel(2)
    for n in (2, 1):
        assert (await seller.call(headers=channel.receipt(n))).status == 200
    assert await settled(market, seller) == [2 * CREDIT]
    assert await market.host.amount() == 2 * CREDIT * 99 // 100
    assert await seller.metric("credit_channel_closes_total", outcome="confirmed") == 1


async def test_an_idle_channel_takes_no_receipt_from_before_its_close_is_sent(market):
    seller, channel = await market.seller(idle_timeout="200ms"), await market.channel()
    asking = {"CE-Channel": channel.id}

    async def said_closed():
        return (await (await seller.call(headers=asking)).json())["credits"]["channel_closed"]

    assert await said_closed() is False
    assert (await seller.call(headers=channel.receipt(1))).status == 200
    await closing(seller)
    for _ in range(2):
        assert await said_closed() is True
        assert await reason(seller.call(headers=channel.receipt(2))) == "channel_closed"
        assert await settled(market, seller) == [CREDIT]


async def test_a_channel_is_not_idle_while_a_session_that_it_paid_for_runs(market):
    seller = await market.seller(idle_timeout="100ms")
    busy, quiet = await market.channel(200), await market.channel()
    session = await seller.reserve("live", headers=busy.receipt(100))
    await seller.call(headers=quiet.receipt(1))
    await closing(seller)
    assert await seller.metric("credit_channels", state="open") == 1
    await session.stop()
    assert sorted(await settled(market, seller)) == [CREDIT, 100 * CREDIT]


async def test_a_channel_is_closed_before_its_payer_can_reclaim_it(market):
    seller = await market.seller()
    channel = await market.channel(200, expiry_height=market.network.height + 100)
    session = await seller.reserve("live", headers=channel.receipt(100))
    await market.network.seal(45)
    await closing(seller)
    assert await settled(market, seller) == [100 * CREDIT]
    assert await session.end_reason() is None


async def test_kill_9_loses_no_earnings_and_revives_no_receipt(market, spawn, app, http):
    process = await spawn(
        {
            "settle_interval": "50ms",
            "sidecar": {"app": app.url, **FIXED},
            "orchestrator": {"listen": "127.0.0.1:0"},
            "credits": section(market.host),
        }
    )
    channel = await market.channel(3)

    async def restarted():
        await process.kill()
        await process.start()
        return Orchestrator(process.urls, http, app)

    def call(n):
        return http.get(process.urls["orchestrator"], headers=channel.receipt(n))

    assert [(await call(n)).status for n in (1, 3)] == [200, 200]
    seller = await restarted()
    assert [await reason(call(n)) for n in (1, 3, 2)] == ["replay", "replay", None]
    await closing(seller)
    assert await settled(market, await restarted()) == [3 * CREDIT]
    assert await reason(call(2.5)) == "channel_closed"
    assert len(app.requests) == 3


async def test_replicas_serve_each_receipt_once_and_close_its_channel_once(market, app, valkey):  # noqa: F811
    first = await market.seller(valkey.sections())
    second = await market.replica(valkey.sections())
    channel = await market.channel(20)
    calls = [
        each.call(headers=channel.receipt(n)) for n in range(1, 21) for each in (first, second)
    ]
    assert sum(answer.status == 200 for answer in await asyncio.gather(*calls)) == 20
    assert len(app.requests) == 20
    assert await settled(market, first, second) == [20 * CREDIT]
    counts = [
        await each.metric("credit_channel_closes_total", outcome="confirmed")
        for each in (first, second)
    ]
    assert sum(counts) == 1


async def test_a_close_is_sent_again_until_the_ledger_shows_it(careless):
    node, seller = careless.node, await careless.seller()
    channel = node.open(1)
    await seller.call(headers=channel.receipt(1))
    await eventually(lambda: node.closes)
    node.height += 3
    await eventually(lambda: len(node.closes) == 2)
    assert await seller.metric("unredeemed_value", rail="credits") == CREDIT
    node.end(channel, paid=1)
    await buried(node, seller, "confirmed")
    assert node.closes == [str(CREDIT)] * 2

    node.open(5, channel)
    for n in (1, 2):
        await asyncio.sleep(0.15)
        assert await reason(seller.call(headers=channel.receipt(n))) == "channel_closed"


async def test_one_payout_confirms_one_channel_and_a_reclaimed_one_is_counted_lost(careless):
    node, seller = careless.node, await careless.seller()
    paid, reclaimed = node.open(1), node.open(1)
    for channel in (paid, reclaimed):
        await seller.call(headers=channel.receipt(1))
    await eventually(lambda: len(node.closes) == 2)
    node.end(paid, paid=1)
    await buried(node, seller, "confirmed")
    node.height += 200
    node.end(reclaimed)
    await buried(node, seller, "lost")
    assert await ended(seller, "confirmed") == 1


async def test_a_node_that_forgets_a_channel_for_a_while_costs_nothing(careless):
    node, seller = careless.node, await careless.seller()
    channel = node.open(1)
    await seller.call(headers=channel.receipt(1))
    await eventually(lambda: node.closes)
    listed, node.channels, node.height = node.channels, {}, 0
    await asyncio.sleep(0.3)
    node.channels, node.height = listed, 9
    await eventually(lambda: len(node.closes) > 1)
    assert await ended(seller, "lost") == 0


async def test_a_block_that_straddles_two_pages_is_read_whole(careless, http):
    node = careless.node
    for node.height in range(1, 401):
        for _ in range(3):
            node.record("Transfer", 1)
    assert len(await NodeClient(http, node.url, "").transactions(node.id, 11)) == 390 * 3


@pytest.mark.parametrize("fault", ["token", "answered 503"])
async def test_nothing_is_sold_until_the_node_can_be_used(careless, http, fault):
    node = careless.node
    node.token_file.write_text("wrong" if fault == "token" else "right")
    node.down = fault != "token"
    seller, channel = await careless.seller(), node.open(5)
    assert (await seller.call()).status == 503
    assert (await seller.call(headers=channel.receipt(1))).status == 503
    ready = await http.get(f"{seller.admin_url}/readyz")
    assert (ready.status, fault in await ready.text()) == (503, True)

    node.token_file.write_text("right")
    node.down = False
    assert (await seller.call(headers=channel.receipt(1))).status == 200


async def test_a_node_in_the_same_process_needs_no_url_or_token_setting(start, app, http):
    gateway = await start(
        {
            "node": {"listen": "127.0.0.1:0"},
            "sidecar": {"app": app.url, "price": "1", "unit": "hour"},
            "orchestrator": {"listen": "127.0.0.1:0"},
            "credits": {"credits_per_usd": "36"},
        }
    )
    offer = (await (await http.get(gateway.urls["orchestrator"])).json())["credits"]
    assert (offer["price"], offer["unit"]) == (str(CREDIT // 100), "seconds")
    assert await metric(http, gateway.urls["admin"], "unredeemed_value", rail="credits") == 0


async def test_a_file_that_counts_on_app_can_be_read_but_not_run_without_it(start):
    sections = {"node": {"listen": "127.0.0.1:0"}, "credits": {"credits_per_usd": "1"}}
    assert load_config(None, sections).core.credits.credits_per_usd == 1
    with pytest.raises(ConfigError, match="nothing to charge for"):
        await start(sections)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({}, "credits_per_usd: is required"),
        ({"credits_per_usd": "0"}, "more than zero"),
        ({"credits_per_usd": "1", "confirmations": 0}, "confirmations"),
        ({"credits_per_usd": "1"}, "CE_API_TOKEN"),
        ({"credits_per_usd": "1", "node_token_file": "absent"}, "node_token_file: cannot read"),
    ],
)
def test_a_bad_setting_says_what_to_change(settings, message, monkeypatch):
    monkeypatch.delenv("CE_API_TOKEN", raising=False)
    with pytest.raises(ConfigError, match=message):
        load_config(None, {"orchestrator": {}, "credits": settings})
