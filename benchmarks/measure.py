"""What every benchmark uses: results, CPU time, and processes under test."""

import ctypes
import json
import os
import re
import socket
import subprocess
import sys
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

#: The process under test has one core to itself; load and apps share the other.
TESTED_CORE, LOAD_CORE = max(os.sched_getaffinity(0)), min(os.sched_getaffinity(0))


@dataclass(frozen=True)
class Result:
    """One figure. It misses its target if it is above `at_most` or below `at_least`."""

    name: str
    value: float
    unit: str
    at_most: float | None = None
    at_least: float | None = None

    @property
    def missed(self) -> bool:
        return (self.at_most is not None and self.value > self.at_most) or (
            self.at_least is not None and self.value < self.at_least
        )


def cpu_seconds(pid: int) -> float:
    """User and system time of all the process's threads, to the nanosecond."""
    clock = ctypes.c_int()
    if ctypes.CDLL(None).clock_getcpuclockid(pid, ctypes.byref(clock)):
        raise ProcessLookupError(pid)
    return time.clock_gettime(clock.value)


def seconds_each(operation: Callable[[], object], repeats: int = 1000) -> float:
    """One call's CPU in a tight loop, on the tested core."""
    os.sched_setaffinity(0, {TESTED_CORE})
    try:
        began = time.thread_time()
        for _ in range(repeats):
            operation()
        return (time.thread_time() - began) / repeats
    finally:
        os.sched_setaffinity(0, {LOAD_CORE})


def resident_bytes(pid: int) -> int:
    return int(Path(f"/proc/{pid}/statm").read_text().split()[1]) * os.sysconf("SC_PAGE_SIZE")


def free_port() -> int:
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return int(probe.getsockname()[1])


@contextmanager
def running(
    command: Sequence[object], log: Path, core: int, env: Mapping[str, str] | None = None
) -> Iterator[subprocess.Popen[bytes]]:
    with log.open("wb") as output:
        process = subprocess.Popen(
            ["taskset", "-c", str(core), *map(str, command)],
            stdout=output,
            stderr=output,
            env={**os.environ, **(env or {})},
        )
    try:
        yield process
    finally:
        process.terminate()
        try:
            process.wait(3)
        except subprocess.TimeoutExpired:
            process.kill()
            process.wait()


@dataclass(frozen=True)
class GatewayUnderTest:
    pid: int
    urls: dict[str, str]


@contextmanager
def gateway(
    folder: Path,
    settings: Mapping[str, object],
    env: Mapping[str, str] | None = None,
    core: int = TESTED_CORE,
    command: Sequence[object] = (sys.executable, "-m", "ce_gateway"),
) -> Iterator[GatewayUnderTest]:
    """`ce-gateway run` as shipped, metrics on. `settings` has the shape of the file."""
    folder.mkdir(parents=True, exist_ok=True)
    file, log = folder / "gateway.toml", folder / "log"
    table = {"admin": {"listen": "127.0.0.1:0"}, **settings}
    file.write_text("".join(f"{key} = {_toml(value)}\n" for key, value in table.items()))
    with running([*command, "run", "--config", file], log, core, env) as process:
        deadline = time.monotonic() + 120
        while "the gateway is ready" not in log.read_text():
            if process.poll() is not None or time.monotonic() > deadline:
                raise RuntimeError(f"the gateway did not start:\n{log.read_text()}")
            time.sleep(0.01)
        urls = dict(re.findall(r"(\w+) is listening on (\S+)", log.read_text()))
        yield GatewayUnderTest(process.pid, urls)


def _toml(value: object) -> str:
    if isinstance(value, Mapping):
        return "{" + ", ".join(f"{key} = {_toml(item)}" for key, item in value.items()) + "}"
    if isinstance(value, list):
        return "[" + ", ".join(map(_toml, value)) + "]"
    return json.dumps(value, default=str)
