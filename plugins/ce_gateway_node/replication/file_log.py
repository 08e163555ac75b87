"""The shared log as a SQLite file, for the nodes of one machine."""

import asyncio
import sqlite3
import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Self, TypeVar

from ce_gateway.database import Database
from ce_gateway_node.replication.shared_log import BATCH, Appended, LogUnavailable

T = TypeVar("T")

POLL_SECONDS = 0.025
MIGRATIONS = [
    ["CREATE TABLE records (position INTEGER PRIMARY KEY, time_ms INTEGER NOT NULL, data BLOB)"]
]


class FileLog:
    """The `SharedLog` in a file."""

    def __init__(self, database: Database) -> None:
        self._database = database
        self._grown = asyncio.Event()

    @classmethod
    async def open(cls, path: Path) -> Self:
        return cls(await Database.open(path, MIGRATIONS))

    async def append(self, records: Sequence[bytes]) -> None:
        def insert(db: sqlite3.Connection) -> None:
            now = time.time_ns() // 1_000_000
            db.executemany("INSERT INTO records VALUES (NULL, ?, ?)", [(now, r) for r in records])

        await self._run(insert)
        self._grown.set()

    async def read(self, position: int) -> list[Appended]:
        query = """SELECT position, time_ms, CAST(ifnull(data, '') AS BLOB) FROM records
            WHERE position >= ? ORDER BY position LIMIT ?"""
        self._grown.clear()
        rows = await self._run(lambda db: db.execute(query, (position, BATCH)).fetchall())
        if not rows:
            # Nothing tells us of another process's appends.
            with suppress(TimeoutError):
                async with asyncio.timeout(POLL_SECONDS):
                    await self._grown.wait()
        return [Appended(*row) for row in rows]

    async def last(self) -> int:
        query = "SELECT ifnull(max(position), -1) FROM records"
        return int(await self._run(lambda db: db.execute(query).fetchone()[0]))

    async def close(self) -> None:
        await self._database.close()

    async def _run(self, work: Callable[[sqlite3.Connection], T]) -> T:
        try:
            return await self._database.run(work)
        except sqlite3.Error as error:
            raise LogUnavailable(f"the log cannot be used: {error}") from None
