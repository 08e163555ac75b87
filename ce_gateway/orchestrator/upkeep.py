"""What keeps runners and sessions current while the orchestrator runs."""

import asyncio
from contextlib import suppress

from ce_gateway.config import Config
from ce_gateway.errors import ConfigError, Refusal
from ce_gateway.metrics import Metrics
from ce_gateway.orchestrator.health import Health
from ce_gateway.plugins.dispatch import Hooks
from ce_gateway.reloading.reloader import Commit
from ce_gateway.runners.prices import NO_RAIL, check_price
from ce_gateway.runners.registry import Registry
from ce_gateway.runners.rules import check_fit
from ce_gateway.runners.spec import InvalidRunner
from ce_gateway.runners.static import static_runners
from ce_gateway.sessions.index import SessionIndex
from ce_gateway.sessions.slots import Slots
from ce_gateway.sessions.sweep import Sweeper
from ce_gateway.settings.core import SidecarSettings, TrickleSettings
from ce_gateway.store import StoreUnavailable
from ce_gateway.trickle.hub import Hub

_OF_ITS_OWN = (
    *("runners_file", "pools", "bootstrap_secret", "max_runners", "max_sessions", "drain_timeout"),
    *("runner_grants", "health_grants"),
)
#: What `prepare` applies.
RELOADED = (
    *(f"orchestrator.{key}" for key in _OF_ITS_OWN),
    *(f"sidecar.{key}" for key in SidecarSettings.model_fields),
    *(f"trickle.{key}" for key in TrickleSettings.model_fields),
)


class Upkeep:
    def __init__(
        self,
        health: Health,
        hub: Hub,
        registry: Registry,
        slots: Slots,
        index: SessionIndex,
        sweeper: Sweeper,
        metrics: Metrics,
    ) -> None:
        self._health = health
        self._hub = hub
        self._registry = registry
        self._slots = slots
        self._index = index
        self._sweeper = sweeper
        self._runner_count = metrics.gauge("runners", "Known runners.").labels()
        self._session_count = metrics.gauge("sessions", "Open sessions.").labels()
        metrics.on_scrape(self._refresh_gauges)

    async def prepare(self, config: Config, hooks: Hooks) -> Commit:
        """Check every runner against these settings and hooks. Raises `ConfigError`."""
        core, registry = config.core, self._registry
        statics, settings = await asyncio.to_thread(static_runners, core), core.orchestrator
        assert settings is not None
        if core.sidecar and core.sidecar.price and not hooks.accept_payment.implementations:
            raise ConfigError(NO_RAIL)
        registered = {each.id: each.spec for each in registry.runners.values() if each.registration}
        for runner_id, spec in (*((each.id, each.spec) for each in statics), *registered.items()):
            try:
                check_fit(runner_id, spec, settings)
                await check_price(hooks, runner_id, spec)
            except (Refusal, InvalidRunner) as error:
                raise ConfigError(f'runner "{runner_id}": {error}') from None
        for static in statics:
            if (known := registry.runners.get(static.id)) and known.registration:
                raise ConfigError(f'runner "{static.id}": a registered runner has this id')

        def commit() -> None:
            registry.configure(settings)
            registry.load_static(statics)
            self._slots.max_sessions = settings.max_sessions
            self._hub.settings = core.trickle
            self._health.use(settings.health_grants)

        return commit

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
