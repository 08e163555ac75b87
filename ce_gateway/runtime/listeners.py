"""The process's listening sockets: bound during start-up, and served once it is done."""

import asyncio
import os
import socket
import ssl

from ce_gateway.errors import ConfigError
from ce_gateway.proxy.http1.server import Server
from ce_gateway.settings import Address, Listener

BACKLOG = 8192
TLS_HANDSHAKE_TIMEOUT = 10


class Listeners:
    def __init__(self) -> None:
        self.addresses: dict[str, Address] = {}
        self.urls: dict[str, str] = {}
        self._servers: list[tuple[Server, socket.socket, ssl.SSLContext | None]] = []
        self._accepting: list[asyncio.Server] = []

    def bind(self, role: str, settings: Listener, server: Server, queue_clients: bool) -> str:
        """With `queue_clients`, connections wait until `serve`; otherwise they are refused."""
        address = settings.listen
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
        self._servers.append((server, sock, settings.tls()))
        self.addresses[role] = Address(address.host, sock.getsockname()[1])
        self.urls[role] = f"{settings.scheme}://{self.addresses[role]}"
        return self.urls[role]

    async def serve(self) -> None:
        for server, sock, tls in self._servers:
            accepting = await asyncio.get_running_loop().create_server(
                server,
                sock=sock,
                ssl=tls,
                backlog=BACKLOG,
                ssl_handshake_timeout=TLS_HANDSHAKE_TIMEOUT if tls else None,
            )
            self._accepting.append(accepting)

    def shed_idle(self, most: int) -> None:
        """Close idle connections until there are at most `most` of any kind."""
        servers = sorted((server for server, _, _ in self._servers), key=lambda each: -each.size)
        excess = sum(server.size for server in servers) - most
        for server in servers:
            if excess > 0:
                excess = server.shed(excess)

    async def close(self) -> None:
        for accepting in self._accepting:
            accepting.close()
        await asyncio.gather(*(server.close() for server, _, _ in self._servers))
        for _, sock, _ in self._servers:
            sock.close()
