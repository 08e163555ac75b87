"""The time from `ce-gateway run --app` to its first proxied answer."""

import sys
import time
from collections.abc import Iterator
from pathlib import Path
from statistics import median

from benchmarks import app, peers
from benchmarks.measure import TESTED_CORE, Result, free_port, running


def once(folder: Path, upstream: str) -> float:
    address = f"127.0.0.1:{free_port()}"
    command = [sys.executable, "-m", "ce_gateway", "run", "--app", upstream, "--listen", address]
    began = time.perf_counter()
    with running(command, folder / "log", TESTED_CORE, {"CE_GATEWAY_DATA_DIR": str(folder)}):
        while time.perf_counter() - began < 30:
            try:
                with peers.DIRECT.open(f"http://{address}/small") as response:
                    if response.read() == app.SMALL:
                        return time.perf_counter() - began
            except OSError:
                time.sleep(0.005)
    raise RuntimeError(f"the sidecar did not answer:\n{(folder / 'log').read_text()}")


def run(folder: Path) -> Iterator[Result]:
    with peers.app(folder) as upstream:
        seconds = median(once(folder, upstream) for _ in range(7))
    yield Result("run --app, to its first answer", seconds, "s", at_most=1)
