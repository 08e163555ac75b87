"""`run --watch`: reloads when a plugin or the configuration is saved."""

import asyncio
from collections.abc import Callable
from contextlib import suppress

from ce_gateway.config import Config
from ce_gateway.errors import ConfigError
from ce_gateway.plugins.loader import files_at
from ce_gateway.runtime.certificates import fingerprint

PAUSE = 0.2


async def watch(config: Callable[[], Config], changed: Callable[[], object]) -> None:
    loaded = seen = _state(config())
    while True:
        await asyncio.sleep(PAUSE)
        # An editor saves in several steps, so wait until two looks agree.
        before, seen = seen, _state(config())
        if seen == before != loaded:
            loaded = seen
            changed()


def _state(config: Config) -> object:
    ours = config.core.orchestrator
    files = [config.origin.file, ours.runners_file if ours else None]
    for path in config.plugin_paths():
        with suppress(ConfigError, OSError):
            files += files_at(path)
    return fingerprint(*files)
