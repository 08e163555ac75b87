"""Prometheus metrics.

A series is a bare number that the event loop alone changes. prometheus-client takes a lock for
each update, which a proxied request would pay a dozen times, so it only adds the process's.
"""

from array import array
from bisect import bisect_right
from collections.abc import Callable, Sequence
from itertools import accumulate
from typing import TYPE_CHECKING, Any, Generic, Self, TypeVar, cast

PREFIX = "livepeer_"
MAX_SERIES = 20_000
WORTH_FOLDING = 256
BUCKETS = (0.001, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 30, 60, 300, 1800, 7200)

if TYPE_CHECKING:  # `array` takes a type argument at run time only from Python 3.12.
    _Floats = array[float]
else:
    _Floats = array


class Series:
    """A counter or a gauge: change `value`."""

    __slots__ = ("value",)

    def __init__(self) -> None:
        self.value: float = 0


class Histogram(_Floats):
    """Call `observe(seconds)`. It only notes the value: sorting many at once costs far less.

    It is its own array since, among many runners, each further object is a cache miss.
    """

    __slots__ = ("by_bucket", "observed", "total")

    def __new__(cls) -> Self:
        return cast(Self, super().__new__(cls, "d"))

    def __init__(self) -> None:
        self.by_bucket = [0] * len(BUCKETS)
        self.observed = 0
        self.total = 0.0

    observe = _Floats.append

    def fold(self) -> None:
        noted, counted = sorted(self), 0
        for bucket, bound in enumerate(BUCKETS):
            within = bisect_right(noted, bound)
            self.by_bucket[bucket] += within - counted
            if (counted := within) == len(noted):
                break
        self.observed += len(noted)
        self.total += sum(noted)
        del self[:]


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

    def fold(self, at_least: int = WORTH_FOLDING) -> None:
        """Count the values of histograms that have noted so many. The gateway does each second."""
        for family in self._families.values():
            if family.make is Histogram:
                for histogram in family.series.values():
                    if len(histogram) >= at_least:
                        histogram.fold()

    def render(self) -> bytes:
        from prometheus_client import CollectorRegistry, ProcessCollector, generate_latest

        for refresh in self._refreshers:
            refresh()
        self.fold(at_least=1)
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
        counts = zip(_BOUNDS, [*accumulate(series.by_bucket), series.observed], strict=True)
        lines += [f"{bucket}{bound}}} {count}\n" for bound, count in counts]
        lines.append(f"{name}_count{braced} {series.observed}\n{name}_sum{braced} {series.total}\n")
    return "".join(lines)
