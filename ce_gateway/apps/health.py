"""Health checks of static runners, and probes of apps that may have stopped answering."""

import asyncio
import logging
from collections.abc import Awaitable, Callable
from dataclasses import dataclass
from functools import cache

import aiohttp
from yarl import URL

from ce_gateway.addresses.destination import Grant, Purpose
from ce_gateway.apps.configured.static import StaticRunner
from ce_gateway.apps.endpoint import Endpoint
from ce_gateway.apps.runner import Runner
from ce_gateway.errors import Refusal
from ce_gateway.proxy.rewriting import REDIRECTS
from ce_gateway.proxy.shared import Proxy
from ce_gateway.runtime.clock import Clock
from ce_gateway.settings import http_url

log = logging.getLogger(__name__)

TIMEOUT = 5
AT_ONCE = 8
MAX_REDIRECTS = 10
PROBE_SECONDS, PROBE_PAUSE = 2, 0.5


@dataclass(eq=False, repr=False)
class Health:
    _new_client: Callable[[Purpose], aiohttp.ClientSession]
    _proxy: Proxy
    _clock: Clock
    #: Told of a runner that has failed too many checks.
    _on_lost: Callable[[Runner], Awaitable[None]]

    def __post_init__(self) -> None:
        # Made at the first check: loading the system's certificates would slow every start.
        self._client = cache(self._new_client)
        self._turns = asyncio.Semaphore(AT_ONCE)
        self._running: dict[Runner | Endpoint, asyncio.Task[None]] = {}

    def use(self, grants: tuple[Grant, ...]) -> None:
        self._purpose = Purpose("health", "orchestrator.health_grants", grants)

    async def check(self, runners: list[Runner], wait: float = 0) -> None:
        """Start a check for each runner that has none running, so a slow one delays no other."""
        for runner in runners:
            if runner.static and runner.static.health_url and runner not in self._running:
                self._running[runner] = asyncio.create_task(self._check(runner))
        if self._running and wait:
            await asyncio.wait(self._running.values(), timeout=wait)

    def probe(self, endpoint: Endpoint) -> None:
        """Find out whether anything still answers there."""
        if endpoint not in self._running:
            self._running[endpoint] = asyncio.create_task(self._probe(endpoint))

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
            if runner.is_lost:
                await self._on_lost(runner)

    async def _probe(self, endpoint: Endpoint) -> None:
        """With no failed call, it only connects: an app may be too busy with its work to answer."""
        failure, seen_at = endpoint.failure, endpoint.seen_at
        try:
            if await self._proxy.probe(endpoint.target, PROBE_SECONDS, for_answer=bool(failure)):
                if failure or not endpoint.failure:
                    endpoint.answered(self._clock.now())
            elif not failure or endpoint.failure:
                endpoint.down(endpoint.failed_at if failure else seen_at)
            await asyncio.sleep(PROBE_PAUSE)
        except Refusal:
            pass  # We are out of descriptors, which says nothing of the app.
        finally:
            del self._running[endpoint]

    async def _ask(self, static: StaticRunner) -> int:
        url = http_url(static.health_url)
        wanted = static.health_code
        if not static.health_socket:
            return await self._status(
                self._client(Purpose("health") if static.granted else self._purpose), url, wanted
            )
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
