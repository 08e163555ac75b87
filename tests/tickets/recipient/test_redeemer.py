"""From a winning ticket to money."""

import asyncio

import pytest

from ce_gateway_tickets.chain.interface import Fund, Redeem
from ce_gateway_tickets.chain.rpc import to_hex
from ce_gateway_tickets.protocol.keys import Key, checksummed, keccak
from ce_gateway_tickets.recipient.redeemer import Redeemer
from ce_gateway_tickets.recipient.winners import Winners
from ce_gateway_tickets.settings import TicketSettings
from tests.support.waiting import eventually
from tests.tickets.prices import FACE

IMPATIENT = {"fee_bump_after": "200ms"}


async def the_winner(world, **expected):
    async def found():
        matching = [
            winner
            for winner in await world.winners()
            if all(value in getattr(winner, name) for name, value in expected.items())
        ]
        return matching and matching[0]

    return await eventually(found)


async def outcomes(world, count=1):
    settled = await eventually(lambda: world.settled(count), within=60)
    return [(winner.state, winner.paid) for winner in settled]


async def test_winners_are_redeemed_once_their_parameters_expire(world):
    await world.win(3, tickets={"params_lifetime_blocks": 500})
    orch = world.orch
    await world.blocks(300)
    await world.passes()
    assert [winner.state for winner in await world.winners()] == ["queued"] * 3
    assert await orch.metric("unredeemed_value", rail="tickets") == 3 * FACE
    if world.relay:
        rand = (await world.winners())[0].ticket.rand
        assert rand.hex() not in str(world.relay.calls)

    await world.blocks(200)
    assert await outcomes(world, 3) == [("confirmed", FACE)] * 3
    assert await world.chain.earned_fees(world.key.address) == 3 * FACE
    assert await world.chain.nonce(world.key.address) == 3
    assert await orch.metric("unredeemed_value", rail="tickets") == 0
    assert await orch.metric("ticket_redemptions_total", outcome="confirmed") == 3
    assert await orch.metric("ticket_redeemed_value_total") == 3 * FACE
    assert await orch.gateway.store.scan(f"owed_{world.chain.name}") == {}


async def test_a_winner_that_is_too_old_costs_no_gas(world):
    await world.win()
    await world.rounds(2)
    await world.blocks(40)
    assert await outcomes(world) == [("expired", 0)]
    assert await world.chain.nonce(world.key.address) == 0


async def test_a_winner_that_someone_else_redeemed_costs_no_gas(world):
    await world.win(tickets=IMPATIENT | {"params_lifetime_blocks": 500})
    await world.transact(await world.account(), Redeem((await the_winner(world)).ticket))
    await world.blocks(500)
    assert await outcomes(world) == [("used", FACE)]
    assert await world.chain.nonce(world.key.address) == 0


async def test_the_key_that_pays_for_gas_need_not_be_the_recipient(world):
    cold = Key.generate().address
    await world.win(tickets={"recipient": checksummed(cold)})
    await world.blocks(40)
    await outcomes(world)
    assert await world.chain.earned_fees(cold) == FACE


async def test_a_revealed_rand_is_refused_though_the_clock_steps_back(dev):
    challenge = await dev.win(20)
    head = dev.chain.head()
    await dev.blocks(40)
    await outcomes(dev, 20)
    dev.chain.head = lambda: head
    response = await dev.top_up(challenge, challenge.pay())
    assert response.status == 403
    assert "expired" in await response.text()


async def test_a_winner_is_settled_only_when_its_block_is_final(ethereum):
    await ethereum.win()
    await ethereum.blocks(40)
    await eventually(lambda: ethereum.anvil.fees(ethereum.key.address))
    await ethereum.passes()
    assert (await the_winner(ethereum)).state == "submitted"
    assert await ethereum.orch.metric("unredeemed_value") == FACE
    assert await outcomes(ethereum) == [("confirmed", FACE)]


async def test_a_redemption_that_a_reorganisation_undoes_is_sent_again(ethereum):
    anvil = ethereum.anvil
    await ethereum.win()
    before = await anvil.rpc("evm_snapshot")
    await ethereum.blocks(40)
    await eventually(lambda: anvil.fees(ethereum.key.address))
    await the_winner(ethereum, state="submitted")
    sends = len(ethereum.relay.sent())
    await anvil.rpc("evm_revert", before)
    assert await outcomes(ethereum) == [("confirmed", FACE)]
    assert await anvil.fees(ethereum.key.address) == FACE
    assert len(ethereum.relay.sent()) > sends and len(set(ethereum.relay.sent())) == 1


@pytest.mark.parametrize(
    "cause", ["paused", "not initialized", "must be registered", "do not cover"]
)
async def test_a_winner_waits_while_it_cannot_be_paid(ethereum, cause):
    await ethereum.win(tickets=IMPATIENT)
    anvil, payer = ethereum.anvil, ethereum.payer.key.address

    async def obstruct(on):
        if cause == "paused":
            await anvil.send("Controller", "setPaused(bool)", on)
        elif cause == "not initialized":
            await anvil.next_round(int(on), initialize=not on)
        elif cause == "must be registered":
            await anvil.send(
                "BondingManager", "setRegistered(address,bool)", ethereum.key.address, not on
            )
        else:
            await anvil.set_funds(payer, FACE - on, 99)

    await obstruct(True)
    await ethereum.blocks(40)
    await the_winner(ethereum, note=cause)
    assert ethereum.relay.sent() == []
    await obstruct(False)
    assert await outcomes(ethereum) == [("confirmed", FACE)]


async def test_in_its_last_round_a_winner_takes_what_is_left(ethereum):
    await ethereum.win(tickets=IMPATIENT)
    await ethereum.anvil.set_funds(ethereum.payer.key.address, FACE // 2, FACE)
    await ethereum.blocks(40)
    await the_winner(ethereum, note="do not cover")
    await ethereum.rounds(1)
    assert await outcomes(ethereum) == [("confirmed", FACE // 2 + FACE // 100)]


async def stuck(world, **options):
    """A winner whose transaction waits in the node's pool."""
    await world.win(**options)
    await world.anvil.rpc("evm_setAutomine", False)
    await world.blocks(40)
    return await the_winner(world, state="submitted")


async def test_a_stuck_transaction_is_outbid_under_the_cap(ethereum):
    cap, anvil = 30, ethereum.anvil
    first = await stuck(ethereum, tickets=IMPATIENT, chain={"max_fee_per_gas": cap})

    async def at_the_cap():
        return (await the_winner(ethereum)).attempts[-1].max_fee * 9 // 8 >= cap

    await eventually(at_the_cap, within=60)
    await ethereum.passes(10)
    attempts = (await the_winner(ethereum)).attempts
    assert {attempt.nonce for attempt in attempts} == {0}
    assert first.attempts[0].max_fee < attempts[-1].max_fee <= cap
    assert await ethereum.orch.metric("ticket_fee_bumps_total") == len(attempts) - 1
    (settled,) = await eventually(ethereum.settled)
    assert settled.attempts == attempts[-1:]
    assert await anvil.sent_by(ethereum.key.address) == 1


async def test_a_transaction_that_the_base_fee_has_passed_gets_mined(ethereum):
    first = (await stuck(ethereum, tickets=IMPATIENT)).attempts[0]

    async def settled_at_a_high_fee():
        await ethereum.anvil.rpc("anvil_setNextBlockBaseFeePerGas", hex(50 * first.max_fee))
        return await ethereum.settled()

    (settled,) = await eventually(settled_at_a_high_fee, within=60)
    assert settled.paid == FACE and settled.attempts[0].max_fee >= 50 * first.max_fee


async def test_a_reverted_redemption_is_tried_again(ethereum):
    anvil = ethereum.anvil
    await stuck(ethereum, tickets={"fee_bump_after": "1s"})
    controller = anvil.contracts["Controller"]
    await anvil.rpc("anvil_setStorageAt", controller, "0x0", to_hex((1).to_bytes(32)))
    await anvil.mine(3)
    assert (await the_winner(ethereum, note="paused")).reverts == 1
    await anvil.rpc("anvil_setStorageAt", controller, "0x0", to_hex(bytes(32)))
    assert await outcomes(ethereum) == [("confirmed", FACE)]


async def test_a_redemption_whose_nonce_was_taken_is_signed_anew(ethereum):
    await stuck(ethereum, tickets={"fee_bump_after": "1s"})
    ours = await ethereum.chain.prepare(ethereum.key, Fund(1, 0), 0)
    rival = await ethereum.chain._sign(ethereum.key, Fund(1, 0), 0, ours.gas, 10**12, 10**12)
    await ethereum.chain.send(rival)
    (settled,) = await eventually(ethereum.settled, within=60)
    assert (settled.paid, settled.attempts[0].nonce) == (FACE, 1)


async def test_nothing_new_is_signed_while_a_send_is_uncertain(ethereum):
    async def lost(call, forward):
        return {"error": {"code": -32000, "message": "try later"}}

    await ethereum.win(3)
    ethereum.relay.intercept["eth_sendRawTransaction"] = lost
    await ethereum.blocks(40)
    await eventually(lambda: len(ethereum.relay.sent()) > 3)
    assert len(set(ethereum.relay.sent())) == 1
    assert await ethereum.orch.metric("ticket_redemption_failures_total") > 0
    ethereum.relay.intercept.clear()
    assert await outcomes(ethereum, 3) == [("confirmed", FACE)] * 3
    assert await ethereum.anvil.sent_by(ethereum.key.address) == 3


async def test_a_leader_that_stalls_and_wakes_sends_nothing(ethereum):
    await ethereum.win(2, settle_interval="1h")
    gateway, relay, winners = ethereum.orch.gateway, ethereum.relay, Winners(ethereum.chain.name)
    await gateway.store.watch(winners.open_space, winners.changed)
    former, present = (
        Redeemer(
            gateway, gateway.config.section(TicketSettings), ethereum.chain, ethereum.key, winners
        )
        for _ in range(2)
    )
    stalled, woken = asyncio.Event(), asyncio.Event()

    async def stall(call, forward):
        del relay.intercept["eth_estimateGas"]
        reply = await forward()
        stalled.set()
        await woken.wait()
        return reply

    relay.intercept["eth_estimateGas"] = stall
    await ethereum.blocks(40)
    late = asyncio.create_task(former.settle())
    await stalled.wait()
    await present.settle()
    woken.set()
    await late
    assert len(relay.sent()) == 2
    assert sorted(winner.attempts[0].nonce for winner in await ethereum.winners()) == [0, 1]


async def test_a_reserve_that_the_contract_cannot_work_out_holds_up_no_winner(ethereum):
    selector = to_hex(keccak(b"claimableReserve(address,address)")[:4])

    async def underflow(call, forward):
        if call["params"][0]["data"].startswith(selector):
            return {"error": {"code": 3, "message": "execution reverted"}}
        return await forward()

    await ethereum.win()
    ethereum.relay.intercept["eth_call"] = underflow
    await ethereum.blocks(40)
    assert await eventually(lambda: ethereum.anvil.fees(ethereum.key.address)) == FACE
