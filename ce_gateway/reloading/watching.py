"""`run --watch`: reloads when a plugin or the configuration is saved."""

import asyncio
from collections.abc import Callable
from contextlib import suppress

from ce_gateway.config import Config
from ce_gateway.errors import ConfigError
from ce_gateway.plugins.loader import files_at
from ce_gateway.runtime.certificates import fingerprint

POLL_SECONDS = 0.2


async def watch(config: Callable[[], Config], changed: Callable[[], object]) -> None:
    loaded = seen = _files_fingerprint(config())
    while True:
        await asyncio.sleep(POLL_SECONDS)
        # An editor saves in several steps, so wait until two looks agree.
        before = seen
        seen = _files_fingerprint(config())
        if seen == before != loaded:
            loaded = seen
            changed()


def _files_fingerprint(config: Config) -> object:
    orchestrator = config.core.orchestrator
    files = [config.loaded_from.file, orchestrator.runners_file if orchestrator else None]
    for path in config.plugin_paths():
        with suppress(ConfigError, OSError):
            files += files_at(path)
    return fingerprint(*files)
