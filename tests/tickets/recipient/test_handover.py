"""Settlement, or only its signature, left to a plugin."""

import asyncio
import json
import sys
import tempfile
from contextlib import suppress
from pathlib import Path

import pytest

from ce_gateway import ConfigError
from ce_gateway.gateway import load_config
from ce_gateway_tickets.keystore import write_keystore
from ce_gateway_tickets.protocol.keys import Key, checksummed
from tests.support.programs import EXAMPLES
from tests.support.waiting import eventually
from tests.tickets.prices import CERTAIN, FACE, LIVE

TO_FOLDER, KEY_ELSEWHERE = EXAMPLES / "winners_to_folder.py", EXAMPLES / "redemption_key.py"
NO_KEY = CERTAIN | {"keystore_file": None, "fee_bump_after": "200ms"}


async def test_another_program_redeems_the_winners(ethereum):
    anvil, recipient = ethereum.anvil, Key.generate().address
    tickets = NO_KEY | {"recipient": checksummed(recipient)}
    orch = await ethereum.open(LIVE, "persistent", TO_FOLDER, tickets=tickets)
    await ethereum.session(2)
    await ethereum.passes()
    folder = orch.gateway.data_dir / "winners"
    assert not folder.exists(), "a winner's secret must wait until its parameters have expired"

    await ethereum.blocks(50)
    await eventually(lambda: len(list(folder.glob("*.json"))) == 2)
    assert await orch.metric("unredeemed_value") == 2 * FACE
    for file in folder.glob("*.json"):
        call = {
            "to": anvil.contracts["TicketBroker"],
            "data": json.loads(file.read_text())["calldata"],
        }
        await anvil.transact(call)
    assert await anvil.fees(recipient) == 2 * FACE
    assert [each.state for each in await eventually(lambda: ethereum.settled(2))] == ["used"] * 2


async def test_a_key_in_another_process_signs_the_redemptions(ethereum, stack, tmp_path):
    anvil, key = ethereum.anvil, await ethereum.anvil.account()
    write_keystore(keystore := tmp_path / "far.json", key, "hunter2", light=True)
    (password := tmp_path / "password").write_text("hunter2\n")
    # A socket's path has room for about 100 bytes.
    data_dir = Path(stack.enter_context(tempfile.TemporaryDirectory()))
    tickets = NO_KEY | {"redeemer": checksummed(key.address)}
    orch = await ethereum.open(
        LIVE, "persistent", KEY_ELSEWHERE, tickets=tickets, data_dir=data_dir
    )
    await ethereum.session()
    await ethereum.blocks(50)
    await eventually(lambda: orch.metric("ticket_redemption_failures_total"))

    async def stop():
        with suppress(ProcessLookupError):
            holder.kill()
        await holder.wait()

    arguments = keystore, password, anvil.contracts["TicketBroker"], data_dir / "redemption.sock"
    holder = await asyncio.create_subprocess_exec(sys.executable, KEY_ELSEWHERE, *arguments)
    stack.push_async_callback(stop)
    (winner,) = await eventually(ethereum.settled, within=60)
    assert (winner.state, await anvil.fees(key.address)) == ("confirmed", FACE)


@pytest.mark.parametrize(
    ("tickets", "plugins", "message"),
    [
        ({}, [TO_FOLDER], "tickets.recipient: is required"),
        ({}, [KEY_ELSEWHERE], "need each other"),
        ({"redeemer": "0x" + "11" * 20}, [], "need each other"),
    ],
)
def test_half_of_a_handover_stops_start_up(tickets, plugins, message):
    with pytest.raises(ConfigError, match=message):
        load_config(None, {"chain": {"network": "dev"}, "tickets": tickets}, plugins)
