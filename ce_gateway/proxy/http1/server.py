"""One listener's HTTP/1.1 connections."""

import asyncio
from time import monotonic

from ce_gateway.proxy.http1.connection import IDLE_TIMEOUT, Connection, Host

IDLE_SWEEP_SECONDS = 5


class Server(Host):
    _swept_at: float = 0.0

    def __call__(self) -> Connection:
        self.on_accept()
        return Connection(self)

    def sweep(self) -> None:
        """Time out slow heads and idle connections: cheaper than a timer for each."""
        now = monotonic()
        for client, began in list(self.awaiting_head.items()):
            if now - began >= self.header_timeout:
                client.head_timed_out(self.header_timeout)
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
