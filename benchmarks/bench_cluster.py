"""What each step of a paid session costs three replicas and Valkey, and 100,000 sessions too."""

import asyncio
import itertools
from collections import Counter
from collections.abc import Awaitable, Callable, Iterator, Sequence
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import aiohttp
import uvloop
from valkey import Valkey

from benchmarks.measure import GatewayUnderTest, Result, cpu_seconds, resident_bytes
from benchmarks.replicas import BOOTSTRAP, PREPAID, orchestrator, series, valkey
from ce_gateway.testing import sample_app, serving

SESSIONS = 1000
CLIENTS = 60
#: The SDK offers a payment every three seconds.
PAYMENTS_PER_SECOND_AT_SCALE = 100_000 / 3


class Cluster:
    def __init__(
        self, http: aiohttp.ClientSession, replicas: Sequence[GatewayUnderTest], server: Any
    ) -> None:
        self._http, self._replicas, self._server = http, replicas, server
        self._origins = itertools.cycle(each.urls["orchestrator"] for each in replicas)

    async def post(self, path: str, **options: Any) -> Any:
        async with self._http.post(next(self._origins) + path, **options) as response:
            return await response.json()

    async def each(self, step: Callable[[int], Awaitable[object]]) -> dict[str, float]:
        """Run `step` for every session, and give what one cost."""
        before, numbers = await self._totals(), iter(range(SESSIONS))

        async def client() -> None:
            for number in numbers:
                await step(number)

        await asyncio.gather(*(client() for _ in range(CLIENTS)))
        after = await self._totals()
        return {name: (after[name] - before[name]) / SESSIONS for name in after}

    async def _totals(self) -> dict[str, float]:
        info, counted = self._server.info(), Counter[str]()
        for replica in self._replicas:
            counted.update(await series(self._http, replica))
        return {
            "transactions": counted["livepeer_store_transactions_total"],
            "round trips": counted["livepeer_store_round_trips_total"],
            "Valkey commands": info["total_commands_processed"],
            "Valkey CPU, µs": cpu_seconds(info["process_id"]) * 1e6,
            "replicas' CPU, µs": sum(cpu_seconds(each.pid) for each in self._replicas) * 1e6,
            "Valkey bytes": info["used_memory"],
            "replica bytes": resident_bytes(self._replicas[0].pid),
        }


async def measure(replicas: Sequence[GatewayUnderTest], server: Any) -> list[Result]:
    async with serving(sample_app()) as app, aiohttp.ClientSession(raise_for_status=True) as http:
        cluster, controls = Cluster(http, replicas, server), {}
        spec = {"runner_url": app, "app": "live", "runner_id": "r", "capacity": SESSIONS}
        price = {"price_info": {"price": "3.6", "unit": "hour"}}
        await cluster.post("/runners/heartbeat", json=spec | price, headers=BOOTSTRAP)

        async def reserve(number: int) -> None:
            session = await cluster.post("/apps/r/session", headers=PREPAID)
            controls[number] = f"/apps/r/session/{session['session_id']}"

        def on_session(route: str) -> Callable[[int], Awaitable[object]]:
            return lambda number: cluster.post(f"{controls[number]}/{route}", headers=PREPAID)

        costs = {"reserve": await cluster.each(reserve)}
        # A payment buys ten seconds. Sessions that ran out would be counted in a later step.
        for route in "payment", "payment", "payment", "app/echo", "stop":
            costs["request" if "/" in route else route] = await cluster.each(on_session(route))
        for replica in replicas:
            if any(
                "insufficient_funds" in n and v for n, v in (await series(http, replica)).items()
            ):
                raise RuntimeError("sessions ran out of funds; run this on a quieter machine")

    results = [
        Result(f"{step}: {name}", value, "each")
        for step, cost in costs.items()
        for name, value in cost.items()
        if not name.endswith("bytes")
    ]
    for name in "Valkey CPU, µs", "replicas' CPU, µs":
        cores = costs["payment"][name] * PAYMENTS_PER_SECOND_AT_SCALE / 1e6
        results.append(Result(f"100,000 sessions, estimated: {name[:-4]}", cores, "cores"))
    for name in "Valkey bytes", "replica bytes":
        size = costs["reserve"][name] * 100_000 / 2**20
        results.append(Result(f"100,000 sessions, estimated: {name[:-6]} memory", size, "MiB"))
    return results


def run(folder: Path) -> Iterator[Result]:
    with ExitStack() as stack:
        url = stack.enter_context(valkey(folder))
        sections = {"cluster": {"url": url}}
        replicas = [
            stack.enter_context(orchestrator(folder / name, sections, heartbeat_ttl="1h"))
            for name in "abc"
        ]
        yield from uvloop.run(measure(replicas, stack.enter_context(Valkey.from_url(url))))
