"""A client's HTTP/2 connection: a task for each stream, and the limits on them."""

import asyncio
import logging
from collections.abc import Callable
from time import monotonic

import msgspec
from aiohttp import web

from ce_gateway.proxy import handlers
from ce_gateway.proxy.headers import Peer
from ce_gateway.proxy.http2 import grpc
from ce_gateway.proxy.http2.client_side import Incoming
from ce_gateway.proxy.http2.link import (
    ENHANCE_YOUR_CALM,
    MAX_RESETS,
    MAX_STREAMS,
    NO_ERROR,
    REFUSED_STREAM,
    Fields,
    Link,
)
from ce_gateway.proxy.sides import SENT, Route
from ce_gateway.runtime.buffers import Buffers
from ce_gateway.runtime.logs import current_request
from ce_gateway.runtime.writes import Writes

log = logging.getLogger(__name__)

IDLE_TIMEOUT = 90
#: For how long the rest of a request is read after its answer. Some clients lose the answer if
#: the reset comes with it.
LINGER_SECONDS = 1
#: How much is read from a client that reads nothing, since any frame may need one in reply.
MAX_UNANSWERED = 1 << 20
_SHORT_ANSWER = 16 << 10


class Host(msgspec.Struct, eq=False):
    """What the connections of one listener share."""

    route: Route
    refuse: Callable[[Exception, web.BaseRequest | str], web.Response]
    write_timeout: float
    writes: Writes
    buffers: Buffers
    clients: set["Connection"] = set()


class Connection(Link[Incoming]):
    def __init__(self, server: Host, peer: Peer) -> None:
        super().__init__(server.writes, server.buffers, is_server=True)
        self._server = server
        self._loop = asyncio.get_running_loop()
        self._peer = peer
        #: A task may outlast its stream, to settle what the request cost.
        self.tasks: dict[Incoming, asyncio.Task[None]] = {}
        self._active_at = self._reset_at = monotonic()
        self._resets_left = float(MAX_RESETS[0])
        self._last_stream = self._unanswered = 0
        self._announced_at = 0.0
        self._is_leaving = False

    @property
    def useless_since(self) -> float | None:
        """None while any stream is being served. Stalled ones count as idle for longer."""
        stalls = [side.stalled_since for side in self.tasks]
        if not stalls:
            return self._active_at
        return max(stalls) - IDLE_TIMEOUT if all(stalls) else None

    def shed(self) -> None:
        self.terminate()
        if self.transport.get_write_buffer_size():
            self.transport.abort()

    def drain(self) -> None:
        """Have the client take new requests elsewhere. `sweep` later says which was the last."""
        if not self._announced_at:
            self._announced_at = monotonic()
            self.announce_end()

    def sweep(self, now: float) -> None:
        if not self.streams and not self.tasks and now - self._active_at > IDLE_TIMEOUT:
            return self.terminate()
        if self._announced_at and not self._is_leaving and now - self._announced_at >= 1:
            self._is_leaving = True
            self.go_away(self._last_stream)
        timeout = self._server.write_timeout
        for side in list(self.streams.values()):
            queued = side.recount()
            if not queued and side in self.tasks:
                continue
            if side.moved[0] != (gone := side.carried - queued):
                side.moved = gone, now
            elif not queued and not self.blocked and now - side.moved[1] >= LINGER_SECONDS:
                self.flush()
                self.reset(side.id, NO_ERROR)
            elif queued and 0 < timeout <= now - side.moved[1]:
                side.abort()

    def on_request(self, stream: int, fields: Fields, is_last: bool) -> None:
        if self.closed or self._is_leaving or len(self.tasks) >= 2 * MAX_STREAMS:
            return self.reset(stream, REFUSED_STREAM)
        self._last_stream = stream
        self.streams[stream] = side = Incoming(self, self._peer, stream, fields, is_last)
        self.tasks[side] = self._loop.create_task(self._serve(side))

    def on_closed(self, stream: Incoming, code: int) -> None:
        was_abandoned = not stream.ended and not stream.closed
        stream.on_closed(code)
        if was_abandoned:
            self._count_reset()

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        super().connection_made(transport)
        self._server.clients.add(self)

    def connection_lost(self, exc: Exception | None) -> None:
        self._server.clients.discard(self)
        super().connection_lost(exc)

    def data_received(self, data: bytes) -> None:
        super().data_received(data)
        if self.blocked and not self.closed:
            self._unanswered += len(data)
            if self._unanswered > MAX_UNANSWERED:
                self.transport.pause_reading()

    def resume_writing(self) -> None:
        super().resume_writing()
        if self._unanswered > MAX_UNANSWERED and not self.transport.is_closing():
            self.transport.resume_reading()
        self._unanswered = 0

    def _count_reset(self) -> None:
        """Whoever sent it: a client can also make us reset a stream, with a frame that is wrong."""
        (burst, rate), now = MAX_RESETS, monotonic()
        self._resets_left = min(burst, self._resets_left + (now - self._reset_at) * rate) - 1
        self._reset_at = now
        if self._resets_left < 0:
            self.terminate(ENHANCE_YOUR_CALM)

    async def _serve(self, side: Incoming) -> None:
        deadline = None
        try:
            if side.closed:
                return
            side.task = self.tasks[side]
            current_request.set(side.serial)
            try:
                side.require_valid_head()
                if side.is_grpc and (left := grpc.timeout(side.headers)) is not None:
                    deadline = self._loop.call_later(left, side.expire)
                response = await self._server.route(side)
            except ConnectionError:
                return
            except Exception as error:
                response = self._server.refuse(error, side.request())
            if response is not SENT:
                await handlers.send(side, response)
                if side.carried > _SHORT_ANSWER and side.ended:
                    with side.stalled():
                        await side.sent()
        except ConnectionError:
            pass
        except Exception:
            log.exception("an answer could not be sent")
        finally:
            if deadline is not None:
                deadline.cancel()
            del self.tasks[side]
            self._active_at = monotonic()
            side.finish()
