"""CPU for a call that is paid from a balance, and the time for a year's totals."""

import asyncio
import random
import time
from collections.abc import Iterator
from functools import partial
from pathlib import Path

import uvloop

from benchmarks import peers
from benchmarks.loads import SMALL_GET, small_requests
from benchmarks.measure import Result, gateway
from benchmarks.peers import Peer
from benchmarks.turns import interleaved
from ce_gateway.payments.accounts import journal, reports
from ce_gateway.store import Transaction
from ce_gateway.store.local import LocalStore

ENTRIES, PAYERS, APPS, DAYS = 1_000_000, 100, 5, 365


def run(folder: Path) -> Iterator[Result]:
    yield from _calls(folder)
    yield from uvloop.run(_totals(folder))


def _calls(folder: Path) -> Iterator[Result]:
    with peers.app(folder) as app, peers.caddy(folder, app) as caddy:
        settings = {
            "orchestrator": {"listen": "127.0.0.1:0"},
            "sidecar": {"app": app, "price": "0.0001", "unit": "fixed"},
            "customers": {},
        }
        with gateway(folder / "paid", settings) as paid:
            token = (folder / "paid" / "data" / "admin.token").read_text().strip()
            operator, customer = (
                {"Authorization": f"Bearer {token}"},
                {"name": "a", "credit_usd": 999},
            )
            key = peers.post(f"{paid.urls['admin']}/api/customers", customer, operator)["key"]
            pair = {"Caddy": caddy, "paid": Peer(paid.pid, [paid.urls["orchestrator"]])}
            request = SMALL_GET._replace(headers={"Authorization": f"Bearer {key}"})
            cost = interleaved(pair, partial(small_requests, seconds=6, request=request), 3)
    yield Result("a call paid from a balance", cost.of("paid") * 1e6, "µs")
    yield Result("the same / Caddy", cost.ratio("paid", "Caddy"), "x", at_most=1.5)


async def _totals(folder: Path) -> list[Result]:
    await (store := LocalStore(lambda: folder)).open()
    chance, each_day = random.Random(1), ENTRIES // DAYS + 1

    def fill(day: int, tx: Transaction) -> None:
        for _ in range(each_day):
            payer, app = f"payer{chance.randrange(PAYERS)}", f"app{chance.randrange(APPS)}"
            when = journal.now_ms() - day * 86_400_000
            journal.write(tx, journal.Entry("charge", when, "customers", payer, 1, 1, app=app))

    for day in reversed(range(DAYS)):
        await store.transact(partial(fill, day))
    results, longest = [], 0.0
    for by in reports.HEADINGS:
        began = last = time.perf_counter()
        report = asyncio.create_task(reports.totals(store, (by,), reports.Selection()))
        while not report.done():
            await asyncio.sleep(0.001)
            longest = max(longest, -last + (last := time.perf_counter()))
        if sum(row["calls"] for row in report.result()) != each_day * DAYS:
            raise RuntimeError(f"the totals by {by} are wrong")
        results.append(
            Result(f"a year of 1,000,000 charges, by {by}", last - began, "s", at_most=1)
        )
    await store.close()
    return [*results, Result("the loop's longest wait meanwhile", longest * 1000, "ms")]
