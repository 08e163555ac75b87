"""Keep-alive connections to upstreams."""

import asyncio
import errno
import logging
import ssl
from collections import defaultdict
from collections.abc import Callable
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
# Under gunicorn's 2 s, the shortest keep-alive in common use, so that we close first.
MAX_IDLE_SECONDS = 1.5
MAX_IDLE_PER_TARGET = 1024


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
            if upstream.reusable and now - upstream.idle_since < MAX_IDLE_SECONDS:
                return upstream
            upstream.transport.abort()
        return None

    async def connect(self, target: Target) -> Upstream:
        try:
            async with asyncio.timeout(CONNECT_TIMEOUT * (2 if target.tls else 1)):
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
            self._warnings.warn(f"cannot reach {target.authority}: {cause}; is the app running?")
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
            while idle and now - idle[0].idle_since >= MAX_IDLE_SECONDS:
                idle.pop(0).transport.abort()
            if not idle:
                del self._idle[key]
        for upstream in [each for each in self._connections if 0 < each.deadline <= now]:
            upstream.fail(UpstreamFailed("timeout", "the app sent no response headers in time"))

    def close(self) -> None:
        for upstream in list(self._connections):
            upstream.transport.abort()

    async def _dial(self, target: Target, ip: str) -> Upstream:
        _, upstream = await asyncio.get_running_loop().create_connection(
            lambda: Upstream(self, target.key),
            ip,
            target.port,
            ssl=self._tls() if target.tls else None,
            server_hostname=target.host if target.tls else None,
        )
        if upstream.transport.is_closing():
            raise ConnectionResetError
        self._connections.add(upstream)
        return upstream
