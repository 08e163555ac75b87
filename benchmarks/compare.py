"""CPU per request beside another build: `python -m benchmarks.compare PATH/TO/ce-gateway`."""

import os
import sys
import tempfile
from contextlib import ExitStack
from pathlib import Path

from benchmarks import peers
from benchmarks.loads import small_requests
from benchmarks.measure import LOAD_CORE
from benchmarks.turns import interleaved

WAYS = ("sidecar", "session", "edge", "single-shot")


def main(other: str, rounds: str = "9") -> None:
    os.sched_setaffinity(0, {LOAD_CORE})
    with ExitStack() as stack:
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="ce-bench-")))
        app, running = stack.enter_context(peers.app(folder)), {}
        for way in WAYS:
            running[way] = stack.enter_context(peers.ours(folder, app, way))
            theirs = peers.ours(folder, app, way, command=[other])
            running[f"other {way}"] = stack.enter_context(theirs)
        cost = interleaved(running, small_requests, int(rounds))
    for way in WAYS:
        ratio = cost.ratio(way, f"other {way}")
        print(f"{way:<12} {cost.of(way) * 1e6:6.1f} µs, {ratio:.3f} of the other's")


if __name__ == "__main__":
    main(*sys.argv[1:])
