"""One runner's metric series. They are bound once, and dropped when the runner leaves."""

from collections.abc import Hashable
from operator import attrgetter, sub
from typing import Any, cast

from ce_gateway.metrics import Buckets, Family, Histogram, Metrics, S, Series
from ce_gateway.routing.recent import FlowRecord

_LABELS = ("app", "runner_id", "mode")
_COUNTERS = {
    "app_calls_total": ("Calls to apps.", "protocol", "outcome"),
    "app_failovers_total": ("Calls that have moved from this runner to another.", "reason"),
    "runner_revenue_usd_total": ("Charges, in USD as quoted.",),
    "upstream_requests_total": ("Requests sent to apps.", "destination", "outcome"),
    "runner_events_total": ("Registrations and heartbeats.", "event"),
    "runner_health_checks_total": ("Health checks of static runners.", "outcome"),
    "session_reservations_total": ("Attempts to open a session.", "outcome"),
    "session_ends_total": ("Sessions released.", "reason"),
    "stream_transfer_bytes_total": ("Body bytes to and from apps.", "protocol", "direction"),
    "stream_errors_total": ("Answers that broke off after their headers.", "protocol", "outcome"),
}
_GAUGES = {
    "app_calls_in_flight": ("Calls under way.",),
    "runner_registered": ("1 while the runner is known.",),
    "runner_ready": ("1 while the runner takes sessions.",),
    "runner_hindered": ("1 while it takes no work, and why.", "state"),
    "runner_capacity": ("Sessions that the runner can hold.",),
    "runner_capacity_available": ("Free slots, pools considered.",),
    "runner_sessions": ("Open sessions.", "state"),
    "runner_last_heartbeat_timestamp_seconds": ("Unix time of the last heartbeat.",),
}
_LEVELS = (
    ("runner_ready",),
    ("runner_capacity",),
    ("runner_capacity_available",),
    ("runner_sessions", "active"),
)
_HISTOGRAMS = {
    "app_call_duration_seconds": "Time to the end of a call.",
    "app_response_header_duration_seconds": "Time from a call's arrival to the app's headers.",
    "upstream_response_header_duration_seconds": "Time from dialling the app to its headers.",
    "session_duration_seconds": "Length of sessions.",
}
_began, _asked_at, _headers_at = map(attrgetter, ("began", "asked_at", "headers_at"))
_received, _sent = attrgetter("received"), attrgetter("sent")


class RunnerStats(dict[tuple[str, ...], Series]):
    """`stats["session_ends_total", reason]` is that series of this runner. It is a `Tally`."""

    # Records are grouped by the object, whatever series it has so far.
    __hash__, __eq__ = object.__hash__, object.__eq__  # type: ignore[assignment]

    def __init__(self, metrics: Metrics, app: str, runner_id: str, mode: str) -> None:
        self._metrics = metrics
        self.labels = (app, runner_id, mode)
        self._bound: list[tuple[Family[Any], tuple[str, ...]]] | None = []
        self._releases = metrics.counter(
            "session_releases_total", "Sessions released, of departed runners too.", ("reason",)
        )
        self._hindrance = ""
        self.admitted = self["session_reservations_total", "success"]
        self["app_calls_in_flight",].value = 0
        self["runner_registered",].value = 1
        # Bound now, or the first scrape would have every runner's to make at once.
        self._levels = [self[key] for key in _LEVELS]
        self.call_duration = self._histogram("app_call_duration_seconds")
        self.header_duration = self._histogram("app_response_header_duration_seconds")
        self.upstream_duration = self._histogram("upstream_response_header_duration_seconds")
        self.session_duration = self._histogram("session_duration_seconds")

    def __missing__(self, key: tuple[str, ...]) -> Series:
        name, *values = key
        counts = name in _COUNTERS
        text, *labels = _COUNTERS[name] if counts else _GAUGES[name]
        declare = self._metrics.counter if counts else self._metrics.gauge
        series = self[key] = self._bind(declare(name, text, (*_LABELS, *labels)), *values)
        return series

    def publish(self, hindrance: str, capacity: int, available: int, sessions: int) -> None:
        values = not hindrance, capacity, 0 if hindrance else available, sessions
        for series, value in zip(self._levels, values, strict=True):
            series.value = value
        for state in filter(None, {self._hindrance, hindrance}):
            self["runner_hindered", state].value = state == hindrance
        self._hindrance = hindrance

    def ended(self, reason: str, count: int = 1) -> None:
        self["session_ends_total", reason].value += count
        self._releases.labels(reason).value += count

    def of_open(self, protocol: str) -> tuple[Series, Series, Series]:
        # A request goes before it is known that its answer is a stream of events.
        inward = self["stream_transfer_bytes_total", protocol.replace("sse", "http"), "in"]
        outward = self["stream_transfer_bytes_total", protocol, "out"]
        return self["app_calls_in_flight",], inward, outward

    def fold(
        self, protocol: str, result: Hashable, records: list[FlowRecord], durations: Buckets
    ) -> None:
        destination, outcome, broken_status, reason = cast(tuple[str, str, int, str], result)
        count = len(records)
        answered = list(filter(_headers_at, records))
        _, inward, outward = self.of_open(protocol)
        inward.value += sum(map(_received, records))
        outward.value += sum(map(_sent, records))
        self["app_calls_total", protocol, outcome].value += count
        self["upstream_requests_total", destination, "success"].value += len(answered)
        self["upstream_requests_total", destination, outcome].value += count - len(answered)
        self["stream_errors_total", protocol, outcome].value += count * bool(broken_status)
        self.call_duration.add(durations)
        heads = list(map(_headers_at, answered))
        self.header_duration.add(Buckets.of(map(sub, heads, map(_began, answered))))
        self.upstream_duration.add(Buckets.of(map(sub, heads, map(_asked_at, answered))))
        if reason:
            self.ended(reason, count)
            self.session_duration.add(durations)

    def drop(self) -> None:
        for family, values in self._bound or ():
            family.remove(*values)
        self._bound = None

    def _histogram(self, name: str) -> Histogram:
        return self._bind(self._metrics.histogram(name, _HISTOGRAMS[name], _LABELS))

    def _bind(self, family: Family[S], *values: str) -> S:
        if self._bound is None:
            return family.make()  # A call that outlasts its runner must not bring the labels back.
        # Most of an idle runner's series would be zeros.
        family.sparse = family.kind != "gauge"
        self._bound.append((family, (*self.labels, *values)))
        return family.labels(*self.labels, *values)
