"""The official SDK keeps paying on a chain that behaves as Arbitrum and its providers do."""

import itertools
import random

import aiohttp
from aiohttp import web

from ce_gateway import hookimpl
from ce_gateway.testing import serving
from ce_gateway_tickets.chain.network import network_of
from tests.support.anvil import BY_HAND, running_anvil
from tests.support.sdk import sdk_script
from tests.support.waiting import eventually
from tests.tickets.relay import Relay

REFRESHES = 20


class Provider(Relay):
    """Has an L1 number of its own, and fails one read in ten."""

    l1 = 24_000_000

    def __init__(self, node_url, http):
        super().__init__(node_url, http)
        self.failed, self._reads = 0, itertools.count(1)
        for method in ("eth_call", "eth_getBlockByNumber", "eth_getBalance", "eth_gasPrice"):
            self.intercept[method] = self._read

    async def _read(self, call, forward):
        if next(self._reads) % 10 == 0:
            self.failed += 1
            return {"error": {"code": -32000, "message": "header for hash not found"}}
        reply = await forward()
        if call["method"] == "eth_getBlockByNumber":
            reply["result"]["l1BlockNumber"] = hex(self.l1)
        return reply


async def test_a_live_session_survives_twenty_refreshes(orchestrator, signer, stack, tmp_path):
    anvil = await stack.enter_async_context(running_anvil())
    http = await stack.enter_async_context(aiohttp.ClientSession())
    sellers, buyers = providers = [Provider(anvil.url, http) for _ in range(2)]
    for provider in providers:
        application = web.Application()
        application.router.add_post("/", provider.handle)
        url = await stack.enter_async_context(serving(application))
        provider.section = anvil.section(rpc_url=url, **BY_HAND)
    steps, parameters, chains = random.Random(0), set(), []

    class Ticks:
        """Between a payment's signing and its delivery, the seller sees a step before the buyer."""

        @hookimpl
        async def record_payment(self, event):
            parameters.add(event["data"]["pm_session_id"])
            buyers.l1, sellers.l1 = sellers.l1, sellers.l1 + steps.randint(1, 5)
            await anvil.mine()
            for chain in chains:
                await chain.refresh()
                chain.forget_funds()

    for name in ("payer", "payee"):
        await anvil.account(tmp_path / name)
    tickets = {"keystore_file": str(tmp_path / "payee"), "params_lifetime_blocks": 12}
    # Below a second's price, so that the signer skips no payment.
    tickets["ticket_ev"] = 10**11
    sections = {"chain": sellers.section, "tickets": tickets}
    orch = await orchestrator(sections=sections, heartbeat_ttl="10m")
    await orch.register(app="live", price_info={"price": "1"})
    service = await signer(
        Ticks(), sections={"chain": buyers.section}, keystore_file=str(tmp_path / "payer")
    )
    chains += [(await network_of(each.gateway)).chain for each in (orch, service)]

    where = {"signer": service.url, "orchestrator": orch.url}
    async with sdk_script("payer", scene="hurried", **where) as script:
        await eventually(lambda: len(parameters) > REFRESHES + 1, within=120)
        script.proceed()
        assert (await script.next())["path"] == "/late"
    assert await service.metric("signer_payments_total", outcome="refresh") >= REFRESHES
    assert await orch.metric("session_reservations_total", outcome="success") == 1
    for reason in ("params_expired", "chain_unavailable"):
        assert await orch.metric("refusals_total", reason=reason) is None
    assert min(sellers.failed, buyers.failed) > REFRESHES
