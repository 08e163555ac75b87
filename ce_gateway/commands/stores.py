"""The state, from outside the gateway."""

from collections.abc import AsyncIterator
from contextlib import ExitStack, asynccontextmanager
from pathlib import Path
from tempfile import TemporaryDirectory

from ce_gateway import migrations
from ce_gateway.config import Config
from ce_gateway.errors import ConfigError
from ce_gateway.gateway import Gateway
from ce_gateway.store import Store, StoreUnavailable
from ce_gateway.store.files import require_nothing_left_behind
from ce_gateway.store.local import LocalStore


@asynccontextmanager
async def looking_on(config: Config, to_write: bool = False) -> AsyncIterator[Gateway]:
    """A gateway that never starts, with its store open while another may be running.

    A local store takes one writer, so `to_write` raises `DataDirInUse` if a gateway has it.
    """
    gateway = Gateway(config)
    gateway.is_onlooker = True
    store: Store | None = None
    scratch = ExitStack()
    try:
        store = await gateway.hooks.open_store.first(gateway=gateway)
        if store is None and to_write:
            folder = gateway.data_dir
            await (store := LocalStore(lambda: folder)).open()
        if store is None:
            store = onlooker = LocalStore.read_only(config.core.data_dir)
            if not await migrations.is_done(store):
                # An older release may still be running on it, so a copy is migrated.
                onlooker.copy_to(copy := Path(scratch.enter_context(TemporaryDirectory())))
                await onlooker.close()
                await (store := LocalStore(lambda: copy)).open()
        await migrations.run(store)
        await require_nothing_left_behind(store, config.core.data_dir)
        gateway.store = store
        yield gateway
    except StoreUnavailable:
        raise ConfigError((store and store.fault) or "the store is unavailable") from None
    finally:
        if store is not None:
            await store.close()
        scratch.close()
        await gateway.__aexit__()


async def read_store(config: Config, *spaces: str) -> dict[str, bytes]:
    """These spaces' entries by name, while a gateway may be running. Raises `ConfigError`."""
    async with looking_on(config) as gateway:
        scans = [await gateway.store.scan(space) for space in spaces]
    return {name: value for scan in scans for name, value in scan.items()}
