"""One listener's connections."""

import asyncio
from collections.abc import Callable
from typing import Any

from aiohttp import web

from ce_gateway.proxy.http1.client_side import Incoming
from ce_gateway.proxy.http1.connection import Adopt, Connection
from ce_gateway.proxy.http1.splice import Splicer
from ce_gateway.proxy.sides import ClientSide, Route
from ce_gateway.runtime.buffers import Buffers
from ce_gateway.runtime.writes import Writes


class Server(web.Server):
    """`on_accept` is called for each new connection, to make room for it."""

    def __init__(
        self,
        route: Route,
        refuse: Callable[[Exception, web.BaseRequest | str], web.Response],
        header_timeout: float,
        writes: Writes,
        splicer: Splicer,
        buffers: Buffers,
        on_accept: Callable[[], None],
        adopt: Adopt,
    ) -> None:
        super().__init__(self._unused, handler_cancellation=True)
        self.route = route
        self.adopt = adopt
        self.refuse = refuse
        self.header_timeout = header_timeout
        self.writes = writes
        self.splicer = splicer
        self.buffers = buffers
        self.new_side: Callable[[Connection], ClientSide] = Incoming
        self.clients: set[Connection] = set()
        self._on_accept = on_accept

    @staticmethod
    async def _unused(request: web.BaseRequest) -> web.StreamResponse:
        raise AssertionError("Connection.start calls the route itself")

    def __call__(self) -> Connection:
        self._on_accept()
        return Connection(self)

    def connection_made(self, handler: Any, transport: asyncio.Transport) -> None:
        self.clients.add(handler)

    def connection_lost(self, handler: Any, exc: BaseException | None = None) -> None:
        self.clients.discard(handler)

    async def close(self) -> None:
        """Cancel what is still running and drop every connection."""
        clients = list(self.clients)
        for client in clients:
            client.task.cancel()
        if clients:
            await asyncio.wait([client.task for client in clients], timeout=1)
        for client in clients:
            client.force_close()
