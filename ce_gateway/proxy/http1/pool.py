"""Keep-alive connections to upstreams."""

import asyncio
import errno
import logging
import ssl
from collections import defaultdict
from collections.abc import Callable
from functools import partial
from time import perf_counter

from ce_gateway.addresses.target import Target
from ce_gateway.errors import Refusal
from ce_gateway.proxy.destinations import Guard
from ce_gateway.proxy.http1.app_side import Upstream
from ce_gateway.proxy.http1.splice import Splicer
from ce_gateway.proxy.http1.writes import Writes
from ce_gateway.proxy.sides import UpstreamFailed
from ce_gateway.runtime.logs import Warnings

log = logging.getLogger(__name__)

CONNECT_TIMEOUT = 10.0
MAX_IDLE_PER_TARGET = 1024
_SILENT = "did not answer within proxy.response_header_timeout"


class Pool:
    def __init__(
        self, guard: Guard, tls: Callable[[], ssl.SSLContext], writes: Writes, splicer: Splicer
    ) -> None:
        self.writes = writes
        self.splicer = splicer
        self._guard = guard
        self._tls = tls
        self._warnings = Warnings(log)
        self._idle: defaultdict[str, list[Upstream]] = defaultdict(list)
        self._connections: set[Upstream] = set()

    @property
    def size(self) -> int:
        return len(self._connections)

    def reuse(self, target: Target, now: float) -> Upstream | None:
        idle = self._idle[target.key]
        while idle:
            upstream = idle.pop()
            if upstream.reusable and now - upstream.idle_since < upstream.keep_for:
                return upstream
            upstream.transport.abort()
        return None

    async def connect(self, target: Target) -> Upstream:
        try:
            async with asyncio.timeout(CONNECT_TIMEOUT * (2 if target.tls else 1)):
                if target.socket:
                    return await self._dial(target, "")
                *others, last = await self._guard.permitted(
                    target.purpose, target.host, target.port
                )
                for ip in others:
                    try:
                        async with asyncio.timeout(CONNECT_TIMEOUT / (len(others) + 1)):
                            return await self._dial(target, str(ip))
                    except OSError:
                        continue
                return await self._dial(target, str(last))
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

    def give_back(self, upstream: Upstream) -> None:
        idle = self._idle[upstream.key]
        if len(idle) < MAX_IDLE_PER_TARGET:
            upstream.idle_since = perf_counter()
            idle.append(upstream)
        else:
            upstream.transport.abort()

    def forget(self, upstream: Upstream) -> None:
        self._connections.discard(upstream)

    def sweep(self) -> None:
        """Close idle connections and time out silent apps: cheaper than a timer per request."""
        now = perf_counter()
        for key, idle in list(self._idle.items()):
            while idle and now - idle[0].idle_since >= idle[0].keep_for:
                idle.pop(0).transport.abort()
            if not idle:
                del self._idle[key]
        for upstream in [each for each in self._connections if 0 < each.deadline <= now]:
            where = upstream.key.rpartition(" ")[2]
            self._warnings.warn(f"{where} {_SILENT}; raise it if the app needs longer")
            upstream.fail(UpstreamFailed("timeout", f"the app {_SILENT}"))

    def close(self) -> None:
        for upstream in list(self._connections):
            upstream.transport.abort()

    async def _dial(self, target: Target, ip: str) -> Upstream:
        loop, protocol = asyncio.get_running_loop(), partial(Upstream, self, target.key)
        if target.socket:
            _, upstream = await loop.create_unix_connection(protocol, target.socket)
        else:
            tls, name = (self._tls(), target.host) if target.tls else (None, None)
            _, upstream = await loop.create_connection(
                protocol, ip, target.port, ssl=tls, server_hostname=name
            )
        if upstream.transport.is_closing():
            raise ConnectionResetError
        self._connections.add(upstream)
        return upstream
