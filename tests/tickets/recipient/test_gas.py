"""Gas that is dear, and a key that has none."""

from ce_gateway.payments.accounts import reports
from ce_gateway_tickets.chain.rpc import to_hex
from ce_gateway_tickets.protocol.keys import checksummed
from tests.support.anvil import BY_HAND, ETH
from tests.support.waiting import eventually
from tests.tickets.prices import FACE, FEE, FIXED
from tests.tickets.recipient.test_redeemer import IMPATIENT, outcomes, stuck, the_winner

GWEI = 10**9


def gas_costs(world, wei):
    async def price(call, forward):
        return {"result": hex(wei)}

    world.relay.intercept["eth_gasPrice"] = price


async def accounts(world):
    (row,) = await reports.summary(world.orch.gateway.store, reports.Selection(), [])
    return int(row["received"]), int(row["costs"])


async def set_wallet(world, wei):
    await world.anvil.rpc("anvil_setBalance", to_hex(world.key.address), hex(wei))
    await world.look()


async def test_a_winner_waits_for_gas_that_costs_less_than_it_pays(ethereum):
    await ethereum.win(tickets=IMPATIENT)
    gas_costs(ethereum, 500 * GWEI)
    await ethereum.blocks(40)
    await the_winner(ethereum, note="cost more than it pays")
    assert ethereum.relay.sent() == []
    gas_costs(ethereum, 500_000)
    assert await outcomes(ethereum) == [("confirmed", FACE)]
    spent = 1000 * ETH - await ethereum.chain.balance(ethereum.key.address)
    assert 0 < spent < FACE
    assert await accounts(ethereum) == (FACE - spent, spent)


async def test_a_winner_that_gas_never_lets_through_is_a_loss_in_the_accounts(ethereum):
    await ethereum.win(tickets=IMPATIENT)
    gas_costs(ethereum, 500 * GWEI)
    await ethereum.blocks(40)
    await ethereum.rounds(1)
    await the_winner(ethereum, note="cost more than it pays")
    await ethereum.rounds(1)
    assert await outcomes(ethereum) == [("expired", 0)]
    assert ethereum.relay.sent() == []
    assert await accounts(ethereum) == (0, FACE)
    assert await ethereum.orch.metric("ticket_lost_value_total") == FACE


async def test_an_operator_may_choose_to_redeem_at_a_loss(ethereum):
    gas_costs(ethereum, 500 * GWEI)
    challenge = await ethereum.win(tickets={"redeem_at_a_loss": True})
    await ethereum.blocks(40)
    assert await outcomes(ethereum) == [("confirmed", challenge.params.face_value)]
    assert (await accounts(ethereum))[0] < -ETH // 100


async def test_bids_stop_at_what_the_winner_pays_and_its_expiry_is_counted(ethereum):
    await stuck(ethereum, tickets=IMPATIENT)
    gas_costs(ethereum, 500 * GWEI)
    await eventually(lambda: ethereum.orch.metric("ticket_fee_bumps_total"))
    await ethereum.passes(10)
    last = (await the_winner(ethereum)).attempts[-1]
    assert FACE // 2 < last.gas * last.max_fee <= FACE

    expired = ethereum.chain.head()._replace(current_round=200)
    ethereum.chain.head = lambda: expired
    (settled,) = await eventually(lambda: ethereum.winners("settled"))
    assert (settled.state, await accounts(ethereum)) == ("expired", (0, FACE))


async def test_the_face_value_rises_with_gas_as_far_as_the_payers_funds_allow(ethereum):
    await ethereum.open(FIXED, "single-shot", chain=BY_HAND)
    payer = ethereum.payer
    assert (await ethereum.challenge()).params.face_value == 10**15
    gas_costs(ethereum, 500 * GWEI)
    for deposit, reserve, face_value in (
        (1000 * ETH, 1000 * ETH, 4096 * 10**15),
        (1000 * ETH, 100 * ETH, ETH),
        (2 * ETH, 1000 * ETH, ETH // 2),
    ):
        await ethereum.anvil.set_funds(payer.key.address, deposit, reserve)
        await ethereum.look()
        challenge = await ethereum.challenge()
        assert (challenge.params.face_value, int(challenge.params.ev)) == (face_value, FEE)
        assert (await ethereum.ask(challenge.pay())).status == 200
    await ethereum.anvil.set_funds(payer.key.address, ETH, ETH)
    await ethereum.look()
    refused = await ethereum.ask(payer.headers)
    assert (refused.status, refused.headers["Gateway-Refusal"]) == (503, "gas_too_dear")


async def test_a_key_with_no_gas_money_sells_nothing_and_signs_nothing(ethereum):
    challenge, orch = await ethereum.win(tickets=IMPATIENT), ethereum.orch
    await set_wallet(ethereum, 1)
    await eventually(ethereum.readiness)
    assert f"no gas money; send {checksummed(ethereum.key.address)}" in await ethereum.readiness()
    assert await orch.metric("ticket_redeemer_balance_wei") == 1
    assert (await ethereum.ask(ethereum.payer.headers)).status == 503
    assert (await ethereum.top_up(challenge, challenge.pay())).status == 503
    assert await orch.runners() == []
    await ethereum.blocks(40)
    await the_winner(ethereum, note="insufficient funds")
    assert ethereum.relay.sent() == []

    await set_wallet(ethereum, ETH)
    assert await outcomes(ethereum) == [("confirmed", FACE)]
    assert (await ethereum.readiness(), len(await orch.runners())) == ("", 1)


async def test_what_the_node_never_took_is_not_outbid_and_still_expires(ethereum):
    async def refuse(call, forward):
        return {"error": {"code": -32000, "message": "insufficient funds for gas * price + value"}}

    await ethereum.win(2, tickets={"fee_bump_after": "100ms"})
    ethereum.relay.intercept["eth_sendRawTransaction"] = refuse
    await ethereum.blocks(40)
    assert "winners cannot be redeemed" in await eventually(ethereum.readiness)
    assert (await ethereum.ask(ethereum.payer.headers)).status == 503
    assert await ethereum.orch.metric("ticket_fee_bumps_total") == 0
    await ethereum.rounds(2)
    assert await outcomes(ethereum, 2) == [("expired", 0)] * 2
    assert await accounts(ethereum) == (0, 2 * FACE)
    await ethereum.passes()
    assert await ethereum.readiness() == ""
