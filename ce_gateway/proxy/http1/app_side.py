"""One HTTP/1.1 connection to an app, parsed with httptools."""

import asyncio
import math
import re
from collections.abc import Callable
from time import perf_counter
from typing import Protocol, cast

from aiohttp.hdrs import CONTENT_LENGTH, KEEP_ALIVE, SERVER, TRANSFER_ENCODING
from httptools import HttpParserError, HttpParserUpgrade, HttpResponseParser
from multidict import CIMultiDict

from ce_gateway.errors import Refusal
from ce_gateway.proxy.headers import SPELLINGS, spelled
from ce_gateway.proxy.http1.splice import Splicer
from ce_gateway.proxy.sides import MAX_HINTS, NO_BODY, Outlet, Side, Upgrade, UpstreamFailed
from ce_gateway.runtime.buffers import NEGLIGIBLE, Buffers, buffers_full
from ce_gateway.runtime.writes import Writes, close_soon

MAX_HEAD = 256 << 10
MAX_BUFFERED = 256 << 10
#: Under gunicorn's 2 s, the shortest keep-alive in common use, so that we close first.
MAX_IDLE_SECONDS = 1.5
_TIMEOUT = re.compile(r"(?i)timeout=(\d{1,9})")
_UPGRADES = {
    "websocket": "Connection: Upgrade\r\nUpgrade: websocket\r\n",
    "trailers": "TE: trailers\r\nConnection: TE\r\n",
}


class Owner(Protocol):
    """The pool, as its connections use it."""

    writes: Writes
    splicer: Splicer
    buffers: Buffers

    def give_back(self, upstream: "Upstream") -> None: ...
    def forget(self, upstream: "Upstream") -> None: ...


class Upstream(Outlet, asyncio.Protocol):
    """A connection, and the `AppSide` of the request that has it.

    Body parts collect in `parts` until a `sink` is set, and then go straight to it.
    """

    __slots__ = (
        "_bodiless",
        "_buffered",
        "_drained",
        "_hinted",
        "_new_future",
        "_parser",
        "_pool",
        "_sized",
        "_waiter",
        "chunked",
        "complete",
        "deadline",
        "failure",
        "feeder",
        "head_bytes",
        "headers",
        "heard_at",
        "hints",
        "idle_since",
        "keep_for",
        "key",
        "length",
        "on_body",
        "parts",
        "remaining",
        "reusable",
        "sink",
        "status",
        "timeout",
        "trailers",
        "transport",
        "tunnel",
        "unsent",
        "was_reset",
    )

    def __init__(self, pool: Owner, key: str) -> None:
        super().__init__()
        self._pool = pool
        self.key = key
        self.status = self.remaining = self._buffered = 0
        self.heard_at = 0.0
        self.timeout, self.keep_for = math.inf, MAX_IDLE_SECONDS
        self._new_future = asyncio.get_running_loop().create_future
        self._waiter: asyncio.Future[None] | None = None
        self._drained: asyncio.Future[None] | None = None
        self.idle_since = 0.0
        self.parts: list[bytes] = []
        #: The parser's callback. Being no Python function, it costs next to nothing.
        self.on_body = self.parts.append
        self._parser = HttpResponseParser(self)
        self.hints: list[CIMultiDict[str]] = []
        #: A splice met the error, so the transport will not report it.
        self.was_reset = False
        self.failure: Refusal | None = None
        self.tunnel: Callable[[bytes], None] | None = None
        self.feeder: Side | None = None
        self.sink: Callable[[list[bytes]], None] | None = None
        self.unsent = b""
        self.deadline = 0.0
        self.complete = True
        self.reusable = False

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
        if length is None:
            fields += "Transfer-Encoding: chunked\r\n"
        elif length != NO_BODY:
            fields += f"Content-Length: {length}\r\n"
        if upgrade:
            fields += _UPGRADES[upgrade]
        head = f"{method} {path} HTTP/1.1\r\nHost: {host}\r\n{fields}\r\n"
        self.unsent = head.encode("utf-8", "surrogateescape")
        self._bodiless = method == "HEAD"
        self._buffered = self.head_bytes = self.status = self._hinted = 0
        self.complete = self.reusable = self.chunked = False
        self.length: int | None = None
        self.headers: CIMultiDict[str] = CIMultiDict()
        self.trailers: CIMultiDict[str] | None = None
        self.carried = 0
        if body is None:
            self._sized = length is not None
            self.last_stall = None
            self._flush()
            return
        if body:
            self.unsent += body
            self.carried = len(body)
        self._pool.writes.soon(self._flush)

    @property
    def closed(self) -> bool:
        return self.transport.is_closing()

    @property
    def socket(self) -> asyncio.Transport | None:
        return None if self.transport.is_closing() else self.transport

    def write(self, parts: list[bytes]) -> None:
        if (size := sum(map(len, parts))) and not self.transport.is_closing():
            self.carried += size
            self.heard_from_client()
            self.transport.writelines(parts if self._sized else [b"%x\r\n" % size, *parts, b"\r\n"])

    def pass_on(self, data: bytes) -> None:
        if not self.transport.is_closing():
            self.carried += len(data)
            if self.status != 101:
                self.heard_from_client()
            self.transport.write(data)

    def heard_from_client(self) -> None:
        self.heard_at = perf_counter()
        if not self.status:
            self.deadline = self.heard_at + self.timeout

    def end(self, trailers: str = "") -> None:
        if not self._sized:
            self.transport.write(f"0\r\n{trailers}\r\n".encode("utf-8", "surrogateescape"))

    async def pour(self, client: Side, write: Callable[[list[bytes]], None] | None = None) -> None:
        (write or client.write)(self.take())
        if self.remaining and not write and self.failure is None:

            def taken(count: int) -> None:
                client.carried += count
                self.remaining -= count

            move = self._pool.splicer.move
            await move(self.transport, client, self.remaining, taken, self.changed())
        client.fed_by(self)
        self.sink = write or client.write
        while not self.complete:
            if self.failure is not None:
                raise self.failure
            await self.changed()

    def open_tunnel(self, receive: Callable[[bytes], None]) -> None:
        self.tunnel = receive
        for early in self.take():
            receive(early)

    def fed_by(self, source: Side | None) -> None:
        self.feeder = source
        if source is not None and self._drained is not None:
            source.pause()

    def pause(self) -> None:
        if not self.transport.is_closing():
            self.transport.pause_reading()

    def resume(self) -> None:
        if not self.transport.is_closing():
            self.transport.resume_reading()

    def release(self, sent_all: bool) -> None:
        if self.complete and self.reusable and sent_all and not self.parts and not self.hints:
            if self.sink is not None:
                self.sink = None
                self.resume()
            self.feeder = None
            self._pool.give_back(self)
        elif self.status == 101:
            close_soon(self.transport)
        else:
            self.transport.abort()

    def _flush(self) -> None:
        if not self.transport.is_closing():
            self.transport.write(self.unsent)
            self.unsent = b""

    def changed(self) -> asyncio.Future[None]:
        self._waiter = waiter = self._new_future()
        return waiter

    def take(self) -> list[bytes]:
        parts = self.parts.copy()
        self.parts.clear()
        buffered = self._buffered
        self._buffered = 0
        if buffered > NEGLIGIBLE:
            if buffered > MAX_BUFFERED:
                self.resume()
            self._recount()
        return parts

    async def read(self) -> bytes:
        while not (chunk := b"".join(self.take())) and not self.complete:
            if self.failure is not None:
                raise self.failure
            await self.changed()
        return chunk

    async def drain(self) -> None:
        if self._drained is not None:
            await asyncio.shield(self._drained)

    def fail(self, failure: Refusal) -> None:
        self.reusable = False
        if self.failure is None and not self.complete:
            self.failure = failure
        self.transport.abort()
        self._wake()

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self.transport = cast(asyncio.Transport, transport)

    def connection_lost(self, exc: Exception | None) -> None:
        self._pool.forget(self)
        del self._parser  # It refers to us, as these do.
        self.sink = self.tunnel = None
        self.reusable, self._buffered = False, 0
        self.resume_writing()
        if not self.complete and self.failure is None:
            framed = self.length is not None or self.chunked
            closed = exc is None and not self.was_reset
            if self.status == 101 or (self.status and not framed and closed):
                self.complete = True
            elif self.status:
                self.failure = UpstreamFailed("broken", "the app's answer broke off")
            else:
                self.failure = UpstreamFailed("closed", "the app closed without answering")
        self._wake()

    def pause_writing(self) -> None:
        self._drained = self._drained or self._new_future()
        self.filled()
        if self.feeder is not None:
            self.feeder.pause()
        self._recount()

    def resume_writing(self) -> None:
        if self._drained is not None:
            self._drained.set_result(None)
            self._drained = None
        self.emptied()
        self._recount()
        if self.feeder is not None:
            self.feeder.resume()

    def data_received(self, data: bytes) -> None:
        if self.tunnel is not None:
            return self.tunnel(data)
        if self.unsent or self.complete:
            return self.fail(UpstreamFailed("closed", "the app spoke before it was asked"))
        if self.remaining:
            self._count(data)
        elif self.status == 101:
            self.parts.append(data)
        else:
            was_in_head = not self.status
            try:
                self._parser.feed_data(data)
            except HttpParserUpgrade as upgrade:
                self.parts += filter(None, [data[upgrade.args[0] :]])
            except HttpParserError:
                self.fail(UpstreamFailed("malformed", "the app's answer is not valid HTTP/1.1"))
            if was_in_head and not self._end_head(len(data)):
                return
        if self.sink is None:
            self._buffered += len(data)
            if self._buffered > NEGLIGIBLE and not self.complete:
                if self._buffered > MAX_BUFFERED:
                    self.pause()
                self._recount()
            return self._wake()
        if self.parts:
            self.sink(self.parts)
            self.parts.clear()
        if self.complete:
            self._wake()

    def _recount(self) -> None:
        unsent = self.transport.get_write_buffer_size() if self._drained else 0
        self._pool.buffers.count(self._evict, unsent + self._buffered)

    def _evict(self) -> None:
        if not self.complete:
            self.parts.clear()
        self.fail(buffers_full())

    def _count(self, data: bytes) -> None:
        """A body of known length needs no parsing, and so no copy."""
        surplus = len(data) > self.remaining
        if surplus:
            data = data[: self.remaining]
        self.parts.append(data)
        self.remaining -= len(data)
        if not self.remaining:
            self.complete = True
            self.reusable = self.reusable and not surplus

    def _end_head(self, size: int) -> bool:
        """The parser has had more of the head. Says whether that was all of it."""
        if not self.status:
            self.head_bytes += size
            if self.head_bytes > MAX_HEAD:
                self.fail(UpstreamFailed("malformed", "the app's headers exceed 256 KiB"))
            return False
        if self._bodiless:
            self.reusable = self.reusable and not self.parts
            self.parts.clear()
        elif self.complete or self.length is None:
            return True
        else:
            self.remaining = self.length - sum(map(len, self.parts))
        # The old one would wait for the body that the headers describe.
        self._parser = HttpResponseParser(self)
        return True

    def _wake(self) -> None:
        waiter = self._waiter
        self._waiter = None
        if waiter is not None and not waiter.done():
            waiter.set_result(None)

    def on_message_begin(self) -> None:
        if self.complete:
            raise ValueError("an answer that nobody asked for")

    def on_header(self, name: bytes, value: bytes) -> None:
        text = value.decode("utf-8", "surrogateescape")
        if not self.status:
            self.headers.add(SPELLINGS.get(name) or spelled(name), text)
            return
        if self.trailers is None:
            self.trailers = CIMultiDict()
        self.trailers.add(name.decode(), text)
        self.head_bytes += len(name) + len(value)
        if self.head_bytes > MAX_HEAD:
            raise ValueError("too many trailers")

    def on_headers_complete(self) -> None:
        status = self._parser.get_status_code()
        if status < 200 and status != 101:
            if status == 103 and self._hinted < MAX_HINTS:
                self._hinted += 1
                self.hints.append(self.headers)
                self._wake()
            self.headers = CIMultiDict()
            return
        if TRANSFER_ENCODING in self.headers:
            if [c.strip().lower() for c in self.headers.getall(TRANSFER_ENCODING)] != ["chunked"]:
                raise ValueError("a transfer coding that cannot be passed on")
            self.chunked = True
        elif (length := self.headers.get(CONTENT_LENGTH)) is not None and status != 101:
            self.length = int(length)
        if KEEP_ALIVE in self.headers and (stated := _TIMEOUT.search(self.headers[KEEP_ALIVE])):
            self.keep_for = min(int(stated[1]) - 0.5, MAX_IDLE_SECONDS)
        self.status = status
        self.deadline = 0.0
        self.reusable = status != 101 and self._parser.should_keep_alive()
        if self.chunked and self.headers.get(SERVER) == "llama.cpp":
            # llama.cpp promises keep-alive but hangs up after a stream, losing the next POST.
            self.reusable = False
        self._bodiless = self.complete = status != 101 and (self._bodiless or status in (204, 304))

    def on_message_complete(self) -> None:
        if self.status > 101:
            self.complete = True
