"""A runner as the gateway knows it now."""

import logging
import math
from functools import lru_cache

from ce_gateway.addresses.destination import Purpose
from ce_gateway.addresses.paths import strip_prefix
from ce_gateway.addresses.target import Target
from ce_gateway.errors import Refusal
from ce_gateway.metrics import Metrics
from ce_gateway.runners.registration import Registration
from ce_gateway.runners.rules import slot_limits
from ce_gateway.runners.spec import DRAINING, RunnerSpec
from ce_gateway.runners.static import StaticRunner
from ce_gateway.runners.stats import RunnerStats
from ce_gateway.settings.core import OrchestratorSettings

log = logging.getLogger(__name__)

FAILURES_TO_HIDE = 3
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

    # A call reads these slots alone: among many runners, each further object is a cache miss.
    __slots__ = (
        "_metrics",
        "app",
        "departure",
        "drained",
        "expires_at",
        "failed_checks",
        "healthy",
        "heartbeat_id",
        "id",
        "limits",
        "metadata",
        "mode",
        "price",
        "ready",
        "registration",
        "retired",
        "serving",
        "sessions",
        "settings",
        "slots",
        "spec",
        "static",
        "stats",
        "target",
        "unreachable",
    )
    stats: RunnerStats

    def __init__(self, runner_id: str, settings: OrchestratorSettings, metrics: Metrics) -> None:
        self.id = runner_id
        self.settings = settings
        self._metrics = metrics
        self.registration: Registration | None = None
        #: The id that its heartbeats come under, which several apps may share.
        self.heartbeat_id = runner_id
        #: Its open sessions' tokens by id, if it sends heartbeats.
        self.sessions: dict[str, str] = {}
        #: The service time after which its registration has lapsed.
        self.expires_at = math.inf
        self.static: StaticRunner | None = None
        self.healthy = True
        self.failed_checks = 0
        #: Whether a call has failed to connect, and no probe has connected since.
        self.unreachable = False
        #: It left the runners file. Its sessions go on, but it takes no new ones.
        self.retired = False
        #: The operator has stopped it from taking new ones.
        self.drained = False
        #: Why its sessions must end, once it has gone.
        self.departure = ""

    def describe(self, spec: RunnerSpec) -> None:
        self.spec = spec
        self.app, self.mode, self.metadata = spec.app, spec.mode, spec.metadata
        self.price, self.ready = spec.price, spec.status == "ready"
        has_apps = self.registration is not None and self.registration.spec is None
        if self.registration is not None and self.registration.unconfirmed:
            self.ready = False
        #: Whether its open sessions are served.
        self.serving = self.ready or has_apps or spec.status == DRAINING
        self.limits = slot_limits(self.id, spec, self.settings)
        self.slots = tuple(self.limits)
        purpose = _purpose("runner", "orchestrator.runner_grants", self.settings.runner_grants)
        if self.static and self.static.granted:
            purpose = _purpose("runner")
        headers = self.static.headers if self.static else ()
        self.target = Target(spec.runner_url, purpose, headers, spec.preserve_host)
        labels = (spec.app, self.id, spec.mode)
        old: RunnerStats | None = getattr(self, "stats", None)
        if old is None or old.labels != labels:
            if old is not None:
                old.drop()
            self.stats = RunnerStats(self._metrics, *labels)

    def checked(self, fault: str) -> None:
        """Take the result of a health check."""
        self.stats["runner_health_checks_total", "failure" if fault else "success"].value += 1
        self.failed_checks = self.failed_checks + 1 if fault else 0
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
