"""Prometheus metrics.

A series is a bare number that the event loop alone changes. prometheus-client takes a lock for
each update, which a proxied request would pay a dozen times, so it only renders.
"""

from bisect import bisect_right
from collections.abc import Callable, Iterator, Sequence
from typing import TYPE_CHECKING, Any, Generic, TypeVar

if TYPE_CHECKING:
    from prometheus_client import Metric

PREFIX = "livepeer_"
MAX_SERIES = 20_000
BUCKETS = (0.001, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 30, 60, 300, 1800, 7200)


class Series:
    """A counter or a gauge: change `value`."""

    __slots__ = ("value",)

    def __init__(self) -> None:
        self.value: float = 0


class Histogram:
    """Call `observe(seconds)`. It only notes the value: sorting many at once costs far less."""

    __slots__ = ("_noted", "count", "observe", "total", "within")

    def __init__(self) -> None:
        self._noted: list[float] = []
        self.observe: Callable[[float], None] = self._noted.append
        self.within = [0] * len(BUCKETS)
        self.count = 0
        self.total = 0.0

    def fold(self) -> None:
        if noted := self._noted:
            noted.sort()
            for bucket, bound in enumerate(BUCKETS):
                self.within[bucket] += bisect_right(noted, bound)
            self.count += len(noted)
            self.total += sum(noted)
            noted.clear()


S = TypeVar("S", Series, Histogram)


class Family(Generic[S]):
    """The series of one metric. Past `MAX_SERIES`, new ones share the label value `other`."""

    def __init__(self, kind: str, text: str, names: Sequence[str], make: type[S]) -> None:
        self.kind = kind
        self.text = text
        self.names = tuple(names)
        self.make: type[S] = make
        self.series: dict[tuple[str, ...], S] = {}

    def labels(self, *values: str) -> S:
        series = self.series.get(values)
        if series is None:
            if len(values) != len(self.names):
                raise ValueError(f"expected values for {self.names}")
            if len(self.series) >= MAX_SERIES:
                values = ("other",) * len(values)
            series = self.series.setdefault(values, self.make())
        return series

    def remove(self, *values: str) -> None:
        self.series.pop(values, None)

    def clear(self) -> None:
        self.series.clear()


class Metrics:
    """Names get the prefix `livepeer_`. Asking twice for a name gives the same family."""

    def __init__(self) -> None:
        self._families: dict[str, Family[Any]] = {}
        self._refreshers: list[Callable[[], None]] = []

    def counter(self, name: str, text: str, labels: Sequence[str] = ()) -> Family[Series]:
        return self._families.setdefault(name, Family("counter", text, labels, Series))

    def gauge(self, name: str, text: str, labels: Sequence[str] = ()) -> Family[Series]:
        return self._families.setdefault(name, Family("gauge", text, labels, Series))

    def histogram(self, name: str, text: str, labels: Sequence[str] = ()) -> Family[Histogram]:
        return self._families.setdefault(name, Family("histogram", text, labels, Histogram))

    def on_scrape(self, refresh: Callable[[], None]) -> None:
        """Run `refresh` before each scrape, to set gauges from live state."""
        self._refreshers.append(refresh)

    def fold(self) -> None:
        """Count what histograms have noted. The gateway does so each second."""
        for family in self._families.values():
            if family.make is Histogram:
                for histogram in family.series.values():
                    histogram.fold()

    def render(self) -> bytes:
        from prometheus_client import CollectorRegistry, ProcessCollector, generate_latest

        registry = CollectorRegistry()
        ProcessCollector(registry=registry)
        registry.register(self)
        return generate_latest(registry)

    def collect(self) -> Iterator["Metric"]:
        from prometheus_client import Metric

        for refresh in self._refreshers:
            refresh()
        self.fold()
        bounds = [*(str(float(bound)) for bound in BUCKETS), "+Inf"]
        for short, family in self._families.items():
            name = PREFIX + short
            metric = Metric(name.removesuffix("_total"), family.text, family.kind)
            for values, series in family.series.items():
                labels = dict(zip(family.names, values, strict=True))
                if isinstance(series, Series):
                    metric.add_sample(name, labels, series.value)
                    continue
                for bound, count in zip(bounds, [*series.within, series.count], strict=True):
                    metric.add_sample(f"{name}_bucket", {**labels, "le": bound}, count)
                metric.add_sample(f"{name}_count", labels, series.count)
                metric.add_sample(f"{name}_sum", labels, series.total)
            yield metric
