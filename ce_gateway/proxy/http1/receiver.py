"""Turns a client's bytes into a queue of requests, within limits. It uses aiohttp's internals."""

import asyncio
import re
from collections.abc import Callable
from typing import Any

from aiohttp import EMPTY_PAYLOAD, StreamReader, web
from aiohttp.http import HttpRequestParser
from aiohttp.http_exceptions import HttpProcessingError, LineTooLong
from aiohttp.http_parser import HttpRequestParserPy
from aiohttp.web_protocol import MAX_MSG_QUEUE_SIZE, RequestPayloadError, _ErrInfo
from multidict import CIMultiDict

from ce_gateway.errors import Refusal
from ce_gateway.proxy.http1.trailers import TrailerReader
from ce_gateway.routing.incoming import parser_cause

MAX_LINE = 64 << 10
MAX_HEADERS = 256
MAX_HEAD = 256 << 10
IDLE_TIMEOUT = 90
READ_BUFFER = 256 << 10
_LIMITS: dict[str, Any] = {
    "max_line_size": MAX_LINE,
    "max_field_size": MAX_LINE,
    "max_headers": MAX_HEADERS,
    "auto_decompress": False,
}
_USUAL_STARTS = frozenset({b"GET ", b"POST", b"PUT ", b"HEAD"})
_HTTP2_START = b"PRI "
_OTHER_METHOD = re.compile(rb"(?!(?:GET|POST|PUT|HEAD|DELETE|PATCH|OPTIONS|PRI) )[A-Z_-]{1,32} /")


class Receiver(web.RequestHandler):
    """The reading half of a connection. `body` is that of the request being served."""

    __slots__ = (
        "_ahead",
        "_has_paused",
        "_head_bytes",
        "_head_timeout",
        "_head_timer",
        "_opening",
        "_trailer_reader",
        "body",
        "body_left",
        "body_sink",
        "trailers",
        "tunnel",
    )

    def __init__(self, server: web.Server, head_timeout: float) -> None:
        super().__init__(
            server,
            loop=asyncio.get_running_loop(),
            access_log=None,  # type: ignore[arg-type]
            keepalive_timeout=IDLE_TIMEOUT,
            read_bufsize=READ_BUFFER,
            **_LIMITS,
        )
        self._head_timeout = head_timeout
        self._head_timer: asyncio.TimerHandle | None = None
        self._ahead = self._head_bytes = self.body_left = 0
        self._opening = b""
        self._has_paused = False
        self._trailer_reader: TrailerReader | None = None
        #: The last body that announced trailers, and those.
        self.trailers: tuple[StreamReader, CIMultiDict[str]] | None = None
        self.body: StreamReader = EMPTY_PAYLOAD
        self.body_sink: Callable[[bytes], None] | None = None
        #: Takes every byte from the client once a WebSocket is open.
        self.tunnel: Callable[[bytes], None] | None = None

    def refuse_head(self, refusal: Refusal) -> None:
        """Answer bytes that made no request, and close."""
        raise NotImplementedError

    def become_http2(self, transport: asyncio.Transport, opening: bytes) -> None:
        raise NotImplementedError

    def divert_body(self, length: int, sink: Callable[[bytes], None]) -> bool:
        """Pass the rest of a sized body to `sink` unparsed, and so uncopied, if none is queued."""
        if self.body.is_eof() or self.body._buffer or self._reading_paused:
            return False
        self.body_left, self.body_sink = length - self.body.total_bytes, sink
        self._parser = self._new_parser(HttpRequestParser)
        return True

    def open_tunnel(self, receive: Callable[[bytes], None]) -> None:
        """Hand over the connection, with any bytes that came right behind the handshake."""
        early, self._message_tail = self._message_tail, b""
        self.tunnel = receive
        self._resume_reading_for_buffer()
        if early:
            receive(early)

    def connection_lost(self, exc: BaseException | None) -> None:
        if self._head_timer is not None:
            self._head_timer.cancel()
        super().connection_lost(exc)

    def pause_reading(self) -> None:
        self._has_paused = True
        super().pause_reading()

    def resume_reading(self, resume_parser: bool = True) -> None:
        # aiohttp asks twice for every body, and would run its parser on nothing. But the parser
        # may act on a pause long after it was lifted, and only this wakes it then.
        if self._has_paused:
            super().resume_reading(resume_parser)

    def data_received(self, data: bytes) -> None:
        if self.tunnel is not None:
            self.tunnel(data)
        elif self.body_left:
            self._pass_body(data)
        elif self._messages or self._upgraded or not data:
            self._take_more(data)
        elif self._waiter is not None or not self._request_count:
            self._take_head(data)
        else:
            self._take_more(data)

    def _take_head(self, data: bytes) -> None:
        """No request is being served, or waits."""
        if data[:4] not in _USUAL_STARTS:
            is_first = not self._request_count and self._head_bytes < len(_HTTP2_START)
            if is_first and self._hand_over(data):
                return
            if not self._head_bytes:
                self._admit_any_method(data)
        assert self._parser is not None
        try:
            requests, self._upgraded, self._message_tail = self._parser.feed_data(data)
        except HttpProcessingError as error:
            return self.refuse_head(malformed(error))
        except IndexError:  # From yarl, for a target such as "http://[]@/".
            return self.refuse_head(Refusal(400, "malformed request target", reason="bad_framing"))
        if not requests:
            return self._watch_overhead(len(data), awaiting_head=True)
        self._request_count += 1
        self._messages += requests
        if self._waiter is not None and not self._waiter.done():
            self._waiter.set_result(None)
        if len(requests) >= MAX_MSG_QUEUE_SIZE:
            self._pause_reading_for_buffer()
        if self._head_bytes:
            self._end_head()
        message, body = requests[0]
        if message.chunked and "Trailer" in message.headers:
            reader = TrailerReader()
            self.trailers = body, reader.fields
            self._trailer_reader = reader if reader.feed(data.partition(b"\r\n\r\n")[2]) else None

    def _take_more(self, data: bytes) -> None:
        """The rest of a body, or requests that are sent ahead of their turn."""
        seen = self._request_count
        newest = self._messages[-1][1] if self._messages else self.body
        received = newest.total_bytes
        if self._trailer_reader is not None and not self._trailer_reader.feed(data):
            self._trailer_reader = None
        try:
            super().data_received(data)
        except IndexError:
            return self.force_close()
        if self._request_count != seen:
            self._end_head()
            if isinstance(message := self._messages[-1][0], _ErrInfo) and not self.body.is_eof():
                # aiohttp would leave the handler waiting for a body that cannot come.
                self.body.set_exception(RequestPayloadError(message.message))
        elif newest.total_bytes != received:
            self._head_bytes = 0
        elif data and not self._upgraded:
            self._watch_overhead(len(data), awaiting_head=False)
        if self._messages:
            # Requests that wait their turn get one head's worth of memory between them.
            self._ahead += len(data)
            if self._ahead > MAX_HEAD and not self._buffer_paused:
                self._pause_reading_for_buffer()

    def _end_head(self) -> None:
        self._head_bytes = 0
        if self._head_timer is not None:
            self._head_timer.cancel()
            self._head_timer = None

    def _pass_body(self, data: bytes) -> None:
        ours, next_request = data[: self.body_left], data[self.body_left :]
        self.body_left -= len(ours)
        if self.body_sink is not None:
            self.body_sink(ours)
        if not self.body_left:
            self.body_sink = None
            self.body.feed_eof()
            self.data_received(next_request)

    def _hand_over(self, data: bytes) -> bool:
        """HTTP/2 begins with the same bytes whether ALPN chose it or the client just knows."""
        opening, transport = self._opening + data, self.transport
        if not opening.startswith(_HTTP2_START) or transport is None:
            self._opening = opening[: len(_HTTP2_START)]
            return False
        self.transport = None
        self.connection_lost(None)
        self.become_http2(transport, opening)
        return True

    def _admit_any_method(self, data: bytes) -> None:
        # The C parser knows a fixed list of methods; the Python one takes any.
        if _OTHER_METHOD.match(data) and not isinstance(self._parser, HttpRequestParserPy):
            self._parser = self._new_parser(HttpRequestParserPy)

    def _new_parser(self, kind: type[HttpRequestParser]) -> HttpRequestParser:
        return kind(
            self,
            self._loop,
            READ_BUFFER,
            payload_exception=RequestPayloadError,
            max_msg_queue_size=MAX_MSG_QUEUE_SIZE,
            **_LIMITS,
        )

    def _watch_overhead(self, size: int, awaiting_head: bool) -> None:
        """Bytes that made no request and no body: a head, trailers or a chunk's extension."""
        self._head_bytes += size
        if self._head_bytes > MAX_HEAD:
            self._pause_reading_for_buffer()
            self._close = True  # aiohttp parses no more.
            error = _ErrInfo(431, LineTooLong(b"", MAX_HEAD), "the headers exceed 256 KiB")
            if not self._messages and not self.body.is_eof():
                self.body.set_exception(RequestPayloadError(error.message))
            self._messages.append((error, EMPTY_PAYLOAD))
            if self._waiter is not None and not self._waiter.done():
                self._waiter.set_result(None)
        elif awaiting_head and self._head_timer is None:
            limit = self._head_timeout
            late = Refusal(408, f"the headers took over {limit:g} s", reason="header_timeout")
            self._head_timer = self._loop.call_later(limit, self.refuse_head, late)


def malformed(error: BaseException) -> Refusal:
    message = getattr(error, "message", "")
    if isinstance(error, LineTooLong) or "Too many headers" in message:
        text = f"a request has at most {MAX_HEADERS} headers, 64 KiB in a line and 256 KiB in all"
        return Refusal(431, text, reason="headers_too_large")
    return Refusal(400, f"malformed request: {parser_cause(message)}", reason="bad_framing")
