"""Events that Kafka has not yet acknowledged, on disk and in order."""

import fcntl
import logging
import sqlite3
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AsyncExitStack, ExitStack, closing, contextmanager, suppress
from functools import partial
from itertools import compress
from pathlib import Path
from typing import Any, NamedTuple, Self, TypeVar

from ce_gateway import ConfigError, Refusal, hookimpl
from ce_gateway.database import Database, Groups, Outcome
from ce_gateway.gateway import Gateway
from ce_gateway.routing import encode_json
from ce_gateway_kafka.metrics import OutboxMetrics
from ce_gateway_kafka.relay import Event
from ce_gateway_kafka.settings import KafkaSettings

log = logging.getLogger(__name__)
T = TypeVar("T")

FILE = "events.sqlite"
BATCH_EVENTS = 100
BATCH_BYTES = 1 << 20
MAX_EVENT_BYTES = BATCH_BYTES - 1024
MIGRATIONS = [
    [
        "CREATE TABLE events (position INTEGER PRIMARY KEY AUTOINCREMENT,"
        " id TEXT NOT NULL, stored_at REAL NOT NULL, payload BLOB NOT NULL)",
        # One row: whose events these are, where they go, and how much is waiting.
        "CREATE TABLE outbox (signer TEXT, broker TEXT, topic TEXT,"
        " events INTEGER NOT NULL, bytes INTEGER NOT NULL, checked_at REAL)",
        "INSERT INTO outbox (events, bytes) VALUES (0, 0)",
        "CREATE TRIGGER stored AFTER INSERT ON events BEGIN"
        " UPDATE outbox SET events = events + 1, bytes = bytes + length(new.payload); END",
        "CREATE TRIGGER removed AFTER DELETE ON events BEGIN"
        " UPDATE outbox SET events = events - 1, bytes = bytes - length(old.payload); END",
    ]
]
_DEPTH = "SELECT events, bytes, (SELECT stored_at FROM events ORDER BY position) FROM outbox"
#: An event's id, its time and its JSON.
_Row = tuple[str, float, bytes]


class Depth(NamedTuple):
    """How much is waiting, and since when."""

    events: int = 0
    size: int = 0
    oldest: float | None = None


class Outbox:
    """The `Backlog` of a signer's payments, in a SQLite file."""

    def __init__(
        self, database: Database, path: Path, settings: KafkaSettings, metrics: OutboxMetrics
    ) -> None:
        self._metrics = metrics
        self._database = database
        self._path = path
        self._quota = settings.outbox_max_bytes
        self._destination = (str(settings.connection.address), settings.topic)
        self._arrivals = Groups[_Row](self._store, overflow=_unwritable)
        self._depth = Depth()
        self._refused_size = 0
        self._disk_fault: str | None = None

    @classmethod
    async def open(cls, gateway: Gateway, settings: KafkaSettings, metrics: OutboxMetrics) -> Self:
        path = settings.outbox_file or gateway.data_dir / FILE
        held = AsyncExitStack()
        gateway.on_close(held.aclose)
        held.enter_context(_exclusive(path))
        database = await Database.open(path, MIGRATIONS)
        held.push_async_callback(database.close)
        outbox = cls(database, path, settings, metrics)
        held.push_async_callback(outbox._arrivals.idle)
        gateway.readiness("outbox", outbox.fault)
        gateway.metrics.on_scrape(outbox._report)
        gateway.every(1, outbox._retry_disk)
        return outbox

    @hookimpl(optionalhook=True)
    async def signer_started(self, address: str) -> None:
        wanted = (address, *self._destination)

        def claim(db: sqlite3.Connection) -> None:
            *found, waiting = db.execute(
                "SELECT signer, broker, topic, events FROM outbox"
            ).fetchone()
            if waiting and tuple(found) != wanted:
                raise ConfigError(
                    f"kafka: {self._path} holds {waiting} unsent events of signer {found[0]} for "
                    f'broker {found[1]}, topic "{found[2]}"; run with those until they are sent, '
                    "or choose another outbox_file"
                )
            db.execute("UPDATE outbox SET signer = ?, broker = ?, topic = ?", wanted)

        try:
            await self._run(claim)
        except sqlite3.Error as error:
            raise ConfigError(f"kafka: cannot write {self._path}: {error}") from None

    # Last, so that Kafka hears of no payment that another recorder refused.
    @hookimpl(optionalhook=True, trylast=True)
    async def record_payment(self, event: Mapping[str, Any]) -> None:
        payload = encode_json(event)
        try:
            if len(payload) > min(self._quota, MAX_EVENT_BYTES):
                raise Refusal(413, "the accounting event is too large", reason="event_too_large")
            await self._arrivals.join((event["id"], time.time(), payload))
        except Refusal:
            self._metrics.enqueue_errors.value += 1
            raise

    async def oldest(self) -> list[Event]:
        """The next batch to send."""
        return await self._run(_first_batch)

    async def remove(self, batch: Sequence[Event]) -> None:
        delete = "DELETE FROM events WHERE position <= ?"
        await self._run(lambda db: db.execute(delete, [batch[-1].position]).rowcount)

    def fault(self) -> str | None:
        if self._depth.size + max(self._refused_size, 1) > self._quota:
            return "it is full; restore Kafka, or raise kafka.outbox_max_bytes"
        return self._disk_fault

    async def _retry_disk(self) -> None:
        """A signer that is not ready gets no requests, so nothing else would try."""
        if self._disk_fault:
            with suppress(sqlite3.Error):
                update = "UPDATE outbox SET checked_at = ?"
                await self._run(lambda db: db.execute(update, [time.time()]).rowcount)

    async def _store(self, rows: list[_Row]) -> list[Outcome]:
        try:
            stored = await self._run(partial(_insert, rows, self._quota))
        except sqlite3.Error:
            return [(None, _unwritable()) for _ in rows]
        self._refused_size = 0 if stored[-1] else len(rows[-1][2])
        return [(None, None if fitted else _full()) for fitted in stored]

    async def _run(self, work: Callable[[sqlite3.Connection], T]) -> T:
        def measured(db: sqlite3.Connection) -> tuple[T, Depth, bool]:
            before = db.total_changes
            return work(db), Depth(*db.execute(_DEPTH).fetchone()), db.total_changes > before

        try:
            result, self._depth, wrote = await self._database.run(measured)
        except sqlite3.Error as error:
            self._failed(error)
            raise
        if wrote:
            self._disk_fault = None
        return result

    def _failed(self, error: sqlite3.Error) -> None:
        self._metrics.storage_errors.value += 1
        if self._disk_fault is None:
            log.error("cannot write %s: %s; payments are refused", self._path, error)
        self._disk_fault = f"it cannot be written: {error}"

    def _report(self) -> None:
        gauges, oldest = self._metrics, self._depth.oldest
        gauges.pending_events.value = self._depth.events
        gauges.pending_bytes.value = self._depth.size
        gauges.max_bytes.value = self._quota
        gauges.oldest_age.value = 0 if oldest is None else max(0, time.time() - oldest)
        gauges.healthy.value = int(self.fault() is None)


@contextmanager
def _exclusive(path: Path) -> Iterator[None]:
    with ExitStack() as stack:
        try:
            path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
            lock = stack.enter_context(path.with_name(f"{path.name}.lock").open("a"))
            fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise ConfigError(
                f"kafka.outbox_file: another signer is using {path}; give this one its own"
            ) from None
        except OSError as error:
            raise ConfigError(f"kafka.outbox_file: cannot use {path}: {error.strerror}") from None
        yield


def _unwritable() -> Refusal:
    return Refusal(503, "the outbox cannot be written", reason="outbox_failed")


def _full() -> Refusal:
    return Refusal(503, "the outbox is full", reason="outbox_full")


def _insert(rows: list[_Row], quota: int, db: sqlite3.Connection) -> list[bool]:
    """Says of each row whether it fitted."""
    (used,) = db.execute("SELECT bytes FROM outbox").fetchone()
    fitted = []
    for _, _, payload in rows:
        fitted.append(used + len(payload) <= quota)
        used += len(payload) * fitted[-1]
    insert = "INSERT INTO events (id, stored_at, payload) VALUES (?, ?, ?)"
    db.executemany(insert, compress(rows, fitted))
    return fitted


def _first_batch(db: sqlite3.Connection) -> list[Event]:
    batch: list[Event] = []
    room = BATCH_BYTES
    select = "SELECT position, id, payload FROM events ORDER BY position LIMIT ?"
    with closing(db.execute(select, [BATCH_EVENTS])) as rows:
        for event in map(Event._make, rows):
            room -= len(event.payload)
            if room < 0:
                break
            batch.append(event)
    return batch
