"""Two gateways on one Valkey and one chain."""

import asyncio
import json

from tests.support.process import run_command, toml
from tests.support.waiting import eventually
from tests.tickets.prices import CERTAIN, FACE


async def test_replicas_credit_a_ticket_once_and_redeem_it_once(
    ethereum, valkey, orchestrator, http, tmp_path
):
    challenge = await ethereum.win(30, **valkey.sections())
    sections = await ethereum.sections(tickets=CERTAIN) | valkey.sections()
    first, second = ethereum.orch, await orchestrator(sections=sections, heartbeat_ttl="1h")
    challenge = await challenge.refreshed(http, second.url)
    path, headers = challenge.payment_url.removeprefix(second.url), challenge.pay(2)
    copies = [http.post(replica.url + path, headers=headers) for replica in (first, second) * 3]
    assert sorted(answer.status for answer in await asyncio.gather(*copies)) == [200] + [403] * 5

    await ethereum.blocks(40)
    await eventually(lambda: ethereum.settled(32), within=90)
    assert await ethereum.anvil.fees(ethereum.key.address) == 32 * FACE
    assert await ethereum.anvil.sent_by(ethereum.key.address) == 32

    env = {"CE_GATEWAY_CHAIN__RPC_URL": sections["chain"].pop("rpc_url")}
    (tmp_path / "gateway.toml").write_text(toml(sections))
    _, out, err = await run_command(
        "chain", "--config", tmp_path / "gateway.toml", "--json", env=env
    )
    assert len(json.loads(out or err)["winners"]) == 32
