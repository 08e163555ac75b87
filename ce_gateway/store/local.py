"""The store of one process: values in memory, over SQLite, written off the loop in groups.

A transaction runs at once, on what the ones before it have left. Its writes are encoded only when
its group is flushed. In WAL mode a reader waits for no writer, and only recent keys stay in memory.
"""

import asyncio
import logging
import re
import sqlite3
from collections import defaultdict, deque
from collections.abc import AsyncGenerator, Awaitable, Callable, Iterator
from contextlib import closing, suppress
from contextvars import Context
from pathlib import Path
from time import monotonic
from typing import Any

import msgspec

from ce_gateway.database import Database, deliver
from ce_gateway.database.group_commit import BUSY_GROUP, MAX_WAITING, Outcome, gather
from ce_gateway.database.sqlite import require_content
from ce_gateway.errors import ConfigError
from ce_gateway.runtime.scope import undo_with_scope
from ce_gateway.store import (
    Change,
    Row,
    Store,
    StoreUnavailable,
    T,
    Transaction,
    Watcher,
    encode,
)
from ce_gateway.store.files import FILE, MIGRATIONS, pages_of, read_only

log = logging.getLogger(__name__)

FORGET_AT_ONCE = 2_000
#: How long a group that nobody waits for may grow, and the pause after a flush has failed.
FLUSH_SECONDS, RETRY_SECONDS = 0.015, 0.5
#: A disk that is slower than this to flush is one that callers must wait for.
SLOW_SECONDS = 1
RECENT_KEYS = 4096

#: A key is bound as bytes, because it may hold a client's text, which need not be UTF-8.
_KEY = "CAST(? AS TEXT)"
_SELECT = f"SELECT value FROM entries WHERE key = {_KEY}"
_RANGE = f"SELECT CAST(key AS BLOB), value FROM entries WHERE key >= {_KEY} AND key < {_KEY}"
#: In memory a value is bytes, bytes with their `keep_until`, a struct, or None if there is none.
_Values = dict[str, Any]


class _Job(Transaction):
    """One change, and what it did. `done` is the caller's future, if a caller waits."""

    __slots__ = (
        "_store",
        "change",
        "deferred",
        "done",
        "outcome",
        "subject",
        "tentative",
        "then",
        "values",
    )
    outcome: Outcome
    #: These two are set if nobody waits.
    then: Callable[[Any], object] | None
    subject: object

    def __init__(self, store: "LocalStore", change: Change[Any]) -> None:
        self._store = store
        self.change = change
        self.values: _Values = {}
        self.tentative: tuple[str, ...] = ()
        self.deferred: list[tuple[Any, Any]] = []
        self.done: asyncio.Future[Any] | None = None

    def get(self, key: str) -> bytes | None:
        values = self.values
        return _encoded(values[key] if key in values else self._store.value(key))

    def load(self, key: str, decode: Callable[[bytes], T]) -> T | None:
        values = self.values
        found: T | None = values[key] if key in values else self._store.value(key)
        if found is None or isinstance(found, msgspec.Struct):
            return found
        decoded = decode(_encoded(found) or b"")
        if key not in values and type(found) is bytes:
            self._store.remember(key, decoded)
        return decoded

    def put(self, key: str, value: bytes, keep_until: int | None = None) -> None:
        self.values[key] = bytes(value) if keep_until is None else (bytes(value), int(keep_until))

    def save(self, key: str, value: msgspec.Struct) -> None:
        self.values[key] = value

    def delete(self, key: str) -> None:
        if self._store.value(key) is None:
            self.values.pop(key, None)
        else:
            self.values[key] = None

    def mark_tentative(self, key: str) -> None:
        self.tentative += (key,)

    def later(self, write: Callable[[Transaction, list[T]], None], item: T) -> None:
        self.deferred.append((write, item))


class LocalStore(Store):
    """The file is made at the first write, so a gateway with nothing to keep leaves none."""

    def __init__(self, data_dir: Callable[[], Path]) -> None:
        self._data_dir = data_dir
        self._database: Database | None = None
        self._reader: sqlite3.Connection | None = None
        self._watchers: defaultdict[str, list[Watcher]] = defaultdict(list)
        self._closed = self._is_onlooker = False
        #: The newest value of recent keys, and of those that wait for a flush or are in one.
        self._recent: _Values = {}
        self._unsaved: _Values = {}
        self._saving: _Values = {}
        self._saving_since = 0.0
        self._saw_unsaved = False
        self._jobs: list[_Job] = []
        #: Keys that a waiting caller has marked, and the last job to do so.
        self._tentative: dict[str, _Job] = {}
        #: After a failed flush, the changes that are yet to be run again. Nothing overtakes them.
        self._to_replay = deque[_Job]()
        self._callers = self._last_callers = 0
        self._wanted = asyncio.Event()
        self._writer: asyncio.Task[None] | None = None
        self._flushing = asyncio.Lock()

    @classmethod
    def read_only(cls, data_dir: Path) -> "LocalStore":
        """For scanning another process's store."""
        store = cls(lambda: data_dir)
        path = data_dir / FILE
        store._is_onlooker = True
        try:
            if path.exists():
                require_content(path)
                store._reader = read_only(path)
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

    @property
    def exists(self) -> bool:
        return self._reader is not None

    def copy_to(self, data_dir: Path) -> None:
        assert self._reader is not None
        with closing(sqlite3.connect(data_dir / FILE)) as copy:
            self._reader.backup(copy)

    def can_apply(self, key: str) -> bool:
        """Whether a change that rests on `key` can be expected on the disk in a moment."""
        is_slow = self._saving_since and monotonic() - self._saving_since > SLOW_SECONDS
        return not (self.fault or is_slow or self._to_replay or key in self._tentative)

    def transact(self, change: Change[T]) -> Awaitable[T]:
        done: asyncio.Future[T] = asyncio.get_running_loop().create_future()
        if self._closed or self._to_replay or len(self._jobs) >= MAX_WAITING:
            done.set_exception(StoreUnavailable())
            return done
        job = _Job(self, change)
        self._saw_unsaved = False
        try:
            job.outcome = change(job), None
        except Exception as error:
            job.outcome, job.values, job.deferred = (None, error), {}, []
        # A read or a refusal waits too if it rests on a write that may yet be lost.
        if job.values or job.deferred or self._saw_unsaved:
            self._wait_with(job, done)
        else:
            deliver(done, job.outcome)
        return done

    def apply(
        self, change: Change[T], then: Callable[[T], object] | None = None, subject: object = None
    ) -> T:
        """Run `change` now, and store it within `FLUSH_SECONDS`. `then` gets its result after that.

        If the flush fails, `change` is run again on what the disk has, until one succeeds.
        """
        if self._to_replay:
            raise StoreUnavailable
        job = _Job(self, change)
        result = change(job)
        job.outcome, job.then, job.subject = (result, None), then, subject
        self._add(job)
        return result

    def value(self, key: str) -> Any:
        """The newest, in whichever form it has in memory."""
        if key in self._unsaved or key in self._saving:
            self._saw_unsaved = True
        return self._recent[key] if key in self._recent else self._read(key)

    def remember(self, key: str, decoded: object) -> None:
        if key in self._recent:
            self._recent[key] = decoded

    async def flush(self) -> list[object]:
        """Try once to store all that has run. Returns the subjects of what is still unstored."""
        if self._jobs or self._saving_since or self._to_replay:
            self._wait_with(job := _Job(self, lambda tx: None), done := asyncio.Future[None]())
            job.outcome = None, None
            with suppress(StoreUnavailable):
                await done
        unstored = (*self._jobs, *self._to_replay) if self.fault else ()
        return [job.subject for job in unstored if job.done is None and job.subject]

    async def scan(self, space: str) -> dict[str, bytes]:
        await self.flush()
        return self._entries(space)

    async def page(
        self, space: str, first: str, past: str, limit: int, backwards: bool = False
    ) -> list[tuple[str, bytes]]:
        await self.flush()
        if self._reader is None:
            return [*self._entries(space).items()]
        statement = f"{_RANGE} ORDER BY key {'DESC' if backwards else 'ASC'} LIMIT ?"
        values = _stored(f"{space}/{first}"), _stored(f"{space}/{past}"), limit

        def read() -> list[Any]:
            with closing(read_only(self._data_dir() / FILE)) as db:
                return db.execute(statement, values).fetchall()

        try:
            return list(_named(space, await asyncio.to_thread(read)))
        except sqlite3.Error:
            raise StoreUnavailable from None

    async def snapshot(self) -> AsyncGenerator[list[Row], None]:
        await self.flush()
        for rows in pages_of(self._data_dir() / FILE):
            yield rows

    async def watch(self, space: str, watcher: Watcher) -> None:
        async with self._flushing:
            self._watchers[space].append(watcher)
            undo_with_scope(lambda: self._watchers[space].remove(watcher))
            for name, value in self._entries(space).items():
                watcher(name, value)

    async def sync(self) -> None:
        """Nobody else writes, and `transact` has already waited for the watchers."""

    async def close(self) -> None:
        await self.flush()
        self._closed = True
        await self.flush()
        if self._writer is not None:
            self._writer.cancel()
        if self._reader:
            self._reader.close()
            self._reader = None
        if self._database:
            await self._database.close()

    async def forget(self) -> None:
        """Delete entries that are past their `keep_until`."""
        lapsed = "FROM entries WHERE keep_until < ? LIMIT ?"
        delete = f"DELETE FROM entries WHERE key IN (SELECT key {lapsed})"
        limits = self.horizon(), FORGET_AT_ONCE
        while self._database and self._query(f"SELECT 1 {lapsed}", limits[0], 1):
            async with self._flushing:
                try:
                    await self._database.run(lambda db: db.execute(delete, limits).close())
                except sqlite3.Error:
                    raise StoreUnavailable from None
                self._end_snapshot()
                self._recent = dict(self._unsaved)

    def _read(self, key: str) -> bytes | None:
        # One snapshot serves many reads, since taking one costs several system calls. During a
        # flush it would keep the log from being emptied.
        reader = self._reader
        if reader and not (reader.in_transaction or self._saving_since or self._is_onlooker):
            self._query("BEGIN")
        rows = self._query(_SELECT, _stored(key))
        found: bytes | None = rows[0][0] if rows else None
        if not self._is_onlooker:
            self._trim_recent()
            self._recent[key] = found
        return found

    def _trim_recent(self) -> None:
        if len(self._recent) > RECENT_KEYS + len(self._saving) + len(self._unsaved):
            self._recent = self._saving | self._unsaved

    def _end_snapshot(self) -> None:
        if self._reader is not None:
            self._reader.rollback()

    def _entries(self, space: str) -> dict[str, bytes]:
        return dict(_named(space, self._query(_RANGE, _stored(f"{space}/"), _stored(f"{space}0"))))

    def _query(self, statement: str, *values: object) -> list[Any]:
        if self._reader is None:
            if self._closed:
                raise StoreUnavailable  # With no reader, it would pass for an empty store.
            return []
        try:
            return self._reader.execute(statement, values).fetchall()
        except sqlite3.Error as error:
            self._fail(f"cannot read {FILE}: {error}")
            raise StoreUnavailable from None

    def _wait_with(self, job: _Job, done: asyncio.Future[Any]) -> None:
        job.done = done
        self._tentative.update(dict.fromkeys(job.tentative, job))
        self._callers += 1
        self._wanted.set()
        self._add(job)

    def _add(self, job: _Job) -> None:
        self._recent.update(job.values)
        self._unsaved.update(job.values)
        self._jobs.append(job)
        if self._writer is None:
            self._writer = asyncio.create_task(self._write(), context=Context())

    async def _write(self) -> None:
        loop = asyncio.get_running_loop()
        try:
            while self._jobs or self._to_replay:
                pause = RETRY_SECONDS if self.fault else FLUSH_SECONDS
                timer = loop.call_later(pause, self._wanted.set)
                await self._wanted.wait()
                timer.cancel()
                if self._last_callers >= BUSY_GROUP:
                    await gather(lambda: self._callers)
                async with self._flushing:
                    await self._flush_group()
        finally:
            self._writer = None

    async def _flush_group(self) -> None:
        self._replay()
        group = self._jobs
        self._jobs = []
        self._last_callers, self._callers = self._callers, 0
        self._wanted.clear()
        try:
            deferred = self._write_deferred(group)
            self._saving, self._unsaved = self._unsaved, {}
            self._saving_since = monotonic()
            self._end_snapshot()
            if self._saving:
                await self._save(self._saving)
        except Exception as error:
            self._fail(f"cannot write to {FILE}: {error}")
            return self._start_over(group + self._jobs)
        saved = self._saving
        self._saving = {}
        self._saving_since = 0.0
        self._trim_recent()
        self._announce([*group, deferred], saved)
        for job in group:
            if job.done is not None:
                for key in job.tentative:
                    if self._tentative.get(key) is job:
                        del self._tentative[key]
                deliver(job.done, job.outcome)
            elif job.then is not None:
                _safely(job.then, job.outcome[0])

    def _write_deferred(self, group: list[_Job]) -> _Job:
        items = defaultdict[Any, list[Any]](list)
        for job in group:
            for write, item in job.deferred:
                items[write].append(item)
        tx = _Job(self, lambda tx: None)
        for write, batch in items.items():
            write(tx, batch)
        self._recent.update(tx.values)
        self._unsaved.update(tx.values)
        return tx

    def _start_over(self, jobs: list[_Job]) -> None:
        """Go back to what the disk has. Callers who wait are refused, and the rest is run again."""
        self._recent = {}
        self._unsaved = {}
        self._saving = {}
        self._saving_since = 0.0
        self._jobs, self._callers, self._tentative = [], 0, {}
        self._wanted.clear()
        for job in jobs:
            if job.done is not None:
                deliver(job.done, (None, StoreUnavailable()))
        self._to_replay.extendleft(job for job in reversed(jobs) if job.done is None)
        self._replay()

    def _replay(self) -> None:
        while self._to_replay:
            old = self._to_replay[0]
            job = _Job(self, old.change)
            try:
                job.outcome, job.then, job.subject = (old.change(job), None), old.then, old.subject
                # One that cannot be encoded must not fail every flush from now on.
                list(map(_encoded, job.values.values()))
                self._add(job)
            except StoreUnavailable:
                return
            except Exception as error:
                log.error("a change is given up (%r): %s", error, old.subject or "a hold")
            self._to_replay.popleft()

    async def _save(self, values: _Values) -> None:
        puts: list[object] = []
        deletes: list[object] = []
        for key, value in values.items():
            name = key.encode("utf-8", "surrogatepass")
            if type(value) is bytes:
                puts += name, value, None
            elif value is None:
                deletes.append(name)
            else:
                puts += (name, *value) if type(value) is tuple else (name, encode(value), None)

        def save(db: sqlite3.Connection) -> None:
            for count, some in _batches(puts, 3):
                rows = ",".join([f"({_KEY},?,?)"] * count)
                db.execute(f"REPLACE INTO entries VALUES {rows}", some)
            for count, some in _batches(deletes, 1):
                db.execute(f"DELETE FROM entries WHERE key IN ({','.join([_KEY] * count)})", some)

        await (await self.open()).run(save)
        self.fault = None

    def _fail(self, fault: str) -> None:
        if self.fault is None:
            log.error("%s", fault)
        self.fault = fault

    def _announce(self, group: list[_Job], saved: _Values) -> None:
        is_watched = re.compile(f"(?:{'|'.join(map(re.escape, self._watchers))})/").match
        for job in group if any(map(is_watched, saved)) else ():
            for key in filter(is_watched, job.values):
                space, _, name = key.partition("/")
                for watcher in self._watchers[space]:
                    _safely(watcher, name, _encoded(job.values[key]))


def _encoded(value: Any) -> bytes | None:
    if value is None or type(value) is bytes:
        return value
    return value[0] if type(value) is tuple else encode(value)


def _safely(function: Callable[..., object], *arguments: object) -> None:
    try:
        function(*arguments)
    except Exception:
        log.exception("a watcher of the store failed")


def _batches(values: list[object], width: int) -> Iterator[tuple[int, list[object]]]:
    """Many rows for each statement, since each has to win the GIL back from the loop.

    Their counts are powers of two, so that few statements are compiled and kept.
    """
    start = 0
    while left := (len(values) - start) // width:
        count = min(1 << left.bit_length() - 1, 256)
        yield count, values[start : start + count * width]
        start += count * width


def _named(space: str, rows: list[Any]) -> Iterator[tuple[str, bytes]]:
    start = len(_stored(space)) + 1
    return ((key[start:].decode(errors="surrogatepass"), value) for key, value in rows)


def _stored(key: str) -> bytes:
    return key.encode(errors="surrogatepass")
