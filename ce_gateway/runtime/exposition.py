"""Writes a scrape with prometheus-client. It runs in a thread, and reads only snapshots."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from itertools import accumulate
from typing import TYPE_CHECKING, Any, NamedTuple

if TYPE_CHECKING:
    from prometheus_client import Metric
    from prometheus_client.registry import Collector


class Snapshot(NamedTuple):
    """One metric. A histogram's value is 0, or each bucket's count, the total count and the sum."""

    name: str
    kind: str
    text: str
    label_names: tuple[str, ...]
    bounds: Sequence[float]
    labels: list[tuple[str, ...]]
    values: list[Any]


class _Ready(NamedTuple):
    metric: "Metric"

    def collect(self) -> Iterable["Metric"]:
        return [self.metric]


def exposition(
    snapshots: list[Snapshot], collectors: list["Collector"], warn: Callable[[str], None]
) -> bytes:
    """A metric that cannot be written is left out, and so is a second one of the same name."""
    # Imported at the first scrape, to keep it out of start-up.
    from prometheus_client import ProcessCollector, generate_latest

    sources = [ProcessCollector(registry=None).collect, *(_collect(each) for each in snapshots)]
    written: dict[str, bytes] = {}
    for collect in (*sources, *(collector.collect for collector in collectors)):
        try:
            for metric in collect():
                key = metric.name + "_total" * (metric.type == "counter")
                if key not in written:
                    written[key] = generate_latest(_Ready(metric))
        except Exception as error:
            warn(f"metrics: a plugin's metric is left out: {error!r}")
    return b"".join(written.values())


def _collect(snapshot: Snapshot) -> Callable[[], Iterable["Metric"]]:
    def collect() -> Iterable["Metric"]:
        from prometheus_client import Metric

        name, kind = snapshot.name, snapshot.kind
        if kind == "counter":
            # The library would add the suffix to the heading of a counter that lacks it.
            kind = "counter" if name.endswith("_total") else "unknown"
        metric = Metric(name.removesuffix("_total") if kind == "counter" else name, "", kind)
        metric.documentation = snapshot.text
        # Made as they are written: a list of them all would set off a full garbage collection.
        metric.samples = _samples(snapshot)  # type: ignore[assignment]
        return [metric]

    return collect


def _samples(snapshot: Snapshot) -> Iterator[Any]:
    from prometheus_client.samples import Sample

    name = snapshot.name
    bounds = [*(str(float(bound)) for bound in snapshot.bounds), "+Inf"]
    for values, value in zip(snapshot.labels, snapshot.values, strict=True):
        labels = dict(zip(snapshot.label_names, values, strict=True))
        if snapshot.kind != "histogram":
            yield Sample(name, labels, float(value))
            continue
        *buckets, count, total = value or [0] * (len(bounds) + 1)
        for bound, within in zip(bounds, (*accumulate(buckets), count), strict=True):
            yield Sample(f"{name}_bucket", {**labels, "le": bound}, within)
        yield Sample(f"{name}_count", labels, count)
        yield Sample(f"{name}_sum", labels, total)
