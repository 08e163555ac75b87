"""Runs each `bench_*.py`, or those named, and fails if a figure misses its target.

A benchmark is a function `run(folder) -> Iterable[Result]` that raises on any wrong response.
"""

import importlib
import os
import resource
import sys
import tempfile
from pathlib import Path

from benchmarks.measure import LOAD_CORE, Result


def line(result: Result) -> str:
    target = ""
    if result.at_most is not None:
        target = f"at most {result.at_most:g}"
    elif result.at_least is not None:
        target = f"at least {result.at_least:g}"
    verdict = f"{target}: {'MISSED' if result.missed else 'met'}" if target else ""
    return f"  {result.name:<66} {result.value:>10.2f} {result.unit:<8} {verdict}".rstrip()


def main(names: list[str]) -> int:
    known = sorted(file.stem[6:] for file in Path(__file__).parent.glob("bench_*.py"))
    if unknown := set(names) - set(known):
        sys.exit(f"no benchmark is named {', '.join(unknown)}; choose from {', '.join(known)}")
    os.sched_setaffinity(0, {LOAD_CORE})
    _, most = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (most, most))
    missed = False
    for name in names or ["sidecar", *(each for each in known if each not in ("sidecar", "quick"))]:
        print(name, flush=True)
        with tempfile.TemporaryDirectory(prefix="ce-bench-") as folder:
            for result in importlib.import_module(f"benchmarks.bench_{name}").run(Path(folder)):
                print(line(result), flush=True)
                missed |= result.missed
    return int(missed)


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
