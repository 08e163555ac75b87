import asyncio

import pytest

from ce_gateway_valkey.server import Server
from ce_gateway_valkey.settings import ClusterSettings
from ce_gateway_valkey.store import ValkeyStore
from tests.support.anvil import running_anvil
from tests.support.nginx import balancer
from tests.support.orchestrator import BOOTSTRAP
from tests.support.programs import free_port
from tests.support.valkey import valkey  # noqa: F401


class Deployment:
    """Orchestrator processes behind nginx that take tickets on anvil, with one key."""

    def __init__(self, stack, spawn, folder, anvil):
        self._stack, self._spawn, self._folder = stack, spawn, folder
        self.anvil = anvil

    async def start(self, count, sections, tickets, **settings):
        self.key = await self.anvil.account(self._folder / "payee.json")
        ports, front = [free_port() for _ in range(count)], free_port()
        self.url = await self._stack.enter_async_context(balancer(self._folder, front, ports))
        shared = {
            **sections,
            "settle_interval": "200ms",
            "chain": self.anvil.section(max_head_age="1h", poll_interval="1s"),
            "tickets": tickets | {"keystore_file": str(self._folder / "payee.json")},
        }
        settings |= {"service_url": self.url, "runner_grants": ["127.0.0.1"]}
        env = self.anvil.env | {"CE_GATEWAY_ORCHESTRATOR__BOOTSTRAP_SECRET": BOOTSTRAP}
        files = [shared | {"orchestrator": settings | {"listen": f"127.0.0.1:{n}"}} for n in ports]
        self.processes = await asyncio.gather(*(self._spawn(file, env=env) for file in files))


@pytest.fixture
async def deployment(stack, spawn, tmp_path):
    return Deployment(stack, spawn, tmp_path, await stack.enter_async_context(running_anvil()))


@pytest.fixture
async def auditor(stack, valkey):  # noqa: F811
    """The test's own connection to the shared store."""
    store = ValkeyStore(Server(ClusterSettings.model_validate(valkey.sections()["cluster"])))
    stack.push_async_callback(store.close)
    await store.open()
    return store
