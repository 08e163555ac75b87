"""The process's listening sockets: bound during start-up, and served once it is done."""

import asyncio
import os
import socket
import ssl
from typing import Protocol

from ce_gateway.errors import ConfigError
from ce_gateway.settings import Address, Listener

BACKLOG = 8192
TLS_HANDSHAKE_TIMEOUT = 10


class Server(Protocol):
    """Makes a listener's connections, and keeps count of them."""

    def __call__(self) -> asyncio.BaseProtocol: ...
    @property
    def size(self) -> int: ...
    def shed(self, count: int) -> int: ...
    async def close(self) -> None: ...


class Listeners:
    def __init__(self) -> None:
        self.addresses: dict[str, Address] = {}
        self.urls: dict[str, str] = {}
        self._servers: dict[str, Server] = {}
        self._sockets: dict[str, tuple[socket.socket, ssl.SSLContext | None]] = {}
        self._accepting: dict[str, asyncio.Server] = {}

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
            sock.bind(address)
            if queue_clients:
                sock.listen(BACKLOG)
        except OSError as error:
            if sock is not None:
                sock.close()
            cause = os.strerror(error.errno) if error.errno and error.errno > 0 else "unknown host"
            raise ConfigError(
                f"{role}.listen: cannot listen on {address} ({cause}); "
                "stop what is using it, or choose another address"
            ) from None
        self._sockets[role] = sock, settings.tls()
        self.addresses[role] = Address(address.host, sock.getsockname()[1])
        self.urls[role] = f"{settings.scheme}://{self.addresses[role]}"
        return self.urls[role]

    def attach(self, role: str, server: Server) -> None:
        self._servers[role] = server

    async def serve(self) -> None:
        for role, server in self._servers.items():
            sock, tls = self._sockets[role]
            self._accepting[role] = await asyncio.get_running_loop().create_server(
                server,
                sock=sock,
                ssl=tls,
                backlog=BACKLOG,
                ssl_handshake_timeout=TLS_HANDSHAKE_TIMEOUT if tls else None,
            )

    def shed_idle(self, most: int) -> None:
        """Close idle connections until there are at most `most` of any kind."""
        servers = sorted(self._servers.values(), key=lambda each: -each.size)
        excess = sum(server.size for server in servers) - most
        for server in servers:
            if excess > 0:
                excess = server.shed(excess)

    async def close(self, role: str) -> None:
        if role not in self._sockets:
            return
        sock, _ = self._sockets.pop(role)
        del self.addresses[role], self.urls[role]
        if accepting := self._accepting.pop(role, None):
            accepting.close()
        if server := self._servers.pop(role, None):
            await server.close()
        sock.close()

    async def close_all(self) -> None:
        await asyncio.gather(*map(self.close, list(self._sockets)))
