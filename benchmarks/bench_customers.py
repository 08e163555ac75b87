"""The buyer's routes and the operator's commands, with 10 customers and with 100,000."""

import json
import subprocess
import sys
import time
from collections.abc import Iterator
from fractions import Fraction
from functools import partial
from pathlib import Path
from statistics import median
from urllib.request import ProxyHandler, Request, build_opener

import uvloop

from benchmarks import peers
from benchmarks.measure import Result, free_port, gateway
from ce_gateway.payments import Entry
from ce_gateway.payments.accounts import journal
from ce_gateway.store import Transaction
from ce_gateway.store.local import LocalStore
from ce_gateway_customers import records

KEY, DAYS, AT_ONCE = "sk-ce-" + "0" * 48, 30, 5000
ROUTES = (
    *("prices", "account", "keys", "usage", "usage?by=model", "usage?by=key"),
    *("charges", "statement.csv"),
)
ADMIN_ROUTES = ("customers", "customers?q=buyer+7x", "earnings?payer=buyer+0")
COMMANDS = ("customer list", "customer list --json", "customer set buyer\xa00 --discount 5")


def run(folder: Path) -> Iterator[Result]:
    with peers.app(folder) as app:
        for count in (10, 100_000):
            yield from _among(count, folder / str(count), app)


def _among(count: int, folder: Path, app: str) -> Iterator[Result]:
    uvloop.run(fill(folder / "data", count))
    settings = {
        "orchestrator": {"listen": "127.0.0.1:0"},
        "admin": {"listen": f"127.0.0.1:{free_port()}"},
        "sidecar": {"app": app, "price": "0.01", "unit": "fixed"},
        "customers": {},
    }
    among, began = f", among {count:,}", time.perf_counter()
    with gateway(folder, settings) as seller:
        yield Result(f"start-up{among}", time.perf_counter() - began, "s")
        for route in ROUTES:
            url = f"{seller.urls['orchestrator']}/_ce/{route}"
            yield Result(f"/{route}{among}", _milliseconds(url, KEY), "ms")
        token = (folder / "data" / "admin.token").read_text().strip()
        for route in ADMIN_ROUTES:
            url = f"{seller.urls['admin']}/api/{route}"
            yield Result(f"/api/{route}{among}", _milliseconds(url, token), "ms")
        for command in COMMANDS:
            line = [sys.executable, "-m", "ce_gateway", *command.split(" ")]
            began = time.perf_counter()
            out = subprocess.check_output([*line, "--config", str(folder / "gateway.toml")])
            yield Result(f"{command}{among}", time.perf_counter() - began, "s")
            if "--json" in command and len(json.loads(out)["customers"]) != count:
                raise RuntimeError("the list is not whole")


def _milliseconds(url: str, key: str) -> float:
    request, times = Request(url, headers={"Authorization": f"Bearer {key}"}), []
    for _ in range(7):
        began = time.perf_counter()
        with build_opener(ProxyHandler({})).open(request) as answer:
            answer.read()
        times.append(time.perf_counter() - began)
    return median(times) * 1000


async def fill(data_dir: Path, count: int, calls: int = 1) -> None:
    """The first customer has ten calls on each of 30 days. Each other has `calls` on one day."""
    data_dir.mkdir(parents=True)
    await (store := LocalStore(lambda: data_dir)).open()

    def add(numbers: range, tx: Transaction) -> None:
        for number in numbers:
            digest = records.digest(str(number) if number else KEY)
            records.insert(tx, customer := records.new_customer(digest, f"buyer {number}"))
            records.credit(tx, customer.id, Fraction(5), "opening credit")
            for day in [number % DAYS] * calls if number else [*range(DAYS)] * 10:
                when, key = journal.now_ms() - day * journal.DAY_MS, customer.keys[0].id
                entry = Entry("charge", when, records.RAIL, customer.id, 1, 1, app="app", key=key)
                journal.write(tx, entry)

    for first in range(0, count, AT_ONCE):
        await store.transact(partial(add, range(first, min(first + AT_ONCE, count))))
    await store.close()
