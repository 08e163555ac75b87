"""SQLite off the event loop: WAL, fully synced, group commit, numbered migrations."""

import asyncio
import os
import sqlite3
import tempfile
import time
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path
from typing import Any, TypeVar

from ce_gateway.database.group_commit import Groups, Outcome
from ce_gateway.errors import ConfigError
from ce_gateway.settings.files import sync_folder

T = TypeVar("T")
LOCK_TIMEOUT = 5
_Work = Callable[[sqlite3.Connection], Any]


class Database:
    def __init__(self, connection: sqlite3.Connection, thread: ThreadPoolExecutor) -> None:
        self._connection = connection
        self._thread = thread
        self._groups = Groups[_Work](
            lambda jobs: asyncio.wrap_future(thread.submit(self._commit, jobs)),
            overflow=lambda: sqlite3.OperationalError("too many writes are waiting for the disk"),
        )

    @classmethod
    async def open(cls, path: Path, migrations: Sequence[Sequence[str]]) -> "Database":
        """Open or create an owner-only file. `migrations[n]` takes format n to n + 1."""
        thread = ThreadPoolExecutor(1, thread_name_prefix=path.stem)
        try:
            connection = await asyncio.wrap_future(thread.submit(_connect, path, migrations))
        except (OSError, sqlite3.Error) as error:
            raise ConfigError(f"cannot open {path}: {error}") from error
        return cls(connection, thread)

    async def run(self, work: Callable[[sqlite3.Connection], T]) -> T:
        """Run `work` atomically in the database's thread, and return once it is on disk.

        Cancelling the caller does not stop it. A disk fault raises `sqlite3.Error`.
        """
        result: T = await self._groups.join(work)
        return result

    async def close(self) -> None:
        await self._groups.idle()
        await asyncio.wrap_future(self._thread.submit(self._connection.close))
        self._thread.shutdown()

    def _commit(self, jobs: list[_Work]) -> list[Outcome]:
        db = self._connection
        outcomes: list[Outcome] = []
        with db:
            db.execute("BEGIN IMMEDIATE")
            for work in jobs:
                db.execute("SAVEPOINT job")
                try:
                    outcomes.append((work(db), None))
                except Exception as error:
                    if not db.in_transaction:
                        raise  # A full disk has rolled the whole group back.
                    db.execute("ROLLBACK TO job")
                    outcomes.append((None, error))
                db.execute("RELEASE job")
        return outcomes


def _connect(path: Path, migrations: Sequence[Sequence[str]]) -> sqlite3.Connection:
    if not path.exists():
        _create(path, migrations)
    require_content(path)
    return _migrated(path, migrations)


def require_content(path: Path) -> None:
    """SQLite takes an empty file for a new database, which would forget what has been spent."""
    if not path.stat().st_size:
        raise ConfigError(
            f"{path} is empty, so what it held is lost; restore it from a backup, "
            "or delete it to begin afresh"
        )


def _create(path: Path, migrations: Sequence[Sequence[str]]) -> None:
    """Whole or absent after a crash. Of two processes that make it, one wins."""
    with tempfile.TemporaryDirectory(dir=path.parent) as scratch:
        (draft := Path(scratch) / path.name).touch(mode=0o600)
        _migrated(draft, migrations).close()
        with suppress(FileExistsError):
            os.link(draft, path)
    sync_folder(path.parent)


def _migrated(path: Path, migrations: Sequence[Sequence[str]]) -> sqlite3.Connection:
    db = sqlite3.connect(path, isolation_level=None, timeout=LOCK_TIMEOUT)
    try:
        _use_wal(db)
        db.execute("PRAGMA synchronous = FULL")
        # On macOS a plain fsync leaves the data in the drive's cache. Elsewhere this does nothing.
        db.execute("PRAGMA fullfsync = ON")
        with db:
            db.execute("BEGIN IMMEDIATE")
            (version,) = db.execute("PRAGMA user_version").fetchone()
            if version > len(migrations):
                raise ConfigError(
                    f"{path} has format {version}, and this release reads up to "
                    f"{len(migrations)}; upgrade ce-gateway"
                )
            for number, statements in enumerate(migrations[version:], version + 1):
                for statement in statements:
                    db.execute(statement)
                db.execute(f"PRAGMA user_version = {number}")
    except BaseException:
        db.close()
        raise
    return db


def _use_wal(db: sqlite3.Connection) -> None:
    """SQLite does not wait for this lock, which another process that makes the file may hold."""
    deadline = time.monotonic() + LOCK_TIMEOUT
    while True:
        try:
            db.execute("PRAGMA journal_mode = WAL")
            return
        except sqlite3.OperationalError as error:
            if error.sqlite_errorcode != sqlite3.SQLITE_BUSY or time.monotonic() > deadline:
                raise
        time.sleep(0.01)
