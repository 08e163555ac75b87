"""The buyer's total, the seller's earnings and the settled amount agree, whatever happens."""

import asyncio
import json
import random
import re
import signal
from contextlib import suppress
from fractions import Fraction

import aiohttp
import pytest

from ce_gateway.commands import looking_on
from ce_gateway.gateway import load_config
from ce_gateway.payments import ledger
from ce_gateway.store.local import LocalStore
from tests.payer.money import Prices, earned, paid_in, settles, without_luck
from tests.support.books import audit
from tests.support.credits import section
from tests.support.process import run_command
from tests.support.programs import free_port
from tests.support.valkey import DURABLE, ValkeyServer
from tests.support.waiting import eventually

#: In fees. By the second, it is the first payment.
HOLDS = {"timed": 10, "usage": 4, "dear": 3, "plain": 1}
PATHS = ["/", "/slow", "/events?data=a", "/status?is=500", "/status?is=429", "/breaks", "/silent"]
#: "Missing" is at least one unit, so a call may sign that much too many.
SLIVERS = 1000


async def status(http, url, path, price="plain"):
    """None if the client gave up, or the answer broke off."""
    with suppress(aiohttp.ClientError, TimeoutError):
        async with asyncio.timeout(0.2 if path == "/silent" else 60):
            async with http.get(f"{url}{path}{'&' if '?' in path else '?'}price={price}") as answer:
                await answer.read()
                return answer.status


@pytest.mark.parametrize("seed", range(3))
async def test_it_signs_no_more_than_was_charged_and_held_together(rail, restartable, http, seed):
    chance, earlier_runs, most_held = random.Random(seed), 0, 0
    without_luck(rail)
    seller = await rail.seller(Prices(), capacity=chance.choice([3, 100]))
    flags = {"max_price": rail.fees(10)}
    proxy = await restartable(rail, seller.runner_url, **flags)
    for _ in range(14):
        if chance.random() < 0.3:
            await proxy.stop()
            earlier_runs += proxy.budget.spent
            proxy = await restartable(rail, seller.runner_url, **flags)
        count = chance.choice([1, 1, 3, 8])
        calls = [(chance.choice(PATHS), chance.choice(list(HOLDS))) for _ in range(count)]
        statuses = await asyncio.gather(*(status(http, proxy.url, *call) for call in calls))
        assert set(statuses) <= {200, 429, 500, 502, 503, None}
        most_held = max(most_held, sum(HOLDS[price] for _, price in calls))
        charged = await earned(seller)
        signed = earlier_runs + proxy.budget.spent
        assert charged <= signed <= charged + most_held * rail.fee + SLIVERS

    # Use up what is left: first proofs that were not taken, each at its own price, then the change.
    for price in HOLDS:
        for _ in range(8):
            assert await status(http, proxy.url, "/", price) == 200
    signed = proxy.budget.spent
    while proxy.budget.spent < signed + rail.fee // 2:
        assert await status(http, proxy.url, "/") == 200
    signed, charged = earlier_runs + proxy.budget.spent, await earned(seller)
    assert charged <= await paid_in(seller) == signed <= charged + SLIVERS
    await settles(rail, seller, signed)


@pytest.mark.timeout(240)
async def test_the_totals_agree_after_kill_9(rail, network, spawn, pay, http, app, stack, tmp_path):
    name, chance, at_once = rail.name, random.Random(rail.name), 6
    # Replicas need a real chain, so Valkey is killed under credits alone.
    victims = "gateway pay node host valkey" if name == "credits" else "gateway pay gateway pay"
    without_luck(rail)
    sections, servers = dict(rail.sections), {}
    if name == "credits":
        buyer, host = [await network.process(listen=f"127.0.0.1:{free_port()}") for _ in "bh"]
        await buyer.funded()
        valkey = ValkeyServer(tmp_path / "valkey", *DURABLE)
        stack.push_async_callback(valkey.kill)
        servers = {"node": buyer.process, "host": host.process, "valkey": await valkey.start()}
        rail.flags = {"node": buyer.url, "node_token": buyer.token}
        sections |= {"credits": section(host, poll_interval="250ms"), **valkey.sections()}
    sections["orchestrator"] = {"listen": f"127.0.0.1:{free_port()}"}
    sections["sidecar"] = {"app": app.url, "price": "0.001", "unit": "fixed"}
    servers["gateway"] = gateway = await spawn(sections)
    flags = ("--url", gateway.urls["orchestrator"], "--budget", rail.fees(5000))
    process, url = await pay(rail, *flags)
    served = unsure = 0

    async def client(until):
        nonlocal served, unsure
        while not until.is_set():
            got = await status(http, url, chance.choice(["/", "/slow", "/status?is=500"]))
            served, unsure = served + (got == 200), unsure + (got is None)
            await asyncio.sleep(0.02)

    async def is_served():
        nonlocal served
        served += (ok := await status(http, url, "/") == 200)
        return ok

    for victim in victims.split():
        await eventually(is_served, within=60)
        over = asyncio.Event()
        clients = asyncio.gather(*(client(over) for _ in range(at_once)))
        await asyncio.sleep(chance.uniform(0.3, 0.7))
        if victim == "pay":
            process.kill()
            await process.wait()
        else:
            await servers[victim].kill()
            await asyncio.sleep(0.2)
        over.set()
        if victim == "pay":
            await clients
            process, url = await pay(rail, *flags)
        else:
            await servers[victim].start()
            await clients

    async def no_call_is_open():
        async with looking_on(load_config(gateway.file)) as onlooker:
            return not await onlooker.store.scan(ledger.OF_CALLS)

    await eventually(no_call_is_open, within=60)
    # More than can be left over, so that all of it is used.
    for _ in range(at_once * (len(victims.split()) + 1)):
        await eventually(is_served, within=60)
    process.send_signal(signal.SIGINT)
    total = re.search(r"spent ([\d.]+)", (await process.communicate())[0].decode())
    signed = Fraction(total[1]) * 10**18
    await eventually(no_call_is_open, within=60)
    async with looking_on(load_config(gateway.file)) as onlooker:
        (books,) = (await audit(onlooker.store)).values()
    assert books.charged <= int(books.paid_in) <= books.charged + SLIVERS
    assert 20 * rail.fee < books.charged <= (served + unsure) * rail.fee
    # What was being signed at the kill of `pay` was counted, and never left the machine.
    assert int(books.paid_in) <= signed <= books.paid_in + at_once * victims.count("pay") * rail.fee
    _, report, _ = await run_command("earnings", "--config", gateway.file, "--by=rail", "--json")
    (row,) = json.loads(report)["rails"]
    settled = sum(int(row[part]) for part in ("awaiting_settlement", "received", "costs"))
    assert int(row["earned"]) == books.charged
    assert settled == pytest.approx(books.charged, rel=1e-9)


async def test_a_crashed_run_resumes_its_budget_and_its_change(rail, pay, http, state_folder):
    seller = await rail.seller()
    flags = ("--url", seller.runner_url, "--budget", rail.fees(2))
    process, url = await pay(rail, *flags)
    assert [await status(http, url, path) for path in ("/", "/status?is=500")] == [200, 500]
    # Another run beside it has a folder and a budget of its own.
    _, other = await pay(rail, "--app", "echo", "--discovery", seller.url, *flags[2:])
    process.kill()
    await process.wait()
    process, url = await pay(rail, *flags)
    assert [await status(http, url, "/") for _ in range(2)] == [200, 402]
    assert await paid_in(seller) // rail.fee == 2 and await status(http, other, "/") == 200
    process.terminate()
    await process.wait()
    _, url = await pay(rail, *flags)
    assert await status(http, url, "/") == 200
    assert [folder.stat().st_mode & 0o777 for folder in state_folder.iterdir()] == [0o700] * 2


async def test_no_crash_can_leave_a_channel_ahead_of_the_runs_total(credits, http):
    proxy = await credits.proxy((await credits.seller()).runner_url)
    onlooker, seen = LocalStore.read_only(proxy.gateway.data_dir), []

    def on_disk(name, channel):
        (total,) = onlooker._entries("pay_run").values() or [0]
        seen.append((json.loads(channel)["cumulative"], int(total)))

    await proxy.gateway.store.watch("pay_channel", on_disk)
    assert [await status(http, proxy.url, "/") for _ in range(3)] == [200] * 3
    await onlooker.close()
    assert seen[-1][0] == 3 * credits.fee
    assert [each for each in seen if each[0] > each[1]] == []
