"""The process's listening sockets: bound during start-up, and served once it is done."""

import asyncio
import heapq
import os
import socket
import sys
from collections.abc import Collection
from time import monotonic
from typing import Protocol

from ce_gateway.errors import ConfigError
from ce_gateway.runtime.certificates import Certificate
from ce_gateway.runtime.handshakes import TlsAcceptor
from ce_gateway.settings import Address, Listener

BACKLOG = 8192
#: How many more than it must are closed at once, so that looking for them is rare.
SHED_AHEAD = 32


class Client(Protocol):
    @property
    def useless_since(self) -> float | None:
        """When it began to wait for its peer, or None while it is being served."""

    def shed(self) -> None: ...


class Clients(Protocol):
    """A listener's connections of one version of HTTP."""

    @property
    def clients(self) -> Collection[Client]: ...
    def sweep(self) -> None: ...
    async def close(self) -> None: ...


class Server(Clients, Protocol):
    """Makes a listener's connections."""

    def __call__(self) -> asyncio.BaseProtocol: ...


class Listeners:
    def __init__(self, write_timeout: float) -> None:
        self._write_timeout = min(round(write_timeout * 1000), 2**31 - 1)
        self._scan_at = 0.0
        self.addresses: dict[str, Address] = {}
        self.urls: dict[str, str] = {}
        self._servers: dict[str, tuple[Server, Clients]] = {}
        self._sockets: dict[str, tuple[socket.socket, Certificate]] = {}
        self._accepting: dict[str, asyncio.Server | TlsAcceptor] = {}

    def bind(self, role: str, settings: Listener, queue_clients: bool) -> str:
        """With `queue_clients`, connections wait until `serve`; otherwise they are refused."""
        address = settings.listen
        if role in self._sockets:
            raise ConfigError(f'two listeners are named "{role}"; disable one of their plugins')
        if address in self.addresses.values():
            raise ConfigError(f"{role}.listen: another role is on {address}; choose another")
        sock = None
        try:
            sock = socket.socket(socket.AF_INET6 if ":" in address.host else socket.AF_INET)
            sock.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
            if sys.platform == "linux":
                # Each connection inherits it: the kernel ends one whose peer takes nothing more.
                sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_USER_TIMEOUT, self._write_timeout)
            sock.bind(address)
            if queue_clients:
                sock.listen(BACKLOG)
        except OSError as error:
            if sock is not None:
                sock.close()
            cause = os.strerror(error.errno) if error.errno and error.errno > 0 else "unknown host"
            advice = "stop what is using it, or choose another address"
            if isinstance(error, PermissionError):
                advice = "a port below 1024 needs root, or the capability CAP_NET_BIND_SERVICE"
            raise ConfigError(
                f"{role}.listen: cannot listen on {address} ({cause}); {advice}"
            ) from None
        self._sockets[role] = sock, Certificate(role, settings)
        self.addresses[role] = Address(address.host, sock.getsockname()[1])
        self.urls[role] = f"{settings.scheme}://{self.addresses[role]}"
        return self.urls[role]

    def attach(self, role: str, server: Server, http2: Clients) -> None:
        """`http2` has the connections that `server` hands over."""
        self._servers[role] = server, http2

    async def serve(self) -> None:
        for role, (server, _) in self._servers.items():
            sock = self._sockets[role][0]
            tls = self._sockets[role][1].context
            if tls is None:
                loop = asyncio.get_running_loop()
                self._accepting[role] = await loop.create_server(server, sock=sock, backlog=BACKLOG)
            else:
                sock.listen(BACKLOG)
                self._accepting[role] = TlsAcceptor(sock, server, tls)

    def sweep(self) -> None:
        for pair in self._servers.values():
            for server in pair:
                server.sweep()

    async def refresh_certificates(self) -> None:
        for _, certificate in self._sockets.values():
            certificate.refresh()

    def make_room(self, most: int) -> None:
        """Close the connections that have been of no use for longest, if there are over `most`."""
        groups: list[Collection[Client]] = [
            each.clients for each in self._accepting.values() if isinstance(each, TlsAcceptor)
        ]
        groups += (server.clients for pair in self._servers.values() for server in pair)
        if (excess := sum(map(len, groups)) - most) <= 0 or monotonic() < self._scan_at:
            return
        clients = (client for group in groups for client in group)
        useless = {each: since for each in clients if (since := each.useless_since) is not None}
        for client in heapq.nsmallest(excess + SHED_AHEAD, useless, key=useless.__getitem__):
            client.shed()
        if len(useless) < excess:
            self._scan_at = monotonic() + 0.01  # All are busy, and looking again would not help.

    async def close(self, role: str) -> None:
        if role not in self._sockets:
            return
        sock, _ = self._sockets.pop(role)
        del self.addresses[role], self.urls[role]
        if accepting := self._accepting.pop(role, None):
            accepting.close()
        for server in self._servers.pop(role, ()):
            await server.close()
        sock.close()

    async def close_all(self) -> None:
        await asyncio.gather(*map(self.close, list(self._sockets)))
