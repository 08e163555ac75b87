"""The orchestrator's parts, wired together, and the duties that keep them current."""

import asyncio
import logging
from contextlib import suppress
from typing import TYPE_CHECKING

from ce_gateway.errors import ConfigError
from ce_gateway.orchestrator.health import Health
from ce_gateway.orchestrator.urls import Urls
from ce_gateway.payments.billing import Billing
from ce_gateway.proxy.destinations import Purpose
from ce_gateway.runners.o2r import KEEP_ALIVE_SECONDS, O2R
from ce_gateway.runners.registry import Registry
from ce_gateway.runners.spec import PERSISTENT
from ce_gateway.runners.static import static_runners
from ce_gateway.sessions.endings import Endings
from ce_gateway.sessions.index import SessionIndex
from ce_gateway.sessions.lifecycle import Sessions
from ce_gateway.sessions.slots import Slots
from ce_gateway.sessions.sweep import Sweeper
from ce_gateway.settings.sections import OrchestratorSettings
from ce_gateway.store import StoreUnavailable
from ce_gateway.trickle.hub import Hub

if TYPE_CHECKING:
    from ce_gateway.gateway import Gateway

log = logging.getLogger(__name__)

SWEEP_SECONDS = 0.25


class State:
    def __init__(self, gateway: "Gateway", settings: OrchestratorSettings, urls: Urls) -> None:
        self._gateway = gateway
        self.settings = settings
        self.urls = urls
        self.store = store = gateway.store
        self.clock = clock = gateway.clock
        self.replicas = replicas = gateway.replicas
        self.hooks = hooks = gateway.hooks
        metrics = gateway.metrics
        self.hub = Hub(gateway.config.core.trickle, metrics)
        self.o2r = O2R(store, self.hub)
        self.registry = registry = Registry(settings, store, clock, hooks, metrics, self.o2r)
        self.slots = slots = Slots(settings.max_sessions)
        self.index = index = SessionIndex(
            store, clock, replicas.id, registry, slots, self.o2r, self.hub, hooks, metrics
        )
        self.endings = endings = Endings(store, clock, index, self.o2r)
        self.sessions = Sessions(store, clock, replicas, index, slots, endings, self.o2r, metrics)
        self.billing = Billing(urls.public, store, clock, hooks, registry, index)
        self.sweeper = Sweeper(
            settings, store, clock, replicas, registry, index, self.sessions, endings
        )
        self.relay_secret = ""
        self._health: Health | None = None
        self._runner_count = metrics.gauge("runners", "Known runners.").labels()
        self._session_count = metrics.gauge("sessions", "Open sessions.").labels()
        metrics.on_scrape(self._refresh_gauges)

    async def start(self) -> None:
        gateway = self._gateway
        await self.billing.start()
        await self.o2r.start(resumed=bool(await self.store.scan("runner")))
        await self.registry.load_static(static_runners(gateway.config.core))
        await self.registry.start()
        await self.o2r.follow()
        await self.index.start()
        if self.store.shared:
            self.relay_secret = (await self.store.secret("relay")).hex()
        gateway.on_close(self.endings.close)
        # Wait briefly, so that a runner that is up is usable from the first request.
        if checks := self._check_health():
            await asyncio.wait(checks, timeout=1)
        gateway.every(self.settings.heartbeat_interval, self._recheck_health, delay=True)
        gateway.every(SWEEP_SECONDS, self.sweep)
        gateway.every(1, self._keep_time)
        gateway.every(1, self._guard)
        gateway.every(KEEP_ALIVE_SECONDS, self._keep_o2r_alive, delay=True)

    async def reload(self) -> None:
        try:
            statics = static_runners(self._gateway.config.core)
            await self.registry.load_static(statics)
        except ConfigError as error:
            log.error("the runners were not reloaded, and the old ones stay: %s", error)
            return
        self._check_health()
        log.info("reloaded %d static runners", len(statics))

    async def end_calls(self) -> None:
        """At shutdown. Persistent sessions stay in the store for the next start."""
        for session in list(self.index.open.values()):
            if session.mode != PERSISTENT and session.record.owner == self.replicas.id:
                with suppress(StoreUnavailable):
                    await self.endings.release(session, "shutdown")
        await asyncio.sleep(0.01)  # For their clients and runners to be told.

    async def sweep(self) -> None:
        self.hub.sweep()
        with suppress(StoreUnavailable):
            await self.registry.sweep(lambda runner: self.slots.used(runner) > 0)
        await self.sweeper.sweep()

    async def _keep_time(self) -> None:
        # With nothing to time, the clock may stop, and an idle gateway writes nothing. Among
        # replicas the gateway itself beats.
        timing = self.index.stored or self.registry.has_dynamic or self.store.fault
        if timing and not self.store.shared:
            await self.replicas.beat()

    async def _guard(self) -> None:
        self.sweeper.guard()

    async def _keep_o2r_alive(self) -> None:
        if await self.replicas.leads("o2r"):
            await self.o2r.keep_alive()
            await self.o2r.sweep()

    def _check_health(self) -> list[asyncio.Task[None]]:
        runners = [r for r in self.registry.runners.values() if r.static and r.static.health_url]
        if runners and self._health is None:
            purpose = Purpose("health", "orchestrator.health_grants", self.settings.health_grants)
            self._health = Health(self._gateway.client(purpose))
            self._gateway.on_close(self._health.close)
        return self._health.check(runners) if self._health else []

    async def _recheck_health(self) -> None:
        self._check_health()

    def _refresh_gauges(self) -> None:
        self._runner_count.value = len(self.registry.runners)
        self._session_count.value = len(self.index.open)
        for runner in self.registry.runners.values():
            stats, ready = runner.stats, self.registry.on_offer(runner)
            stats.publish()
            stats["runner_registered",].value = 1
            stats["runner_ready",].value = ready
            stats["runner_capacity",].value = runner.spec.capacity
            stats["runner_capacity_available",].value = self.slots.free(runner) if ready else 0
            stats["runner_sessions", "active"].value = self.slots.used(runner)
