"""The official SDK, as runner and as paying client, carries on while gateways die."""

import asyncio

import pytest

from tests.support.orchestrator import BOOTSTRAP, metric
from tests.support.sdk import sdk_script
from tests.support.signer import signer  # noqa: F401
from tests.support.waiting import eventually
from tests.tickets.prices import CERTAIN, FACE

ANSWER = {"path": "/use", "got": {"n": 1}}
pytestmark = pytest.mark.timeout(300)


class Tenancy:
    def __init__(self, deployment, http, runner, client):
        self.deployment, self.http, self.runner, self.client = deployment, http, runner, client

    async def works(self):
        self.client.proceed()
        return await self.client.next() == ANSWER

    async def is_funded_through(self, process):
        def accepted():
            return metric(self.http, process.urls["admin"], "tickets_accepted_total")

        async def more():
            await asyncio.sleep(0.3)
            return await accepted() > before

        before = await accepted()
        return await eventually(more, within=30)

    async def stop(self):
        self.client.process.stdin.close()
        assert await self.client.next() == "stopped"

    async def all_is_redeemed(self, process):
        anvil, payee = self.deployment.anvil, self.deployment.key.address
        await anvil.mine(41)

        async def settled():
            await anvil.mine()
            await asyncio.sleep(0.3)
            return await metric(self.http, process.urls["admin"], "unredeemed_value") == 0

        await eventually(settled, within=90)
        return await anvil.fees(payee) == FACE * await anvil.sent_by(payee) > 0


@pytest.fixture
def tenancy(deployment, signer, stack, tmp_path, http):  # noqa: F811
    async def tenancy(count, sections):
        anvil = deployment.anvil
        await deployment.start(count, sections, CERTAIN, heartbeat_interval="1s")
        await anvil.account(tmp_path / "payer.json")
        chain = anvil.section(rpc_url=anvil.url, max_head_age="1h")
        service = await signer(
            sections={"chain": chain}, keystore_file=str(tmp_path / "payer.json")
        )
        offer = {"secret": BOOTSTRAP, "app": "demo", "price": 0.72}
        runner = await stack.enter_async_context(
            sdk_script("runner", orchestrator=deployment.url, **offer)
        )
        await runner.next()
        client = await stack.enter_async_context(
            sdk_script("tenant", app="demo", orchestrators=deployment.url, signer_url=service.url)
        )
        tenancy = Tenancy(deployment, http, runner, client)
        tenancy.session_id = await client.next()
        assert await runner.next() == {"reserved": tenancy.session_id}
        assert await tenancy.works()
        return tenancy

    return tenancy


async def test_a_paid_live_session_carries_on_through_a_restart(tenancy, deployment):
    session = await tenancy(1, {})
    (process,) = deployment.processes
    await process.kill()
    await process.start()
    assert await session.is_funded_through(process)
    assert await session.is_funded_through(process)
    assert await session.works()
    await session.stop()
    assert await session.all_is_redeemed(process)


async def test_a_paid_live_session_carries_on_through_a_lost_replica_and_a_restart(
    tenancy, deployment, valkey
):
    session = await tenancy(2, valkey.sections())
    first, second = deployment.processes
    await first.kill()
    assert await session.is_funded_through(second)
    assert await session.works()
    await first.start()
    await second.kill()
    assert await session.is_funded_through(first)
    await first.kill()
    await second.start()
    assert await session.is_funded_through(second)
    assert await session.works()
    await session.stop()
    assert await session.all_is_redeemed(second)
