"""What real CE nodes have been seen to do."""

import pytest

from ce_gateway.payments.accounts import reports
from ce_gateway_credits import tabs
from tests.credits.careless import buried
from tests.credits.conftest import Market
from tests.credits.test_losses import closed_at_one_credit
from tests.support.credits import CREDIT, FIXED, section
from tests.support.node import StillNetwork
from tests.support.waiting import eventually


async def accounts(seller):
    (row,) = await reports.summary(seller.gateway.store, reports.Selection(), [])
    return int(row["received"]), int(row["costs"])


async def fault(seller):
    return (await (await seller.http.get(f"{seller.admin_url}/readyz")).json())["failing"].get(
        "credits"
    )


async def paid_in_full(node, seller):
    """A channel whose close is confirmed, and the list from before that."""
    channel = await closed_at_one_credit(node, seller)
    listed = dict(node.channels)
    node.end(channel, paid=1)
    await buried(node, seller, "confirmed")
    await node.advance(0)
    return channel, listed


async def is_settled(node, seller):
    node.height += 1
    return not await seller.gateway.store.scan(tabs.TABS)


@pytest.mark.parametrize("paid", [1, None], ids=["closed again", "reclaimed"])
async def test_a_fork_deeper_than_the_confirmations_loses_no_receipt(careless, paid):
    node, seller = careless.node, await careless.seller()
    channel, listed = await paid_in_full(node, seller)
    assert await accounts(seller) == (CREDIT // 5, CREDIT * 4 // 5)
    node.channels, node.rows, node.closes = listed, [], []
    assert await eventually(lambda: node.closes) == [str(CREDIT)]
    assert (await seller.call(headers=channel.receipt(1))).status == 403

    await node.advance(0 if paid else 200)
    node.end(channel, paid)
    await eventually(lambda: is_settled(node, seller))
    assert await accounts(seller) == ((CREDIT // 5, CREDIT * 4 // 5) if paid else (0, CREDIT))


async def test_a_channel_that_is_opened_again_is_not_charged_twice(careless):
    node, seller = careless.node, await careless.seller()
    _, node.channels = await paid_in_full(node, seller)
    node.closes.clear()
    for _ in range(3):
        await node.advance(1)
    assert node.closes == []


async def test_a_lost_channel_is_a_loss_in_the_accounts(careless):
    node, seller = careless.node, await careless.seller()
    channel = await closed_at_one_credit(node, seller)
    await node.advance(200)
    node.end(channel)
    await buried(node, seller, "lost")
    assert await accounts(seller) == (0, CREDIT)


async def test_the_burn_is_the_one_that_our_own_node_reports(
    start, spawn, http, tmp_path, orchestrator
):
    network = StillNetwork(start, spawn, http, tmp_path, burn_bps=250)
    buyer, host = await network.fund(await network.node()), await network.node()
    market = Market(network, buyer, host, orchestrator)
    seller, channel = await market.seller(), await market.channel(1)
    assert (await seller.call(headers=channel.receipt(1))).status == 200

    async def confirmed():
        await network.seal()
        return await seller.metric("credit_channel_closes_total", outcome="confirmed")

    await eventually(confirmed)
    assert await accounts(seller) == (await host.amount(), CREDIT // 40)


async def test_a_height_that_stands_still_stops_the_selling(careless, orchestrator):
    node = careless.node
    node.status = {"block_ms": 10}
    seller = await orchestrator(sections={"credits": section(node, max_stall="200ms")})
    await seller.register(mode="single-shot", price_info=FIXED)
    receipt = node.open(5).receipt(1)
    assert "stood at height 5" in await eventually(lambda: fault(seller))
    assert [(await seller.call(headers=each)).status for each in ({}, receipt)] == [503, 503]
    assert await seller.runners() == []

    async def sold():
        node.height += 1
        node.channels[receipt["CE-Channel"]]["expiry_height"] = 10_000
        return (await seller.call(headers=receipt)).status == 200

    await eventually(sold)


async def test_a_node_that_can_close_no_channel_stops_the_selling(careless):
    node, seller = careless.node, await careless.seller()
    node.close_status = 500
    await closed_at_one_credit(node, seller)
    assert "cannot close a channel" in await eventually(lambda: fault(seller))
    assert (await seller.call()).status == 503
    node.close_status = 400

    async def offers():
        return (await seller.call()).status == 402

    await eventually(offers)


async def test_a_node_with_no_ledger_is_named_as_such(careless):
    careless.node.status = {"economy": False, "height": None}
    seller = await careless.seller()
    assert (await seller.call()).status == 503
    assert "a public node of June 2026" in await fault(seller)
