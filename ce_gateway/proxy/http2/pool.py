"""HTTP/2 connections to apps. Requests share one until it is full."""

import asyncio
import logging
import ssl
from collections.abc import Callable
from functools import cache, partial
from time import perf_counter

from ce_gateway.addresses.target import Target
from ce_gateway.proxy.destinations import CONNECT_TIMEOUT, Dialer
from ce_gateway.proxy.http2.app_side import AppLink, Outgoing
from ce_gateway.proxy.sides import UpstreamFailed
from ce_gateway.runtime.buffers import Buffers
from ce_gateway.runtime.logs import Warnings
from ce_gateway.runtime.writes import Writes

log = logging.getLogger(__name__)

MAX_IDLE_SECONDS = 30


class Pool:
    """`new_tls` makes a context that the pool may change."""

    def __init__(
        self,
        dialer: Dialer,
        new_tls: Callable[[], ssl.SSLContext],
        writes: Writes,
        buffers: Buffers,
    ) -> None:
        self._dialer = dialer
        self._tls = cache(lambda: _offering_http2(new_tls()))
        self._new_link = partial(AppLink, writes, buffers)
        self._warnings = Warnings(log)
        self._links: dict[str, list[AppLink]] = {}
        self._dialing: dict[str, asyncio.Task[None]] = {}

    @property
    def size(self) -> int:
        return sum(map(len, self._links.values()))

    def reuse(self, target: Target, now: float) -> Outgoing | None:
        for link in self._links.get(target.key, ()):
            if link.has_room:
                return Outgoing(link)
        return None

    async def connect(self, target: Target) -> Outgoing:
        """Requests that come together wait for one new connection at a time."""
        key = target.key
        try:
            async with asyncio.timeout(3 * CONNECT_TIMEOUT):
                while (stream := self.reuse(target, 0)) is None:
                    if key not in self._dialing:
                        self._dialing[key] = task = asyncio.create_task(self._dial(target))
                        # Its failure is nobody's if all who waited have left.
                        task.add_done_callback(lambda done: done.cancelled() or done.exception())
                    await asyncio.wait([dialing := self._dialing[key]])
                    dialing.result()
        except TimeoutError:
            raise UpstreamFailed("unreachable", "the app cannot be reached") from None
        return stream

    def sweep(self) -> None:
        """Close idle connections and time out silent apps."""
        now = perf_counter()
        for key, links in list(self._links.items()):
            for link in links:
                for stream in [each for each in link.streams.values() if 0 < each.deadline <= now]:
                    link.retired = True  # The whole connection may be dead.
                    stream.fail(self._dialer.silence(key))
                is_spent = link.retired or now - link.used_at >= MAX_IDLE_SECONDS
                if is_spent and all(stream.closed for stream in link.streams.values()):
                    link.terminate()
            links[:] = [link for link in links if not link.closed]
            if not links:
                del self._links[key]

    def close(self) -> None:
        for task in self._dialing.values():
            task.cancel()
        for links in self._links.values():
            for link in links:
                link.transport.abort()

    async def _dial(self, target: Target) -> None:
        try:
            warn = partial(self._warn_of_malformed, target)
            new_link = partial(self._new_link, "https" if target.tls else "http", warn)
            link = await self._dialer.connect(target, new_link, self._tls)
            try:
                await asyncio.wait([link.greeted], timeout=CONNECT_TIMEOUT)
                self._require_usable(link, target)
            except BaseException:
                link.transport.abort()
                raise
            self._links.setdefault(target.key, []).append(link)
        finally:
            del self._dialing[target.key]

    def _warn_of_malformed(self, target: Target) -> None:
        self._warnings.warn(
            f"a stream to {target.socket or target.authority} ended in an HTTP/2 protocol error; "
            "see that no header or gRPC status message of the app's starts or ends with a space"
        )

    def _require_usable(self, link: AppLink, target: Target) -> None:
        if not link.greeted.done() or not link.greeted.result():
            self._warnings.warn(
                f"{target.socket or target.authority} does not speak HTTP/2, "
                "which gRPC calls and h2c:// URLs need"
            )
            raise UpstreamFailed("malformed", "the app does not speak HTTP/2")
        if not link.has_room:
            raise UpstreamFailed("closed", "the app takes no requests")


def _offering_http2(context: ssl.SSLContext) -> ssl.SSLContext:
    context.set_alpn_protocols(["h2"])
    return context
