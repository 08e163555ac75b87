"""Accepts TLS connections. The event loop's own server hides those that stall their handshake."""

import asyncio
import socket
import ssl
from collections.abc import Callable
from contextlib import suppress
from time import monotonic

TIMEOUT = 10
ACCEPTS_PER_TURN = 32


class Handshake:
    def __init__(self, task: asyncio.Task[None], clients: set["Handshake"]) -> None:
        self.useless_since = monotonic()
        self._task = task
        self._clients = clients
        clients.add(self)
        task.add_done_callback(lambda _: clients.discard(self))

    def shed(self) -> None:
        self._clients.discard(self)
        self._task.cancel()


class TlsAcceptor:
    """`clients` are the connections that `serve`'s protocols do not have yet."""

    def __init__(
        self,
        sock: socket.socket,
        serve: Callable[[], asyncio.BaseProtocol],
        context: ssl.SSLContext,
    ) -> None:
        self._socket = sock
        self._serve = serve
        self._context = context
        self.clients: set[Handshake] = set()
        self._loop = asyncio.get_running_loop()
        self._retry: asyncio.TimerHandle | None = None
        sock.setblocking(False)
        self._watch()

    def close(self) -> None:
        if self._retry is not None:
            self._retry.cancel()
        self._loop.remove_reader(self._socket.fileno())
        for handshake in list(self.clients):
            handshake.shed()

    def _watch(self) -> None:
        self._loop.add_reader(self._socket.fileno(), self._accept)

    def _accept(self) -> None:
        for _ in range(ACCEPTS_PER_TURN):
            try:
                client, _address = self._socket.accept()
            except (BlockingIOError, ConnectionError):
                return
            except OSError:  # Out of descriptors, so asking again at once would spin.
                self._loop.remove_reader(self._socket.fileno())
                self._retry = self._loop.call_later(0.05, self._watch)
                return
            Handshake(asyncio.create_task(self._shake(client)), self.clients)

    async def _shake(self, client: socket.socket) -> None:
        with suppress(OSError):
            await self._loop.connect_accepted_socket(
                self._serve, client, ssl=self._context, ssl_handshake_timeout=TIMEOUT
            )
