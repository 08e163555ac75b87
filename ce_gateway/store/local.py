"""The store of one process: all in memory, written through to SQLite in group commits."""

import asyncio
import logging
import sqlite3
import time
from collections import defaultdict
from collections.abc import Callable
from pathlib import Path

from ce_gateway.database import Database
from ce_gateway.errors import ConfigError, Refusal
from ce_gateway.store import Entry, Store, StoreUnavailable, T, Transaction, Watcher

log = logging.getLogger(__name__)

FILE = "state.sqlite"
MIGRATIONS = [
    [
        "CREATE TABLE entries (key TEXT PRIMARY KEY, value BLOB NOT NULL, keep_until INT) "
        "WITHOUT ROWID"
    ]
]
MAX_ENTRIES = 4_000_000
MAX_WAITING = 50_000
FORGET_AT_ONCE = 5_000

_Writes = dict[str, Entry | None]


class LocalStore(Store):
    """The file is made at the first write, so a gateway with nothing to keep leaves none."""

    def __init__(self, data_dir: Callable[[], Path]) -> None:
        self._data_dir = data_dir
        self._database: Database | None = None
        self._spaces: defaultdict[str, dict[str, Entry]] = defaultdict(dict)
        self._size = 0
        self._due: defaultdict[int, list[str]] = defaultdict(list)
        self._watchers: defaultdict[str, list[Watcher]] = defaultdict(list)
        # Applied in memory but not yet on disk: the writes, what they replaced, and who waits.
        self._waiting: list[tuple[_Writes, _Writes, asyncio.Future[None]]] = []
        self._writer: asyncio.Task[None] | None = None

    async def open(self) -> Database:
        if self._database is None:
            self._database = await Database.open(self._data_dir() / FILE, MIGRATIONS)
            try:
                rows = await self._database.run(
                    lambda db: db.execute("SELECT * FROM entries").fetchall()
                )
            except sqlite3.Error as error:
                raise ConfigError(f"cannot read {self._data_dir() / FILE}: {error}") from error
            self._apply({key: Entry(value, keep_until) for key, value, keep_until in rows})
        return self._database

    async def transact(self, change: Callable[[Transaction], T]) -> T:
        tx = Transaction(self._read)
        result = change(tx)
        # A read waits too if a write is under way, since it may have seen that write.
        if tx.writes or self._writer is not None:
            if len(self._waiting) >= MAX_WAITING:
                raise StoreUnavailable
            if self._size >= MAX_ENTRIES and any(
                entry and self._read(key) is None for key, entry in tx.writes.items()
            ):
                raise Refusal(503, "the gateway's store is full; try again", reason="store_full")
            done = asyncio.get_running_loop().create_future()
            self._waiting.append((tx.writes, self._apply(tx.writes), done))
            if self._writer is None:
                self._writer = asyncio.create_task(self._write())
            await done
        return result

    async def scan(self, space: str) -> dict[str, bytes]:
        entries = self._spaces[space]
        return await self.transact(lambda _: {name: entry.value for name, entry in entries.items()})

    async def watch(self, space: str, watcher: Watcher) -> None:
        while self._writer is not None:
            await asyncio.shield(self._writer)
        self._watchers[space].append(watcher)
        for name, entry in list(self._spaces[space].items()):
            watcher(name, entry.value)

    async def sync(self) -> None:
        """Nobody else writes, and `transact` has already waited for the watchers."""

    async def close(self) -> None:
        if self._writer:
            await self._writer
        if self._database:
            await self._database.close()

    async def forget(self, now: float | None = None) -> None:
        """Delete entries that are past their `keep_until`."""
        now = time.time() if now is None else now
        for minute in [minute for minute in self._due if (minute + 1) * 60 <= now]:
            keys = self._due[minute]
            while keys:
                some = keys[:FORGET_AT_ONCE]

                def delete(tx: Transaction, some: list[str] = some) -> None:
                    for key in some:
                        space, _, name = key.partition("/")
                        entry = self._spaces[space].get(name)
                        if entry and entry.keep_until is not None and entry.keep_until <= now:
                            tx.delete(key)

                await self.transact(delete)
                del keys[: len(some)]
            self._due.pop(minute, None)

    def _read(self, key: str) -> bytes | None:
        space, _, name = key.partition("/")
        entry = self._spaces[space].get(name)
        return None if entry is None else entry.value

    def _apply(self, writes: _Writes) -> _Writes:
        """Change memory, and return the writes that undo it."""
        undo: _Writes = {}
        for key, entry in writes.items():
            space, _, name = key.partition("/")
            entries = self._spaces[space]
            old = undo[key] = entries.pop(name, None)
            self._size += (entry is not None) - (old is not None)
            if entry is not None:
                entries[name] = entry
                if entry.keep_until is not None and (not old or old.keep_until != entry.keep_until):
                    self._due[entry.keep_until // 60].append(key)
        return undo

    async def _write(self) -> None:
        while self._waiting:
            group, self._waiting = self._waiting, []
            latest: _Writes = {}
            for writes, _, _ in group:
                latest |= writes
            try:
                if latest:
                    await self._save(latest)
            except Exception as error:
                # Later transactions may have read the lost writes, so they fail as well.
                group, self._waiting = group + self._waiting, []
                if self.fault is None:
                    log.error("cannot write to %s: %s", FILE, error)
                self.fault = f"cannot write to {FILE}: {error}"
                for _, undo, done in reversed(group):
                    self._apply(undo)
                    if not done.cancelled():
                        done.set_exception(StoreUnavailable())
                continue
            for writes, undo, done in group:
                self._announce(writes, undo)
                if not done.cancelled():
                    done.set_result(None)
        self._writer = None

    async def _save(self, writes: _Writes) -> None:
        puts = [(key, *entry) for key, entry in writes.items() if entry]
        deletes = [(key,) for key, entry in writes.items() if not entry]

        def save(db: sqlite3.Connection) -> None:
            # One statement for many rows: each statement has to win the GIL back from the loop.
            for start in range(0, len(puts), 300):
                rows = puts[start : start + 300]
                marks = ",".join(["(?,?,?)"] * len(rows))
                db.execute(f"REPLACE INTO entries VALUES {marks}", [v for row in rows for v in row])
            if deletes:
                db.executemany("DELETE FROM entries WHERE key = ?", deletes)

        await (await self.open()).run(save)
        self.fault = None

    def _announce(self, writes: _Writes, undo: _Writes) -> None:
        for key, entry in writes.items():
            space, _, name = key.partition("/")
            old = undo[key]
            if entry is None and (old is None or (old.keep_until or 1e18) <= time.time()):
                continue
            for watcher in self._watchers.get(space, ()):
                try:
                    watcher(name, None if entry is None else entry.value)
                except Exception:
                    log.exception('a watcher of "%s" failed', space)
