"""A chain behind a node: its faults and its clock."""

import asyncio
import sys
import time
from types import SimpleNamespace

import pytest
from aiohttp import web

from ce_gateway import ConfigError
from ce_gateway_tickets.chain.interface import ChainUnavailable
from ce_gateway_tickets.protocol.keys import Key, checksummed
from tests.support.anvil import BY_HAND
from tests.support.signer import challenge as made_up_challenge
from tests.support.waiting import eventually
from tests.tickets.prices import CERTAIN, FACE


async def test_while_the_node_is_down_payers_get_503_and_nothing_is_lost(
    ethereum, http, caplog, monkeypatch
):
    challenge = await ethereum.win()
    headers, refresh = challenge.pay(), {"sender": ethereum.payer.address}
    refresh["manifest_id"] = challenge.manifest_id
    ethereum.relay.down = True
    ethereum.chain.forget_funds()
    assert (await ethereum.top_up(challenge, headers)).status == 503
    monkeypatch.setattr(
        "ce_gateway_tickets.chain.ethereum.monotonic", lambda: time.monotonic() + 61
    )
    await eventually(lambda: "cannot reach the node" in ethereum.chain.fault)
    assert "cannot reach the node" in await ethereum.readiness()
    assert (await ethereum.ask(ethereum.payer.headers)).status == 503
    assert (await http.post(f"{ethereum.orch.url}/refresh-payment", json=refresh)).status == 503
    await ethereum.passes()

    ethereum.relay.down = False
    await eventually(lambda: ethereum.chain.fault is None)
    assert (await ethereum.top_up(challenge, headers)).status == 200
    assert await ethereum.orch.metric("unredeemed_value") == 2 * FACE
    assert "an-api-key" not in caplog.text


async def test_a_node_that_has_been_killed_makes_the_gateway_unready(ethereum):
    await ethereum.open(chain={"rpc_url": ethereum.anvil.url, "max_head_age": "1s"})
    ethereum.anvil.process.kill()
    await eventually(lambda: "cannot reach the node" in (ethereum.chain.fault or ""))
    assert "cannot reach the node" in await ethereum.readiness()


async def test_a_gateway_starts_without_its_node_and_catches_up(ethereum):
    ethereum.relay.down = True
    await ethereum.open()
    assert await ethereum.orch.runners() == []
    assert (await ethereum.ask(ethereum.payer.headers)).status == 503
    ethereum.relay.down = False
    await eventually(ethereum.orch.runners)
    await ethereum.session()


async def test_any_answer_that_makes_no_sense_is_a_passing_fault(ethereum):
    await ethereum.open(chain=BY_HAND)
    headers = (await ethereum.challenge()).pay()
    for reply in (
        lambda: web.Response(status=429),
        lambda: web.Response(text="<html>"),
        lambda: web.Response(text='{"result":' + "[" * 100_000),
        lambda: {"result": "0x"},
        lambda: {"result": None},
        lambda: {"result": 5},
        lambda: {"error": {"code": 3, "message": "execution reverted"}},
        list,
    ):

        async def answer(call, forward, reply=reply):
            return reply()

        ethereum.relay.intercept["eth_call"] = answer
        assert (await ethereum.ask(headers)).status == 503
    ethereum.relay.intercept.clear()
    assert (await ethereum.ask(headers)).status == 200
    assert sys.getrecursionlimit() < 10_000


async def test_payments_at_once_share_one_read_of_the_payers_funds(ethereum):
    await ethereum.open(chain=BY_HAND)
    payments = [(await ethereum.challenge()).pay() for _ in range(20)]
    ethereum.relay.calls.clear()
    answers = await asyncio.gather(*map(ethereum.ask, payments))
    assert {answer.status for answer in answers} == {200}
    assert len(ethereum.relay.calls) == 3


async def test_another_chain_or_controller_stops_start_up(ethereum):
    for chain, complaint in (
        ({"chain_id": 1}, "the node is on chain 31337, not 1"),
        ({"controller": checksummed(Key.generate().address)}, "is not a contract"),
    ):
        with pytest.raises(ConfigError, match=complaint):
            await ethereum.open(chain=chain)


@pytest.fixture
def arbitrum(ethereum):
    """Makes the node's blocks carry this L1 number, and be this many seconds old."""
    block = SimpleNamespace(l1=24_000_000, age=0)

    async def as_arbitrum(call, forward):
        reply, mined = await forward(), int(time.time()) - block.age
        reply["result"] |= {"l1BlockNumber": hex(block.l1), "timestamp": hex(mined)}
        return reply

    ethereum.relay.intercept["eth_getBlockByNumber"] = as_arbitrum
    return block


async def test_on_arbitrum_a_signer_counts_l1_blocks_to_expiry(ethereum, arbitrum, signer):
    sections = await ethereum.sections({"network": "arbitrum"})
    service = await signer(sections={"chain": sections["chain"]}, **sections["tickets"])
    offers = [made_up_challenge(expiration_block=arbitrum.l1 + left) for left in (1, 2)]
    assert await service.statuses(*offers) == [480, 200]


async def test_on_arbitrum_the_clock_is_the_l1_block_and_never_goes_back(ethereum, arbitrum):
    await ethereum.open(chain={"network": "arbitrum"})
    challenge = await ethereum.session(50)
    assert challenge.params.expiration_block == 24_000_040
    for arbitrum.l1, status in ((24_000_039, 200), (24_000_040, 503), (24_000_000, 503)):
        await ethereum.blocks(100)
        assert (await ethereum.top_up(challenge, challenge.pay())).status == status, arbitrum.l1
    arbitrum.age = 601
    with pytest.raises(ChainUnavailable):
        await ethereum.chain.refresh()


async def test_no_ticket_is_taken_that_the_contract_would_call_expired(ethereum):
    await ethereum.open(chain=BY_HAND)
    challenge, anvil = await ethereum.session(50), ethereum.anvil

    async def statuses():
        await ethereum.look()
        paid = await ethereum.top_up(challenge, challenge.pay())
        return paid.status, (await ethereum.ask(ethereum.payer.headers)).status

    await anvil.next_round()
    assert await statuses() == (200, 402)
    # The contract goes by the clock's round, though it is not initialized.
    await anvil.next_round(initialize=False)
    assert await statuses() == (403, 402)
    await anvil.send("TicketBroker", "setValidity(uint256)", 3)
    assert await statuses() == (200, 402)
    await anvil.next_round(2, initialize=False)
    assert await statuses() == (503, 503)


async def test_an_inactive_recipient_or_a_paused_protocol_takes_no_tickets(ethereum):
    await ethereum.open(chain=BY_HAND, tickets=CERTAIN)
    headers, anvil = (await ethereum.challenge()).pay(), ethereum.anvil
    for active, paused, statuses, why in (
        (False, False, [502, 403], "active set"),
        (True, True, [503, 503], "paused"),
    ):
        await anvil.send("BondingManager", "setActive(address,bool)", ethereum.key.address, active)
        await anvil.send("Controller", "setPaused(bool)", paused)
        await ethereum.look()
        assert [
            (await ethereum.ask(h)).status for h in (ethereum.payer.headers, headers)
        ] == statuses
        assert why in await ethereum.readiness()
