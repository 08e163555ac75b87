"""A seller that runs one of the manual's recipes, and the ways to buy from it."""

import re
import tomllib
from fractions import Fraction
from types import SimpleNamespace

import pytest

from ce_gateway_payer.command import paying_proxy
from ce_gateway_tickets.wallet.kind import TICKETS
from tests.apps.conftest import boxes  # noqa: F401
from tests.support.admin import Operator
from tests.support.books import charges, settled_books
from tests.support.programs import ROOT
from tests.x402.conftest import buyer, facilitator, keystore, payer  # noqa: F401

FREE, DEV = {"listen": "127.0.0.1:0"}, {"chain": {"network": "dev"}}
#: In wei. Tickets must be able to carry a hold of a dollar.
DEAR = str(10**15)


def recipe(title, *urls):
    """The configuration under this heading, with these URLs for its runners."""
    text = (ROOT / "docs" / "quantities.md").read_text().partition(f"\n## {title}\n")[2]
    text, left = re.search(r"```toml\n(.*?)```", text, re.DOTALL)[1], iter(urls)
    return tomllib.loads(re.sub(r'http://[^"]+', lambda _: next(left), text))


class Seller:
    def __init__(self, gateway, http):
        self.gateway, self.http, self.url = gateway, http, gateway.urls["orchestrator"]
        self.operator = Operator.of(gateway, http)

    async def send(self, path, method="POST", headers=None, key=None, **options):
        """With Ada's key, unless `key` has other headers. The answer is read whole."""
        headers = (self.ada if key is None else key) | (headers or {})
        answer = await self.http.request(method, self.url + path, headers=headers, **options)
        answer.said, answer.refusal = await answer.read(), answer.headers.get("Gateway-Refusal")
        return answer

    async def entries(self, kind="charge"):
        await settled_books(self)
        return await charges(self.gateway.store, kind)

    async def paid(self):
        """The dollars and the usage of each charge that is not zero."""
        return [(e["usd"], e["usage"]) for e in await self.entries() if Fraction(e["usd"])]

    async def failures(self):
        rows = (await self.operator.get("prices"))["prices"]
        return {row["rule"]: row["last_failure"]["error"] for row in rows if row["failures"]}


@pytest.fixture
def selling(start, http, store_sections):
    async def selling(settings, *plugins):
        settings = {"orchestrator": FREE, "customers": {}, **store_sections, **settings}
        seller = Seller(await start(settings, plugins), http)
        _, seller.ada = await seller.operator.customer()
        return seller

    return selling


@pytest.fixture(params=["key", "tickets", "usdc"])
def market(request, selling, start, buyer, facilitator, tmp_path, monkeypatch):  # noqa: F811
    """A seller, and as its `buyer` the URL and key of a customer, or those of `pay`."""
    monkeypatch.setenv("XDG_STATE_HOME", str(tmp_path / "state"))

    async def market(settings):
        key = "unused"
        if request.param == "key":
            seller = await selling(settings)
            url, key = seller.url, seller.ada["Authorization"].split()[1]
        elif request.param == "tickets":
            seller = await selling({**settings, **DEV, "tickets": {"ticket_ev": DEAR}})
            signer = await start(
                {**DEV, "signer": FREE | {"max_ticket_ev": DEAR, "max_batch_ev": DEAR}}
            )
            flags = {**FREE, "url": seller.url, "budget": "0.01", "signer": signer.urls["signer"]}
            url = (await start({}, [paying_proxy(flags, [TICKETS])])).urls["pay"]
        else:
            seller = await selling({**settings, "x402": facilitator.section()})
            url = (await buyer(seller.url, budget="5")).url
        headers = {"Authorization": f"Bearer {key}"}
        seller.buyer = SimpleNamespace(url=url, key=key, headers=headers, way=request.param)
        return seller

    return market
