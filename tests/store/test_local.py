import asyncio
import sqlite3
from contextlib import closing

import pytest

from ce_gateway import ConfigError
from ce_gateway.store import StoreUnavailable
from ce_gateway.store.local import FILE, LocalStore


async def test_a_full_disk_fails_the_write_and_whatever_rested_on_it(stack, tmp_path):
    store, seen = LocalStore(lambda: tmp_path), []
    stack.push_async_callback(store.close)
    database = await store.open()
    await store.watch("a", lambda name, value: seen.append(name))
    await database.run(lambda db: db.execute("PRAGMA max_page_count = 10").fetchall())

    def refuse(tx):
        if tx.get("a/big"):
            raise PermissionError

    outcomes = await asyncio.gather(
        store.transact(lambda tx: tx.put("a/big", bytes(1 << 20))),
        store.transact(lambda tx: tx.get("a/big")),
        store.transact(refuse),
        return_exceptions=True,
    )
    assert [type(outcome) for outcome in outcomes] == [StoreUnavailable] * 3
    assert "full" in store.fault
    assert await store.get("a/big") is None
    await store.transact(lambda tx: tx.put("a/small", b"1"))
    assert (store.fault, seen) == (None, ["small"])


async def test_a_newer_format_is_refused(tmp_path):
    with closing(sqlite3.connect(tmp_path / FILE)) as db:
        db.execute("PRAGMA user_version = 99")
    with pytest.raises(ConfigError, match=r"format 99.*upgrade"):
        await LocalStore(lambda: tmp_path).open()


async def test_a_file_that_is_no_database_is_named_and_left_alone(tmp_path):
    (tmp_path / FILE).write_text("not a database\n" * 100)
    with pytest.raises(ConfigError, match=FILE):
        await LocalStore(lambda: tmp_path).open()
    assert (tmp_path / FILE).read_text() == "not a database\n" * 100
