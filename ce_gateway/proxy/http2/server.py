"""One listener's HTTP/2 connections."""

import asyncio
from collections.abc import Callable
from time import monotonic

from aiohttp import web

from ce_gateway.proxy.headers import Peer
from ce_gateway.proxy.http2.connection import Connection
from ce_gateway.proxy.sides import Route
from ce_gateway.runtime.buffers import Buffers
from ce_gateway.runtime.writes import Writes

SWEEP_SECONDS = 1


class Server:
    """It accepts none itself: each begins as HTTP/1.1, until its first bytes say otherwise."""

    def __init__(
        self,
        route: Route,
        refuse: Callable[[Exception, web.BaseRequest | str], web.Response],
        write_timeout: float,
        writes: Writes,
        buffers: Buffers,
    ) -> None:
        self.route = route
        self.refuse = refuse
        self.write_timeout = write_timeout
        self.writes = writes
        self.buffers = buffers
        self.clients: set[Connection] = set()
        self._swept_at = 0.0

    def adopt(self, transport: asyncio.Transport, peer: Peer, received: bytes) -> None:
        connection = Connection(self, peer)
        transport.set_protocol(connection)
        connection.connection_made(transport)
        connection.data_received(received)

    @property
    def is_sending(self) -> bool:
        """Whether the end of any answer still waits for its client's window."""
        return any(
            side.ended and client.queued(side.id)
            for client in self.clients
            for side in client.streams.values()
        )

    def drain(self) -> None:
        for client in self.clients:
            client.drain()

    def sweep(self) -> None:
        if (now := monotonic()) - self._swept_at >= SWEEP_SECONDS:
            self._swept_at = now
            for client in list(self.clients):
                client.sweep(now)

    async def close(self) -> None:
        """Cancel what is still running and drop every connection."""
        tasks = [task for client in self.clients for task in client.tasks.values()]
        for task in tasks:
            task.cancel()
        if tasks:
            await asyncio.wait(tasks, timeout=1)
        for client in list(self.clients):
            client.terminate()
