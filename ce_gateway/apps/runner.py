"""A runner as the gateway knows it now."""

import logging
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from functools import lru_cache
from typing import Literal

from ce_gateway.addresses.destination import Purpose
from ce_gateway.addresses.paths import strip_prefix
from ce_gateway.addresses.target import Target
from ce_gateway.apps.configured.static import StaticRunner
from ce_gateway.apps.endpoint import Endpoint
from ce_gateway.apps.rules import slot_limits
from ce_gateway.apps.slots import Slots, free
from ce_gateway.apps.spec import DRAINING, RunnerSpec
from ce_gateway.apps.stats import RunnerStats
from ce_gateway.errors import Refusal
from ce_gateway.metrics import Metrics
from ce_gateway.runtime.clock import Clock
from ce_gateway.settings.core import OrchestratorSettings

log = logging.getLogger(__name__)

FAILURES_TO_HIDE = 3
#: Why a runner takes no new work, or "" if it does. One that is draining still serves its sessions.
Hindrance = Literal["", "draining", "not ready", "unhealthy", "gone", "down", "starting"]
#: With these, a call that names the runner is still tried, since that is the quickest way to know.
UNPROVEN = ("", "down", "starting")
#: Each state in which a runner takes no work: its reason, if that is constant, and the remedy.
_EXPLAINED = {
    "removed": ("it has left the configuration, and finishes its work", ""),
    "drained": ("the operator has drained it", "Resume it."),
    "draining": ("it says that it finishes its work, and takes no more", ""),
    "not ready": ("it says that it is not ready", "Look in the runner's log."),
    "gone": ("its heartbeats have stopped", "Start the runner, and check its way to the gateway."),
    "starting": ("it has not yet said what it serves", ""),
    "down": ("", "Start the app, or correct its address."),
    "unhealthy": ("", "Look in the app's log, or correct its health_url."),
    "full": ("", "Raise that limit, or add a runner."),
}
_purpose = lru_cache(Purpose)


@dataclass(eq=False, repr=False)
class Runner:
    """Plugins see it as a `RunnerView`."""

    id: str
    settings: OrchestratorSettings
    _clock: Clock
    _slots: Slots
    _metrics: Metrics
    #: Told when it has been described anew.
    _on_change: Callable[[], None]
    stats: RunnerStats = field(init=False)
    endpoint: Endpoint = field(init=False)
    spec: RunnerSpec = field(init=False)

    def __post_init__(self) -> None:
        #: The id that its heartbeats come under, if any. Several apps may share one.
        self.heartbeat_id = ""
        #: The service time after which its registration has lapsed, if it has one.
        self.expires_at: int | None = None
        #: Whether its sessions stay at their URL when it is given another.
        self.moves_alone = False
        #: False until a runner that lists apps has shown that it got its secret.
        self.is_confirmed = True
        self.static: StaticRunner | None = None
        self.healthy = True
        self.failed_checks = 0
        #: Its last heartbeat, or the last check that it passed.
        self.seen_at = self._clock.now()
        #: It has left the configuration, or the operator has stopped it from taking new work.
        self.retired = self.drained = False
        #: Why its sessions must end, once it has gone.
        self.departure = ""
        self._stated: Hindrance = "not ready"
        #: Why it cannot be reached, and why its last health check failed.
        self.outage = self._check_fault = ""
        #: Whether a call has broken since it was last probed.
        self.is_suspect = False
        #: What plugins have learnt by asking it, and whether they are yet to.
        self.facts: Mapping[str, object] = {}
        self.is_starting = False

    @property
    def hindrance(self) -> Hindrance:
        """The one answer to whether it can take work."""
        if not self.healthy:
            return "unhealthy"
        if self.departure or (self.expires_at is not None and self._clock.now() > self.expires_at):
            return "gone"
        if self._stated or self.drained or self.retired:
            return self._stated or "draining"
        return "down" if self.outage else "starting" if self.is_starting else ""

    @property
    def state(self) -> str:
        """Its hindrance as the operator sees it, which also tells the causes of draining apart."""
        if self.retired and not self.is_stand_in:
            return "removed"
        if self.drained and self.healthy:
            return "drained"
        return self.hindrance or ("ready" if self.has_room else "full")

    @property
    def reason(self) -> str:
        if self.is_stand_in:
            return "a stored session names it, and this replica's configuration does not"
        if (state := self.state) == "unhealthy":
            return f"its health check fails: {self._check_fault or 'no answer yet'}"
        if state == "full":
            count = next(each for each in self.counts if each.used >= each.limit)
            kind, _, name = count.name.partition(":")
            limit = {"runner": "its capacity", "pool": f'the pool "{name}"', "": "max_sessions"}
            return f"{limit[kind]} allows {count.limit} at once, and {count.used} are in use"
        return self.outage if state == "down" else _EXPLAINED.get(state, ("",))[0]

    @property
    def remedy(self) -> str:
        return "" if self.is_stand_in else _EXPLAINED.get(self.state, ("", ""))[1]

    @property
    def is_listed(self) -> bool:
        """Whether discovery lists it, and Livepeer's routes take calls for it."""
        return self.hindrance in UNPROVEN

    @property
    def has_room(self) -> bool:
        for count in self.counts:  # noqa: SIM110
            if count.used >= count.limit:
                return False
        return True

    @property
    def is_available(self) -> bool:
        return self.has_room and not self.hindrance

    @property
    def has_restrictions(self) -> bool:
        return self.static is not None and (self.static.methods, self.static.paths) != (None, None)

    @property
    def used(self) -> int:
        return self.counts[0].used

    @property
    def free(self) -> int:
        """Its pools and `max_sessions` considered."""
        return free(self.counts)

    @property
    def is_lost(self) -> bool:
        """Whether the work that it has must end."""
        return bool(self.departure) or self.failed_checks >= FAILURES_TO_HIDE

    @property
    def is_watched(self) -> bool:
        """Whether heartbeats or health checks tell that it is alive."""
        return bool(self.heartbeat_id or (self.static and self.static.health_url))

    @property
    def is_stand_in(self) -> bool:
        """Whether only a stored session names it, since this replica's file does not."""
        return self.retired and self.static is None

    def describe(self, spec: RunnerSpec) -> None:
        is_new = not hasattr(self, "spec")
        has_moved = is_new or self.spec.runner_url != spec.runner_url
        if has_moved:
            self.outage, self.facts, self.is_starting = "", {}, True
        self.spec = spec
        self.app, self.mode, self.metadata = spec.app, spec.mode, spec.metadata
        self.price = spec.price
        self.counts = self._slots.counts(slot_limits(self.id, spec, self.settings))
        if spec.status == "ready" and self.is_confirmed:
            self._stated = ""
        else:
            self._stated = (
                "draining" if self.moves_alone or spec.status == DRAINING else "not ready"
            )
        target = self.target_at(spec.runner_url)
        now = self._clock.now()
        if is_new or (has_moved and self.moves_alone):
            self.endpoint = Endpoint(target, now)
        self.endpoint.target = target
        self.endpoint.withdraw(self._stated == "not ready", now)
        labels = (spec.app, self.id, spec.mode)
        if is_new or self.stats.labels != labels:
            if not is_new:
                self.stats.drop()
            self.stats = RunnerStats(self._metrics, *labels)
        self._on_change()

    def went_down(self, why: str) -> None:
        if not self.outage:
            log.warning('runner "%s" is down: %s', self.id, why)
        self.outage = why

    def came_up(self, facts: Mapping[str, object]) -> None:
        if self.outage:
            log.info('runner "%s" is back', self.id)
        self.outage, self.facts, self.is_starting = "", facts, False

    def target_at(self, url: str) -> Target:
        purpose = _purpose("runner", "orchestrator.runner_grants", self.settings.runner_grants)
        if self.static and self.static.granted:
            purpose = _purpose("runner")
        headers = self.static.headers if self.static else ()
        return Target(url, purpose, headers, self.spec.preserve_host)

    def checked(self, fault: str) -> None:
        """Take the result of a health check."""
        self.stats["runner_health_checks_total", "failure" if fault else "success"].value += 1
        self.failed_checks = self.failed_checks + 1 if fault else 0
        self._check_fault = fault
        if not fault:
            self.seen_at = self.endpoint.seen_at = self._clock.now()
        if not fault and not self.healthy:
            self.healthy = True
            log.info('runner "%s" is healthy', self.id)
        elif self.failed_checks == FAILURES_TO_HIDE:
            self.healthy = False
            log.warning('runner "%s" is unhealthy: %s', self.id, fault)

    def check_request(self, method: str, target: str) -> None:
        """Apply a static runner's limits. Paths match as sent, so an odd spelling is refused."""
        if self.static is None:
            return
        methods, paths = self.static.methods, self.static.paths
        if methods is not None and method not in methods:
            allow = ", ".join(methods)
            text = f"this runner takes only {allow}"
            raise Refusal(405, text, reason="method_not_allowed", headers={"Allow": allow})
        path = target.partition("?")[0]
        if paths is not None and all(strip_prefix(path, each) is None for each in paths):
            raise Refusal(403, "this runner does not serve that path", reason="path_not_allowed")
