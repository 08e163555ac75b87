"""The store of one process: SQLite, written off the event loop in group commits.

A transaction reads by primary key on the loop, through the writes that are still on their way.
In WAL mode a reader waits for no writer, and an hour of replay guards costs no memory.
"""

import asyncio
import logging
import sqlite3
import time
from collections import defaultdict
from collections.abc import Callable
from pathlib import Path
from typing import Any

from ce_gateway.database import Database
from ce_gateway.errors import ConfigError
from ce_gateway.store import Entry, Store, StoreUnavailable, T, Transaction, Watcher

log = logging.getLogger(__name__)

FILE = "state.sqlite"
MIGRATIONS = [
    [
        "CREATE TABLE entries (key TEXT PRIMARY KEY, value BLOB NOT NULL, keep_until INT) "
        "WITHOUT ROWID",
        "CREATE INDEX lapsing ON entries (keep_until) WHERE keep_until IS NOT NULL",
    ]
]
MAX_WAITING = 50_000
FORGET_AT_ONCE = 2_000
BUSY_GROUP = 3
GATHER_MILLISECONDS = 8

#: A key is bound as bytes, because it may hold a client's text, which need not be UTF-8.
_KEY = "CAST(? AS TEXT)"
_SELECT = f"SELECT value FROM entries WHERE key = {_KEY}"
_Writes = dict[str, Entry | None]


class LocalStore(Store):
    """The file is made at the first write, so a gateway with nothing to keep leaves none."""

    def __init__(self, data_dir: Callable[[], Path]) -> None:
        self._data_dir = data_dir
        self._database: Database | None = None
        self._reader: sqlite3.Connection | None = None
        self._watchers: defaultdict[str, list[Watcher]] = defaultdict(list)
        #: The writes that the disk has now, and those that wait for the next group.
        self._saving: _Writes = {}
        self._next: _Writes = {}
        self._waiting: list[tuple[_Writes, asyncio.Future[None]]] = []
        self._last_group = 0
        self._writer: asyncio.Task[None] | None = None

    async def open(self) -> Database:
        if self._database is None:
            self._database = await Database.open(self._data_dir() / FILE, MIGRATIONS)
        if self._reader is None:
            try:
                self._reader = sqlite3.connect(self._data_dir() / FILE, isolation_level=None)
                # Small, since the system caches the pages already.
                self._reader.execute("PRAGMA cache_size = 64")
                await self._database.run(lambda db: db.execute("PRAGMA cache_size = 128").close())
            except sqlite3.Error as error:
                raise ConfigError(f"cannot read {self._data_dir() / FILE}: {error}") from error
        return self._database

    async def transact(self, change: Callable[[Transaction], T]) -> T:
        tx = Transaction(self._read)
        try:
            result = change(tx)
        except Exception:
            # A refusal may rest on a write that is under way, and stands only if that does.
            await self._commit({})
            raise
        writes = tx.writes.items()
        await self._commit({k: entry for k, entry in writes if entry or self._read(k) is not None})
        return result

    async def scan(self, space: str) -> dict[str, bytes]:
        await self._commit({})
        return self._entries(space)

    async def watch(self, space: str, watcher: Watcher) -> None:
        while self._writer is not None:
            await asyncio.shield(self._writer)
        self._watchers[space].append(watcher)
        for name, value in self._entries(space).items():
            watcher(name, value)

    async def sync(self) -> None:
        """Nobody else writes, and `transact` has already waited for the watchers."""

    async def close(self) -> None:
        if self._writer:
            await self._writer
        if self._reader:
            self._reader.close()
            self._reader = None
        if self._database:
            await self._database.close()

    async def forget(self, now: float | None = None) -> None:
        """Delete entries that are past their `keep_until`."""
        lapsed = "FROM entries WHERE keep_until < ? LIMIT ?"
        limits = time.time() if now is None else now, FORGET_AT_ONCE
        while self._database and self._query(f"SELECT 1 {lapsed}", limits[0], 1):
            try:
                await self._database.run(
                    lambda db: db.execute(
                        f"DELETE FROM entries WHERE key IN (SELECT key {lapsed})", limits
                    ).close()
                )
            except sqlite3.Error:
                raise StoreUnavailable from None
            self._end_snapshot()

    def _read(self, key: str) -> bytes | None:
        for writes in self._next, self._saving:
            if key in writes:
                entry = writes[key]
                return None if entry is None else entry.value
        if self._reader and not self._reader.in_transaction:
            # One snapshot serves this turn of the loop: taking one costs several system calls.
            self._query("BEGIN")
            asyncio.get_running_loop().call_soon(self._end_snapshot)
        rows = self._query(_SELECT, _stored(key))
        return rows[0][0] if rows else None

    def _end_snapshot(self) -> None:
        if self._reader:
            self._reader.rollback()

    def _entries(self, space: str) -> dict[str, bytes]:
        first, past = _stored(f"{space}/"), _stored(f"{space}0")
        rows = self._query(
            f"SELECT CAST(key AS BLOB), value FROM entries WHERE key >= {_KEY} AND key < {_KEY}",
            first,
            past,
        )
        return {key[len(first) :].decode(errors="surrogatepass"): value for key, value in rows}

    def _query(self, statement: str, *values: object) -> list[Any]:
        try:
            return self._reader.execute(statement, values).fetchall() if self._reader else []
        except sqlite3.Error as error:
            self._fail(f"cannot read {FILE}: {error}")
            raise StoreUnavailable from None

    async def _commit(self, writes: _Writes) -> None:
        # A read waits too if a write is under way, since it may have seen that write.
        if writes or self._writer is not None:
            if len(self._waiting) >= MAX_WAITING:
                raise StoreUnavailable
            done = asyncio.get_running_loop().create_future()
            self._next |= writes
            self._waiting.append((writes, done))
            if self._writer is None:
                self._writer = asyncio.create_task(self._write())
            await done

    async def _write(self) -> None:
        while self._waiting:
            if self._last_group >= BUSY_GROUP:
                await self._gather()
            self._last_group = len(self._waiting)
            group, self._waiting = self._waiting, []
            self._saving, self._next = self._next, {}
            try:
                if self._saving:
                    await self._save(self._saving)
            except Exception as error:
                # Later transactions may have read the lost writes, so they fail as well.
                group, self._waiting, self._next = group + self._waiting, [], {}
                self._fail(f"cannot write to {FILE}: {error}")
                for _, done in group:
                    if not done.cancelled():
                        done.set_exception(StoreUnavailable())
                continue
            finally:
                self._end_snapshot()
                self._saving = {}
            for writes, done in group:
                self._announce(writes)
                if not done.cancelled():
                    done.set_result(None)
        self._writer = None

    async def _gather(self) -> None:
        """Under load, let a group grow while writes keep coming: a commit's cost is shared."""
        size = 0
        for _ in range(GATHER_MILLISECONDS):
            if len(self._waiting) == size:
                return
            size = len(self._waiting)
            await asyncio.sleep(0.001)

    async def _save(self, writes: _Writes) -> None:
        puts = [(_stored(key), *entry) for key, entry in writes.items() if entry]
        deletes = [(_stored(key),) for key, entry in writes.items() if not entry]

        def save(db: sqlite3.Connection) -> None:
            # One statement for many rows: each statement has to win the GIL back from the loop.
            # Their sizes are powers of two, so that few statements are compiled and kept.
            start = 0
            while start < len(puts):
                count = min(1 << (len(puts) - start).bit_length() - 1, 256)
                values = [value for row in puts[start : start + count] for value in row]
                marks = ",".join([f"({_KEY},?,?)"] * count)
                db.execute(f"REPLACE INTO entries VALUES {marks}", values)
                start += count
            if deletes:
                db.executemany(f"DELETE FROM entries WHERE key = {_KEY}", deletes)

        await (await self.open()).run(save)
        self.fault = None

    def _fail(self, fault: str) -> None:
        if self.fault is None:
            log.error("%s", fault)
        self.fault = fault

    def _announce(self, writes: _Writes) -> None:
        for key, entry in writes.items():
            space, _, name = key.partition("/")
            for watcher in self._watchers.get(space, ()):
                try:
                    watcher(name, None if entry is None else entry.value)
                except Exception:
                    log.exception('a watcher of "%s" failed', space)


def _stored(key: str) -> bytes:
    return key.encode(errors="surrogatepass")
