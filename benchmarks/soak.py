"""Churns runners, paid sessions and streams, and fails if anything in a gateway keeps growing.

One gateway on its own store and two replicas on Valkey get the same load, in rounds. Each is
measured at rest after every round. The first rounds fill caches, so growth counts from the middle.
"""

import argparse
import asyncio
import random
import sys
import tempfile
import time
from collections import Counter
from collections.abc import Sequence
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import aiohttp
import uvloop

from benchmarks.__main__ import line
from benchmarks.measure import GatewayUnderTest, Result, resident_bytes
from benchmarks.replicas import BOOTSTRAP, PREPAID, orchestrator, series, valkey
from ce_gateway.livepeer.sessions import REMEMBERED_CALLS
from ce_gateway.testing import sample_app, serving

ROUNDS = 6
RUNNERS = 4
SESSIONS_PER_RUNNER = 6
PAUSE = 0.15
PATIENCE = 30
#: Longer than the heartbeat TTL and the idle timeout, so that what was abandoned has gone.
REST = 18
TIMEOUTS = {"heartbeat_interval": "1s", "heartbeat_ttl": "15s", "session_idle_timeout": "8s"}
#: The growth allowed over the second half.
LIMITS = {"memory, MiB": 2, "descriptors": 8, "tasks": 2, "metric series": 8}


class Churn:
    """Every request goes to a process chosen at random. Any unexpected status ends the soak."""

    def __init__(self, processes: Sequence[GatewayUnderTest], app: str) -> None:
        self.done: Counter[str] = Counter()
        self._origins = [process.urls["orchestrator"] for process in processes]
        self._app = app
        self._chance = random.Random(7)

    async def run(self, seconds: float) -> None:
        until = time.monotonic() + seconds
        async with aiohttp.ClientSession(raise_for_status=True) as self._http:
            await asyncio.gather(*(self._runners(until) for _ in range(RUNNERS)))

    async def fill_caches(self) -> None:
        """A gateway remembers its last calls, and a slow soak would take that for a leak."""
        async with aiohttp.ClientSession(raise_for_status=True) as self._http:
            for _ in range(REMEMBERED_CALLS // 500 + 1):
                path = f"/apps/{(await self._register('single-shot'))['runner_id']}/app/echo"
                for _ in range(10):
                    await asyncio.gather(*(self._post(path, headers=PREPAID) for _ in range(50)))

    async def _runners(self, until: float) -> None:
        while time.monotonic() < until:
            live, once = await self._register("persistent"), await self._register("single-shot")
            for _ in range(SESSIONS_PER_RUNNER):
                async with asyncio.timeout(PATIENCE):
                    await self._session(live["runner_id"])
                for _ in range(3):
                    await self._post(f"/apps/{once['runner_id']}/app/echo", headers=PREPAID)
                    self.done["calls"] += 1
                for runner in live, once:
                    await self._post("/runners/heartbeat", **runner["heartbeat"])
                await asyncio.sleep(PAUSE)
            for runner in live, once:
                if self._chance.random() < 0.8:  # The others expire.
                    headers = runner["heartbeat"]["headers"]
                    await self._post(f"/runners/{runner['runner_id']}/unregister", headers=headers)
                self.done["runners"] += 1

    async def _register(self, mode: str) -> Any:
        price = {"price": "3.6", "unit": "hour" if mode == "persistent" else "fixed"}
        spec = {
            "runner_url": self._app,
            "app": mode,
            "mode": mode,
            "price_info": price,
            "capacity": 100,
        }
        runner = await self._post("/runners/heartbeat", json=spec, headers=BOOTSTRAP)
        return runner | {
            "heartbeat": {
                "json": spec | {"runner_id": runner["runner_id"]},
                "headers": {"Authorization": runner["heartbeat_secret"]},
            }
        }

    async def _session(self, runner_id: str) -> None:
        session = await self._post(f"/apps/{runner_id}/session", headers=PREPAID)
        control = f"/apps/{runner_id}/session/{session['session_id']}"
        await self._post(f"{control}/payment", headers=PREPAID)
        channel = "/ai/trickle/" + (await self._post(f"{control}/app/channel"))["channel_name"]
        async with self._http.post(self._url(f"{channel}/0"), data=bytes(20_000)):
            pass
        async with self._http.get(self._url(f"{channel}/0")) as segment:
            if await segment.read() != bytes(20_000):
                raise RuntimeError("a segment came back changed")
        async with (
            self._http.get(self._url(f"{control}/app/events")) as events,
            self._http.ws_connect(self._url(f"{control}/app/ws")) as socket,
        ):
            await socket.send_str("a")
            if (await socket.receive_str(), await events.content.readline()) != ("A", b"data: 1\n"):
                raise RuntimeError("a stream came back changed")
            if self._chance.random() < 0.8:  # The others are abandoned.
                await self._post(f"{control}/stop")
                await socket.receive()
        self.done["sessions"] += 1

    async def _post(self, path: str, **options: Any) -> Any:
        async with self._http.post(self._url(path), **options) as response:
            return await response.json()

    def _url(self, path: str) -> str:
        return self._chance.choice(self._origins) + path


async def at_rest(process: GatewayUnderTest) -> dict[str, float]:
    async with aiohttp.ClientSession() as http:
        found = await series(http, process)
    return {
        "memory, MiB": resident_bytes(process.pid) / 2**20,
        "descriptors": found["process_open_fds"],
        "tasks": found["livepeer_tasks"],
        "metric series": len(found),
        "left over": found["livepeer_sessions"] + found["livepeer_runners"],
    }


async def soak(processes: dict[str, GatewayUnderTest], seconds: float) -> list[Result]:
    history: dict[str, list[dict[str, float]]] = {name: [] for name in processes}
    rounds = max(2, min(ROUNDS, int(seconds // (2 * REST))))
    async with serving(sample_app()) as app:
        alone, *replicas = processes.values()
        churns = [Churn([alone], app), Churn(replicas, app)]
        await churns[0].fill_caches()
        for number in range(1, rounds + 1):
            await asyncio.gather(*(churn.run(max(seconds / rounds - REST, 1)) for churn in churns))
            await asyncio.sleep(REST)
            for name, process in processes.items():
                history[name].append(now := await at_rest(process))
                figures = "; ".join(f"{what} {value:.4g}" for what, value in now.items())
                print(f"round {number}, {name}: {figures}", flush=True)
    print(f"alone: {dict(churns[0].done)}\nreplicas: {dict(churns[1].done)}")
    results = []
    for name, samples in history.items():
        middle, last = samples[rounds // 2 - 1], samples[-1]
        results += [
            Result(f"{name}: growth in {what}", last[what] - middle[what], "", at_most=limit)
            for what, limit in LIMITS.items()
        ]
        results.append(Result(f"{name}: sessions and runners left", last["left over"], "", 0))
    return results


def main() -> int:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.soak", description=__doc__)
    parser.add_argument("--seconds", type=int, default=600, help="how long to run (default: 600)")
    seconds = parser.parse_args().seconds
    with ExitStack() as stack:
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="ce-soak-")))
        cluster = {"cluster": {"url": stack.enter_context(valkey(folder))}}
        setups = {"alone": {}, "replica 1": cluster, "replica 2": cluster}
        processes = {
            name: stack.enter_context(
                orchestrator(folder / name, {"trickle": {"drain": "1s"}, **sections}, **TIMEOUTS)
            )
            for name, sections in setups.items()
        }
        results = uvloop.run(soak(processes, seconds))
        errors = sum((folder / name / "log").read_text().count("Traceback") for name in setups)
    results.append(Result("tracebacks in the logs", errors, "", at_most=0))
    print(*map(line, results), sep="\n")
    return int(any(result.missed for result in results))


if __name__ == "__main__":
    sys.exit(main())
