"""Ways in which work could go unpaid, or a fee go to someone else."""

import asyncio
import dataclasses
import math
import os
import time

import pytest

from ce_gateway_credits import tabs
from ce_gateway_credits.identity import Identity
from tests.credits.careless import buried, ended, reason
from tests.support.credits import CREDIT, FIXED
from tests.support.programs import free_port
from tests.support.proofs import lifetimes
from tests.support.waiting import eventually


async def test_whoever_reopens_a_channels_id_cannot_take_its_unserved_fee(careless, app):
    node, seller = careless.node, await careless.seller()
    channel = node.open(1)
    fields = {"runner_id": "late", "mode": "single-shot", "price_info": FIXED}
    down = await seller.register(runner_url=f"http://127.0.0.1:{free_port()}", **fields)
    assert (await seller.call(runner_id="late", headers=channel.receipt(1))).status == 502
    await eventually(lambda: node.closes)
    node.end(channel, paid=1)
    await buried(node, seller, "confirmed")
    await seller.register(secret=down["heartbeat_secret"], **fields)

    stranger = node.open(1, dataclasses.replace(channel, key=Identity(os.urandom(32))))
    # A receipt on a new channel makes the gateway read the list again.
    assert (await seller.call(headers=node.open(5).receipt(1))).status == 200
    answer = await seller.call(runner_id="late", headers=stranger.receipt(1))
    assert (answer.status, len(app.requests)) == (403, 1)


async def test_a_receipt_may_wait_only_until_its_channel_could_be_closed(careless, monkeypatch):
    node, seller = careless.node, await careless.seller()
    seen, expiring, lasting = lifetimes(seller), node.open(5), node.open(5)
    node.channels[expiring.id]["expiry_height"] = node.height + 60 + 12
    node.channels[lasting.id]["expiry_height"] = 10_000
    for receipt in (expiring.receipt(1), lasting.receipt(1)):
        assert (await seller.call(headers=receipt)).status == 200
    now = time.time
    monkeypatch.setattr(time, "time", lambda: now() + 200)
    assert (await seller.call(headers=lasting.receipt(2))).status == 200
    # Twelve blocks of ten seconds less two, and then what is left of `idle_timeout`.
    assert [math.ceil(each / 10) * 10 for each in seen] == [100, 600, 400]


async def test_a_node_that_replays_its_ledger_revives_no_expired_channel(careless):
    node = careless.node
    node.height = 500
    seller = await careless.seller()
    assert (await seller.call()).status == 402
    node.height = 5
    assert await reason(seller.call(headers=node.open(5).receipt(1))) == "channel_expiring"


async def test_a_channel_is_closed_before_it_expires_even_on_a_full_disk(careless, monkeypatch):
    async def full(writes):
        raise OSError("no space left")

    node, seller = careless.node, await careless.seller()
    expiring = node.open(5)
    node.channels[(lasting := node.open(5)).id]["expiry_height"] = 10_000
    for receipt in (expiring.receipt(2), lasting.receipt(1)):
        assert (await seller.call(headers=receipt)).status == 200
    monkeypatch.setattr(seller.gateway.store, "_save", full)
    node.height += 50
    assert await eventually(lambda: node.closes) == [str(2 * CREDIT)]
    node.end(expiring, paid=2)
    monkeypatch.undo()
    await seller.gateway.store.secret("any write")
    await buried(node, seller, "confirmed")


async def test_a_close_does_not_wait_for_each_past_session_in_turn(careless, monkeypatch):
    async def behind_a_slow_disk(rail, manifest_id):
        await asyncio.sleep(0.2)

    def past_sessions(tx):
        for index in range(1200):
            tx.put(f"{tabs.SESSIONS}/{index}", b"channel")

    node, seller = careless.node, await careless.seller()
    monkeypatch.setattr(seller.gateway.orchestrator, "terms", behind_a_slow_disk)
    await seller.gateway.store.transact(past_sessions)
    await seller.call(headers=node.open(1).receipt(1))
    await eventually(lambda: node.closes)
    assert await seller.gateway.store.scan(tabs.SESSIONS) == {}


async def closed_at_one_credit(node, seller):
    channel, sent = node.open(1), len(node.closes)
    await seller.call(headers=channel.receipt(1))
    await eventually(lambda: len(node.closes) > sent)
    return channel


@pytest.mark.parametrize("paid", [1, None], ids=["close", "reclaim"])
async def test_a_channel_whose_end_is_reorganised_away_is_closed_again(careless, paid):
    node, seller = careless.node, await careless.seller()
    channel = await closed_at_one_credit(node, seller)
    await node.advance(0 if paid else 200)
    listed = dict(node.channels)
    # Twice, since the blocks after the first end must not count for the second.
    for _ in range(2):
        node.end(channel, paid)
        await node.advance(0)
        await node.advance(5)
        assert await seller.metric("unredeemed_value", rail="credits") == CREDIT
        node.channels, node.rows, node.closes = dict(listed), [], []
        assert await eventually(lambda: node.closes) == [str(CREDIT)]
    node.end(channel, paid=1)
    await node.advance(0)
    await node.advance(6)
    assert await eventually(lambda: ended(seller, "confirmed")) == 1
    assert await ended(seller, "lost") == 0


async def test_an_older_close_of_the_same_amount_does_not_vouch_for_a_new_one(careless):
    node, seller = careless.node, await careless.seller()
    channel = await closed_at_one_credit(node, seller)
    node.record("ChannelClose", CREDIT)
    await node.advance(20)
    node.end(channel, paid=1)
    await node.advance(0)
    assert await seller.metric("unredeemed_value", rail="credits") == CREDIT


async def test_a_close_that_moves_to_a_later_block_is_waited_for_and_not_counted_lost(careless):
    node, seller = careless.node, await careless.seller()
    channel = await closed_at_one_credit(node, seller)
    await node.advance(200)
    node.end(channel, paid=1)
    await node.advance(0)
    node.rows[0]["height"] += 3
    await node.advance(8)
    assert await seller.metric("unredeemed_value", rail="credits") == CREDIT
    await node.advance(1)
    await eventually(lambda: ended(seller, "confirmed"))
