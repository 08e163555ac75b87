"""Health checks of static runners."""

import asyncio
import logging
from collections.abc import Callable
from functools import cache

import aiohttp
from yarl import URL

from ce_gateway.addresses.destination import Grant, Purpose
from ce_gateway.proxy.rewriting import REDIRECTS
from ce_gateway.runners.runner import Runner
from ce_gateway.runners.static import StaticRunner
from ce_gateway.settings import http_url

log = logging.getLogger(__name__)

TIMEOUT = 5
AT_ONCE = 8
MAX_REDIRECTS = 10


class Health:
    def __init__(self, client: Callable[[Purpose], aiohttp.ClientSession]) -> None:
        # Made at the first check: loading the system's certificates would slow every start.
        self._client = cache(client)
        self._turns = asyncio.Semaphore(AT_ONCE)
        self._running: dict[Runner, asyncio.Task[None]] = {}

    def use(self, grants: tuple[Grant, ...]) -> None:
        self._purpose = Purpose("health", "orchestrator.health_grants", grants)

    def check(self, runners: list[Runner]) -> list[asyncio.Task[None]]:
        """Start a check for each runner that has none running, so a slow one delays no other."""
        for runner in runners:
            if runner.static and runner.static.health_url and runner not in self._running:
                self._running[runner] = asyncio.create_task(self._check(runner))
        return list(self._running.values())

    async def close(self) -> None:
        for task in self._running.values():
            task.cancel()
        await asyncio.gather(*self._running.values(), return_exceptions=True)

    async def _check(self, runner: Runner) -> None:
        static = runner.static
        assert static is not None
        try:
            async with self._turns, asyncio.timeout(TIMEOUT):
                status = await self._ask(static)
            fault = "" if status == static.health_code else f"it answered {status}"
        except (aiohttp.ClientError, TimeoutError, ValueError, IndexError) as error:
            fault = str(error) or f"no answer in {TIMEOUT} s"
        finally:
            del self._running[runner]
        if runner.static is static:
            runner.checked(fault)

    async def _ask(self, static: StaticRunner) -> int:
        url, wanted = http_url(static.health_url), static.health_code
        if not static.health_socket:
            return await self._status(self._client(self._purpose), url, wanted)
        connector = aiohttp.UnixConnector(static.health_socket)
        async with aiohttp.ClientSession(connector=connector) as client:
            return await self._status(client, url, wanted)

    async def _status(self, client: aiohttp.ClientSession, url: URL, wanted: int) -> int:
        for _ in range(MAX_REDIRECTS + 1):
            async with client.get(url, allow_redirects=False) as response:
                redirect = response.status in REDIRECTS
                if response.status == wanted or not redirect or "Location" not in response.headers:
                    return response.status
                url = url.join(URL(response.headers["Location"])).with_user(None)
        raise ValueError(f"more than {MAX_REDIRECTS} redirects")
