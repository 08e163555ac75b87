"""Prometheus metrics.

A series is a bare number that the event loop alone changes: prometheus-client takes a lock for
each update, which a proxied request would pay a dozen times. It writes the exposition instead,
from a snapshot and in a thread. Nothing that a plugin puts here can fail a scrape.
"""

import asyncio
import logging
import re
from array import array
from bisect import bisect_right
from collections.abc import Callable, Iterable, Sequence
from typing import TYPE_CHECKING, Any, Generic, NamedTuple, Self, TypeVar, cast

from ce_gateway.runtime.exposition import Snapshot, exposition
from ce_gateway.runtime.logs import Warnings
from ce_gateway.runtime.scope import Scope, current_scope, undo_with_scope

if TYPE_CHECKING:
    from prometheus_client.registry import Collector

__all__ = ["Family", "Histogram", "Metrics", "Series"]

log = logging.getLogger(__name__)

PREFIX = "livepeer_"
MAX_SERIES = 20_000
WORTH_FOLDING = 256
SERIES_PER_TURN = 500
_NAME = re.compile(r"(?!__)[A-Za-z_][A-Za-z0-9_]*")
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


class Buckets(NamedTuple):
    """Values as a histogram has them. One such may be added to several."""

    counts: list[int]
    observed: int
    total: float

    @classmethod
    def of(cls, values: Iterable[float]) -> "Buckets":
        noted = sorted(values)
        counts = []
        counted = 0
        for bound in BUCKETS:
            within = bisect_right(noted, bound)
            counts.append(within - counted)
            if (counted := within) == len(noted):
                break
        return cls(counts, len(noted), sum(noted))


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

    def add(self, buckets: Buckets) -> None:
        for bucket, count in enumerate(buckets.counts):
            self.by_bucket[bucket] += count
        self.observed += buckets.observed
        self.total += buckets.total

    def fold(self) -> None:
        self.add(Buckets.of(self))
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
        #: Whether series that have counted nothing yet are left out of a scrape.
        self.sparse = False
        self.owners: set[Scope | None] = set()

    def labels(self, *values: object) -> S:
        series = self.series.get(values)  # type: ignore[arg-type]
        if series is None:
            if len(values) != len(self.names):
                raise ValueError(f"expected values for {self.names}")
            texts = _texts(values)
            if texts not in self.series and len(self.series) >= MAX_SERIES:
                texts = ("other",) * len(values)
            series = self.series.setdefault(texts, self.make())
        return series

    def remove(self, *values: object) -> None:
        self.series.pop(_texts(values), None)

    def clear(self) -> None:
        self.series.clear()


class Metrics:
    """Names get the prefix `livepeer_`. Asking twice for a name gives the same family."""

    def __init__(self) -> None:
        self._families: dict[str, Family[Any]] = {}
        self._refreshers: list[Callable[[], None]] = []
        self._collectors: list[Collector] = []
        self._warnings = Warnings(log)
        self._scraping = asyncio.Lock()

    def counter(self, name: str, text: str, labels: Sequence[str] = ()) -> Family[Series]:
        return self._family(name, "counter", text, labels, Series)

    def gauge(self, name: str, text: str, labels: Sequence[str] = ()) -> Family[Series]:
        return self._family(name, "gauge", text, labels, Series)

    def histogram(self, name: str, text: str, labels: Sequence[str] = ()) -> Family[Histogram]:
        return self._family(name, "histogram", text, labels, Histogram)

    def register(self, collector: "Collector") -> None:
        """Add one of prometheus-client's own, under its own name. It is read in a thread."""
        self._collectors.append(collector)
        undo_with_scope(lambda: self._collectors.remove(collector))

    def on_scrape(self, refresh: Callable[[], None]) -> None:
        """Run `refresh` before each scrape, to set gauges from live state."""
        self._refreshers.append(refresh)
        undo_with_scope(lambda: self._refreshers.remove(refresh))

    def fold(self, at_least: int = WORTH_FOLDING) -> None:
        """Count the values of histograms that have noted so many. The gateway does each second."""
        for family in self._families.values():
            if family.make is Histogram:
                for histogram in family.series.values():
                    if len(histogram) >= at_least:
                        histogram.fold()

    async def render(self) -> bytes:
        async with self._scraping:
            for refresh in list(self._refreshers):
                try:
                    refresh()
                except Exception as error:
                    self._warnings.warn(f"metrics: an on_scrape function failed: {error!r}")
                await asyncio.sleep(0)
            snapshots = []
            for name, family in list(self._families.items()):
                snapshots.append(await _snapshot(PREFIX + name, family))
            return await asyncio.to_thread(
                exposition, snapshots, list(self._collectors), self._warnings.warn
            )

    def _family(
        self, name: str, kind: str, text: str, labels: Sequence[str], make: type[S]
    ) -> Family[S]:
        if (family := self._families.get(name)) is None:
            valid = all(map(_NAME.fullmatch, (name, *labels))) and len(set(labels)) == len(labels)
            if not valid or (kind == "histogram" and "le" in labels):
                raise ValueError(f"metric {name!r}: use distinct names of letters, digits and _")
            family = self._families[name] = Family(kind, text, labels, make)
        if (owner := current_scope.get()) not in family.owners:
            family.owners.add(owner)
            undo_with_scope(lambda: self._disown(name, owner))
        return family

    def _disown(self, name: str, owner: Scope | None) -> None:
        self._families[name].owners.discard(owner)
        if not self._families[name].owners:
            del self._families[name]


def _texts(values: tuple[object, ...]) -> tuple[str, ...]:
    return tuple(str(value).encode(errors="replace").decode() for value in values)


async def _snapshot(name: str, family: Family[Any]) -> Snapshot:
    snapshot = Snapshot(name, family.kind, family.text, family.names, BUCKETS, [], [])
    for count, (labels, series) in enumerate(list(family.series.items()), 1):
        if isinstance(series, Histogram):
            if series:
                series.fold()
            value = series.observed and (*series.by_bucket, series.observed, series.total)
        else:
            value = series.value
        if value or not family.sparse:
            snapshot.labels.append(labels)
            snapshot.values.append(value)
        if not count % SERIES_PER_TURN:
            await asyncio.sleep(0)
    return snapshot
