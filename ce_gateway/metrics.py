"""Prometheus metrics.

A series is a bare number that the event loop alone changes. prometheus-client takes a lock for
each update, which a proxied request would pay a dozen times, so it only adds the process's.
"""

from bisect import bisect_right
from collections.abc import Callable, Sequence
from itertools import accumulate
from typing import Any, Generic, TypeVar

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

    __slots__ = ("_noted", "by_bucket", "count", "observe", "total")

    def __init__(self) -> None:
        self._noted: list[float] = []
        self.observe: Callable[[float], None] = self._noted.append
        self.by_bucket = [0] * len(BUCKETS)
        self.count = 0
        self.total = 0.0

    def fold(self) -> None:
        if noted := self._noted:
            noted.sort()
            counted = 0
            for bucket, bound in enumerate(BUCKETS):
                within = bisect_right(noted, bound)
                self.by_bucket[bucket] += within - counted
                if (counted := within) == len(noted):
                    break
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

        for refresh in self._refreshers:
            refresh()
        self.fold()
        registry = CollectorRegistry()
        ProcessCollector(registry=registry)
        ours = "".join(_exposition(PREFIX + name, each) for name, each in self._families.items())
        return generate_latest(registry) + ours.encode(errors="replace")


_ESCAPES = str.maketrans({"\\": r"\\", "\n": r"\n", '"': r"\""})
_BOUNDS = [*(f'le="{float(bound)}"' for bound in BUCKETS), 'le="+Inf"']


def _exposition(name: str, family: Family[Any]) -> str:
    """prometheus-client would hold the loop for a second to write a thousand runners' series."""
    text = family.text.replace("\\", r"\\").replace("\n", r"\n")
    lines = [f"# HELP {name} {text}\n# TYPE {name} {family.kind}\n"]
    for values, series in family.series.items():
        pairs = zip(family.names, values, strict=True)
        labels = ",".join([f'{label}="{value.translate(_ESCAPES)}"' for label, value in pairs])
        braced = labels and f"{{{labels}}}"
        if isinstance(series, Series):
            lines.append(f"{name}{braced} {float(series.value)}\n")
            continue
        bucket = f"{name}_bucket{{{labels}{labels and ','}"
        counts = zip(_BOUNDS, [*accumulate(series.by_bucket), series.count], strict=True)
        lines += [f"{bucket}{bound}}} {count}\n" for bound, count in counts]
        lines.append(f"{name}_count{braced} {series.count}\n{name}_sum{braced} {series.total}\n")
    return "".join(lines)
