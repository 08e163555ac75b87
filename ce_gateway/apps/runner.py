"""A runner as the gateway knows it now."""

import logging
from functools import lru_cache
from typing import Literal

from ce_gateway.addresses.destination import Purpose
from ce_gateway.addresses.paths import strip_prefix
from ce_gateway.addresses.target import Target
from ce_gateway.apps.endpoint import Endpoint
from ce_gateway.apps.rules import slot_limits
from ce_gateway.apps.slots import Slots, free
from ce_gateway.apps.spec import DRAINING, RunnerSpec
from ce_gateway.apps.static import StaticRunner
from ce_gateway.apps.stats import RunnerStats
from ce_gateway.errors import Refusal
from ce_gateway.metrics import Metrics
from ce_gateway.runtime.clock import Clock
from ce_gateway.settings.core import OrchestratorSettings

log = logging.getLogger(__name__)

FAILURES_TO_HIDE = 3
#: Why a runner takes no new work, or "" if it does. One that is draining still serves its sessions.
Hindrance = Literal["", "draining", "not ready", "unhealthy", "gone"]
_purpose = lru_cache(Purpose)


class MethodNotAllowed(Refusal):
    def __init__(self, methods: tuple[str, ...]) -> None:
        allow = ", ".join(methods)
        text = f"this runner takes only {allow}"
        super().__init__(405, text, reason="method_not_allowed", headers={"Allow": allow})


class PathNotAllowed(Exception):
    pass


class Runner:
    """Plugins see it as a `RunnerView`."""

    __slots__ = (
        "_clock",
        "_metrics",
        "_slots",
        "_stated",
        "app",
        "counts",
        "departure",
        "drained",
        "endpoint",
        "expires_at",
        "failed_checks",
        "healthy",
        "heartbeat_id",
        "id",
        "is_confirmed",
        "metadata",
        "mode",
        "moves_alone",
        "price",
        "retired",
        "seen_at",
        "settings",
        "spec",
        "static",
        "stats",
    )
    stats: RunnerStats
    endpoint: Endpoint
    spec: RunnerSpec

    def __init__(
        self,
        runner_id: str,
        settings: OrchestratorSettings,
        clock: Clock,
        slots: Slots,
        metrics: Metrics,
    ) -> None:
        self.id = runner_id
        self.settings = settings
        self._clock = clock
        self._slots = slots
        self._metrics = metrics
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
        self.seen_at = clock.now()
        #: It has left the configuration, or the operator has stopped it from taking new work.
        self.retired = self.drained = False
        #: Why its sessions must end, once it has gone.
        self.departure = ""
        self._stated: Hindrance = "not ready"

    @property
    def hindrance(self) -> Hindrance:
        """The one answer to whether it can take work."""
        if not self.healthy:
            return "unhealthy"
        if self.departure or (self.expires_at is not None and self._clock.now() > self.expires_at):
            return "gone"
        return self._stated or ("draining" if self.drained or self.retired else "")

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
        has_moved = is_new or (self.moves_alone and self.spec.runner_url != spec.runner_url)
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
        target, now = self.target_at(spec.runner_url), self._clock.now()
        if has_moved:
            self.endpoint = Endpoint(target, now)
        self.endpoint.target = target
        self.endpoint.withdraw(self._stated == "not ready", now)
        labels = (spec.app, self.id, spec.mode)
        if is_new or self.stats.labels != labels:
            if not is_new:
                self.stats.drop()
            self.stats = RunnerStats(self._metrics, *labels)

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
            raise MethodNotAllowed(methods)
        if paths is not None:
            path = target.partition("?")[0]
            if all(strip_prefix(path, allowed) is None for allowed in paths):
                raise PathNotAllowed("this runner does not serve that path")
