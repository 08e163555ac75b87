"""Calls that a balance pays for do not wait for the disk. A flush that fails must not free them."""

import asyncio
import sqlite3
from types import SimpleNamespace

import pytest
from aiohttp import web

from tests.payments.test_billing import FIXED
from tests.support.books import paying, settled_books, token_of
from tests.support.waiting import eventually

pytestmark = pytest.mark.parametrize("store_sections", [{}], ids=["local"])


def fail(*arguments):
    raise sqlite3.OperationalError("disk I/O error")


async def test_nothing_is_served_on_a_credit_that_is_not_yet_durable(paid, app):
    async def fails_late(values):
        store._save = save
        saving.set()
        await eventually(lambda: orch.gateway.proxy.streams == 6)
        fail()

    orch, saving = await paid(FIXED, "single-shot"), asyncio.Event()
    token, store = token_of(await orch.call(headers=paying(100))), orch.gateway.store
    await settled_books(orch)
    save, store._save = store._save, fails_late
    payment = asyncio.ensure_future(orch.call(headers=paying(600)))
    await saving.wait()
    answers = await asyncio.gather(payment, *(orch.call(headers=token) for _ in range(5)))
    assert ({answer.status for answer in answers}, len(app.requests)) == ({503}, 1)


async def test_a_charge_waits_out_a_disk_that_cannot_be_read_either(paid, app):
    async def slow(request):
        await go_on.wait()
        return web.Response(text="the result")

    async def breaks_the_disk(values):
        store._reader = SimpleNamespace(execute=fail, rollback=int, in_transaction=True)
        fail()

    orch, go_on, app.handlers["/slow"] = await paid(FIXED, "single-shot"), asyncio.Event(), slow
    call, store = asyncio.ensure_future(orch.call("/slow", headers=paying(100))), orch.gateway.store
    await eventually(lambda: app.open_requests)
    healthy, store._save = (store._reader, store._save), breaks_the_disk
    go_on.set()
    assert await (await call).text() == "the result"
    await eventually(lambda: store.fault)
    assert [entry.amount for entry in await store.flush()] == [100]
    store._reader, store._save = healthy
    await eventually(lambda: not store.fault)
    assert (await settled_books(orch))["test", "alice"].charged == 100
