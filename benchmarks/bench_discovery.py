"""A discovery service and a signer that each collect 5,000 runners from 200 sources."""

import asyncio
import time
from collections.abc import Iterable
from datetime import UTC, datetime
from pathlib import Path

import aiohttp
import uvloop
from aiohttp import web

from benchmarks.measure import GatewayUnderTest, Result, cpu_seconds, gateway, resident_bytes
from ce_gateway.testing import serving

SOURCES, RUNNERS_EACH, APPS = 200, 25, 50
RUNNERS = SOURCES * RUNNERS_EACH
REQUESTS = 300
INTERVAL = 5


class Sources:
    def __init__(self) -> None:
        self.polls = 0
        self.app = web.Application()
        self.app.router.add_get("/{number}/discovery", self._inventory)

    async def _inventory(self, request: web.Request) -> web.Response:
        self.polls += 1
        number = int(request.match_info["number"])
        address = f"https://orchestrator{number}.example.com:8935"
        runners = [
            {
                "url": f"{address}/apps/runner_{index:08}/session",
                "app": f"app{(number * RUNNERS_EACH + index) % APPS}",
                "mode": "persistent",
                "capacity": 4,
                "capacity_used": 1,
                "capacity_available": 3,
                "gpu": {"id": "0", "name": "NVIDIA L40S", "vram_mb": 46068},
                "price_info": {"price": 10**11, "price_usd": 0.0002, "currency": "wei"},
                "observed_at": datetime.now(UTC).isoformat(),
            }
            for index in range(RUNNERS_EACH)
        ]
        return web.json_response([{"address": address, "runners": runners}])


async def _count(http: aiohttp.ClientSession, url: str) -> int:
    async with http.get(url, raise_for_status=True) as response:
        return (await response.read()).count(b'"observed_at"')


async def _fill(http: aiohttp.ClientSession, url: str) -> None:
    async with asyncio.timeout(60):
        while await _count(http, url) != RUNNERS:
            await asyncio.sleep(0.05)


async def _cost(http: aiohttp.ClientSession, tested: GatewayUnderTest, url: str, n: int) -> float:
    before = cpu_seconds(tested.pid)
    for serial in range(REQUESTS):
        if (listed := await _count(http, url.format(serial=serial))) != n:
            raise RuntimeError(f"{listed} runners are listed, not {n}")
    return (cpu_seconds(tested.pid) - before) / REQUESTS * 1000


async def _measure(folder: Path) -> list[Result]:
    sources, results = Sources(), []
    async with serving(sources.app) as origin, aiohttp.ClientSession() as http:
        nodes = [f"{origin}/{number}" for number in range(SOURCES)]
        service = {"listen": "127.0.0.1:0", "nodes": nodes, "grants": ["127.0.0.1"]}
        signer = {
            "listen": "127.0.0.1:0",
            "orchestrators": nodes,
            "discovery_grants": ["127.0.0.1"],
        }

        with gateway(folder / "service", {"discovery": service}) as tested:
            url, began = f"{tested.urls['discovery']}/discovery", time.monotonic()
            await _fill(http, url)
            results.append(Result("from ready to 5,000 runners", time.monotonic() - began, "s", 3))
            polls = sources.polls
            cost = await _cost(http, tested, url, RUNNERS)
            results.append(Result("service: CPU for the whole listing", cost, "ms", 2))
            results.append(
                Result("service: polls caused by requests", sources.polls - polls, "", 0)
            )
            results.append(Result("service: memory", resident_bytes(tested.pid) / 2**20, "MiB"))

        with gateway(folder / "signer", {"signer": signer, "chain": {"network": "dev"}}) as tested:
            url = f"{tested.urls['signer']}/discover-orchestrators"
            await _fill(http, url)
            cost = await _cost(http, tested, url, RUNNERS)
            results.append(Result("signer: CPU for the whole listing", cost, "ms", 2))
            cost = await _cost(http, tested, f"{url}?app=app7", RUNNERS // APPS)
            results.append(Result("signer: CPU for one app's 100 runners", cost, "ms", 2))
            cost = await _cost(http, tested, url + "?app=app7&app={serial}", RUNNERS // APPS)
            results.append(Result("signer: the same, with a filter it has not seen", cost, "ms"))

        polling = service | {"refresh_interval": f"{INTERVAL}s"}
        with gateway(folder / "polling", {"discovery": polling}) as tested:
            await _fill(http, f"{tested.urls['discovery']}/discovery")
            polls, before = sources.polls, cpu_seconds(tested.pid)
            await asyncio.sleep(INTERVAL * 2.5)
            cost = (cpu_seconds(tested.pid) - before) / (sources.polls - polls) * SOURCES * 1000
            results.append(Result("CPU to poll and merge all 200 sources once", cost, "ms"))
    return results


def run(folder: Path) -> Iterable[Result]:
    return uvloop.run(_measure(folder))
