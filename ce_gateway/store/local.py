"""The store of one process: SQLite, written off the event loop in group commits.

A group's transactions run back to back on the loop, reading by primary key from one snapshot. In
WAL mode a reader waits for no writer, and an hour of replay guards costs no memory.
"""

import asyncio
import logging
import sqlite3
import time
from collections import defaultdict
from collections.abc import Awaitable, Callable, Iterator
from contextlib import closing
from pathlib import Path
from typing import Any

from ce_gateway.database import Database
from ce_gateway.database.group_commit import Groups, Outcome
from ce_gateway.database.sqlite import require_content
from ce_gateway.errors import ConfigError
from ce_gateway.runtime.scope import undo_with_scope
from ce_gateway.store import Entry, Store, StoreUnavailable, T, Transaction, Watcher

log = logging.getLogger(__name__)

FILE = "state.sqlite"
MIGRATIONS = [
    [
        "CREATE TABLE entries (key TEXT PRIMARY KEY, value BLOB NOT NULL, keep_until INT) "
        "WITHOUT ROWID",
        "CREATE INDEX lapsing ON entries (keep_until) WHERE keep_until IS NOT NULL",
    ],
    # Format 2 adds balances and holds, which an older release would ignore, and so must refuse.
    [],
]
FORGET_AT_ONCE = 2_000

#: A key is bound as bytes, because it may hold a client's text, which need not be UTF-8.
_KEY = "CAST(? AS TEXT)"
_SELECT = f"SELECT value FROM entries WHERE key = {_KEY}"
_RANGE = f"SELECT CAST(key AS BLOB), value FROM entries WHERE key >= {_KEY} AND key < {_KEY}"
_Writes = dict[str, Entry | None]
_Change = Callable[[Transaction], Any]


class LocalStore(Store):
    """The file is made at the first write, so a gateway with nothing to keep leaves none."""

    def __init__(self, data_dir: Callable[[], Path]) -> None:
        self._data_dir = data_dir
        self._database: Database | None = None
        self._reader: sqlite3.Connection | None = None
        self._watchers: defaultdict[str, list[Watcher]] = defaultdict(list)
        self._closed = False
        self._groups = Groups[_Change](self._commit, overflow=StoreUnavailable)

    @classmethod
    def read_only(cls, data_dir: Path) -> "LocalStore":
        """For scanning another process's store."""
        store, path = cls(lambda: data_dir), data_dir / FILE
        try:
            if path.exists():
                require_content(path)
                store._reader = _read_only(path)
        except sqlite3.Error as error:
            raise ConfigError(f"cannot read {path}: {error}") from error
        return store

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

    def transact(self, change: Callable[[Transaction], T]) -> Awaitable[T]:
        return self._groups.join(change)

    async def scan(self, space: str) -> dict[str, bytes]:
        await self.transact(lambda tx: None)
        return self._entries(space)

    async def page(
        self, space: str, first: str, past: str, limit: int, backwards: bool = False
    ) -> list[tuple[str, bytes]]:
        await self.transact(lambda tx: None)
        if self._reader is None:
            return []
        statement = f"{_RANGE} ORDER BY key {'DESC' if backwards else 'ASC'} LIMIT ?"
        values = _stored(f"{space}/{first}"), _stored(f"{space}/{past}"), limit

        def read() -> list[Any]:
            with closing(_read_only(self._data_dir() / FILE)) as db:
                return db.execute(statement, values).fetchall()

        try:
            return list(_named(space, await asyncio.to_thread(read)))
        except sqlite3.Error:
            raise StoreUnavailable from None

    async def watch(self, space: str, watcher: Watcher) -> None:
        await self._groups.idle()
        self._watchers[space].append(watcher)
        undo_with_scope(lambda: self._watchers[space].remove(watcher))
        for name, value in self._entries(space).items():
            watcher(name, value)

    async def sync(self) -> None:
        """Nobody else writes, and `transact` has already waited for the watchers."""

    async def close(self) -> None:
        await self._groups.idle()
        self._closed = True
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

    def _entries(self, space: str) -> dict[str, bytes]:
        return dict(_named(space, self._query(_RANGE, _stored(f"{space}/"), _stored(f"{space}0"))))

    def _query(self, statement: str, *values: object) -> list[Any]:
        try:
            return self._reader.execute(statement, values).fetchall() if self._reader else []
        except sqlite3.Error as error:
            self._fail(f"cannot read {FILE}: {error}")
            raise StoreUnavailable from None

    async def _commit(self, changes: list[_Change]) -> list[Outcome]:
        if self._closed:
            raise StoreUnavailable  # With no reader, it would pass for an empty store.
        try:
            outcomes, writes = self._run(changes)
            if writes:
                await self._save(dict(writes))
        except Exception as error:
            # Reads and refusals fail as well, since they may rest on the lost writes.
            self._fail(f"cannot write to {FILE}: {error}")
            return [(None, StoreUnavailable()) for _ in changes]
        for key, entry in writes:
            self._announce(key, entry)
        return outcomes

    def _run(self, changes: list[_Change]) -> tuple[list[Outcome], list[tuple[str, Entry | None]]]:
        outcomes: list[Outcome] = []
        writes: list[tuple[str, Entry | None]] = []
        latest: dict[str, bytes | None] = {}

        def read(key: str) -> bytes | None:
            if key not in latest:
                rows = self._query(_SELECT, _stored(key))
                latest[key] = rows[0][0] if rows else None
            return latest[key]

        # One snapshot serves them all: taking one costs several system calls.
        self._query("BEGIN")
        try:
            for change in changes:
                tx = Transaction(read)
                try:
                    outcomes.append((change(tx), None))
                except Exception as error:
                    outcomes.append((None, error))
                    continue
                for key, entry in tx.writes.items():
                    if entry or read(key) is not None:
                        latest[key] = entry.value if entry else None
                        writes.append((key, entry))
        finally:
            if self._reader:
                self._reader.rollback()
        return outcomes, writes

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

    def _announce(self, key: str, entry: Entry | None) -> None:
        space, _, name = key.partition("/")
        for watcher in self._watchers.get(space, ()):
            try:
                watcher(name, None if entry is None else entry.value)
            except Exception:
                log.exception('a watcher of "%s" failed', space)


def _read_only(path: Path) -> sqlite3.Connection:
    return sqlite3.connect(f"{path.absolute().as_uri()}?mode=ro", uri=True, isolation_level=None)


def _named(space: str, rows: list[Any]) -> Iterator[tuple[str, bytes]]:
    start = len(_stored(space)) + 1
    return ((key[start:].decode(errors="surrogatepass"), value) for key, value in rows)


def _stored(key: str) -> bytes:
    return key.encode(errors="surrogatepass")
