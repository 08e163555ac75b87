"""A local store's file as a whole: read from outside, made in bulk, or left behind."""

import logging
import os
import sqlite3
from collections.abc import Iterator
from contextlib import closing, contextmanager, suppress
from pathlib import Path

from ce_gateway.database.sqlite import require_content
from ce_gateway.errors import ConfigError
from ce_gateway.store import MIGRATED, Row, Store

log = logging.getLogger(__name__)

FILE = "state.sqlite"
#: In `data_dir`, once a gateway that takes payments has kept its state in a shared store.
ELSEWHERE = "state.elsewhere"
MIGRATIONS = [
    [
        "CREATE TABLE entries (key TEXT PRIMARY KEY, value BLOB NOT NULL, keep_until INT) "
        "WITHOUT ROWID",
        "CREATE INDEX lapsing ON entries (keep_until) WHERE keep_until IS NOT NULL",
    ],
    # Format 2 adds balances and holds, which an older release would ignore, and so must refuse.
    [],
    # `migrations.py` converts the entries to format 3. A new file has none to convert.
    [
        f"INSERT INTO entries SELECT '{MIGRATED}', x'', NULL "
        "WHERE NOT EXISTS (SELECT 1 FROM entries)"
    ],
]
PAGE = 1000
#: Balances, customers and accounts are all in sorted spaces. The other two are of older formats.
_RECORDS = ("sorted_*", "balance/*", "earned/*")
_ROWS = "SELECT CAST(key AS BLOB), value, keep_until FROM entries"


def read_only(path: Path, is_still: bool = False) -> sqlite3.Connection:
    """A file that `is_still` has no log and no writer, so it can be read in a read-only folder."""
    uri = f"{path.absolute().as_uri()}?mode=ro&immutable={is_still:d}"
    return sqlite3.connect(uri, uri=True, isolation_level=None)


@contextmanager
def _reading(path: Path, is_still: bool = False) -> Iterator[sqlite3.Connection]:
    try:
        require_content(path)
        with closing(read_only(path, is_still)) as db:
            if db.execute("PRAGMA user_version").fetchone()[0] > len(MIGRATIONS):
                raise ConfigError(f"a newer release wrote {path}; upgrade ce-gateway")
            yield db
    except (OSError, sqlite3.Error) as error:
        raise ConfigError(f"cannot read {path}: {error}") from None


def pages_of(path: Path, is_still: bool = False) -> Iterator[list[Row]]:
    """Every entry, as of one moment. Raises `ConfigError`."""
    with _reading(path, is_still) as db:
        found = db.execute(_ROWS)
        while rows := found.fetchmany(PAGE):
            yield rows


def salvaged(path: Path) -> Iterator[Row]:
    """What can be read of a damaged file, from each end up to the damage."""
    for direction in ("ASC", "DESC"):
        with suppress(ConfigError), _reading(path) as db:
            if db.execute("PRAGMA user_version").fetchone()[0] == len(MIGRATIONS):
                yield MIGRATED.encode(), b"", None  # Without it, the rest would pass for older.
            yield from db.execute(f"{_ROWS} ORDER BY key {direction}")


def first_record(path: Path) -> str | None:
    """The key of one thing that a seller would miss, if the file has any."""
    if not os.path.exists(path):
        return None
    with _reading(path) as db:
        for pattern in _RECORDS:
            statement = f"SELECT CAST(key AS BLOB) FROM entries WHERE key GLOB '{pattern}' LIMIT 1"
            if found := db.execute(statement).fetchone():
                return str(found[0], errors="surrogatepass")
    return None


async def require_nothing_left_behind(store: Store, data_dir: Path) -> None:
    """Adding or removing [cluster] changes the store, and moves nothing."""
    path = data_dir / FILE
    elsewhere = data_dir / ELSEWHERE
    if not store.shared:
        if os.path.exists(elsewhere):
            raise ConfigError(
                "this gateway's customers and balances are in Valkey, and the settings have no "
                "[cluster]. To move them here, run `ce-gateway backup FILE` with [cluster], then "
                f"`ce-gateway restore FILE` without it. To do without them, delete {elsewhere}"
            )
    elif (key := first_record(path)) is not None:
        if await store.get(key) is None:
            raise ConfigError(
                f"cluster: {path} has customers or balances that the shared store has not. To "
                f"move them, run `ce-gateway restore {path}` with these settings. To do without "
                "them, rename that file"
            )
        log.warning("%s is not used, since the state is in the shared store; delete it", path)


def note_elsewhere(data_dir: Path) -> None:
    with suppress(OSError):  # A replica may have no disk, and then cannot run alone either.
        data_dir.mkdir(mode=0o700, parents=True, exist_ok=True)
        (data_dir / ELSEWHERE).write_text("This gateway's state is in the store of [cluster].\n")
