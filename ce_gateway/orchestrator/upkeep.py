"""What keeps runners and sessions current while the orchestrator runs."""

import asyncio
import logging
from collections.abc import Callable
from contextlib import suppress

from ce_gateway.errors import ConfigError
from ce_gateway.metrics import Metrics
from ce_gateway.orchestrator.health import Health
from ce_gateway.runners.registry import Registry
from ce_gateway.runners.static import StaticRunner
from ce_gateway.sessions.index import SessionIndex
from ce_gateway.sessions.slots import Slots
from ce_gateway.sessions.sweep import Sweeper
from ce_gateway.store import StoreUnavailable
from ce_gateway.trickle.hub import Hub

log = logging.getLogger(__name__)


class Upkeep:
    def __init__(
        self,
        statics: Callable[[], list[StaticRunner]],
        health: Health,
        hub: Hub,
        registry: Registry,
        slots: Slots,
        index: SessionIndex,
        sweeper: Sweeper,
        metrics: Metrics,
    ) -> None:
        self._statics = statics
        self._health = health
        self._hub = hub
        self._registry = registry
        self._slots = slots
        self._index = index
        self._sweeper = sweeper
        self._runner_count = metrics.gauge("runners", "Known runners.").labels()
        self._session_count = metrics.gauge("sessions", "Open sessions.").labels()
        metrics.on_scrape(self._refresh_gauges)

    async def reload(self) -> None:
        try:
            statics = self._statics()
            await self._registry.load_static(statics)
        except ConfigError as error:
            log.error("the runners were not reloaded, and the old ones stay: %s", error)
            return
        await self.check_health()
        log.info("reloaded %d static runners", len(statics))

    async def sweep(self) -> None:
        self._hub.sweep()
        with suppress(StoreUnavailable):
            await self._registry.sweep(lambda runner: self._slots.used(runner) > 0)
        await self._sweeper.sweep()

    async def check_health(self, wait: float = 0) -> None:
        checks = self._health.check(list(self._registry.runners.values()))
        if checks and wait:
            await asyncio.wait(checks, timeout=wait)

    def _refresh_gauges(self) -> None:
        self._runner_count.value = len(self._registry.runners)
        self._session_count.value = len(self._index.open)
        for runner in self._registry.runners.values():
            ready, slots = self._registry.on_offer(runner), self._slots
            free = slots.free(runner) if ready else 0
            runner.stats.publish(ready, runner.spec.capacity, free, slots.used(runner))
