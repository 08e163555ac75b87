"""List the orchestrators in `[file_discovery] file`, for `[discovery]` or `[signer]` to offer.

The file has the form of an orchestrator's /discovery, and is read again at each poll.
"""

import asyncio
from typing import Any

from ce_gateway import ConfigError, hookimpl
from ce_gateway.gateway import Config, Gateway
from ce_gateway.routing import parse_json
from ce_gateway.settings import LocalPath, Section, read_text


class Settings(Section):
    file: LocalPath


class Lister:
    def __init__(self, settings: Settings) -> None:
        self._file = settings.file

    @hookimpl
    async def list_orchestrators(self) -> Any:
        return parse_json((await asyncio.to_thread(read_text, self._file)).encode())


@hookimpl
def declare_settings() -> dict[str, type[Section]]:
    return {"file_discovery": Settings}


@hookimpl
def check_settings(config: Config) -> None:
    if config.section(Settings) is None:
        raise ConfigError("file_discovery: add a [file_discovery] section with file")


@hookimpl
def startup(gateway: Gateway) -> None:
    if settings := gateway.config.section(Settings):
        gateway.register(Lister(settings))
