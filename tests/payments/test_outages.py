"""The books against the client's and the app's own tallies, while the store or process fails."""

import asyncio
import random
import re
import resource
import signal
from collections import Counter
from contextlib import suppress
from fractions import Fraction

import aiohttp
import pytest
from aiohttp import web

from tests.customers.shop import Shop
from tests.payments.test_audit import books_of
from tests.support.programs import free_port
from tests.support.valkey import valkey  # noqa: F401
from tests.support.waiting import eventually

CENT = 10**16
#: Below the size of the store's files, and above that of the log.
FULL_AT = 20_000


@pytest.fixture
def shop(spawn, http, app):
    async def shop(**sections):
        settings = {
            "sidecar": {"app": app.url, "price": "0.01", "unit": "fixed"},
            "orchestrator": {"listen": f"127.0.0.1:{free_port()}"},
            "admin": {"listen": f"127.0.0.1:{free_port()}"},
            "customers": {},
        }
        process = await spawn(settings | sections)
        seller = Shop(http, process.urls, process.folder / "data")
        seller.process, seller.secret = process, await seller.key("1000")
        return seller

    return shop


def fill_disk(process, is_full=True):
    """A write past this size fails, as it does on a full disk."""
    limit = FULL_AT if is_full else resource.RLIM_INFINITY
    resource.prlimit(process.process.pid, resource.RLIMIT_FSIZE, (limit, resource.RLIM_INFINITY))


async def audited(seller, app, faults):
    """Buy and debit through `faults`. Returns the calls that only one side has as served."""
    chance, served, refused, debits, over = (
        random.Random(1),
        set(),
        set(),
        Counter(),
        asyncio.Event(),
    )

    async def buy():
        while not over.is_set():
            path = chance.choice(["/", "/", "/events?data=a", "/status?is=500"])
            with suppress(aiohttp.ClientError):
                answer = await seller.get(seller.secret, path)
                (served if answer.status == 200 else refused).add(answer.headers["X-Request-Id"])
            await asyncio.sleep(0.01)

    async def take_back():
        while not over.is_set():
            debits["sent"] += 1
            with suppress(aiohttp.ClientError):
                body = {"usd": "0.01", "reference": str(debits["sent"])}
                debits["acknowledged"] += (await seller.admin("POST", "/ada/debit", body))[0] == 200
            await asyncio.sleep(0.05)

    async def busy():
        goal = len(served) + 40
        await eventually(lambda: len(served) > goal, within=30)

    clients = asyncio.gather(take_back(), *(buy() for _ in range(8)))
    for fault in faults:
        await busy()
        await fault()
    await busy()
    over.set()
    await clients
    await books_of(seller)
    assert await seller.process.kill(signal.SIGTERM) == 0
    balances, entries = await books_of(seller)
    charged = Counter(each["request_id"] for each in entries if each["usd"] != "0")
    (balance,) = balances.values()
    worked_on = {request.headers["X-Request-Id"] for request in app.requests}
    assert set(charged.values()) == {1} and balance.charged == len(charged) * CENT
    assert charged.keys() <= worked_on - refused
    assert debits["acknowledged"] <= Fraction(balance.taken_back, CENT) <= debits["sent"]
    return served - charged.keys(), charged.keys() - served


async def test_a_full_disk_loses_no_charge(shop, app):
    async def disk_is_full_for_a_while():
        fill_disk(seller.process)

        async def refuses():
            return (await seller.http.get(f"{seller.urls['admin']}/readyz")).status == 503

        await eventually(refuses)
        await asyncio.sleep(0.7)
        fill_disk(seller.process, is_full=False)

    seller = await shop()
    assert await audited(seller, app, [disk_is_full_for_a_while] * 2) == (set(), set())


async def test_a_kill_loses_only_the_charges_of_its_last_moment(shop, app):
    async def crash():
        await seller.process.kill()
        await seller.process.start()

    seller = await shop()
    free, unseen = await audited(seller, app, [crash] * 2)
    assert len(free) <= 2 * 40 and unseen == set()


async def test_restarts_of_valkey_lose_no_charge(shop, app, valkey):  # noqa: F811
    async def restart():
        await valkey.kill()
        await asyncio.sleep(0.5)
        await valkey.start()

    seller = await shop(**valkey.sections())
    assert await audited(seller, app, [restart] * 2) == (set(), set())


async def test_charges_that_a_full_disk_loses_at_shutdown_are_logged_and_the_exit_says_so(
    shop, app
):
    async def waits(request):
        await go_on.wait()
        return web.Response(text="done")

    seller, go_on, app.handlers["/work"] = await shop(), asyncio.Event(), waits
    calls = asyncio.gather(*(seller.get(seller.secret) for _ in range(20)))
    await eventually(lambda: app.open_requests == 20)
    await seller.admin("GET", "/ada")
    fill_disk(seller.process)
    stopping = asyncio.ensure_future(seller.process.kill(signal.SIGTERM))
    go_on.set()
    ids = {answer.headers["X-Request-Id"] for answer in await calls if answer.status == 200}
    assert await stopping == 1
    given_up = re.findall(
        r"given up: a charge of \d+ \(0.01 USD\).* request (\S+)", seller.process.log
    )
    assert (len(ids), set(given_up)) == (20, ids)


async def test_a_replica_that_was_out_of_touch_has_no_call_cut(shop, spawn, app, valkey):  # noqa: F811
    async def slow(request):
        await asyncio.sleep(1.2)
        return web.Response(text="done")

    seller, app.handlers["/work"] = await shop(**valkey.sections()), slow
    await spawn({"orchestrator": {"listen": "127.0.0.1:0"}, **valkey.sections()})
    seller.process.process.send_signal(signal.SIGSTOP)
    await asyncio.sleep(6)
    calls = asyncio.gather(*(seller.get(seller.secret) for _ in range(30)))
    await asyncio.sleep(0.2)
    seller.process.process.send_signal(signal.SIGCONT)
    assert {answer.status for answer in await calls} == {200}
    _, entries = await books_of(seller)
    assert Counter((each["outcome"], each["usd"]) for each in entries) == {("served", "0.01"): 30}
