import pytest

from tests.customers.shop import Shop
from tests.support.valkey import store_sections, valkey  # noqa: F401


@pytest.fixture
def shop(start, http, app, store_sections):  # noqa: F811
    """A quarter for each call. On Valkey, a second one is a replica of the first."""

    def shop(*plugins, sidecar=None, **sections):
        sidecar = sidecar or {"price": "0.25", "unit": "fixed"}
        return Shop.open(
            start, http, app.url, *plugins, sidecar=sidecar, **store_sections | sections
        )

    return shop
