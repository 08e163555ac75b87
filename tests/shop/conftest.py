import pytest

from tests.customers.shop import Shop
from tests.support.llama import llama  # noqa: F401


@pytest.fixture
def shop(start, http, app):
    """A quarter for each call, unless `sidecar` says otherwise."""

    def shop(*plugins, url=app.url, **sections):
        sections = {"sidecar": {"price": "0.25", "unit": "fixed"}, "shop": {}} | sections
        return Shop.open(start, http, url, *plugins, **sections)

    return shop
