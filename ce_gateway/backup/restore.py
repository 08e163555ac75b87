"""One restore, from its first check to the stroke that replaces the store.

All the work is done on copies in a folder of `data_dir`, so a failure or a "no" changes nothing.
"""

import asyncio
import shutil
import sqlite3
import time
from collections.abc import AsyncIterator, Callable, Iterator
from contextlib import AsyncExitStack, aclosing, asynccontextmanager, contextmanager
from pathlib import Path
from tempfile import mkdtemp

from ce_gateway.backup import copies, file
from ce_gateway.backup.draft import Restore
from ce_gateway.backup.losses import say_lost_money
from ce_gateway.backup.safeguards import safeguard
from ce_gateway.config import Config
from ce_gateway.errors import ConfigError, DataDirInUse
from ce_gateway.gateway import Gateway
from ce_gateway.plugins.faults import describe
from ce_gateway.store import SECRETS, Row, Store, StoreUnavailable
from ce_gateway.store.files import ELSEWHERE, FILE, first_record, note_elsewhere, pages_of, salvaged

#: Replicas write each second, so any that runs shows in this time.
BEAT_SECONDS = 2.5
#: It is made once for each store, and no restore changes it.
_LINEAGE = f"{SECRETS}/balance_tokens"
_SQLITE = b"SQLite format 3\0"


class Restoration:
    """`prepare` says what would happen, and `carry_out` does it."""

    def __init__(self, gateway: Gateway, shared: Store | None, say: Callable[[str], None]) -> None:
        self._gateway, self._shared, self._say = gateway, shared, say
        self._data_dir = gateway.data_dir
        self.scratch = self._data_dir / "restore.scratch"
        self._draft = self.scratch / "backup"
        self._old = self.scratch / "replaced"
        self._revision = b""
        self._replaces_local = (self._data_dir / FILE).exists()

    async def prepare(self, source: Path) -> None:
        shutil.rmtree(self.scratch, ignore_errors=True)
        self.scratch.mkdir(mode=0o700)
        await self._require_no_replica()
        with _opened(source) as (made, pages), copies.filling(self._draft) as add:
            for rows in pages:
                add(rows)
        when = time.strftime("%Y-%m-%d %H:%M:%S UTC", time.gmtime(made))
        self._say(f"{source} has the state as of {when}.")
        is_whole = await self._copy_replaced(source)
        async with AsyncExitStack() as stores:
            stores.push_async_callback((draft := await copies.opened(self._draft)).close)
            try:
                stores.push_async_callback((old := await copies.opened(self._old)).close)
                restore = Restore(draft, old, (self._draft / FILE, self._old / FILE), self._say)
                is_related = await draft.get(_LINEAGE) == await old.get(_LINEAGE)
                restore.knows_what_followed = is_whole and is_related
                await safeguard(restore)
                gateway = self._gateway
                await gateway.hooks.restoring.each(config=gateway.config, restore=restore)
                await say_lost_money(restore)  # Last, since a plugin may have kept some.
            except StoreUnavailable:
                raise
            except Exception as error:
                if isinstance(error.__cause__ or error, (OSError, sqlite3.OperationalError)):
                    raise  # The working copies are new, so it is the disk that fails.
                raise ConfigError(
                    f"cannot compare it with the present store: {describe(error)}; "
                    "if that one is damaged, move it away first"
                ) from None
        copies.make_whole(self._draft)
        if not restore.knows_what_followed:
            self._say(
                f"Whatever else happened after {when} is lost. A key that was revoked or replaced "
                "since then will work again, and a block will be gone: repeat those before you "
                "start the gateway."
            )
        elif not self._is_local(source):
            self._say(f"Any other change since {when}, such as to a customer's limits, is lost.")

    async def carry_out(self) -> Path | None:
        """Returns the file that has the replaced state, if there was any."""
        kept = None
        if self._replaces_local or self._shared is not None:
            kept = Path(mkdtemp("", time.strftime("replaced-%Y%m%d-"), self._data_dir))
            copies.set_aside(self._data_dir if self._replaces_local else self._old, kept)
        if self._shared is None:
            copies.put_in_place(self._draft, self._data_dir)
            (self._data_dir / ELSEWHERE).unlink(missing_ok=True)
        else:
            await self._shared.replace(pages_of(self._draft / FILE), self._revision)
            note_elsewhere(self._data_dir)
            if self._replaces_local:
                copies.put_in_place(None, self._data_dir)
        return kept and kept / FILE

    async def _require_no_replica(self) -> None:
        if (shared := self._shared) is None:
            return
        self._revision = await shared.revision()
        if await shared.scan("replica"):
            await asyncio.sleep(BEAT_SECONDS)
            if await shared.revision() != self._revision:
                raise ConfigError("replicas are running on this store; stop them all first")

    async def _copy_replaced(self, source: Path) -> bool:
        """The shared store, or if that has no accounts yet, the local one that it takes over from.

        False if it cannot tell all that has happened since the backup.
        """
        local = self._data_dir / FILE
        if self._shared is not None:
            with copies.filling(self._old) as add:
                async with aclosing(self._shared.snapshot()) as pages:
                    async for rows in pages:
                        add(rows)
            has_accounts = first_record(self._old / FILE) is not None
            if has_accounts or not self._replaces_local:
                self._replaces_local = False
                self._say("It replaces all that the shared store holds.")
                return has_accounts
            shutil.rmtree(self._old)
        with copies.filling(self._old) as add:
            try:
                for rows in pages_of(local) if self._replaces_local else ():
                    add(rows)
            except ConfigError as error:
                add(salvaged(local))
                self._say(f"It replaces a damaged store: {error}.")
                return False
        if not self._replaces_local:
            self._say("There is no store to compare it with.")
        elif self._shared is None or not self._is_local(source):
            self._say(f"It replaces {local}.")
        is_stale = (self._data_dir / ELSEWHERE).exists()
        return not is_stale and first_record(self._old / FILE) is not None

    def _is_local(self, source: Path) -> bool:
        return self._replaces_local and source.samefile(self._data_dir / FILE)


@contextmanager
def _opened(source: Path) -> Iterator[tuple[float, Iterator[list[Row]]]]:
    """A backup, or a store's own file."""
    with source.open("rb") as start:
        is_store = start.read(len(_SQLITE)) == _SQLITE
    if is_store:
        has_log = Path(f"{source.resolve()}-wal").exists()
        yield source.stat().st_mtime, pages_of(source, is_still=not has_log)
    else:
        with file.reading(source) as opened:
            yield opened


@asynccontextmanager
async def restoration(config: Config, say: Callable[[str], None]) -> AsyncIterator[Restoration]:
    """It holds the lock on `data_dir`. Every fault is a `ConfigError`."""
    async with AsyncExitStack() as stack:
        stack.push_async_exit(gateway := Gateway(config))
        gateway.is_onlooker = True
        try:
            if shared := await gateway.hooks.open_store.first(gateway=gateway):
                stack.push_async_callback(shared.close)
            made = Restoration(gateway, shared, say)
            stack.callback(shutil.rmtree, made.scratch, ignore_errors=True)
            yield made
        except DataDirInUse:
            raise ConfigError(f"a gateway is using {config.core.data_dir}; stop it first") from None
        except StoreUnavailable:
            raise ConfigError("the store or the disk is failing; the log above says how") from None
        except (OSError, sqlite3.Error) as error:
            raise ConfigError(f"cannot restore: {error}") from None
