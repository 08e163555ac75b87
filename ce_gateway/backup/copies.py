"""Working copies of a store, as files, so that one of any size takes little memory."""

import os
import sqlite3
from collections.abc import Callable, Iterable, Iterator
from contextlib import closing, contextmanager, suppress
from pathlib import Path

from ce_gateway import migrations
from ce_gateway.settings.files import sync_folder
from ce_gateway.store import Row
from ce_gateway.store.files import FILE, MIGRATIONS
from ce_gateway.store.local import LocalStore

CACHE_KIB = 32 << 10
_LOG, _INDEX = f"{FILE}-wal", f"{FILE}-shm"


@contextmanager
def filling(folder: Path) -> Iterator[Callable[[Iterable[Row]], object]]:
    """Make a store in a new folder. What was added stays if the caller then fails."""
    folder.mkdir(mode=0o700)
    (folder / FILE).touch(mode=0o600)
    with closing(sqlite3.connect(folder / FILE)) as db:
        db.execute(f"PRAGMA cache_size = -{CACHE_KIB}")
        db.execute("PRAGMA fullfsync = ON")
        for statement in MIGRATIONS[0]:
            db.execute(statement)
        db.execute("PRAGMA user_version = 1")
        try:
            yield lambda rows: db.executemany(
                "REPLACE INTO entries VALUES (CAST(? AS TEXT), ?, ?)", rows
            )
        finally:
            db.commit()


async def opened(folder: Path) -> LocalStore:
    """In the current format."""
    store = LocalStore(lambda: folder)
    try:
        await store.open()
        await migrations.run(store)
    except BaseException:
        await store.close()
        raise
    return store


def make_whole(folder: Path) -> None:
    """Empty a closed store's log into its file. Closing tries to, and keeps quiet if it cannot."""
    with closing(sqlite3.connect(folder / FILE)) as db:
        db.execute("PRAGMA fullfsync = ON")
        is_busy, *_ = db.execute("PRAGMA wal_checkpoint(TRUNCATE)").fetchone()
    if is_busy:
        raise sqlite3.OperationalError(f"another program is reading {folder / FILE}")


def set_aside(data_dir: Path, into: Path) -> None:
    """Give the store's files a second name. The first stays, so that no crash leaves none."""
    into.mkdir(mode=0o700, exist_ok=True)
    with suppress(sqlite3.Error):
        make_whole(data_dir)
    for name in (FILE, _LOG):
        with suppress(FileNotFoundError):
            os.link(data_dir / name, into / name)
    sync_folder(into)
    sync_folder(data_dir)


def put_in_place(folder: Path | None, data_dir: Path) -> None:
    """Make the closed store in `folder` that of `data_dir`, or with None leave that with none."""
    for name in (_LOG, _INDEX):
        (data_dir / name).unlink(missing_ok=True)
    if folder is None:
        (data_dir / FILE).unlink()
    else:
        sync_folder(data_dir)  # The old log must never meet the new file.
        os.replace(folder / FILE, data_dir / FILE)
    sync_folder(data_dir)
