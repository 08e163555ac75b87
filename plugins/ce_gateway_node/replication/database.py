"""The node's own database: the state as of a log position, and the history up to it.

All of it can be rebuilt from the log. So it is written behind, and no answer waits for it but a
read, which saves first.
"""

import asyncio
import sqlite3
from collections.abc import Callable
from functools import partial
from math import ceil
from pathlib import Path
from typing import Any, Self, TypeVar

import msgspec
from msgspec.json import decode, encode
from msgspec.structs import replace

from ce_gateway.database import Database
from ce_gateway.routing import shielded
from ce_gateway_node.ledger.facts import Block, Fact, Transaction
from ce_gateway_node.ledger.records import Attempt
from ce_gateway_node.ledger.state import ChainState, Job, NetworkState

T = TypeVar("T")

FILE = "node.sqlite"
KEPT_SIGNALS = 10_000
MIGRATIONS = [
    [
        """CREATE TABLE tip (
            one INTEGER PRIMARY KEY, node TEXT, position INTEGER, record TEXT, chain BLOB)""",
        "CREATE TABLE state (kind TEXT, key TEXT, value BLOB, PRIMARY KEY (kind, key))",
        """CREATE TABLE blocks (
            position INTEGER PRIMARY KEY, height INTEGER UNIQUE, hash TEXT, prev_hash TEXT,
            timestamp INTEGER, miner TEXT, tx_count INTEGER)""",
        """CREATE TABLE transactions (
            position INTEGER PRIMARY KEY, id TEXT UNIQUE, height INTEGER, origin TEXT, kind TEXT,
            amount TEXT)""",
        """CREATE TABLE legs (
            node TEXT, height INTEGER, position INTEGER, direction TEXT, counterparty TEXT,
            PRIMARY KEY (node, height, position)) WITHOUT ROWID""",
        """CREATE TABLE standings (
            node TEXT, height INTEGER, value BLOB, PRIMARY KEY (node, height)) WITHOUT ROWID""",
        """CREATE TABLE closed_jobs (
            position INTEGER PRIMARY KEY, id TEXT UNIQUE, own INTEGER, value BLOB)""",
        "CREATE INDEX own_jobs ON closed_jobs (position) WHERE own",
        "CREATE TABLE signals (serial INTEGER PRIMARY KEY, position INTEGER UNIQUE, value BLOB)",
        "CREATE TABLE attempts (key TEXT PRIMARY KEY, request TEXT, record TEXT) WITHOUT ROWID",
    ],
    [
        statement
        for table in ("attempts", "closed_jobs")
        for statement in (
            f"ALTER TABLE {table} ADD COLUMN height INTEGER",
            f"UPDATE {table} SET height = (SELECT ifnull(max(height), 0) FROM blocks)",
            f"CREATE INDEX {table}_by_height ON {table} (height)",
        )
    ],
]

_TIP = "REPLACE INTO tip VALUES (1, ?, ?, ?, ?)"
_ROW = "REPLACE INTO state VALUES (?, ?, ?)"
_NO_ROW = "DELETE FROM state WHERE kind = ? AND key = ?"
_BLOCK = "INSERT INTO blocks VALUES (?, ?, ?, ?, ?, ?, ?)"
_TRANSACTION = "INSERT INTO transactions VALUES (?, ?, ?, ?, ?, ?)"
_LEG = "INSERT INTO legs VALUES (?, ?, ?, ?, ?)"
_STANDING = "REPLACE INTO standings VALUES (?, ?, ?)"
_CLOSED_JOB = "REPLACE INTO closed_jobs VALUES (?, ?, ?, ?, ?)"
_SIGNAL = "INSERT INTO signals VALUES (NULL, ?, ?)"
_OLD_SIGNALS = "DELETE FROM signals WHERE serial <= (SELECT max(serial) FROM signals) - ?"
_ATTEMPT = "REPLACE INTO attempts VALUES (?, ?, ?, ?)"
_OLD_ATTEMPTS = "DELETE FROM attempts WHERE height < ?"
_OLD_JOBS = "DELETE FROM closed_jobs WHERE height < ?"
_Writes = dict[str, list[tuple[Any, ...]]]


class NodeDatabase:
    """The node's SQLite file, and the writes that are waiting for it."""

    def __init__(self, sqlite: Database, node: str, lifetimes: dict[str, float]) -> None:
        self._sqlite = sqlite
        self._lifetimes = lifetimes
        self._node = node
        self._writes: _Writes = {}
        self._unsaved: list[_Writes] = []
        self._attempts: dict[str, tuple[str, str]] = {}
        self._saving = asyncio.Lock()
        self.state: NetworkState | None = None
        #: The last record that was read from the log, valid or not.
        self.position, self.record = -1, ""
        self._collected = -1
        self.owner = node

    @classmethod
    async def open(cls, folder: Path, node: str, keep_attempts: float, keep_jobs: float) -> Self:
        """Idempotency keys and closed jobs are kept for so many seconds' worth of blocks."""
        lifetimes = {_OLD_ATTEMPTS: keep_attempts, _OLD_JOBS: keep_jobs}
        opened = cls(await Database.open(folder / FILE, MIGRATIONS), node, lifetimes)
        await opened._sqlite.run(opened._load)
        return opened

    def add(self, fact: Fact) -> None:
        if isinstance(fact, Transaction):
            at, height = fact.position, fact.height
            self._write(_TRANSACTION, at, fact.id, height, fact.origin, fact.kind, str(fact.amount))
            for node, direction, counterparty in fact.legs:
                self._write(_LEG, node, height, at, direction, counterparty)
        elif isinstance(fact, Block):
            self._write(_BLOCK, *msgspec.structs.astuple(fact))
        else:
            self._write(_STANDING, fact.node, fact.standing.last_height, encode(fact.standing))

    def add_signal(self, position: int, rendered: bytes) -> None:
        self._write(_SIGNAL, position, rendered)
        self._writes[_OLD_SIGNALS] = [(KEPT_SIGNALS,)]

    def add_attempt(self, attempt: Attempt, record: str) -> None:
        self._attempts[attempt.key] = attempt.request, record
        assert self.state is not None
        self._write(_ATTEMPT, attempt.key, attempt.request, record, self.state.chain.height)

    async def attempt(self, key: str) -> tuple[str, str] | None:
        """The request's digest and the record, if this node has used the key."""
        query = "SELECT request, record FROM attempts WHERE key = ?"
        found: tuple[str, str] | None = self._attempts.get(key) or await self._sqlite.run(
            lambda db: db.execute(query, (key,)).fetchone()
        )
        return found

    async def read(self, query: Callable[[sqlite3.Connection], T]) -> T:
        """Run a query that sees every record applied so far."""
        await self.save()
        return await self._sqlite.run(query)

    async def save(self) -> None:
        # Shielded, or a reader that leaves would not learn that its batch was written.
        if self._unsaved or self.position != self._collected:
            await shielded(self._save())

    async def close(self) -> None:
        try:
            await self.save()
        finally:
            await self._sqlite.close()

    async def _save(self) -> None:
        async with self._saving:
            self._collect()
            while self._unsaved:
                await self._sqlite.run(partial(_execute, self._unsaved[0]))
                for key, *_ in self._unsaved.pop(0).get(_ATTEMPT, ()):
                    self._attempts.pop(key, None)

    def _collect(self) -> None:
        if self.position == self._collected:
            return
        self._collected = self.position
        if self.state is None:
            return
        chain = self.state.chain
        for kind, table in self.state.tables():
            for key, value in table.changed.items():
                if key in table:
                    self._write(_ROW, kind, key, encode(value))
                    continue
                self._write(_NO_ROW, kind, key)
                if table is self.state.jobs:
                    own = self._node in (value.payer, value.host)
                    self._write(
                        _CLOSED_JOB, value.position, key, own, encode(_brief(value)), chain.height
                    )
            table.changed.clear()
        # By height, which a clock that jumps cannot hurry.
        for forget, seconds in self._lifetimes.items():
            self._write(forget, chain.height - ceil(seconds * 1000 / chain.block_ms))
        self._write(_TIP, self._node, self.position, self.record, encode(chain))
        self._unsaved.append(self._writes)
        self._writes = {}

    def _write(self, statement: str, *row: object) -> None:
        self._writes.setdefault(statement, []).append(row)

    def _load(self, db: sqlite3.Connection) -> None:
        tip = db.execute("SELECT node, position, record, chain FROM tip").fetchone()
        if tip is None:
            return
        self.owner, self.position, self.record, chain = tip
        self._collected = self.position
        self.state = NetworkState(decode(chain, type=ChainState))
        for kind, table in self.state.tables():
            read = msgspec.json.Decoder(table.row).decode
            rows = db.execute("SELECT key, value FROM state WHERE kind = ?", (kind,))
            table.update((key, read(value)) for key, value in rows)


def _brief(job: Job) -> Job:
    """Without what may be large: closed jobs are listed by the thousand, and never run again."""
    return replace(job, workload=replace(job.workload, cmd=None, env=None), grant=None)


def _execute(writes: _Writes, db: sqlite3.Connection) -> None:
    for statement, rows in writes.items():
        db.executemany(statement, rows)
