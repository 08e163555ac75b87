"""What Arbitrum, its providers and Livepeer's contracts have been seen to do."""

import itertools
import time

import pytest
from aiohttp import web

from ce_gateway.testing import serving
from ce_gateway_tickets.chain.interface import ChainUnavailable, Unlock
from tests.credits.careless import CarelessNode
from tests.support.anvil import BY_HAND
from tests.support.credits import section
from tests.support.waiting import eventually
from tests.tickets.prices import CERTAIN, FACE, FIXED
from tests.tickets.recipient.test_redeemer import outcomes


async def stand(world, standing, value):
    await world.anvil.send(
        "BondingManager", f"set{standing}(address,bool)", world.key.address, value
    )
    await world.look()


async def test_a_top_up_that_has_just_expired_may_be_tried_again(world):
    challenge = await world.win(chain=BY_HAND, settle_interval="1h")
    await world.blocks(41)
    assert (await world.top_up(challenge, challenge.pay())).status == 503
    renewed = await challenge.refreshed(world.orch.http, world.orch.url)
    assert (await world.top_up(renewed, renewed.pay())).status == 200
    await world.blocks(25)
    assert (await world.top_up(challenge, challenge.pay())).status == 403
    assert await world.orch.metric("tickets_accepted_total") == 2


async def test_a_recipient_that_leaves_the_active_set_is_still_paid(ethereum):
    await ethereum.win()
    await stand(ethereum, "Active", False)
    await ethereum.blocks(40)
    assert await outcomes(ethereum) == [("confirmed", FACE)]


async def test_a_recipient_that_unbonds_takes_no_tickets_while_credits_go_on(
    ethereum, stack, tmp_path
):
    node = CarelessNode(tmp_path)
    node.url = await stack.enter_async_context(serving(node.application))
    orch = await ethereum.open(FIXED, "single-shot", chain=BY_HAND, credits=section(node))
    headers = (await ethereum.challenge()).pay()
    await stand(ethereum, "Registered", False)
    assert "not registered" in await ethereum.readiness()
    assert (await ethereum.ask(headers)).status == 403
    offer, (listed,) = (
        await (await ethereum.ask(ethereum.payer.headers)).json(),
        await orch.runners(),
    )
    assert "credits" in offer and "payment_params" not in offer
    assert "credits" in listed and "price_info" not in listed
    assert (await orch.call(headers=node.open(5).receipt(1))).status == 200
    await stand(ethereum, "Registered", True)
    assert (await ethereum.ask(headers)).status == 200


async def test_a_round_whose_hash_is_zero_uses_the_round_before(ethereum, signer):
    await ethereum.open(tickets=CERTAIN)
    await ethereum.anvil.next_round()
    await ethereum.anvil.send("RoundsManager", "setHashToZero()")
    await ethereum.look()
    challenge = await ethereum.session()
    assert (challenge.params.creation_round, ethereum.chain.head().current_round) == (100, 101)
    sections = await ethereum.sections()
    service = await signer(sections={"chain": sections["chain"]}, **sections["tickets"])
    assert (await service.pay(challenge.info, "live")).status == 200
    await ethereum.blocks(40)
    assert await outcomes(ethereum) == [("confirmed", FACE)]

    await ethereum.anvil.next_round()
    await ethereum.anvil.send("RoundsManager", "setHashToZero()")
    await ethereum.look()
    assert (await ethereum.ask(ethereum.payer.headers)).status == 503


@pytest.mark.parametrize("cause", ["zero hash", "not initialized", "valid for one round"])
async def test_no_ticket_is_sold_that_its_last_round_leaves_no_time_to_redeem(ethereum, cause):
    orch, anvil = await ethereum.open(tickets=CERTAIN, chain=BY_HAND), ethereum.anvil
    if cause == "valid for one round":
        await anvil.send("TicketBroker", "setValidity(uint256)", 1)
    else:
        await anvil.next_round(initialize=cause == "zero hash")
    if cause == "zero hash":
        await anvil.send("RoundsManager", "setHashToZero()")
    await anvil.send("RoundsManager", "setBlocksLeft(uint256)", 35)
    await ethereum.look()
    challenge = await ethereum.session()
    assert challenge.params.expiration_block == ethereum.chain.head().block + 10

    await ethereum.blocks(8)
    refused = await ethereum.ask(ethereum.payer.headers)
    assert (refused.status, refused.headers["Gateway-Refusal"]) == (503, "round_ending")
    assert "expire with this round" in await ethereum.readiness()
    assert await orch.runners() == []
    assert (await ethereum.top_up(challenge, challenge.pay())).status == 200
    if cause == "not initialized":
        await anvil.send("RoundsManager", "initializeRound()")
    await ethereum.blocks(2)
    assert await outcomes(ethereum, 2) == [("confirmed", FACE)] * 2
    await ethereum.rounds(1)
    await anvil.send("RoundsManager", "setBlocksLeft(uint256)", 6000)
    await ethereum.look()
    assert (await ethereum.challenge()).params.expiration_block == ethereum.chain.head().block + 40


async def test_an_l1_number_that_stands_still_stops_the_selling(ethereum):
    await ethereum.open(chain=BY_HAND | {"max_stall": "200ms"})

    async def unready():
        await ethereum.look()
        return await ethereum.readiness()

    assert "stood still for over chain.max_stall" in await eventually(unready)
    assert (await ethereum.ask(ethereum.payer.headers)).status == 503
    await ethereum.blocks(1)
    assert await ethereum.readiness() == ""
    await ethereum.session()


@pytest.mark.parametrize(
    "failure",
    [
        lambda: {"error": {"code": -32000, "message": "header for hash not found"}},
        lambda: {"error": {"code": -32603, "message": "in a provider's own words"}},
        lambda: web.Response(status=502),
    ],
    ids=["behind", "unheard of", "502"],
)
async def test_a_read_that_fails_is_tried_again(ethereum, failure):
    await ethereum.open(chain=BY_HAND)
    count = itertools.count()

    async def flaky(call, forward):
        return failure() if next(count) < 3 else await forward()

    ethereum.relay.intercept["eth_call"] = flaky
    await ethereum.session()
    assert next(count) == 5


async def test_retry_after_is_heeded_and_a_rate_limit_is_no_revert(ethereum):
    await ethereum.open(chain=BY_HAND)
    chain, intercept, asked = ethereum.chain, ethereum.relay.intercept, []

    async def over_the_limit(call, forward):
        return {"error": {"code": -32005, "message": "slow down"}}

    intercept["eth_estimateGas"] = over_the_limit
    with pytest.raises(ChainUnavailable):
        await chain.prepare(ethereum.key, Unlock(), 0)

    async def later(call, forward):
        asked.append(time.monotonic())
        wait = {1: "1", 3: "30"}.get(len(asked))
        return web.Response(status=429, headers={"Retry-After": wait}) if wait else await forward()

    intercept["eth_getBalance"] = later
    assert await chain.balance(ethereum.key.address)
    assert asked[1] - asked[0] > 0.9
    for _ in range(2):
        with pytest.raises(ChainUnavailable):
            await chain.balance(ethereum.key.address)
    assert len(asked) == 3
