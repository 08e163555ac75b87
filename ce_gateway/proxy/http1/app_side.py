"""One HTTP/1.1 connection to an app, parsed with httptools."""

import asyncio
from collections.abc import Callable
from typing import cast

from aiohttp.hdrs import CONTENT_LENGTH, TRANSFER_ENCODING
from httptools import HttpParserError, HttpParserUpgrade, HttpResponseParser
from multidict import CIMultiDict

from ce_gateway.errors import Refusal
from ce_gateway.proxy.headers import SPELLINGS, spelled

MAX_HEAD = 256 << 10
MAX_BUFFERED = 256 << 10


class UpstreamFailed(Refusal):
    """The client is told what happened, but never the app's address."""

    def __init__(self, outcome: str, message: str) -> None:
        super().__init__(502, message, reason=f"upstream_{outcome}")
        self.outcome = outcome


class Upstream(asyncio.Protocol):
    """Body parts collect in `parts` until a `sink` is set, and then go straight to it."""

    __slots__ = (
        "_bodiless",
        "_buffered",
        "_drained",
        "_new_future",
        "_on_lost",
        "_parser",
        "_waiter",
        "chunked",
        "complete",
        "deadline",
        "failure",
        "feeder",
        "head_bytes",
        "headers",
        "idle_since",
        "length",
        "parts",
        "remaining",
        "reusable",
        "sink",
        "status",
        "trailers",
        "transport",
        "tunnel",
        "unsent",
        "was_reset",
    )

    def __init__(self, on_lost: Callable[["Upstream"], None]) -> None:
        self._on_lost = on_lost
        self._new_future = asyncio.get_running_loop().create_future
        self._parser: HttpResponseParser | None = None
        self._waiter: asyncio.Future[None] | None = None
        self._drained: asyncio.Future[None] | None = None
        self.idle_since = 0.0
        #: A splice met the error, so the transport will not report it.
        self.was_reset = False
        self.failure: Refusal | None = None
        self.tunnel: Callable[[bytes], None] | None = None
        self.feeder: asyncio.Transport | None = None
        self.expect(b"", False)
        self.complete = True

    def expect(self, request: bytes, bodiless: bool) -> None:
        """Get ready for the answer to `request`, which the next `flush` sends."""
        self.unsent = request
        self._bodiless = bodiless
        self.remaining = self._buffered = self.head_bytes = self.status = 0
        self.deadline = 0.0
        self.complete = self.reusable = self.chunked = False
        self.length: int | None = None
        self.headers: CIMultiDict[str] = CIMultiDict()
        self.trailers: CIMultiDict[str] | None = None
        self.parts: list[bytes] = []
        self.sink: Callable[[list[bytes]], None] | None = None

    def flush(self) -> None:
        if not self.transport.is_closing():
            self.transport.write(self.unsent)
            self.unsent = b""

    def changed(self) -> asyncio.Future[None]:
        """Resolves at the headers, at body parts if there is no sink, and at the end."""
        self._waiter = waiter = self._new_future()
        return waiter

    def take(self) -> list[bytes]:
        parts, self.parts = self.parts, []
        if self._buffered > MAX_BUFFERED and not self.transport.is_closing():
            self.transport.resume_reading()
        self._buffered = 0
        return parts

    async def read(self) -> bytes:
        """The next bytes of the body, or none at its end."""
        while not self.parts and not self.complete:
            if self.failure is not None:
                raise self.failure
            await self.changed()
        return b"".join(self.take())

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
        self._on_lost(self)
        self._parser = None
        self.reusable = False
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
        self._drained = self._new_future()
        if self.feeder is not None and not self.feeder.is_closing():
            self.feeder.pause_reading()

    def resume_writing(self) -> None:
        if self._drained is not None:
            self._drained.set_result(None)
            self._drained = None
        if self.feeder is not None and not self.feeder.is_closing():
            self.feeder.resume_reading()

    def data_received(self, data: bytes) -> None:
        if self.tunnel is not None:
            self.tunnel(data)
            return
        if self.unsent:
            self.fail(UpstreamFailed("closed", "the app spoke before it was asked"))
            return
        if self.remaining:
            self._count(data)
        elif self.status == 101:
            self.on_body(data)
        elif not self._parse(data):
            return
        if self.sink is None:
            if self._buffered > MAX_BUFFERED:
                self.transport.pause_reading()
            self._wake()
            return
        self._buffered = 0
        if self.parts:
            parts, self.parts = self.parts, []
            self.sink(parts)
        if self.complete:
            self._wake()

    def _count(self, data: bytes) -> None:
        """A body of known length needs no parsing, and so no copy."""
        surplus = len(data) > self.remaining
        if surplus:
            data = data[: self.remaining]
        self.on_body(data)
        self.remaining -= len(data)
        if not self.remaining:
            self.complete = True
            self.reusable = self.reusable and not surplus

    def _parse(self, data: bytes) -> bool:
        """Feed the parser, and say whether the headers are in."""
        if self._parser is None:
            self._parser = HttpResponseParser(self)
        try:
            self._parser.feed_data(data)
        except HttpParserUpgrade as upgrade:
            self.on_body(data[upgrade.args[0] :])
        except HttpParserError:
            self.fail(UpstreamFailed("malformed", "the app's answer is not valid HTTP/1.1"))
            return self.complete
        if not self.status:
            self.head_bytes += len(data)
            if self.head_bytes > MAX_HEAD:
                self.fail(UpstreamFailed("malformed", "the app's headers exceed 256 KiB"))
            return False
        if self._bodiless:
            self._parser = None  # It would wait for the body that the headers describe.
        elif self.length is not None and not self.complete:
            self.remaining = self.length - self._buffered
            self._parser = None
        return True

    def _wake(self) -> None:
        waiter, self._waiter = self._waiter, None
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
        assert self._parser is not None
        status = self._parser.get_status_code()
        if status < 200 and status != 101:
            self.headers = CIMultiDict()
            return
        if TRANSFER_ENCODING in self.headers:
            if [c.strip().lower() for c in self.headers.getall(TRANSFER_ENCODING)] != ["chunked"]:
                raise ValueError("a transfer coding that cannot be passed on")
            self.chunked = True
        elif (length := self.headers.get(CONTENT_LENGTH)) is not None and status != 101:
            self.length = int(length)
        self.status = status
        self.deadline = 0.0
        self.reusable = status != 101 and self._parser.should_keep_alive()
        self._bodiless = self.complete = status != 101 and (self._bodiless or status in (204, 304))

    def on_body(self, body: bytes) -> None:
        if self.complete:
            self.reusable = False
        elif body:
            self.parts.append(body)
            self._buffered += len(body)

    def on_message_complete(self) -> None:
        if self.status > 101:
            self.complete = True
