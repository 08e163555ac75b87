"""`world` is a chain of either kind, with the levers that both have."""

import asyncio

import aiohttp
import pytest
from aiohttp import web

from ce_gateway.testing import serving
from ce_gateway_tickets.chain.dev_rules import ROUND_LENGTH
from ce_gateway_tickets.chain.network import network_of
from ce_gateway_tickets.keystore import write_keystore
from ce_gateway_tickets.protocol.keys import Key
from ce_gateway_tickets.recipient.winners import decode_winner
from tests.support.anvil import running_anvil
from tests.support.signer import signer  # noqa: F401
from tests.support.tickets import Payer
from tests.support.valkey import valkey  # noqa: F401
from tests.tickets.prices import CERTAIN, LIVE
from tests.tickets.relay import Relay


class World:
    def __init__(self, orchestrator, folder, anvil=None, relay=None):
        self.anvil = anvil
        self.relay = relay
        self.keystore = folder / "recipient.json"
        self.key = None
        self._orchestrator = orchestrator

    async def account(self):
        return await self.anvil.account() if self.anvil else Key.generate()

    async def sections(self, chain=None, tickets=None):
        if self.key is None:
            self.key = await self.account()
            await asyncio.to_thread(write_keystore, self.keystore, self.key, "", True)
        base = self.anvil.section(rpc_url=self.relay.url) if self.anvil else {"network": "dev"}
        return {
            "settle_interval": "50ms",
            "chain": base | (chain or {}),
            "tickets": {"keystore_file": str(self.keystore), **(tickets or {})},
        }

    async def open(self, price=LIVE, mode="persistent", *plugins, chain=None, tickets=None, **top):
        """An orchestrator with one runner, and a funded `payer`."""
        sections = await self.sections(chain, tickets) | top
        self.orch = await self._orchestrator(*plugins, sections=sections, heartbeat_ttl="1h")
        self.chain, _ = await network_of(self.orch.gateway)
        # The meter stands still, so that no session runs out on a slow machine.
        self.orch.gateway.clock.now = lambda: 1
        self.runner = {"price_info": price, "mode": mode, "capacity": 1000}
        self.secret = (await self.orch.register(**self.runner))["heartbeat_secret"]
        self.payer = Payer(await self.account())
        self._mode = mode
        return self.orch

    async def ask(self, headers, runner_id="r1"):
        ask = self.orch.try_reserve if self._mode == "persistent" else self.orch.call
        return await ask(runner_id=runner_id, headers=headers)

    async def challenge(self, payer=None, runner_id="r1"):
        payer = payer or self.payer
        return await payer.challenged(await self.ask(payer.headers, runner_id))

    async def session(self, count=1):
        challenge = await self.challenge()
        response = await self.ask(challenge.pay(count))
        assert response.status == 200, await response.text()
        return challenge

    async def top_up(self, challenge, headers):
        return await self.orch.http.post(challenge.payment_url, headers=headers)

    async def win(self, count=1, **options):
        """Start with tickets that all but always win, and pay `count` of them."""
        await self.open(tickets=CERTAIN | options.pop("tickets", {}), **options)
        return await self.session(count)

    async def blocks(self, count):
        if self.anvil:
            await self.anvil.mine(count)
        else:
            self.chain.advance(count)
        await self.look()

    async def rounds(self, count):
        if self.anvil:
            await self.anvil.next_round(count)
        else:
            self.chain.advance(count * ROUND_LENGTH)
        await self.look()

    async def look(self):
        await self.chain.refresh()
        self.chain.forget_funds()

    async def transact(self, key, call):
        signed = await self.chain.prepare(key, call, await self.chain.nonce(key.address, "pending"))
        await self.chain.send(signed)
        while (receipt := await self.chain.receipt(signed.hash)) is None:
            await asyncio.sleep(0.02)
        await self.look()
        return receipt

    async def winners(self, space="winner"):
        stored = await self.orch.gateway.store.scan(f"{space}_{self.chain.name}")
        return [decode_winner(value) for value in stored.values()]

    async def readiness(self):
        """Why the gateway is not ready, or nothing."""
        response = await self.orch.http.get(f"{self.orch.admin_url}/readyz")
        return "" if response.status == 200 else await response.text()

    async def settled(self, count=1):
        """The settled winners if there are `count`. Each look mines a block, towards finality."""
        if self.anvil:
            await self.anvil.mine()
        found = await self.winners("settled")
        return found if len(found) == count else None

    async def passes(self, count=3):
        """Wait until the redeemer has had `count` more turns."""
        calls = self.orch.gateway.metrics.counter("plugin_calls_total", "")
        series = calls.labels("tickets", "settle")
        target = series.value + count + 1
        while series.value < target:
            await asyncio.sleep(0.02)


@pytest.fixture
def dev(orchestrator, tmp_path):
    return World(orchestrator, tmp_path)


@pytest.fixture
async def ethereum(stack, orchestrator, tmp_path):
    anvil = await stack.enter_async_context(running_anvil())
    relay = Relay(anvil.url, await stack.enter_async_context(aiohttp.ClientSession()))
    application = web.Application()
    application.router.add_post("/{key}", relay.handle)
    relay.url = await stack.enter_async_context(serving(application)) + "/an-api-key"
    return World(orchestrator, tmp_path, anvil, relay)


@pytest.fixture(params=["dev", "ethereum"])
def world(request):
    return request.getfixturevalue(request.param)
