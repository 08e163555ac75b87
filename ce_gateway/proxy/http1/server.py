"""One listener's HTTP/1.1 connections."""

import asyncio
from collections.abc import Callable
from time import monotonic

from aiohttp import web

from ce_gateway.proxy.http1.connection import IDLE_TIMEOUT, Adopt, Connection
from ce_gateway.proxy.http1.splice import Splicer
from ce_gateway.proxy.sides import Route
from ce_gateway.runtime.buffers import Buffers
from ce_gateway.runtime.writes import Writes

IDLE_SWEEP_SECONDS = 5


class Server:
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
        self.route = route
        self.adopt = adopt
        self.refuse = refuse
        self.writes = writes
        self.splicer = splicer
        self.buffers = buffers
        self.clients: set[Connection] = set()
        self.awaiting_head: dict[Connection, float] = {}
        self._header_timeout = header_timeout
        self._on_accept = on_accept
        self._swept_at = 0.0

    def __call__(self) -> Connection:
        self._on_accept()
        return Connection(self)

    def sweep(self) -> None:
        """Time out slow heads and idle connections: cheaper than a timer for each."""
        now = monotonic()
        for client, began in list(self.awaiting_head.items()):
            if now - began >= self._header_timeout:
                client.head_timed_out(self._header_timeout)
        if now - self._swept_at >= IDLE_SWEEP_SECONDS:
            self._swept_at = now
            for client in [each for each in self.clients if now - each.idle_since > IDLE_TIMEOUT]:
                if client.useless_since == client.idle_since:
                    client.close()

    async def close(self) -> None:
        """Cancel what is still running and drop every connection."""
        clients = list(self.clients)
        for client in clients:
            client.task.cancel()
        if clients:
            await asyncio.wait([client.task for client in clients], timeout=1)
        for client in clients:
            client.close()
