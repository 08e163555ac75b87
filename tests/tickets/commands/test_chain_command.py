"""`ce-gateway chain`."""

import asyncio
import json

import pytest
from aiohttp import web

from ce_gateway_tickets.commands.chain import chain
from ce_gateway_tickets.keystore import write_keystore
from ce_gateway_tickets.protocol.keys import checksummed
from tests.support.anvil import ETH
from tests.support.process import toml
from tests.support.waiting import eventually
from tests.tickets.prices import FACE
from tests.tickets.terminal import run


@pytest.fixture
async def operator(world, tmp_path):
    """Runs `chain` beside a gateway that holds one winner. The payer's key is the signer's."""
    await world.win(tickets={"params_lifetime_blocks": 1000})
    sections = await world.sections()
    if url := sections["chain"].pop("rpc_url", None):
        (tmp_path / "rpc.url").write_text(url)
        sections["chain"]["rpc_url_file"] = "rpc.url"
    write_keystore(tmp_path / "payer.json", world.payer.key, "", light=True)
    signer = {"keystore_file": "payer.json", "max_hourly_price": 1, "max_fixed_price": 1}
    sections |= {"data_dir": world.orch.gateway.data_dir, "signer": signer}
    (tmp_path / "gateway.toml").write_text(toml(sections))

    async def operator(*arguments):
        return await asyncio.to_thread(
            run, chain, *arguments, "--config", tmp_path / "gateway.toml"
        )

    return operator


async def test_status_shows_funds_and_winners_while_the_gateway_runs(world, operator):
    (winner,) = await world.winners()
    (_, text), (_, out) = await operator(), await operator("status", "--json")
    assert "1000 ETH" in text and "0.0000002 ETH unredeemed" in text and "due in" in text
    assert ("play money" in text) == (world.anvil is None)
    statement = json.loads(out)
    assert statement["wei_per_usd"] == "500000000000000"
    assert {each["role"]: each["address"] for each in statement["accounts"]} == {
        "signer": world.payer.address,
        "tickets": checksummed(world.key.address),
    }
    assert statement["winners"][0]["ticket"] == f"0x{winner.ticket.hash.hex()}"
    assert winner.ticket.rand.hex() not in out + text


async def test_funds_move_only_with_submit(world, operator):
    async def funds():
        return await world.chain.read_funds(world.payer.key.address, world.key.address)

    fund = "fund", "--deposit", "0.1", "--reserve", "2"
    for arguments in (fund, ["unlock"]):
        assert "Nothing was sent" in (await operator(*arguments))[1]
    assert await world.chain.nonce(world.payer.key.address, "pending") == 0
    assert (await operator(*fund, "--submit"))[0] == 0
    assert (await funds())[:2] == (1000 * ETH + ETH // 10, 1002 * ETH)
    assert (await operator("unlock", "--submit"))[0] == 0
    assert "Nothing was sent" in (await operator("cancel-unlock"))[1]
    assert (await funds()).withdraw_round
    status, out = await operator("withdraw", "--submit")
    assert status == 1 and "account is locked" in out
    if world.anvil:
        await world.rounds(2)
        assert "Nothing was sent" in (await operator("withdraw"))[1]
        assert (await funds()).deposit
        assert (await operator("withdraw", "--submit"))[0] == 0
        assert (await funds())[:2] == (0, 0)
    else:
        assert (await operator("cancel-unlock", "--submit"))[0] == 0
        assert (await funds()).withdraw_round == 0


@pytest.mark.parametrize("world", ["ethereum"], indirect=True)
async def test_a_rate_limit_while_it_awaits_the_receipt_is_no_failure(world, operator):
    limited = [web.Response(status=429) for _ in range(6)]

    async def receipt(call, forward):
        return limited.pop() if limited else await forward()

    world.relay.intercept["eth_getTransactionReceipt"] = receipt
    status, out = await operator("fund", "--deposit", "1", "--submit")
    assert (status, out.splitlines()[-1], limited) == (0, "Mined.", [])


async def test_the_redeemers_key_is_used_only_knowingly(world, operator):
    assert "no fees" in (await operator("withdraw-fees"))[1]
    await world.blocks(1000)
    await eventually(world.settled)
    assert "Nothing was sent" in (await operator("withdraw-fees"))[1]
    assert await world.chain.earned_fees(world.key.address) == FACE
    status, out = await operator("withdraw-fees", "--submit")
    assert status == 2 and "--beside-redeemer" in out
    assert await world.chain.nonce(world.key.address) == 1
    assert (await operator("withdraw-fees", "--submit", "--beside-redeemer"))[0] == 0
    assert await world.chain.earned_fees(world.key.address) == 0


@pytest.mark.parametrize("amount", ["0", "-1", "NaN", "1e999999", "1e-19", "1e30", "1,5"])
def test_an_amount_that_is_not_one_is_refused(amount):
    status, out = run(chain, "fund", f"--deposit={amount}", "--submit")
    assert status == 2 and "--deposit" in out
