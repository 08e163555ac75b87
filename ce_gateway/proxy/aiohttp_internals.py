"""Every private name of aiohttp's that the gateway depends on. A test checks that they exist."""

from collections.abc import Awaitable, Callable
from typing import Any

from aiohttp import TCPConnector
from aiohttp.abc import ResolveResult

from ce_gateway.proxy.sides import ClientSide


class ResolvingConnector(TCPConnector):
    """Dials only what `resolve` gives. aiohttp does not ask its resolver about IP literals."""

    def __init__(
        self, resolve: Callable[[str, int], Awaitable[list[ResolveResult]]], **options: Any
    ) -> None:
        super().__init__(**options)
        self.resolve = resolve

    async def _resolve_host(self, host: str, port: int, traces: Any = None) -> list[ResolveResult]:
        return await self.resolve(host, port)


class WebSocketProtocol:
    """What a handler's `WebSocketResponse` asks of its request's `protocol`."""

    side: ClientSide
    _reading_paused = False
    _timeout_ceil_threshold = 5

    @property
    def _paused(self) -> bool:
        return bool(self.side.full_since)

    async def _drain_helper(self) -> None:
        await self.side.drain()

    def pause_reading(self) -> None:
        self._reading_paused = True
        self.side.pause()

    def resume_reading(self) -> None:
        self._reading_paused = False
        self.side.resume()

    def set_parser(self, parser: Any, data_received_cb: Callable[[], None] | None = None) -> None:
        def receive(data: bytes) -> None:
            if data_received_cb is not None:
                data_received_cb()
            parser.feed_data(data)

        self.side.open_tunnel(receive)

    def keep_alive(self, wanted: bool) -> None:
        """No request follows a switch of protocols anyway."""
