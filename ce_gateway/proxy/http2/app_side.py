"""One request on an HTTP/2 connection to an app."""

import asyncio
import math
from collections.abc import Callable
from time import perf_counter

from aiohttp.hdrs import CONTENT_LENGTH, CONTENT_TYPE
from multidict import CIMultiDict

from ce_gateway.errors import Refusal
from ce_gateway.proxy.http2 import grpc
from ce_gateway.proxy.http2.fields import decoded, encoded
from ce_gateway.proxy.http2.link import (
    CANCEL,
    MAX_STREAMS,
    PROTOCOL_ERROR,
    REFUSED_STREAM,
    Fields,
    Link,
)
from ce_gateway.proxy.http2.stream import Stream, Window
from ce_gateway.proxy.sides import MAX_HINTS, NO_BODY, Side, Upgrade, UpstreamFailed
from ce_gateway.runtime.buffers import Buffers
from ce_gateway.runtime.writes import Writes

_UNSENT = b"head"
#: Further parts are joined, since tiny ones would take many times their size in memory.
_MAX_PARTS = 256
_MALFORMED = "the app's answer is not valid HTTP/2"


class AppLink(Link["Outgoing"]):
    """`greeted` says whether the app turned out to speak HTTP/2."""

    def __init__(
        self, writes: Writes, buffers: Buffers, scheme: str, on_malformed: Callable[[], None]
    ) -> None:
        super().__init__(writes, buffers, is_server=False)
        self.scheme = scheme
        self.on_malformed = on_malformed
        self.greeted: asyncio.Future[bool] = asyncio.get_running_loop().create_future()
        self.max_streams = MAX_STREAMS
        self.used_at = perf_counter()
        #: It gets no new requests.
        self.retired = False
        #: Streams whose head is yet to be written, and those with news from the last read.
        self.starting: list[Outgoing] = []
        self.stirred: set[Outgoing] = set()

    @property
    def has_room(self) -> bool:
        return len(self.streams) < self.max_streams and not self.retired and self.takes_requests

    def on_settings(self, max_streams: int | None) -> None:
        if max_streams is not None:
            self.max_streams = min(max_streams, MAX_STREAMS)
        if not self.greeted.done():
            self.greeted.set_result(True)

    def flush(self) -> None:
        if self.starting and not self.blocked and not self.transport.is_closing():
            for stream in self.starting:
                if not stream.closed:
                    stream.unsent = b""
            self.starting.clear()
        super().flush()

    def data_received(self, data: bytes) -> None:
        super().data_received(data)
        while self.stirred:
            self.stirred.pop().deliver()

    def connection_lost(self, exc: Exception | None) -> None:
        super().connection_lost(exc)
        if not self.greeted.done():
            self.greeted.set_result(False)


class Outgoing(Stream):
    """The `AppSide` of a stream. Body parts collect in `parts` until a sink is set."""

    _link: AppLink

    def __init__(self, link: AppLink) -> None:
        super().__init__(link, 0)
        self.status = self.head_bytes = 0
        self.headers: CIMultiDict[str] = CIMultiDict()
        self.length: int | None = None
        self.trailers: CIMultiDict[str] | None = None
        self.hints: list[CIMultiDict[str]] = []
        self.parts: list[bytes] = []
        self.complete = self.was_reset = False
        self.failure: Refusal | None = None
        self.unsent = _UNSENT
        self.deadline = self.heard_at = 0.0
        self.timeout = math.inf
        self._is_grpc = False
        self._sink: Callable[[list[bytes]], None] | None = None
        self._waiter: asyncio.Future[None] | None = None

    def begin(
        self,
        method: str,
        path: str,
        host: str,
        fields: str,
        upgrade: Upgrade,
        length: int | None,
        body: bytes | None,
    ) -> None:
        link = self._link
        self._is_grpc = upgrade == "grpc"
        if upgrade:
            fields += "te: trailers\r\n"
        if length is not None and length != NO_BODY and upgrade != "grpc":
            fields += f"content-length: {length}\r\n"
        start = f":method: {method}\r\n:scheme: {link.scheme}\r\n:authority: {host}\r\n"
        self.id = link.request(encoded(f"{start}:path: {path}\r\n{fields}"), body == b"")
        if not self.id:
            return self.on_closed(REFUSED_STREAM)
        link.streams[self.id] = self
        link.starting.append(self)
        self._window = Window(link, self.id)
        if body:
            self._send(body, True)

    def pass_on(self, data: bytes) -> None:
        self.heard_from_client()
        super().pass_on(data)

    def heard_from_client(self) -> None:
        self.heard_at = perf_counter()
        if not self.status:
            self.deadline = self.heard_at + self.timeout

    def end(self, trailers: str = "") -> None:
        self._link.end(self.id, encoded(trailers))

    def changed(self) -> asyncio.Future[None]:
        self._waiter = waiter = asyncio.get_running_loop().create_future()
        return waiter

    def take(self) -> list[bytes]:
        parts = self.parts
        self.parts = []
        if self._window is not None:
            self._window.reopen()
        return parts

    async def read(self) -> bytes:
        while not self.parts and not self.complete:
            if self.failure is not None:
                raise self.failure
            await self.changed()
        return b"".join(self.take())

    async def pour(self, client: Side, write: Callable[[list[bytes]], None] | None = None) -> None:
        self._sink = write or client.write
        self._sink(self.take())
        client.fed_by(self)
        while not self.complete:
            if self.failure is not None:
                raise self.failure
            await self.changed()

    def fail(self, failure: Refusal) -> None:
        if self.failure is None and not self.complete:
            self.failure = failure
        self.release(sent_all=False)
        self._wake()

    def release(self, sent_all: bool) -> None:
        link = self._link
        self._sink, self.deadline, link.used_at = None, 0.0, perf_counter()
        if self.id and not self.closed:
            link.reset(self.id, CANCEL)
        self._shut()

    def deliver(self) -> None:
        """Once for each read from the socket, however many frames that held."""
        if self._sink is None or self.complete:
            self._wake()
        if self._sink is not None and self.parts:
            parts = self.parts
            self.parts = []
            self._sink(parts)
            assert self._window is not None
            self._window.reopen()

    def on_head(self, fields: Fields, is_last: bool) -> None:
        headers = decoded(fields)
        status = int(headers.pop(":status"))
        self.head_bytes += 1
        self._link.stirred.add(self)
        if status < 200:
            if status == 103 and self.head_bytes <= MAX_HINTS:
                self.hints.append(headers)
            return
        if self.failure is not None:
            return
        self.status, self.headers, self.deadline = status, headers, 0.0
        # Only a body in chunks can bring its trailers to an HTTP/1.1 client.
        if CONTENT_LENGTH in headers and "Trailer" not in headers:
            self.length = int(headers[CONTENT_LENGTH])
        if is_last:
            self._complete()

    def on_data(self, data: bytes, is_last: bool) -> None:
        assert self._window is not None
        self._window.use(len(data))
        if self.closed:
            return self._window.close()
        self._link.stirred.add(self)
        if len(self.parts) >= _MAX_PARTS:
            self.parts = [b"".join(self.parts)]
        if data:
            self.parts.append(data)
        if is_last:
            self._complete()

    def on_trailers(self, fields: Fields) -> None:
        if not self.closed:
            self.trailers = decoded(fields)
            self.length = None
            self._link.stirred.add(self)
            self._complete()

    def on_closed(self, code: int) -> None:
        if not self.complete and self.failure is None:
            if code == PROTOCOL_ERROR:
                self._end_malformed()
            elif self.status:
                self.failure = UpstreamFailed("broken", "the app's answer broke off")
            else:
                self.failure = UpstreamFailed("closed", "the app closed without answering")
                if code == REFUSED_STREAM:
                    self.unsent = _UNSENT  # The app promises that it has done nothing.
        self._shut()
        self._wake()

    def _end_malformed(self) -> None:
        """libnghttp2 drops a whole block of fields for one padded value, and the status with it."""
        self._link.on_malformed()
        if not self._is_grpc:
            self.failure = UpstreamFailed("broken" if self.status else "malformed", _MALFORMED)
            return
        # The app has run the call, so the client must not get UNAVAILABLE, which it would retry.
        status = CIMultiDict({grpc.STATUS: str(grpc.INTERNAL), grpc.MESSAGE: _MALFORMED})
        if self.status:
            self.trailers, self.length = status, None
        else:
            self.status, self.headers = 200, status
            self.headers[CONTENT_TYPE] = "application/grpc"
        self.complete = True
        self.deliver()

    def _complete(self) -> None:
        self.complete = True
        has_status = grpc.STATUS in self.headers or grpc.STATUS in (self.trailers or ())
        if not has_status and grpc.is_grpc(self.headers.get(CONTENT_TYPE, "")):
            # Its client would see an error, so payment must see one too.
            self.trailers = CIMultiDict(self.trailers or ())
            self.trailers[grpc.STATUS] = str(grpc.INTERNAL)
            self.trailers[grpc.MESSAGE] = "the app sent no status"

    def _wake(self) -> None:
        waiter = self._waiter
        self._waiter = None
        if waiter is not None and not waiter.done():
            waiter.set_result(None)
