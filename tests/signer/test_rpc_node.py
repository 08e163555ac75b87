"""The signer on a real Ethereum node."""

import time

import pytest

from ce_gateway_tickets.protocol.keys import checksummed
from tests.support.anvil import ETH, running_anvil
from tests.support.signer import challenge
from tests.support.waiting import eventually


@pytest.fixture
async def anvil(stack):
    return await stack.enter_async_context(running_anvil())


@pytest.fixture
def on_chain(signer, anvil, tmp_path):
    """A signer with a funded `key`. `chain` changes its [chain] section."""

    async def on_chain(*plugins, chain=(), **settings):
        key = await anvil.account(tmp_path / "key")
        sections = {"chain": anvil.section(rpc_url=anvil.url) | dict(chain)}
        service = await signer(
            *plugins, sections=sections, keystore_file=str(tmp_path / "key"), **settings
        )
        service.key = key
        return service

    return on_chain


async def test_it_follows_the_accounts_funds_and_stops_when_the_node_has_gone(on_chain, anvil):
    service = await on_chain(chain={"rpc_url": f"{anvil.url}/?rpc-secret", "max_head_age": "5s"})
    key = service.key

    async def settles_at(payment, readiness):
        async def reached():
            return ((await service.pay()).status, (await service.readiness())[0]) == wanted

        wanted = payment, readiness
        await eventually(reached, within=30)

    # The feed says 2,000 USD to the ether.
    assert (await service.pay(challenge(10**12, ev=10**12))).state["FeeUSD"] == "0.002"
    await anvil.set_funds(key.address, 0, ETH)
    await settles_at(400, 503)
    await anvil.set_funds(key.address, ETH, ETH)
    await settles_at(200, 200)
    assert await service.metric("signer_deposit_wei") == ETH

    anvil.process.kill()
    await settles_at(400, 503)
    assert "rpc-secret" not in (await service.pay()).message + (await service.readiness())[1]
    assert await service.address()


@pytest.mark.parametrize(("answer", "age"), [(0, 0), (2000 * 10**8, 7201)], ids=["none", "stale"])
async def test_without_a_rate_only_payment_and_readiness_stop(
    on_chain, anvil, orchestrator, http, answer, age
):
    await anvil.set_feed(2, answer, int(time.time()) - age, 2)
    orch = await orchestrator()
    service = await on_chain(orchestrators=[orch.url], discovery_grants=["127.0.0.1"])
    assert ((await service.pay()).status, (await service.readiness())[0]) == (503, 503)
    assert await service.address() == checksummed(service.key.address)
    assert (await http.get(f"{service.url}/discover-orchestrators")).status == 200

    async def pays():
        return (await service.pay()).status == 200

    await anvil.set_feed(3, 2000 * 10**8, int(time.time()) - 7080, 3)
    await eventually(pays)
    assert (await service.readiness())[0] == 200


async def test_a_fixed_rate_overrides_the_feed_and_never_expires(on_chain, anvil):
    await anvil.set_feed(2, 2000 * 10**8, 1, 2)
    service = await on_chain(chain={"wei_per_usd": 4000})
    assert (await service.pay(challenge(1000))).state["FeeUSD"] == "0.25"
    assert await service.statuses(challenge(4000), challenge(4001)) == [200, 481]
    assert (await service.readiness())[0] == 200
