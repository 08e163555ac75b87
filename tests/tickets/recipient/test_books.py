"""The accounts hold what the chain says a winner paid, however it was redeemed."""

from collections import Counter

import pytest
from aiohttp import web
from eth_abi import abi

from ce_gateway_tickets.chain.contracts import redeem_calldata
from ce_gateway_tickets.chain.interface import Redeem
from ce_gateway_tickets.chain.rpc import to_hex
from ce_gateway_tickets.protocol.keys import Key, checksummed, keccak
from tests.support.books import charges
from tests.support.waiting import eventually
from tests.tickets.prices import FACE, LIVE
from tests.tickets.recipient.test_handover import NO_KEY, TO_FOLDER
from tests.tickets.recipient.test_redeemer import IMPATIENT, outcomes, stuck, the_winner


async def books(world):
    """What has arrived, what went on gas, and what was lost."""
    sums = Counter()
    for entry in await charges(world.orch.gateway.store, "receipt"):
        if entry["reference"].startswith("lost:"):
            sums["lost"] += int(entry["amount"])
        else:
            sums.update(paid=int(entry["amount"]), gas=int(entry.get("costs") or 0))
    return sums["paid"], sums["gas"], sums["lost"]


def gas_of(receipt):
    return int(receipt["gasUsed"], 16) * int(receipt["effectiveGasPrice"], 16)


async def redeem(world, *tickets):
    """In one transaction, from an account that is not the gateway's. Returns its gas."""
    calls = abi.encode(["bytes[]"], [[redeem_calldata(each) for each in tickets]])
    data = to_hex(keccak(b"batch(bytes[])")[:4] + calls)
    broker = world.anvil.contracts["TicketBroker"]
    return gas_of(await world.anvil.transact({"to": broker, "data": data}))


async def withheld(call, forward):
    return {"result": None}


@pytest.mark.parametrize("at_once", [True, False], ids=["in one transaction", "one by one"])
async def test_winners_that_a_plugin_redeems_are_booked_at_what_a_drained_payer_paid(
    ethereum, at_once
):
    anvil, recipient = ethereum.anvil, Key.generate().address
    tickets = NO_KEY | {"recipient": checksummed(recipient)}
    orch = await ethereum.open(LIVE, "persistent", TO_FOLDER, tickets=tickets)
    await ethereum.session(3)
    await ethereum.blocks(50)
    won = [each.ticket for each in await ethereum.winners()]
    # One is paid in full, one gets our hundredth of the reserve, and one gets nothing.
    await anvil.set_funds(ethereum.payer.key.address, FACE, 10 * FACE)
    gas = sum([await redeem(ethereum, *some) for some in ([won] if at_once else zip(won))])

    settled = await eventually(lambda: ethereum.settled(3))
    assert [{each.ticket: each.paid for each in settled}[one] for one in won] == [
        FACE,
        FACE // 10,
        0,
    ]
    arrived = await anvil.fees(recipient)
    assert await books(ethereum) == (arrived, gas, 3 * FACE - arrived)
    assert await orch.metric("ticket_redeemed_value_total") == arrived


async def test_a_receipt_that_the_node_withholds_is_booked_with_its_gas_once_it_shows(ethereum):
    anvil, intercept = ethereum.anvil, ethereum.relay.intercept
    await ethereum.win(tickets=IMPATIENT)
    await anvil.set_funds(ethereum.payer.key.address, FACE // 2, FACE)
    intercept["eth_getTransactionReceipt"] = withheld
    await anvil.mine(40)
    await ethereum.rounds(1)
    winner = await the_winner(ethereum, state="queued", note="has not shown what it paid")
    await ethereum.rounds(1)
    await ethereum.passes(10)
    assert await books(ethereum) == (0, 0, 0)

    intercept.clear()
    arrived = await anvil.fees(ethereum.key.address)
    assert await outcomes(ethereum) == [("confirmed", arrived)]
    gas = gas_of(await anvil.rpc("eth_getTransactionReceipt", to_hex(winner.given_up[0])))
    assert await books(ethereum) == (FACE // 2 + FACE // 100, gas, FACE - arrived)


@pytest.mark.parametrize("is_withheld", [True, False])
async def test_of_a_race_that_a_stranger_wins_only_our_own_gas_is_booked(ethereum, is_withheld):
    anvil = ethereum.anvil
    stranger = await anvil.account()
    winner = await stuck(ethereum, tickets={"fee_bump_after": "1s"}, chain={"max_fee_per_gas": 30})
    chain = ethereum.chain
    if is_withheld:
        ethereum.relay.intercept["eth_getTransactionReceipt"] = withheld
    await chain.send(await chain._sign(stranger, Redeem(winner.ticket), 0, 10**6, 10**9, 10**9))
    await anvil.mine(3)
    if is_withheld:
        await the_winner(ethereum, state="queued")
        ethereum.relay.intercept.clear()
    assert await outcomes(ethereum) == [("used", FACE)]
    spent = 1000 * 10**18 - await chain.balance(ethereum.key.address)
    assert spent > 0 and await books(ethereum) == (FACE, spent, 0)


async def test_a_redemption_is_found_far_back_through_a_node_that_searches_ten_blocks(ethereum):
    async def free_tier(call, forward):
        (asked,) = call["params"]
        is_allowed = int(asked["toBlock"], 16) - int(asked["fromBlock"], 16) < 10
        return await forward() if is_allowed else web.Response(status=400)

    await ethereum.win(tickets=IMPATIENT)
    (winner,) = await ethereum.winners()
    ethereum.relay.down = True
    await ethereum.anvil.mine(40)
    await redeem(ethereum, winner.ticket)
    await ethereum.anvil.mine(700)
    ethereum.relay.down, ethereum.relay.intercept["eth_getLogs"] = False, free_tier
    assert await outcomes(ethereum) == [("used", FACE)]
    assert sum(call["method"] == "eth_getLogs" for call in ethereum.relay.calls) < 85
    assert await books(ethereum) == (FACE, 0, 0)


async def test_a_node_that_searches_no_logs_holds_up_no_other_winner(ethereum):
    async def refused(call, forward):
        return web.Response(status=403)

    await ethereum.win(2, tickets=IMPATIENT)
    ethereum.relay.intercept["eth_getLogs"] = refused
    await redeem(ethereum, (await ethereum.winners())[0].ticket)
    await ethereum.blocks(40)
    assert await outcomes(ethereum) == [("confirmed", FACE)]
    await the_winner(ethereum, note="it is redeemed, but the node answered HTTP 403")
    ethereum.relay.intercept.clear()
    assert sorted(await outcomes(ethereum, 2)) == [("confirmed", FACE), ("used", FACE)]
