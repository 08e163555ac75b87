from types import SimpleNamespace

import pytest

from ce_gateway.testing import serving
from tests.credits.careless import CarelessNode
from tests.support.credits import FIXED, LIVE, Channel, section
from tests.support.node import still  # noqa: F401


class Market:
    """A buyer's node, a host's node, and ways to sell through the host's."""

    def __init__(self, network, buyer, host, orchestrator):
        self.network, self.buyer, self.host = network, buyer, host
        self._orchestrator = orchestrator

    async def replica(self, sections=None, **settings):
        own = {"settle_interval": "50ms", "credits": section(self.host, **settings)}
        return await self._orchestrator(sections=own | (sections or {}), heartbeat_ttl="1h")

    async def seller(self, sections=None, **settings):
        """Its runners: `r1` takes a fixed fee for a call, and `live` meters a session."""
        seller = await self.replica(sections, **settings)
        await seller.register(mode="single-shot", capacity=200, price_info=FIXED)
        await seller.register(runner_id="live", capacity=5, price_info=LIVE)
        return seller

    async def channel(self, credits=10, host=None, **fields):
        channel = await Channel.open(self.buyer, host or self.host, credits, **fields)
        await self.network.seal()
        return channel


@pytest.fixture
async def market(still, orchestrator):  # noqa: F811
    buyer, host = await still.node(), await still.node()
    await still.fund(buyer, 500 * 10**18)
    return Market(still, buyer, host, orchestrator)


@pytest.fixture
async def careless(stack, tmp_path, orchestrator):
    node = CarelessNode(tmp_path)
    node.url = await stack.enter_async_context(serving(node.application))

    async def seller():
        made = await orchestrator(sections={"settle_interval": "20ms", "credits": section(node)})
        await made.register(mode="single-shot", price_info=FIXED)
        return made

    return SimpleNamespace(node=node, seller=seller)
