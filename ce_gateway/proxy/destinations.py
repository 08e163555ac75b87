"""Decides which addresses may be dialled, and dials them. Those checked are those used."""

import asyncio
import errno
import logging
import socket
import ssl
from collections.abc import Callable
from typing import TypeVar

from aiohttp.abc import ResolveResult

from ce_gateway.addresses.destination import IP, Destination, Purpose, join_address, parse_ip
from ce_gateway.addresses.target import Target
from ce_gateway.errors import Refusal
from ce_gateway.plugins.dispatch import Hooks
from ce_gateway.proxy.sides import UpstreamFailed
from ce_gateway.runtime.logs import Warnings

log = logging.getLogger(__name__)

P = TypeVar("P", bound=asyncio.Protocol)
Tls = Callable[[], ssl.SSLContext]

CONNECT_TIMEOUT = 10.0
_SILENT = "did not answer within proxy.response_header_timeout"
_NEVER_OURSELVES = ("runner", "session_proxy", "health")


class Guard:
    def __init__(self, hooks: Hooks) -> None:
        self._hooks = hooks
        self._protected: set[tuple[IP, int]] = set()
        self._warnings = Warnings(log)

    async def protect(self, host: str, port: int) -> None:
        """Put one of our listeners or stores out of reach of runner, proxy and health URLs."""
        self._protected.update((ip, port) for ip in await resolve(host, port))

    async def permitted(self, purpose: Purpose, host: str, port: int) -> list[IP]:
        """Resolve `host`. Raises `UpstreamFailed` unless every one of its addresses is allowed."""
        try:
            ips = await resolve(host, port)
        except (OSError, ValueError):
            self._warnings.warn(f'the host name "{host}" does not resolve')
            raise UpstreamFailed("unreachable", "the app's host name does not resolve") from None
        for ip in ips:
            address = join_address(ip, port)
            if purpose.name in _NEVER_OURSELVES and reaches(ip, port, self._protected):
                raise self._denied(f"{address} is this gateway's own listener or store")
            if purpose.setting and not await self._allows(purpose, host, ip, port):
                raise self._denied(
                    f"{purpose.setting}: {purpose.name} address {address} is private or refused "
                    f'by a plugin; add "{address}" to allow a private one'
                )
        return ips

    async def resolved(self, purpose: Purpose, host: str, port: int) -> list[ResolveResult]:
        """`permitted`, for aiohttp's client. It asks for each connection, so each redirect too."""
        try:
            ips = await self.permitted(purpose, host, port)
        except UpstreamFailed as error:
            raise OSError(0, error.message) from None
        flags = socket.AI_NUMERICHOST | socket.AI_NUMERICSERV
        return [
            ResolveResult(
                hostname=host, host=str(ip), port=port, family=_family(ip), proto=0, flags=flags
            )
            for ip in ips
        ]

    async def _allows(self, purpose: Purpose, host: str, ip: IP, port: int) -> bool:
        destination = Destination(purpose.name, host, ip, port, purpose.grants)
        try:
            return await self._hooks.destination_policy.first(destination=destination) is True
        except Refusal:
            return False

    def _denied(self, advice: str) -> UpstreamFailed:
        self._warnings.warn(advice)
        return UpstreamFailed("denied", "the destination policy refuses the app's address")


class Dialer:
    """Connects to apps, whatever version of HTTP they will speak."""

    def __init__(self, guard: Guard) -> None:
        self._guard = guard
        self._warnings = Warnings(log)

    async def connect(self, target: Target, new: Callable[[], P], tls: Tls) -> P:
        try:
            async with asyncio.timeout(CONNECT_TIMEOUT * (2 if target.tls else 1)):
                if target.socket:
                    return await _dial(target, new, tls, "")
                *others, last = await self._guard.permitted(
                    target.purpose, target.host, target.port
                )
                for ip in others:
                    try:
                        async with asyncio.timeout(CONNECT_TIMEOUT / (len(others) + 1)):
                            return await _dial(target, new, tls, str(ip))
                    except OSError:
                        continue
                return await _dial(target, new, tls, str(last))
        except ssl.SSLError as error:
            self._warnings.warn(f"TLS to {target.authority} failed: {error}; see proxy.ca_file")
            raise UpstreamFailed("tls", "the TLS handshake with the app failed") from None
        except OSError as error:
            if error.errno in (errno.EMFILE, errno.ENFILE):
                raise Refusal(503, "too many open streams", reason="too_many_streams") from None
            cause = error.strerror or "no answer in time"
            self._warnings.warn(
                f"cannot reach {target.socket or target.authority}: {cause}; is the app running?"
            )
            raise UpstreamFailed("unreachable", "the app cannot be reached") from None

    def silence(self, key: str) -> UpstreamFailed:
        """The failure of a request that the target with this key has left unanswered."""
        self._warnings.warn(f"{key.rpartition(' ')[2]} {_SILENT}; raise it if the app needs longer")
        return UpstreamFailed("timeout", f"the app {_SILENT}")


async def _dial(target: Target, new: Callable[[], P], tls: Tls, ip: str) -> P:
    loop = asyncio.get_running_loop()
    if target.socket:
        transport, protocol = await loop.create_unix_connection(new, target.socket)
    else:
        context, name = (tls(), target.tls_name) if target.tls else (None, None)
        transport, protocol = await loop.create_connection(
            new, ip, target.port, ssl=context, server_hostname=name
        )
    if transport.is_closing():
        raise ConnectionResetError
    return protocol


async def resolve(host: str, port: int) -> list[IP]:
    try:
        return [parse_ip(host)]
    except ValueError:
        found = await asyncio.get_running_loop().getaddrinfo(host, port, type=socket.SOCK_STREAM)
        return list(dict.fromkeys(parse_ip(str(info[4][0])) for info in found))


def reaches(ip: IP, port: int, listeners: set[tuple[IP, int]]) -> bool:
    """Whether dialling `ip` gets to one of `listeners`, some of which bind every address."""
    return any(
        ip == bound or ip.is_unspecified or (bound.is_unspecified and _is_local(ip))
        for bound, bound_port in listeners
        if bound_port == port
    )


def _is_local(ip: IP) -> bool:
    with socket.socket(_family(ip), socket.SOCK_DGRAM) as probe:
        try:
            probe.bind((str(ip), 0))
        except OSError:
            return False
    return True


def _family(ip: IP) -> socket.AddressFamily:
    return socket.AF_INET if ip.version == 4 else socket.AF_INET6
