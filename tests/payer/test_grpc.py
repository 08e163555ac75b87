"""grpcio's client, which knows nothing of payment, calls a priced service."""

import pytest

from tests.payer.money import earned
from tests.proxy.http2.test_grpc import FAILURES, KINDS, calls, service  # noqa: F401
from tests.x402.conftest import buyer, keystore, payer  # noqa: F401

SERVED = KINDS | {"large": True}


@pytest.fixture
def sidecar(start, service):  # noqa: F811
    async def sidecar(sections, price="0.001", unit="fixed"):
        app = {"app": (await service()).url, "price": price, "unit": unit}
        return await start({"sidecar": app, "orchestrator": {"listen": "127.0.0.1:0"}, **sections})

    return sidecar


async def test_every_kind_of_call_is_paid_and_errors_are_free(rail, sidecar):
    seller = await sidecar(rail.sections)
    proxy = await rail.proxy(seller.urls["orchestrator"], budget=rail.fees(len(SERVED)))
    *results, refused = await calls(proxy.url, *FAILURES, *SERVED, "unary")
    assert results == [*FAILURES.values(), *SERVED.values()]
    assert (refused[0], refused[2]) == ("FAILED_PRECONDITION", "budget_spent")
    assert int(proxy.budget.spent) == await earned(seller) == len(SERVED) * rail.fee


async def test_a_price_by_the_hour_is_paid(rail, sidecar):
    seller = await sidecar(rail.sections, "3.6", "hour")
    proxy = await rail.proxy(seller.urls["orchestrator"])
    assert await calls(proxy.url, *KINDS) == list(KINDS.values())
    assert len(KINDS) * rail.fee <= await earned(seller) <= proxy.budget.spent


async def test_a_wallet_pays_in_usdc(sidecar, buyer):  # noqa: F811
    seller = await sidecar({"x402": {"network": "dev"}})
    proxy = await buyer(seller.urls["orchestrator"])
    assert await calls(proxy.url, *FAILURES, *KINDS) == [*FAILURES.values(), *KINDS.values()]
    assert proxy.budget.spent == await earned(seller) == len(KINDS) * 1000
