"""The rules that both chains keep."""

import os

import pytest
from msgspec.structs import replace

from ce_gateway_tickets.chain.interface import (
    CancelUnlock,
    Fund,
    Redeem,
    Reverted,
    Unlock,
    Withdraw,
    WithdrawFees,
)
from ce_gateway_tickets.protocol.keys import Key, keccak
from ce_gateway_tickets.protocol.ticket import M, Params, Ticket
from tests.support.anvil import ETH
from tests.support.waiting import eventually
from tests.tickets.prices import CERTAIN, FACE


@pytest.fixture
async def world(world):
    await world.open(tickets=CERTAIN | {"params_lifetime_blocks": 1000})
    return world


def ticket(world, signer=None, **changes):
    head, rand, payer = world.chain.head(), os.urandom(32), world.payer.key
    params = Params(
        world.key.address, ETH, M - 1, keccak(rand), b"", 1, head.round, head.round_hash
    )
    params = replace(params, **changes)
    signature = (signer or payer).sign(params.ticket_hash(payer.address, 1))
    return Ticket(params, payer.address, 1, signature, rand)


async def refusal(world, key, call):
    with pytest.raises(Reverted) as caught:
        await world.transact(key, call)
    return str(caught.value)


async def funds(world):
    return await world.chain.read_funds(world.payer.key.address, world.key.address)


async def fund_only(world, deposit, reserve):
    await world.transact(world.payer.key, Unlock())
    await world.rounds(2)
    await world.transact(world.payer.key, Withdraw())
    await world.transact(world.payer.key, Fund(deposit, reserve))


async def test_a_winner_pays_its_face_value_once_into_fees(world):
    chain, key, won = world.chain, world.key, ticket(world)
    assert not await chain.is_used(won.hash)
    receipt = await world.transact(key, Redeem(won))
    assert (receipt.succeeded, receipt.paid) == (True, ETH)
    assert await chain.is_used(won.hash)
    assert (await funds(world)).deposit == 999 * ETH
    assert await refusal(world, key, Redeem(won)) == "ticket is used"

    assert await chain.earned_fees(key.address) == ETH
    assert "insufficient fees" in await refusal(world, key, WithdrawFees(ETH + 1))
    await world.transact(key, WithdrawFees(ETH))
    assert await chain.earned_fees(key.address) == 0
    assert await chain.balance(key.address) == pytest.approx(1001 * ETH, abs=ETH // 100)


async def test_a_bad_ticket_is_refused_with_the_contracts_reason(world):
    for bad, reason in (
        (ticket(world, recipient=bytes(20)), "ticket recipient is null address"),
        (replace(ticket(world), sender=bytes(20)), "ticket sender is null address"),
        (ticket(world, round_hash=b"short"), "must be 64 bytes"),
        (ticket(world, creation_round=2**40), "does not have a block hash"),
        (ticket(world, round_hash=os.urandom(32)), "invalid for creationRound"),
        (ticket(world, rand_hash=os.urandom(32)), "does not match recipientRandHash"),
        (ticket(world, signer=Key.generate()), "invalid signature over ticket hash"),
        (ticket(world, win_prob=1), "ticket did not win"),
        (ticket(world, face_value=2001 * ETH), "insufficient to cover ticket face value"),
    ):
        assert reason in await refusal(world, world.key, Redeem(bad))


async def test_a_ticket_lasts_its_round_and_the_next(world):
    first = ticket(world)
    second = ticket(
        world, creation_round=first.params.creation_round, round_hash=first.params.round_hash
    )
    await world.rounds(first.params.creation_round + 1 - world.chain.head().round)
    assert not world.chain.head().expired(first.params.creation_round)
    assert (await world.transact(world.key, Redeem(first))).succeeded
    await world.rounds(1)
    assert world.chain.head().expired(second.params.creation_round)
    assert await refusal(world, world.key, Redeem(second)) == "ticket is expired"


async def test_past_the_deposit_a_recipient_gets_a_hundredth_of_the_reserve(world):
    await fund_only(world, ETH // 2, 10 * ETH)
    assert (await funds(world)).claimable == ETH // 10
    paid = [(await world.transact(world.key, Redeem(ticket(world)))).paid for _ in range(2)]
    assert paid == [ETH // 2 + ETH // 10, 0]
    await world.rounds(1)
    assert (await funds(world)).claimable == (10 * ETH - ETH // 10) // 100


async def test_funds_leave_only_after_the_unlock_period(world):
    payer = world.payer.key
    assert "no unlock request" in await refusal(world, payer, Withdraw())
    assert "no unlock request" in await refusal(world, payer, CancelUnlock())
    for undo in (CancelUnlock(), Fund(1, 0)):
        await world.transact(payer, Unlock())
        assert "already" in await refusal(world, payer, Unlock())
        await world.transact(payer, undo)
        assert (await funds(world)).withdraw_round == 0
    await world.transact(payer, Unlock())
    await world.rounds(1)
    assert "locked" in await refusal(world, payer, Withdraw())
    await world.rounds(1)
    assert await refusal(world, world.key, Redeem(ticket(world))) == "sender is unlocked"
    await world.transact(payer, Withdraw())
    assert (await funds(world))[:3] == (0, 0, 0)
    assert await world.chain.balance(payer.address) > 2999 * ETH


async def test_the_same_bytes_sent_twice_run_once(world):
    chain, payer = world.chain, world.payer.key
    signed = await chain.prepare(payer, Fund(5, 0), 0)
    assert await chain.receipt(signed.hash) is None
    await chain.send(signed)
    await eventually(lambda: chain.receipt(signed.hash))
    await chain.send(signed)
    await world.blocks(2)
    assert (await chain.receipt(signed.hash)).final
    assert (await funds(world)).deposit == 1000 * ETH + 5
    assert await chain.nonce(payer.address) == 1


async def test_a_payer_that_is_about_to_withdraw_is_refused(world):
    await world.transact(world.payer.key, Unlock())
    await world.session()
    await world.rounds(1)
    assert (await world.ask((await world.challenge()).pay())).status == 400


@pytest.mark.parametrize(("deposit", "reserve"), [(FACE - 1, 100 * FACE), (FACE, 100 * FACE - 1)])
async def test_deposit_and_claimable_reserve_must_each_cover_a_ticket(world, deposit, reserve):
    await fund_only(world, deposit, reserve)
    headers = (await world.challenge()).pay()
    assert (await world.ask(headers)).status == 400
    await world.transact(world.payer.key, Fund(1, 1))
    assert (await world.ask(headers)).status == 200


async def test_a_payer_cannot_owe_more_than_its_funds(world):
    await fund_only(world, 19 * FACE, 100 * FACE)
    await world.orch.register(runner_id="cheap", price_info={"price": "1e-15"}, capacity=9)
    challenge, loser = await world.session(19), await world.challenge(runner_id="cheap")
    statuses = [(await world.top_up(challenge, challenge.pay(n))).status for n in (2, 1, 1)]
    assert statuses == [400, 200, 400]
    # Taking losers while refusing winners would be work for nothing.
    assert (await world.ask(loser.pay(), "cheap")).status == 400
    assert len(await world.winners()) == 20
