"""What a stream does on either side: it writes, and has its writer wait for the peer."""

import asyncio
from collections.abc import Callable
from typing import Any

from ce_gateway.proxy.http2.link import MAX_QUEUED, Link
from ce_gateway.proxy.sides import Outlet, Side
from ce_gateway.runtime.buffers import NEGLIGIBLE


class Window:
    """Holds a peer back by not acknowledging its data. Pausing the socket would stall all."""

    __slots__ = ("_link", "_stream", "owed", "paused")

    def __init__(self, link: Link[Any], stream: int) -> None:
        self._link = link
        self._stream = stream
        self.owed = 0
        self.paused = False

    def use(self, size: int) -> None:
        """This much has arrived. It is in memory until the window is reopened."""
        self.owed += size
        if self.owed > NEGLIGIBLE:
            self._link.buffers.count(self._evict, self.owed)

    def reopen(self) -> None:
        """All that has arrived has been taken."""
        if self.owed > NEGLIGIBLE:
            self._link.buffers.count(self._evict, 0)
        if self.owed and not self.paused:
            self._link.acknowledge(self._stream, self.owed)
            self.owed = 0

    def widen(self, size: int) -> None:
        self._link.widen(self._stream, size)

    def close(self) -> None:
        """The connection's own window must get back what the stream has used of it."""
        self.paused = False
        self.reopen()

    def _evict(self) -> None:
        self._link.drop(self._stream)


class Stream(Outlet):
    """The `Side` of one request on a shared connection."""

    __slots__ = (
        "_drained",
        "_feeder",
        "_link",
        "_window",
        "closed",
        "id",
        "low_water",
    )

    def __init__(self, link: Link[Any], stream: int) -> None:
        Outlet.__init__(self)
        self._link = link
        self.id = stream
        self.closed = False
        self.low_water = MAX_QUEUED // 4
        self._feeder: Side | None = None
        self._drained: asyncio.Future[None] | None = None
        #: None if no body is to come.
        self._window: Window | None = None

    @property
    def socket(self) -> None:
        return None

    def write(self, parts: list[bytes]) -> None:
        self.pass_on(b"".join(parts))

    def pass_on(self, data: bytes) -> None:
        if data and not self.closed:
            self._send(data, False)

    async def drain(self) -> None:
        if self._drained is not None:
            await asyncio.shield(self._drained)

    async def sent(self) -> None:
        """Wait until nothing is queued."""
        self.low_water = 0
        if not self.closed and self._link.queued(self.id):
            self._congest()
        await self.drain()

    def fed_by(self, source: Side | None) -> None:
        self._feeder = source
        if source is not None and self._drained is not None:
            source.pause()

    def pause(self) -> None:
        if self._window is not None:
            self._window.paused = True

    def resume(self) -> None:
        if self._window is not None and self._window.paused:
            self._window.paused = False
            self._window.reopen()

    def open_tunnel(self, receive: Callable[[bytes], None]) -> None:
        raise ConnectionAbortedError("HTTP/2 has no switch of protocols")

    def abort(self) -> None:
        self._link.drop(self.id)

    def recount(self) -> int:
        """Count what is queued against the budget for buffers, and return it."""
        queued = 0 if self.closed else self._link.queued(self.id)
        self._link.buffers.count(self.abort, queued)
        return queued

    def on_room(self) -> None:
        if self._drained is not None:
            self._link.congested.discard(self)
            self._drained.set_result(None)
            self._drained = None
            self.emptied()
            self.recount()
            if self._feeder is not None:
                self._feeder.resume()

    def _send(self, data: bytes, is_last: bool) -> None:
        self.carried += len(data)
        self._link.send(self.id, data, is_last)
        if self.carried > NEGLIGIBLE and self.recount() > MAX_QUEUED and not self.closed:
            self._congest()

    def _congest(self) -> None:
        if self._drained is None:
            self._drained = asyncio.get_running_loop().create_future()
            self._link.congested.add(self)
            self.filled()
        if self._feeder is not None:
            self._feeder.pause()

    def _shut(self) -> None:
        """Nothing more will be written, and nothing that arrives will be wanted."""
        self.closed = True
        self._feeder = None
        if self._drained is not None:
            self.on_room()
        elif self.carried > NEGLIGIBLE:
            self.recount()
        if self._window is not None:
            self._window.close()
