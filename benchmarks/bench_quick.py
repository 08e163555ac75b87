"""The targets of `sidecar` alone, in fewer and shorter rounds."""

from collections.abc import Iterator
from pathlib import Path

from benchmarks.bench_sidecar import targets
from benchmarks.measure import Result


def run(folder: Path) -> Iterator[Result]:
    return targets(folder, rounds=3, seconds=1)
