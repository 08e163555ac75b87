"""The signer on a real Ethereum node."""

from tests.support.anvil import ETH, running_anvil
from tests.support.signer import challenge
from tests.support.waiting import eventually


async def test_it_follows_the_accounts_funds_and_stops_when_the_node_has_gone(
    signer, stack, tmp_path
):
    anvil = await stack.enter_async_context(running_anvil())
    key = await anvil.account(tmp_path / "key")
    chain = anvil.section(rpc_url=f"{anvil.url}/?rpc-secret", max_head_age="5s")
    service = await signer(sections={"chain": chain}, keystore_file=str(tmp_path / "key"))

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
