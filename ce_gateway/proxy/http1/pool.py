"""Keep-alive connections to upstreams."""

import ssl
from collections import defaultdict
from collections.abc import Callable
from functools import partial
from time import perf_counter

from ce_gateway.addresses.target import Target
from ce_gateway.proxy.destinations import Dialer
from ce_gateway.proxy.http1.app_side import Upstream
from ce_gateway.proxy.http1.splice import Splicer
from ce_gateway.runtime.buffers import Buffers
from ce_gateway.runtime.writes import Writes

MAX_IDLE_PER_TARGET = 1024


class Pool:
    def __init__(
        self, dialer: Dialer, tls: Callable[[], ssl.SSLContext], writes: Writes, buffers: Buffers
    ) -> None:
        self.writes = writes
        self.buffers = buffers
        self.splicer = Splicer()
        self._dialer = dialer
        self._tls = tls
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
        upstream = await self._dialer.connect(
            target, partial(Upstream, self, target.key), self._tls
        )
        self._connections.add(upstream)
        return upstream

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
            upstream.fail(self._dialer.silence(upstream.key))

    def close(self) -> None:
        for upstream in list(self._connections):
            upstream.transport.abort()
