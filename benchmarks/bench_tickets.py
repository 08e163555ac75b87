"""CPU per signer request and per paid call, against the signatures that they cannot avoid."""

import asyncio
import os
import statistics
import time
from collections.abc import Awaitable, Callable, Iterator, Mapping, Sequence
from contextlib import AsyncExitStack
from functools import partial
from pathlib import Path
from typing import Any, TypeVar

import aiohttp
import uvloop
from aiohttp import web

from benchmarks.measure import LOAD_CORE, TESTED_CORE, Result, cpu_seconds, free_port, gateway
from ce_gateway.testing import serving
from ce_gateway_tickets import wire, wire_pb2
from ce_gateway_tickets.keys import Key, recover

T = TypeVar("T")

CLIENTS = 32
ROUNDS = 5
TICKET_EV = 10**9
#: Tickets in a payment: the price in USD that needs as many, requests in a round, and the target.
BATCHES = {1: ("0.000001", 640, 5), 100: ("0.000199", 64, 2)}
CHAIN = {"network": "dev"}
SECRET = "bench"


def bare_seconds(signs: int, recoveries: int) -> float:
    """CPU for that many Ethereum signature operations on 32 bytes, on the tested core."""
    key, message, repeats = Key.generate(), os.urandom(32), 500
    os.sched_setaffinity(0, {TESTED_CORE})
    try:
        began = time.thread_time()
        signatures = [key.sign(message) for _ in range(repeats)]
        middle = time.thread_time()
        signers = [recover(message, signature) for signature in signatures]
        ended = time.thread_time()
    finally:
        os.sched_setaffinity(0, {LOAD_CORE})
    assert set(signers) == {key.address}
    return (signs * (middle - began) + recoveries * (ended - middle)) / repeats


async def in_parallel(jobs: Sequence[Callable[[], Awaitable[T]]], clients: int) -> list[T]:
    queue, results = iter(jobs), list[T]()

    async def client() -> None:
        for job in queue:
            results.append(await job())

    await asyncio.gather(*(client() for _ in range(clients)))
    return results


async def cpu_each(
    pid: int, jobs: Sequence[Callable[[], Awaitable[T]]], bare: Callable[[], float]
) -> tuple[tuple[float, float], list[T]]:
    """One job's CPU, and the bare cost on either side of it, since the machine's speed drifts."""
    bare_before, before = bare(), cpu_seconds(pid)
    results = await in_parallel(jobs, CLIENTS)
    cpu = (cpu_seconds(pid) - before) / len(jobs)
    return (cpu, (bare_before + bare()) / 2), results


class Market:
    def __init__(self, http: aiohttp.ClientSession, orchestrator: str, app_url: str) -> None:
        self._http = http
        self._orchestrator = orchestrator
        self._app_url = app_url

    async def post(self, url: str, status: int = 200, **options: Any) -> Any:
        async with self._http.post(url, **options) as response:
            if response.status != status:
                raise RuntimeError(f"{url} answered {response.status}: {await response.text()}")
            return await response.json()

    async def offer(self, name: str, usd: str) -> str:
        runner = {"runner_id": name, "app": name, "runner_url": self._app_url, "capacity": 1000}
        runner |= {"mode": "single-shot", "price_info": {"price": usd, "unit": "fixed"}}
        heartbeat = f"{self._orchestrator}/runners/heartbeat"
        await self.post(heartbeat, json=runner, headers={"Authorization": SECRET})
        return f"{self._orchestrator}/apps/{name}/app/"

    async def signing_jobs(
        self, url: str, signer: str, count: int
    ) -> list[Callable[[], Awaitable[Any]]]:
        """Each asks the signer to pay a challenge of its own."""
        payer = {wire.PAYER: (await self.post(f"{signer}/sign-orchestrator-info"))["address"]}
        asks = [partial(self.post, url, 402, headers=payer)] * count
        return [
            partial(
                self.post,
                f"{signer}/generate-live-payment",
                json={"type": "fixed", "orchestrator": challenge["payment_params"]},
            )
            for challenge in await in_parallel(asks, CLIENTS)
        ]

    def paid_calls(
        self, url: str, payments: Sequence[Mapping[str, str]], tickets: int
    ) -> list[Callable[[], Awaitable[Any]]]:
        for signed in payments:
            payment = wire.decode(wire_pb2.Payment, signed["payment"])
            assert len(payment.ticket_sender_params) == tickets
        return [
            partial(
                self.post,
                url,
                headers={wire.PAYMENT: signed["payment"], wire.SEGMENT: signed["segCreds"]},
            )
            for signed in payments
        ]

    async def p99_ms(self, url: str, beside: Sequence[Callable[[], Awaitable[Any]]]) -> float:
        """The latency of one client's small requests, for as long as `beside` lasts."""
        load, seconds = asyncio.ensure_future(in_parallel(beside, 4)), []
        while not load.done():
            began = time.perf_counter()
            await self.post(url)
            seconds.append(time.perf_counter() - began)
        await load
        return statistics.quantiles(seconds, n=100, method="inclusive")[98] * 1000


async def small_answer(request: web.Request) -> web.Response:
    return web.json_response({"ok": True})


async def measure(folder: Path) -> list[Result]:
    app = web.Application()
    app.router.add_post("/", small_answer)
    async with AsyncExitStack() as stack:
        app_url = await stack.enter_async_context(serving(app))
        http = await stack.enter_async_context(aiohttp.ClientSession())
        listener = {"listen": "127.0.0.1:0"}
        settings = {
            "chain": CHAIN,
            "tickets": {"ticket_ev": TICKET_EV, "params_lifetime_blocks": 3000},
            "orchestrator": listener | {"runner_grants": ["127.0.0.1"], "heartbeat_ttl": "1h"},
            "signer": listener,
        }
        secret = {"CE_GATEWAY_ORCHESTRATOR__BOOTSTRAP_SECRET": SECRET}
        tested = stack.enter_context(gateway(folder / "both", settings, secret))
        # No broker answers, so this one shows what the synced write adds.
        kafka = {"broker": f"kafka://127.0.0.1:{free_port()}", "topic": "bench"}
        settings = {"chain": CHAIN, "signer": listener, "kafka": kafka}
        recording = stack.enter_context(gateway(folder / "recording", settings))
        market, signer = Market(http, tested.urls["orchestrator"], app_url), tested.urls["signer"]

        results: list[Result] = []
        for tickets, (usd, count, target) in BATCHES.items():
            url = await market.offer(f"paid{tickets}", usd)
            rounds: dict[str, list[tuple[float, float]]] = {}
            # Each ticket, the segment and the state are signed; the state is not sent on.
            signing = partial(bare_seconds, tickets + 2, 0)
            verifying = partial(bare_seconds, 0, tickets + 1)
            for _ in range(1 + ROUNDS):
                jobs = await market.signing_jobs(url, recording.urls["signer"], count)
                recorded, _ = await cpu_each(recording.pid, jobs, signing)
                jobs = await market.signing_jobs(url, signer, count)
                signed, payments = await cpu_each(tested.pid, jobs, signing)
                calls = market.paid_calls(url, payments, tickets)
                called, _ = await cpu_each(tested.pid, calls, verifying)
                rounds.setdefault("signer request", []).append(signed)
                rounds.setdefault("signer request with outbox", []).append(recorded)
                rounds.setdefault("paid call", []).append(called)
            for name, (_warm_up, *kept) in rounds.items():
                what = f"{name}, {tickets} ticket{'s' * (tickets > 1)}: CPU"
                micros = statistics.median(cpu for cpu, _ in kept) * 1e6
                ratio = statistics.median(cpu / bare for cpu, bare in kept)
                results.append(Result(what, micros, "us"))
                results.append(Result(f"{what} over bare signatures", ratio, "x", at_most=target))

        free, jobs = await market.offer("free", "0"), await market.signing_jobs(url, signer, 300)
        calls = market.paid_calls(url, await in_parallel(jobs, CLIENTS), 100)
        for name, beside in (
            ("alone", [partial(asyncio.sleep, 2)]),
            ("while 100-ticket payments are signed", jobs),
            ("while 100-ticket payments arrive", calls),
        ):
            p99 = await market.p99_ms(free, beside)
            results.append(Result(f"small proxied request, p99, {name}", p99, "ms"))
        return results


def run(folder: Path) -> Iterator[Result]:
    yield from uvloop.run(measure(folder))
