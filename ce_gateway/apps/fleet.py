"""Every runner that this process knows, and the apps and models that they serve."""

import asyncio
import logging
from collections import ChainMap
from collections.abc import Iterable, Mapping
from contextlib import suppress
from dataclasses import dataclass

from ce_gateway.apps.app import App, Apps
from ce_gateway.apps.choice import Candidates, Narrowed
from ce_gateway.apps.configured.layout import Layout, app_id
from ce_gateway.apps.probes import Probes
from ce_gateway.apps.queue import Queue
from ce_gateway.apps.runner import Runner
from ce_gateway.apps.slots import Slots
from ce_gateway.apps.spec import PERSISTENT, SINGLE_SHOT, RunnerSpec
from ce_gateway.errors import Refusal
from ce_gateway.flow import Flow, RunnerView
from ce_gateway.metrics import Metrics
from ce_gateway.plugins.dispatch import Hooks
from ce_gateway.proxy.shared import NOT_SENT, Proxy
from ce_gateway.proxy.sides import UpstreamFailed
from ce_gateway.runtime.clock import Clock
from ce_gateway.settings.core import OrchestratorSettings
from ce_gateway.store import Store

log = logging.getLogger(__name__)

DRAINED = "drained"


def unknown_runner(text: str = "the runner is unknown or not ready") -> Refusal:
    return Refusal(404, text, reason="unknown_runner")


def runner_down(text: str) -> Refusal:
    return Refusal(503, f"{text}; try again", reason="runner_down", headers={"Retry-After": "1"})


class Model(Candidates):
    """A model's candidates at the root. `served_by` has the runners of other apps too."""

    served_by = frozenset[Runner]()


@dataclass(eq=False, repr=False)
class Fleet:
    settings: OrchestratorSettings
    store: Store
    clock: Clock
    slots: Slots
    queue: Queue
    proxy: Proxy
    metrics: Metrics

    def __post_init__(self) -> None:
        self.hooks = self.proxy.dispatcher.live
        self.probes = Probes(self.proxy, self.hooks, self.regroup)
        self._drained: set[str] = set()
        #: By their ids in routes. Each app of a runner that has several is one.
        self.runners: dict[str, Runner] = {}
        self.apps = Apps((), {})
        #: What a challenge can name, by id: a runner, or an app at the root.
        self.offers: Mapping[str, RunnerView] = self.runners
        #: Whether there is more than one runner at the root.
        self.has_choice = False
        #: Those whose heartbeats have stopped, until their calls have been seen to.
        self.expired: set[Runner] = set()
        self._models: dict[str, Model] = {}
        self._configured: set[str] = set()
        self._is_stale = False
        text = "Time that calls have waited for a slot."
        self._waits = self.metrics.histogram("app_queue_wait_seconds", text, ("app",))

    async def start(self) -> None:
        await self.store.watch(DRAINED, self._drain_changed)

    def configure(self, settings: OrchestratorSettings, layout: Layout) -> None:
        self.settings, self.slots.total.limit = settings, settings.max_sessions
        self._configured = {static.id for static in layout.runners}
        for runner in self.runners.values():
            if runner.settings != settings:
                runner.settings = settings
                runner.describe(runner.spec)
        for static in layout.runners:
            runner = self.runners.get(static.id) or self.add(static.id)
            if runner.static is None or not static.health_url:
                runner.healthy = not static.health_url
                runner.failed_checks = 0
            if runner.static != static:
                runner.static = static
                runner.describe(static.spec)
        before = self.apps.by_name
        apps = [before.get(name) or App(name, self._waits.labels(name)) for name in layout.apps]
        for app, keys in zip(apps, layout.apps.values(), strict=True):
            app.describe(keys, app_id(app.name, keys))
        for name in before.keys() - layout.apps.keys():
            before[name].candidates.stop_watching()
            self._waits.remove(name)
        self.apps = Apps(apps, layout.model_routes)
        self.offers = ChainMap[str, RunnerView](self.runners, {app.id: app for app in apps})  # type: ignore[arg-type]
        self.regroup()
        self._changed()  # Again once a reload has swapped the plugins too.

    # Finding runners.

    async def available(self, runner_id: str, mode: str) -> Runner:
        runner = self.runners.get(runner_id)
        if runner is None or not runner.is_listed:
            await self.store.sync()
            runner = self.runners.get(runner_id)
            if runner is None or not runner.is_listed:
                raise unknown_runner()
        if runner.mode != mode:
            route = "reserve a session" if runner.mode == PERSISTENT else "call it at .../app"
            raise Refusal(400, f"the runner is {runner.mode}; {route}", reason="wrong_mode")
        return runner

    def candidates(self, app: App, flow: Flow) -> Candidates:
        """Those of the call's model, if a plugin knows that, or else its app's."""
        if flow.model is None:
            return app.candidates
        return self._models.get(flow.model) or self._new_model(flow) or app.candidates

    def require_model(self, runner: Runner, flow: Flow) -> None:
        """For a call that names its runner."""
        if flow.model is not None:
            model = self._models.get(flow.model) or self._new_model(flow)
            if model is not None and runner not in model.served_by:
                if runner.hindrance:
                    raise runner_down("it is not yet known which models this runner serves")
                text = f'model: this runner does not serve "{flow.model}"'
                raise Refusal(404, text, reason="model_not_found")

    def wanted_runners(self) -> set[Runner]:
        """Those for which calls are waiting."""
        return {runner for choice in self.queue.lines for runner in choice.runners}

    def stand_in(self, runner_id: str, spec: RunnerSpec) -> Runner:
        """The runner of a stored session, or an unusable one if this replica does not know it."""
        runner = self.runners.get(runner_id)
        if runner is None:
            runner = self.add(runner_id)
            runner.describe(spec)
            runner.retired, runner.healthy = True, False
        return runner

    # Their comings and goings.

    def add(self, runner_id: str) -> Runner:
        runner = Runner(
            runner_id, self.settings, self.clock, self.slots, self.metrics, self._changed
        )
        runner.drained = runner_id in self._drained
        self.runners[runner_id] = runner
        return runner

    def remove(self, runner: Runner, reason: str) -> None:
        del self.runners[runner.id]
        runner.departure = reason
        runner.stats.drop()
        if reason == "runner_expired" and runner.used:
            self.expired.add(runner)
        self._changed()
        log.info('runner "%s" removed: %s', runner.id, reason)

    def failed(self, runner: Runner, failure: UpstreamFailed) -> None:
        """A call got no answer. If it had connected, one buyer may be the cause, so only probe."""
        if failure.reason in (*NOT_SENT, "upstream_denied"):
            runner.went_down(failure.message)
            self.queue.review()
        elif not runner.departure:
            runner.is_suspect = True
            self.probes.start(runner)

    async def recheck(self, runners: Iterable[Runner]) -> None:
        """New runners are asked too, since they may turn out to serve the model that is wanted."""
        new = (each for each in self.runners.values() if each.hindrance == "starting")
        await self.probes.recheck({*runners, *new})

    async def probe_idle(self, wait: float = 0) -> None:
        """Runners that are not at the root, and send heartbeats, show by those that they live."""
        inspects = bool(self.hooks.inspect_runner.implementations)
        tasks = []
        for runner in self.runners.values():
            is_ours = runner.static is not None or runner.app in self.apps.by_name
            has_checks = runner.static is not None and bool(runner.static.health_url)
            connects = is_ours and not has_checks and not runner.used
            if not runner.retired and (connects or (inspects and runner.mode == SINGLE_SHOT)):
                tasks.append(self.probes.start(runner, connects or bool(runner.outage)))
        if tasks and wait:
            await asyncio.wait(tasks, timeout=wait)

    async def probe_absent(self) -> None:
        for runner in self.runners.values():
            if (runner.outage or runner.is_starting or runner.is_suspect) and not runner.retired:
                self.probes.start(runner)

    def sweep(self) -> None:
        """Notice what has changed with time, and remove retired runners whose work has ended."""
        self._retire()
        for runner in [each for each in self.runners.values() if each.retired]:
            if not runner.used:
                self.remove(runner, "runner_unregistered")
        for candidates in (
            *(a.candidates for a in self.apps.by_name.values()),
            *self._models.values(),
        ):
            candidates.review()
        self.queue.review()

    def regroup(self) -> None:
        """Work out anew which runners serve each app and each model."""
        self._is_stale = False
        by_app: dict[str, list[Runner]] = {name: [] for name in self.apps.by_name}
        inspects = bool(self.hooks.inspect_runner.implementations)
        for runner in self.runners.values():
            runner.is_starting &= inspects and runner.mode == SINGLE_SHOT
        for runner in self._single_shots():
            if runner.app in by_app:
                by_app[runner.app].append(runner)
        for name, runners in by_app.items():
            app = self.apps.by_name[name]
            self._replace(app.candidates, runners)
            app.face = runners[0] if len(runners) == 1 else app
            for runner in runners:
                runner.price = runner.spec.price if runner.spec.states_price else app.price
        self.has_choice = sum(map(len, by_app.values())) > 1 or len(by_app) > 1
        for name, model in list(self._models.items()):
            if not self._fill(model, name, self.hooks):
                self._models.pop(name).stop_watching()
        self._retire()
        self.queue.review()

    def _changed(self) -> None:
        if not self._is_stale:
            self._is_stale = True
            asyncio.get_running_loop().call_soon(self.regroup)

    def _single_shots(self) -> list[Runner]:
        return [
            runner
            for runner in self.runners.values()
            if runner.mode == SINGLE_SHOT and (runner.heartbeat_id or runner.id in self._configured)
        ]

    def _new_model(self, flow: Flow) -> Model | None:
        model = Model()
        if flow.model is None or not self._fill(model, flow.model, flow.hooks):
            return None
        self._models[flow.model] = model
        self._changed()  # The flow's plugins may be older than a reload.
        return model

    def _fill(self, model: Model, name: str, hooks: Hooks) -> bool:
        """False if no plugin knows it. One that fails leaves it with no runner."""
        for plugin in hooks.runners_of_model.implementations:
            runners: Iterable[Runner] | None = ()
            with suppress(Refusal):
                runners = plugin.start((name, self._single_shots()))
            if runners is not None:
                model.served_by = served_by = frozenset(runners)
                at_root = (each for each in self._single_shots() if each.app in self.apps.by_name)
                self._replace(model, [each for each in at_root if each in served_by])
                return True
        return False

    def _replace(self, candidates: Candidates, runners: list[Runner]) -> None:
        """Calls that are waiting keep the runners that they had, until a new one is up."""
        lines = (
            each.candidates if isinstance(each, Narrowed) else each for each in self.queue.lines
        )
        if candidates in lines and all(runner.hindrance for runner in runners):
            runners = runners + [
                each
                for each in candidates.runners
                if each.static and each.id not in self._configured
            ]
        candidates.replace(runners)

    def _retire(self) -> None:
        """A runner that has left the configuration first serves the calls that wait for it."""
        left = [
            runner
            for runner in self.runners.values()
            if not runner.heartbeat_id and (runner.retired or runner.id not in self._configured)
        ]
        wanted = self.wanted_runners() if left else set()
        for runner in left:
            is_kept = runner in wanted and not runner.retired
            runner.retired = runner.id not in self._configured and not is_kept

    def _drain_changed(self, runner_id: str, value: bytes | None) -> None:
        (self._drained.discard if value is None else self._drained.add)(runner_id)
        if runner := self.runners.get(runner_id):
            runner.drained = value is not None
            self._changed()
