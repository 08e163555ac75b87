"""One listener's HTTP/2 connections."""

import asyncio
from time import monotonic

from ce_gateway.proxy.headers import Peer
from ce_gateway.proxy.http2.connection import Connection, Host

SWEEP_SECONDS = 1


class Server(Host):
    """It accepts none itself: each begins as HTTP/1.1, until its first bytes say otherwise."""

    _swept_at: float = 0.0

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
