"""A local store that is closing must refuse, not act as an empty one."""

import asyncio
import threading
from contextlib import suppress

import pytest

from ce_gateway.store import StoreUnavailable
from ce_gateway.store.local import LocalStore


async def test_a_read_after_close_is_refused(tmp_path):
    store = LocalStore(lambda: tmp_path)
    await store.transact(lambda tx: tx.put("guard/spent", b"1"))
    await store.close()
    with pytest.raises(StoreUnavailable):
        await store.get("guard/spent")


async def test_a_write_during_close_does_not_start_from_nothing(tmp_path):
    def earn(tx):
        tx.put("earned/app", b"%d" % (int(tx.get("earned/app") or 0) + 1))

    store, disk = LocalStore(lambda: tmp_path), threading.Event()
    await store.transact(lambda tx: tx.put("earned/app", b"1000"))
    # As when shutdown has cancelled `forget`, whose delete goes on.
    forgetting = asyncio.create_task((await store.open()).run(lambda db: disk.wait(5)))
    await asyncio.sleep(0.01)
    closing = asyncio.create_task(store.close())
    await asyncio.sleep(0.01)
    late = asyncio.ensure_future(store.transact(earn))
    await asyncio.sleep(0.01)
    disk.set()
    with suppress(StoreUnavailable):
        await late
    await asyncio.gather(forgetting, closing)
    again = LocalStore(lambda: tmp_path)
    await again.open()
    kept = await again.get("earned/app")
    await again.close()
    assert kept in (b"1000", b"1001")
