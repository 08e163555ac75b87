"""Every runner that this process knows, and the apps that they serve."""

import logging
from collections.abc import Iterable

from ce_gateway.apps.app import App, Apps
from ce_gateway.apps.runner import Runner
from ce_gateway.apps.slots import Slots
from ce_gateway.apps.spec import PERSISTENT, RunnerSpec
from ce_gateway.apps.static import StaticRunner
from ce_gateway.errors import Refusal
from ce_gateway.metrics import Metrics
from ce_gateway.runtime.clock import Clock
from ce_gateway.settings.core import OrchestratorSettings
from ce_gateway.store import Store

log = logging.getLogger(__name__)

DRAINED = "drained"


class UnknownRunner(Exception):
    def __init__(self, text: str = "the runner is unknown or not ready") -> None:
        super().__init__(text)


class Fleet:
    def __init__(
        self,
        settings: OrchestratorSettings,
        store: Store,
        clock: Clock,
        slots: Slots,
        metrics: Metrics,
    ) -> None:
        self.settings = settings
        self.slots = slots
        self._store = store
        self._clock = clock
        self._metrics = metrics
        self._drained: set[str] = set()
        #: By their ids in routes. Each app of a runner that has several is one.
        self.runners: dict[str, Runner] = {}
        self.apps = Apps()
        self._runner_count = metrics.gauge("runners", "Known runners.").labels()
        self._session_count = metrics.gauge("sessions", "Open sessions.").labels()
        metrics.on_scrape(self._refresh_gauges)

    async def start(self) -> None:
        await self._store.watch(DRAINED, self._drain_changed)

    def configure(self, settings: OrchestratorSettings, statics: Iterable[StaticRunner]) -> None:
        self.settings, self.slots.total.limit = settings, settings.max_sessions
        wanted = {static.id: static for static in statics}
        for runner in self.runners.values():
            runner.retired = not runner.heartbeat_id and runner.id not in wanted
            if runner.settings != settings:
                runner.settings = settings
                runner.describe(runner.spec)
        for static in wanted.values():
            runner = self.runners.get(static.id) or self.add(static.id)
            if runner.static is None or not static.health_url:
                runner.healthy, runner.failed_checks = not static.health_url, 0
            if runner.static != static:
                runner.static = static
                runner.describe(static.spec)
        self.apps = Apps(
            App(each.spec.app, self.runners[each.id], *each.route)
            for each in wanted.values()
            if each.route is not None
        )

    async def available(self, runner_id: str, mode: str) -> Runner:
        runner = self.runners.get(runner_id)
        if runner is None or runner.hindrance:
            await self._store.sync()
            runner = self.runners.get(runner_id)
            if runner is None or runner.hindrance:
                raise UnknownRunner
        if runner.mode != mode:
            route = "reserve a session" if runner.mode == PERSISTENT else "call it at .../app"
            raise Refusal(400, f"the runner is {runner.mode}; {route}", reason="wrong_mode")
        return runner

    def stand_in(self, runner_id: str, spec: RunnerSpec) -> Runner:
        """The runner of a stored session, or an unusable one if this replica does not know it."""
        runner = self.runners.get(runner_id)
        if runner is None:
            runner = self.add(runner_id)
            runner.describe(spec)
            runner.retired, runner.healthy = True, False
        return runner

    def add(self, runner_id: str) -> Runner:
        runner = Runner(runner_id, self.settings, self._clock, self.slots, self._metrics)
        runner.drained, self.runners[runner_id] = runner_id in self._drained, runner
        return runner

    def remove(self, runner: Runner, reason: str) -> None:
        del self.runners[runner.id]
        runner.departure = reason
        runner.stats.drop()
        log.info('runner "%s" removed: %s', runner.id, reason)

    def sweep(self) -> None:
        """Remove the retired runners whose last work has ended."""
        for runner in [each for each in self.runners.values() if each.retired]:
            if not runner.used:
                self.remove(runner, "runner_unregistered")

    def _drain_changed(self, runner_id: str, value: bytes | None) -> None:
        (self._drained.discard if value is None else self._drained.add)(runner_id)
        if runner := self.runners.get(runner_id):
            runner.drained = value is not None

    def _refresh_gauges(self) -> None:
        self._runner_count.value, self._session_count.value = (
            len(self.runners),
            self.slots.total.used,
        )
        for runner in self.runners.values():
            ready = not runner.hindrance
            free = runner.free if ready else 0
            runner.stats.publish(ready, runner.spec.capacity, free, runner.used)
