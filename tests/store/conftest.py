import pytest

from ce_gateway_valkey.server import Server
from ce_gateway_valkey.settings import ClusterSettings
from ce_gateway_valkey.store import ValkeyStore
from tests.support.valkey import valkey  # noqa: F401


@pytest.fixture
def connect(stack):
    """Open a store with the settings of [cluster]."""

    async def connect(**settings):
        store = ValkeyStore(Server(ClusterSettings.model_validate({"timeout": "10s", **settings})))
        stack.push_async_callback(store.close)
        await store.open()
        return store

    return connect
