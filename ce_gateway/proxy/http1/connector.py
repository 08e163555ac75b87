"""Puts the destination policy in front of an aiohttp client, through aiohttp's internals."""

from collections.abc import Awaitable, Callable
from typing import Any

from aiohttp import TCPConnector
from aiohttp.abc import ResolveResult


class ResolvingConnector(TCPConnector):
    """Dials only what `resolve` gives. aiohttp does not ask its resolver about IP literals."""

    def __init__(
        self, resolve: Callable[[str, int], Awaitable[list[ResolveResult]]], **options: Any
    ) -> None:
        super().__init__(**options)
        self.resolve = resolve

    async def _resolve_host(self, host: str, port: int, traces: Any = None) -> list[ResolveResult]:
        return await self.resolve(host, port)
