from types import SimpleNamespace

import pytest

from ce_gateway_payer.proxy import PayingProxy
from ce_gateway_payer.settings import PaySettings
from tests.support.credits import section
from tests.support.node import network  # noqa: F401

DEV = {"chain": {"network": "dev"}}


class Rail:
    """A way to pay, and sellers that take it. `fee` buys one call or one second."""

    def __init__(self, name, fee, flags, sections, orchestrator, start):
        self.name, self.fee, self.flags, self.sections = name, fee, flags, sections
        self._orchestrator, self._start = orchestrator, start

    def fees(self, count):
        """That many fees, as a flag's value."""
        return f"{int(count * self.fee)}e-18"

    async def seller(self, *plugins, mode="single-shot", unit="fixed", capacity=100, **fields):
        seller = await self._orchestrator(*plugins, sections=self.sections, heartbeat_ttl="1h")
        price = {"price": {"fixed": 0.001, "hour": 3.6, "free": 0}[unit]}
        price["unit"] = "hour" if unit == "free" else unit
        await seller.register(mode=mode, capacity=capacity, price_info=price, **fields)
        seller.runner_url = f"{seller.url}/apps/r1/{'app' if mode == 'single-shot' else 'session'}"
        return seller

    async def proxy(self, url=None, **flags):
        given = {"listen": "127.0.0.1:0", "budget": self.fees(1000), **self.flags, **flags}
        proxy = PayingProxy(PaySettings.model_validate({"url": url, **given}))
        gateway = await self._start({}, [proxy])
        return SimpleNamespace(url=gateway.urls["pay"], budget=proxy.budget, gateway=gateway)


@pytest.fixture
async def tickets(start, orchestrator):
    signer = await start({**DEV, "signer": {"listen": "127.0.0.1:0"}})
    sections = {**DEV, "tickets": {}, "settle_interval": "100ms"}
    flags = {"signer": signer.urls["signer"]}
    rail = Rail("tickets", 5 * 10**11, flags, sections, orchestrator, start)
    rail.signer = signer
    return rail


@pytest.fixture
async def credits(start, orchestrator, network):  # noqa: F811
    buyer, host = await network.node(), await network.node()
    await buyer.funded()
    sections = {"credits": section(host, poll_interval="250ms"), "settle_interval": "100ms"}
    flags = {"node": buyer.url, "node_token": buyer.token}
    rail = Rail("credits", 10**17, flags, sections, orchestrator, start)
    rail.buyer, rail.host = buyer, host
    return rail


@pytest.fixture(params=["tickets", "credits"])
def rail(request):
    return request.getfixturevalue(request.param)
