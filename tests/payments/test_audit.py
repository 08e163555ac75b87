"""Paid in = charged + held + balance, for each payer, whatever happens."""

import asyncio
import random
import signal
import time
from collections import Counter
from contextlib import suppress

import aiohttp
import pytest

from ce_gateway.commands import looking_on
from ce_gateway.gateway import load_config
from ce_gateway.payments import ledger
from tests.payments.test_billing import FIXED, LIVE
from tests.support.books import audit, charges, paying
from tests.support.orchestrator import BOOTSTRAP, Orchestrator
from tests.support.programs import ROOT, free_port
from tests.support.waiting import eventually

PLUGIN = f"""
import sys
sys.path.insert(0, {str(ROOT)!r})
from ce_gateway import hookimpl
from tests.support.books import Rail

@hookimpl
def startup(gateway):
    gateway.register(Rail())
"""
PATHS = ["/", "/", "/events?data=a&data=b", "/status?is=500", "/breaks?after=x", "/silent"]


@pytest.fixture
async def seller(spawn, http, app, tmp_path, store_sections):
    (plugin := tmp_path / "rail.py").write_text(PLUGIN)
    listener = {"listen": f"127.0.0.1:{free_port()}", "runner_grants": ["127.0.0.1"]}
    sections = {**store_sections, "orchestrator": listener | {"heartbeat_ttl": "1h"}}
    env = {"CE_GATEWAY_ORCHESTRATOR__BOOTSTRAP_SECRET": BOOTSTRAP}
    process = await spawn(sections, "--plugin", plugin, env=env)
    seller = Orchestrator(process.urls, http, app)
    seller.process = process
    await seller.register(runner_id="fixed", mode="single-shot", capacity=300, price_info=FIXED)
    await seller.register(runner_id="timed", mode="single-shot", capacity=300, price_info=LIVE)
    await seller.register(runner_id="live", capacity=300, price_info=LIVE)
    return seller


async def books_of(seller):
    async with looking_on(load_config(seller.process.file)) as gateway:

        async def no_call_is_open():
            return not await gateway.store.scan(ledger.OF_CALLS)

        await eventually(no_call_is_open, within=40)
        return await audit(gateway.store), await charges(gateway.store)


@pytest.mark.parametrize("seed", range(2))
async def test_the_books_balance_through_failures_races_and_kills(seller, seed):
    chance, tokens = random.Random(seed), {}
    sent, acknowledged, good, left = Counter(), Counter(), Counter(), Counter()

    async def one():
        payer, runner = chance.choice("abc"), chance.choice(["fixed", "fixed", "timed", "live"])
        amount, path = chance.choice([0, 0, 1, 60, 100, 1000]), chance.choice(PATHS)
        headers = paying(amount, payer) if amount else tokens.get(payer, {})
        sent[payer] += amount
        with suppress(aiohttp.ClientError, TimeoutError):
            async with asyncio.timeout(0.3 if path == "/silent" and runner != "live" else 30):
                if runner == "live":
                    answer = await seller.try_reserve(runner, headers=headers)
                else:
                    left[payer] += runner == "fixed" and path == "/silent"
                    answer = await seller.call(path, runner, headers=headers)
                if token := answer.headers.get("Gateway-Balance-Token"):
                    tokens[payer] = {"Gateway-Balance-Token": token}
                    acknowledged[payer] += amount
                await answer.read()
                good[payer] += runner == "fixed" and answer.status == 200
                if runner == "live" and answer.ok:
                    await seller.http.post((await answer.json())["control_url"] + "/stop")

    async def client():
        for _ in range(6):
            await one()

    for round_ in range(3):
        clients = asyncio.gather(*(client() for _ in range(12)))
        if round_ < 2:
            await asyncio.sleep(chance.uniform(0.1, 0.4))
            await seller.process.kill()
        await clients
        if round_ < 2:
            await seller.process.start()

    async def no_session_is_open():
        status = await (await seller.http.get(f"{seller.process.urls['admin']}/status")).json()
        return not [each for each in status["sessions"] if each["runner_id"] != "live"]

    await eventually(no_session_is_open, within=40)
    await seller.process.kill(signal.SIGTERM)
    balances, entries = await books_of(seller)
    assert sum(good.values()) > 5
    for (_, payer), balance in balances.items():
        assert acknowledged[payer] <= balance.paid_in <= sent[payer]
        fees = [
            e["outcome"]
            for e in entries
            if (e["payer"], e["runner"], e["amount"]) == (payer, "fixed", "100")
        ]
        assert set(fees) <= {"served", "client_left"}
        assert fees.count("served") <= good[payer] and fees.count("client_left") <= left[payer]


async def test_a_crash_charges_only_the_seconds_that_were_streamed(seller, app):
    streams = [
        await seller.call("/events", r, headers=paying(10_000, r)) for r in ("fixed", "timed")
    ]
    waiting = asyncio.ensure_future(seller.call("/silent", "timed", headers=paying(10_000, "mute")))
    began = time.monotonic()
    for _ in range(13):
        await streams[1].content.readuntil(b"\n\n")
    await seller.process.kill()
    streamed = time.monotonic() - began
    await asyncio.gather(waiting, return_exceptions=True)
    await seller.process.start()
    _, entries = await books_of(seller)
    charged = {each["payer"]: int(each["amount"]) for each in entries}
    assert {each["outcome"] for each in entries} == {"gateway_lost"}
    assert (charged["fixed"], charged["mute"]) == (0, 0)
    assert 100 <= charged["timed"] <= 100 * (streamed + 2)
