"""Turns a client's bytes into a queue of requests, within limits."""

import asyncio
import re
from collections import deque
from collections.abc import Callable
from typing import Any, cast

from aiohttp import EMPTY_PAYLOAD, StreamReader, web
from aiohttp.http import HttpProcessingError, HttpRequestParser, RawRequestMessage
from aiohttp.http_exceptions import BadHttpMessage, LineTooLong
from aiohttp.http_parser import HttpRequestParserPy
from multidict import CIMultiDict

from ce_gateway.errors import Refusal
from ce_gateway.proxy.http1.trailers import TrailerReader
from ce_gateway.proxy.sides import Outlet
from ce_gateway.routing.incoming import parser_cause

MAX_LINE = 64 << 10
MAX_HEADERS = 256
MAX_HEAD = 256 << 10
MAX_QUEUED = 32
READ_BUFFER = 256 << 10
_OPTIONS: dict[str, Any] = {
    "max_line_size": MAX_LINE,
    "max_field_size": MAX_LINE,
    "max_headers": MAX_HEADERS,
    "max_msg_queue_size": MAX_QUEUED,
    "auto_decompress": False,
    "payload_exception": web.RequestPayloadError,
}
_USUAL_STARTS = frozenset({b"GET ", b"POST", b"PUT ", b"HEAD"})
_HTTP2_START = b"PRI "
_USUAL_METHODS = b"GET", b"POST", b"PUT", b"HEAD", b"DELETE", b"PATCH", b"OPTIONS", b"PRI"
_METHOD = re.compile(rb"([A-Z_-]{1,32}) /")
#: The last two come from yarl, for a target such as "http://[]@/".
_PARSER_ERRORS = HttpProcessingError, IndexError, ValueError
_NO_CONNECT = "CONNECT is not served; ask for a path with another method"
#: Reasons not to read, as bits: a body is unread, requests wait, or the app takes no more.
UNREAD_BODY, QUEUED_REQUESTS, THROTTLED = 1, 2, 4


class _AnyMethodParser(HttpRequestParserPy):
    """aiohttp's Python parser, which would take a CONNECT with a body for an ordinary request."""

    def parse_message(self, lines: list[bytes]) -> RawRequestMessage:
        message = super().parse_message(lines)
        if message.method == "CONNECT":
            raise BadHttpMessage(_NO_CONNECT)
        return message


class Receiver(Outlet, asyncio.Protocol):
    """The reading half of a connection. `body` is that of the request being served."""

    __slots__ = (
        "_ahead",
        "_fault",
        "_head_bytes",
        "_loop",
        "_opening",
        "_parser",
        "_paused_for",
        "_queue",
        "_trailer_reader",
        "_trailers",
        "_upgrade_tail",
        "_waiter",
        "body",
        "body_left",
        "body_sink",
        "connected",
        "transport",
        "tunnel",
    )
    transport: asyncio.Transport

    def __init__(self) -> None:
        super().__init__()
        self._loop = asyncio.get_running_loop()
        self._parser: HttpRequestParser | None = self._new_parser(HttpRequestParser)
        self._queue = deque[tuple[RawRequestMessage, StreamReader]]()
        #: Set while the connection has no request, and waits for one.
        self._waiter: asyncio.Future[None] | None = None
        #: The answer to bytes that made no request. It follows those to the requests before them.
        self._fault: Refusal | None = None
        #: Bytes of queued requests, and bytes that have made no request and no body so far.
        self._ahead = self._head_bytes = 0
        self._paused_for = self.body_left = 0
        #: The first few bytes, until it is known whether they begin HTTP/2.
        self._opening: bytes | None = b""
        #: All that has come after a request for an upgrade. It is not HTTP.
        self._upgrade_tail: bytes | None = None
        self._trailer_reader: TrailerReader | None = None
        #: The last body that announced trailers, and those.
        self._trailers: tuple[StreamReader, CIMultiDict[str]] | None = None
        self.body: StreamReader = EMPTY_PAYLOAD
        self.body_sink: Callable[[bytes], object] | None = None
        #: Takes every byte from the client once a WebSocket is open.
        self.tunnel: Callable[[bytes], None] | None = None
        self.connected = False

    def become_http2(self, opening: bytes) -> None:
        raise NotImplementedError

    def head_began(self) -> None:
        """A part of a request's head is in, and the rest must follow soon."""
        raise NotImplementedError

    def recount(self) -> None:
        """The connection's buffers have grown or shrunk by much."""
        raise NotImplementedError

    @property
    def trailers(self) -> CIMultiDict[str] | None:
        body, fields = self._trailers or (None, None)
        return fields if body is self.body else None

    def divert_body(self, length: int, sink: Callable[[bytes], None]) -> None:
        """Pass the rest of a sized body to `sink` unparsed, and so uncopied."""
        if early := self.body.read_nowait():
            sink(early)
        if not self.body.is_eof():
            self.body_left = length - self.body.total_bytes
            self.body_sink = sink
            self._parser = self._new_parser(HttpRequestParser)

    def open_tunnel(self, receive: Callable[[bytes], None]) -> None:
        """Hand over the connection, with any bytes that came right behind the handshake."""
        early = self._upgrade_tail
        self._upgrade_tail = b""
        self.tunnel = receive
        self._read_on(QUEUED_REQUESTS)
        if early:
            receive(early)

    def pause(self) -> None:
        self._stop_reading(THROTTLED)

    def resume(self) -> None:
        self._read_on(THROTTLED)

    def pause_reading(self) -> None:
        """A body's `StreamReader` calls this and `resume_reading`."""
        self._stop_reading(UNREAD_BODY)
        self.recount()

    def resume_reading(self, resume_parser: bool = True) -> None:
        if self._paused_for & UNREAD_BODY:
            self._read_on(UNREAD_BODY)
            self.recount()

    def data_received(self, data: bytes) -> None:
        if self.tunnel is not None:
            self.tunnel(data)
        elif self._waiter is not None and data[:4] in _USUAL_STARTS and not self._head_bytes:
            self._opening = None
            self._take_head(data)
        elif self.body_left:
            self._pass_body(data)
        elif self._upgrade_tail is not None:
            self._upgrade_tail += data
            if len(self._upgrade_tail) > READ_BUFFER:
                self._stop_reading(QUEUED_REQUESTS)
        elif self._opening is not None and self._begins_http2(data):
            return
        elif self._waiter is not None:
            self._admit_any_method(data)
            self._take_head(data)
        else:
            self._take_more(data)

    def _take_head(self, data: bytes) -> None:
        """No request is being served, or waits."""
        if not self._parse(data):
            self._count_overhead(len(data))
            return self.head_began()
        message, body = self._queue[0]
        if len(self._queue) > 1:
            self._count_ahead(len(data))
        elif message.upgrade and message.headers.get("Upgrade") == "h2c":
            self._ignore_upgrade(data)
        if message.chunked and "Trailer" in message.headers:
            reader = TrailerReader()
            self._trailers = body, reader.fields
            self._trailer_reader = reader if reader.feed(data.partition(b"\r\n\r\n")[2]) else None

    def _ignore_upgrade(self, data: bytes) -> None:
        """Keep the connection of a client that offers h2c with every request, as Java's does.

        The parser drops whatever follows such a request in the same read, so a request that is
        still marked as an upgrade is its connection's last. Here the parser has dropped nothing,
        and the rest of the body goes past it.
        """
        message, body = self._queue[0]
        is_alone = data[:1].isalpha() and len(data.partition(b"\r\n\r\n")[2]) == body.total_bytes
        if is_alone and not message.chunked and self._upgrade_tail is None:
            self._queue[0] = message._replace(upgrade=False), body
            self._parser = self._new_parser(HttpRequestParser)
            if not body.is_eof():
                self.body_left = int(message.headers["Content-Length"]) - body.total_bytes
                self.body_sink = body.feed_data

    def _take_more(self, data: bytes) -> None:
        """The rest of a body, or requests that are sent ahead of their turn."""
        newest = self._newest_body
        before = newest.total_bytes, newest.is_eof()
        if self._trailer_reader is not None and not self._trailer_reader.feed(data):
            self._trailer_reader = None
        if self._parse(data) or (newest.total_bytes, newest.is_eof()) != before:
            self._head_bytes = 0
        else:
            self._count_overhead(len(data))
        if self._queue:
            self._count_ahead(len(data))

    def _parse(self, data: bytes) -> bool:
        """Says whether that has completed the head of any request."""
        if self._parser is None:
            return False
        try:
            requests, is_upgrade, tail = self._parser.feed_data(data)
        except _PARSER_ERRORS as error:
            self._refuse(_malformed(error))
            return False
        if is_upgrade:
            if requests and requests[-1][0].method == "CONNECT":
                self._queue += requests[:-1]
                self._refuse(_malformed(BadHttpMessage(_NO_CONNECT)))
                return False
            self._upgrade_tail = tail
        if not requests:
            return False
        self._queue += requests
        self._head_bytes = 0
        self._wake()
        return True

    def _queue_emptied(self) -> None:
        """The parser may have stopped with more requests in hand. Read no more until it has not."""
        if self._upgrade_tail is None and self._parse(b""):
            self._stop_reading(QUEUED_REQUESTS)
        else:
            self._ahead = 0
            self._read_on(QUEUED_REQUESTS)

    def _pass_body(self, data: bytes) -> None:
        ours, next_request = data[: self.body_left], data[self.body_left :]
        self.body_left -= len(ours)
        if self.body_sink is not None:
            self.body_sink(ours)
        if not self.body_left:
            self.body_sink = None
            self._newest_body.feed_eof()
            if next_request:
                self._take_more(next_request)

    def _begins_http2(self, data: bytes) -> bool:
        """ALPN has chosen it, or the client just knows. Either way it begins with PRI."""
        opening = (self._opening or b"") + data
        self._opening = opening if len(opening) < len(_HTTP2_START) else None
        tls = self.transport.get_extra_info("ssl_object")
        is_agreed = tls is not None and tls.selected_alpn_protocol() == "h2"
        if not is_agreed and not opening.startswith(_HTTP2_START):
            return False
        self.become_http2(opening)
        return True

    def _admit_any_method(self, data: bytes) -> None:
        """The C parser knows a fixed list of methods, and the Python one takes any.

        What looks like a method may go on with a head that began behind the last request. A new
        parser would take the rest of that head for a request.
        """
        parser = self._parser
        if self._head_bytes or type(parser) is not HttpRequestParser:
            return
        found = _METHOD.match(data)
        if found is None or any(usual.endswith(found[1]) for usual in _USUAL_METHODS):
            return
        if _is_between_requests(parser):
            self._parser = self._new_parser(_AnyMethodParser)
        else:
            text = "malformed request: an unusual method cannot be pipelined"
            self._refuse(Refusal(400, text, reason="bad_framing"))

    def _new_parser(self, kind: type[HttpRequestParser]) -> HttpRequestParser:
        return kind(cast(Any, self), self._loop, READ_BUFFER, **_OPTIONS)

    def _count_overhead(self, size: int) -> None:
        """Bytes that made no request and no body: a head, trailers or a chunk's extension."""
        self._head_bytes += size
        if self._head_bytes > MAX_HEAD:
            self._refuse(_too_large())

    def _count_ahead(self, size: int) -> None:
        """Requests that wait their turn get one head's worth of memory between them."""
        self._ahead += size
        if self._ahead > MAX_HEAD or len(self._queue) >= MAX_QUEUED:
            self._stop_reading(QUEUED_REQUESTS)

    @property
    def _newest_body(self) -> StreamReader:
        return self._queue[-1][1] if self._queue else self.body

    def _refuse(self, refusal: Refusal) -> None:
        """Parse no more. A request whose body is unfinished must not wait for the rest."""
        self._parser = self._trailer_reader = None
        self._fault = self._fault or refusal
        if not (body := self._newest_body).is_eof():
            body.set_exception(error := web.RequestPayloadError(refusal.message))
            # A reader that the end of a chunk has just woken waits again, and would miss it.
            self._loop.call_soon(body.set_exception, error)
        self._wake()

    def _wake(self) -> None:
        waiter = self._waiter
        self._waiter = None
        if waiter is not None and not waiter.done():
            waiter.set_result(None)

    def _stop_reading(self, reason: int) -> None:
        if not self._paused_for and not self.transport.is_closing():
            self.transport.pause_reading()
        self._paused_for |= reason

    def _read_on(self, reason: int) -> None:
        if self._paused_for == reason and not self.transport.is_closing():
            self.transport.resume_reading()
        self._paused_for &= ~reason


def _is_between_requests(parser: HttpRequestParser) -> bool:
    """Asking spoils a parser that is not."""
    try:
        return parser.feed_eof() is None
    except _PARSER_ERRORS:
        return False


def _too_large() -> Refusal:
    text = f"a request has at most {MAX_HEADERS} headers, 64 KiB in a line and 256 KiB in all"
    return Refusal(431, text, reason="headers_too_large")


def _malformed(error: Exception) -> Refusal:
    if not isinstance(error, HttpProcessingError):
        return Refusal(400, "malformed request target", reason="bad_framing")
    if isinstance(error, LineTooLong) or "Too many headers" in error.message:
        return _too_large()
    return Refusal(400, f"malformed request: {parser_cause(error.message)}", reason="bad_framing")
