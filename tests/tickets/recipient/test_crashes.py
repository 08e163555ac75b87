"""Nothing is lost, or sent twice, when the process is killed."""

import json
import signal
from contextlib import suppress
from pathlib import Path

import aiohttp
import pytest

from tests.support.orchestrator import BOOTSTRAP, Orchestrator
from tests.support.process import run_command
from tests.support.programs import free_port
from tests.support.tickets import Payer
from tests.support.waiting import eventually
from tests.tickets.prices import CERTAIN, FACE, LIVE

SECRET = {"CE_GATEWAY_ORCHESTRATOR__BOOTSTRAP_SECRET": BOOTSTRAP}
SKIP_AHEAD = """
from ce_gateway import hookimpl
from ce_gateway_tickets.chain.network import network_of

@hookimpl
async def startup(gateway):
    (await network_of(gateway)).chain.advance(1000)
"""


def listener():
    return {"listen": f"127.0.0.1:{free_port()}", "heartbeat_ttl": "1h"}


@pytest.mark.timeout(400)
async def test_a_kill_around_each_write_loses_no_winner_and_sends_none_twice(
    ethereum, spawn, http, app
):
    anvil, sections = ethereum.anvil, await ethereum.sections(tickets=CERTAIN)
    env = SECRET | {"CE_GATEWAY_CHAIN__RPC_URL": sections["chain"].pop("rpc_url")}
    sections |= {"orchestrator": listener(), "log": {"level": "debug"}}
    process = await spawn(
        sections, "--plugin", Path(__file__).with_name("crash_plugin.py"), env=env
    )
    orch, payer = Orchestrator(process.urls, http, app), Payer(await anvil.account())
    await orch.register(price_info=LIVE)
    challenge = await payer.challenged(await orch.try_reserve(headers=payer.headers))
    headers = challenge.pay(2)

    # Killed before the payment's commit, it is still good. Killed after, it is spent.
    for _ in range(2):
        with pytest.raises(aiohttp.ClientError):
            await orch.try_reserve(headers=headers)
        assert await process.process.wait() == -signal.SIGKILL
        await process.start()
    await orch.register(runner_id="r2")
    assert (await http.post(challenge.payment_url, headers=headers)).status in (403, 404)
    await anvil.mine(40)

    async def settled():
        await anvil.mine()
        if process.process.returncode is not None:
            assert process.process.returncode == -signal.SIGKILL
            # It may be killed again before it is seen to be ready.
            with suppress(AssertionError):
                await process.start()
            return False
        with suppress(aiohttp.ClientError):
            orch.admin_url = process.urls["admin"]
            return await orch.metric("unredeemed_value") == 0

    await eventually(settled, within=300)
    assert {path.name for path in (process.folder / "data").glob("crashed *")} == {
        f"crashed {when} {kind}"
        for when in ("before", "after")
        for kind in ("queued", "reveal", "broadcast", "submitted", "confirmed")
    }
    assert await anvil.fees(ethereum.key.address) == 2 * FACE
    assert await anvil.sent_by(ethereum.key.address) == len(set(ethereum.relay.sent())) == 2
    for secret in (ethereum.key.secret.hex(), "an-api-key", challenge.manifest_id):
        assert secret not in process.log


async def test_on_dev_a_session_its_guards_and_its_winners_outlive_a_kill(spawn, http, app):
    sections = {
        "settle_interval": "50ms",
        "orchestrator": listener(),
        "plugins": {"paths": ["."]},
        "chain": {"network": "dev"},
        "tickets": CERTAIN | {"params_lifetime_blocks": 1000},
    }
    process = await spawn(sections, env=SECRET)
    assert "play money" in process.log
    orch, payer = Orchestrator(process.urls, http, app), Payer()
    await orch.register(price_info=LIVE)
    challenge = await payer.challenged(await orch.try_reserve(headers=payer.headers))
    spent = challenge.pay(30)
    await orch.reserve(headers=spent)

    await process.kill()
    await process.start()
    assert (await http.post(challenge.payment_url, headers=spent)).status == 403
    assert (await http.post(challenge.payment_url, headers=challenge.pay())).status == 200

    await process.kill()
    (process.folder / "later.py").write_text(SKIP_AHEAD)
    await process.start()
    await eventually(lambda: process.log.count("is confirmed") == 31, within=60)
    _, out, err = await run_command("chain", "--config", process.file, "--json")
    statement = json.loads(out or err)
    assert [winner["state"] for winner in statement["winners"]] == ["confirmed"] * 31
    assert (statement["unredeemed"], statement["accounts"][0]["fees"]) == ("0", str(31 * FACE))
