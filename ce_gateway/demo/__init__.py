"""`ce-gateway demo`. A plugin adds scenes with the `declare_demo` hook."""

from collections.abc import Awaitable, Callable, Iterable, Mapping
from contextlib import AsyncExitStack
from pathlib import Path
from typing import Any

import aiohttp

from ce_gateway.gateway import Gateway, load_config

__all__ = ["Scene", "Stage"]


class DemoFailed(Exception):
    pass


class Stage:
    """What a scene works with. Scenes run side by side, so each listens on port 0."""

    def __init__(
        self, app_url: str, folder: Path, http: aiohttp.ClientSession, stack: AsyncExitStack
    ) -> None:
        self.app_url = app_url
        self.folder = folder
        self.http = http
        self.lines: list[str] = []
        #: Commands to suggest under `--serve`.
        self.things_to_try: list[str] = []
        #: Work that is repeated under `--serve`, each with its pause in seconds.
        self.while_serving: list[tuple[float, Callable[[], Awaitable[object]]]] = []
        self._stack = stack
        self._gateways = 0

    async def gateway(self, settings: Mapping[str, Any], plugins: Iterable[object] = ()) -> Gateway:
        """Start a gateway with a `data_dir` of its own. It stays up until the demo ends."""
        self._gateways += 1
        settings = {"data_dir": str(self.folder / f"data{self._gateways}"), **settings}
        return await self._stack.enter_async_context(Gateway(load_config(None, settings, plugins)))

    def show(self, what: str, seen: object, holds: bool) -> None:
        """Print a step, and stop the scene unless it went as it should."""
        self.lines.append(f"  {'ok    ' if holds else 'FAILED'} {what}: {seen}")
        if not holds:
            raise DemoFailed


#: The first line of a scene's docstring is its title.
Scene = Callable[[Stage], Awaitable[None]]
