"""The client's connection. Everything that leans on aiohttp's internals is in this file."""

import asyncio
import re
import socket
import struct
from collections.abc import Awaitable, Callable, Iterator
from contextlib import contextmanager
from typing import Any, Protocol, cast

from aiohttp import EMPTY_PAYLOAD, HttpVersion11, StreamReader, TCPConnector, web
from aiohttp.abc import ResolveResult
from aiohttp.helpers import rfc822_formatted_time
from aiohttp.http import HttpRequestParser, RawRequestMessage, StreamWriter
from aiohttp.http_exceptions import LineTooLong
from aiohttp.http_parser import HttpRequestParserPy
from aiohttp.web_protocol import MAX_MSG_QUEUE_SIZE, RequestPayloadError, _ErrInfo
from multidict import CIMultiDict, CIMultiDictProxy

from ce_gateway.errors import REFUSAL, Refusal
from ce_gateway.flow import Response
from ce_gateway.proxy.headers import REQUEST_ID, Origin
from ce_gateway.proxy.http1.splice import Splicer
from ce_gateway.proxy.http1.trailers import TrailerReader
from ce_gateway.proxy.sides import SENT, ClientSide, Route, Side
from ce_gateway.routing.incoming import parser_cause, read_some
from ce_gateway.runtime.buffers import Buffers
from ce_gateway.runtime.ids import next_serial, request_id
from ce_gateway.runtime.logs import current_request
from ce_gateway.runtime.writes import Writes, close_soon

MAX_LINE = 64 << 10
MAX_HEADERS = 256
MAX_HEAD = 256 << 10
IDLE_TIMEOUT = 90
LINGER_SECONDS = 10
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


#: Takes over a socket that speaks HTTP/2, given its peer's address, its scheme and its first bytes.
Adopt = Callable[[asyncio.Transport, str, str, bytes], None]


class Host(Protocol):
    """The server, as its connections use it."""

    route: Route
    adopt: Adopt
    refuse: Callable[[Exception, web.BaseRequest | str], web.Response]
    new_side: Callable[["Connection"], ClientSide]
    header_timeout: float
    writes: Writes
    splicer: Splicer
    buffers: Buffers


class _Request(web.BaseRequest):
    """An answer that a handler streams itself gets what every other does."""

    async def _prepare_hook(self, response: web.StreamResponse) -> None:
        side = cast(Connection, self.protocol).side
        for stamp in side.stamps:
            stamp(response.headers)
        response.headers[REQUEST_ID] = request_id(side.serial)


class Connection(web.RequestHandler):
    """`side`, `message`, `body` and `reusable` are those of the request being served."""

    __slots__ = (
        "_ahead",
        "_head_bytes",
        "_head_timer",
        "_opening",
        "_stalled",
        "_trailer_reader",
        "_unsent",
        "_wrapped",
        "body",
        "body_left",
        "body_sink",
        "feeder",
        "ip",
        "message",
        "origin",
        "reusable",
        "scheme",
        "server",
        "side",
        "task",
        "trailers",
        "tunnel",
    )
    message: RawRequestMessage
    side: ClientSide
    task: asyncio.Task[None]

    def __init__(self, server: Host) -> None:
        super().__init__(
            cast(web.Server, server),
            loop=asyncio.get_running_loop(),
            access_log=None,  # type: ignore[arg-type]
            keepalive_timeout=IDLE_TIMEOUT,
            read_bufsize=READ_BUFFER,
            **_LIMITS,
        )
        self.server = server
        self._head_timer: asyncio.TimerHandle | None = None
        self._ahead = self._head_bytes = self.body_left = 0
        self._stalled = 0.0
        self._next_keepalive_close_time = self._loop.time() + IDLE_TIMEOUT
        self._unsent = self._opening = b""
        self._trailer_reader: TrailerReader | None = None
        #: The last body that announced trailers, and those.
        self.trailers: tuple[StreamReader, CIMultiDict[str]] | None = None
        self._wrapped: web.BaseRequest | None = None
        self.body: StreamReader = EMPTY_PAYLOAD
        self.body_sink: Callable[[bytes], None] | None = None
        self.origin: Origin | None = None
        #: The side whose bytes are being written to this client. It pauses when we do.
        self.feeder: Side | None = None
        #: Takes every byte from the client once a WebSocket is open.
        self.tunnel: Callable[[bytes], None] | None = None

    async def start(self) -> None:
        """Serve requests in turn.

        aiohttp's own loop makes a task, a request and a writer for each, which would be a fifth
        of what proxying it costs. Here a request that is proxied needs none of them.
        """
        loop, queue = self._loop, self._messages
        route, new_side = self.server.route, self.server.new_side
        try:
            while not self._force_close:
                if not queue:
                    self._waiter = loop.create_future()
                    await self._waiter
                    self._waiter = None
                message, self.body = queue.popleft()
                assert self._parser is not None
                self._parser.message_consumed()
                if not queue:
                    self._ahead = 0
                    if self._buffer_paused:
                        self._resume_reading_if_drained()
                self._wrapped = None
                if isinstance(message, _ErrInfo):
                    self._refuse_head(_malformed(message.exc))
                    return
                self.message = message if message.path[0] == "/" else _by_its_target(message)
                # What follows a refused upgrade is not a request.
                self.reusable = not message.should_close and not (self._upgraded and not queue)
                self.side = side = new_side(self)
                current_request.set(side.serial)
                has_body = side.has_body
                if has_body and "Expect" in message.headers and not self.body.is_eof():
                    # Unless it is invited, nobody knows whether the body will come.
                    self.reusable = False
                try:
                    response = await route(side)
                except ConnectionError:
                    return
                except Exception as error:
                    response = self.server.refuse(error, self.request())
                if response is not SENT or (has_body and not self.body.is_eof()):
                    await self._finish(response)
                if queue or self._paused:
                    self._flush()
                    await self.drain()
                if not self.reusable:
                    return
                self._next_keepalive_close_time = idle_at = loop.time() + IDLE_TIMEOUT
                if self._keepalive_handle is None:
                    self._keepalive_handle = loop.call_at(idle_at, self._process_keepalive)
        except ConnectionError:
            pass
        finally:
            self._waiter = None
            self.force_close()

    def request(self) -> web.BaseRequest:
        """The request being served, as aiohttp's handlers know it."""
        if self._wrapped is None:
            writer = StreamWriter(self, self._loop)
            self._wrapped = _Request(self.message, self.body, self, writer, self.task, self._loop)
        return self._wrapped

    @property
    def buffers(self) -> Buffers:
        return self.server.buffers

    @contextmanager
    def stalled(self) -> Iterator[None]:
        self._stalled = self._loop.time()
        try:
            yield
        finally:
            self._stalled = 0.0

    @property
    def useless_since(self) -> float | None:
        """None while it is being served. One that stalls a request counts as idle for longer."""
        if self._stalled:
            return self._stalled - IDLE_TIMEOUT
        is_idle = self._waiter is not None and not self._messages
        return self._next_keepalive_close_time - IDLE_TIMEOUT if is_idle else None

    def shed(self) -> None:
        if self._stalled:
            self._abort()
        self.force_close()

    def _abort(self) -> None:
        if self.transport is not None:
            self.transport.abort()
        self.force_close()

    def invite(self) -> None:
        """Answer `Expect: 100-continue`."""
        message = self.message
        expects = message.headers.get("Expect", "").lower() == "100-continue"
        if expects and message.version >= HttpVersion11 and self.transport is not None:
            self.transport.write(b"HTTP/1.1 100 Continue\r\n\r\n")
            self.reusable = not message.should_close

    def send_last(self, data: bytes) -> None:
        """Write the end of an answer. It goes before anything that the next request writes."""
        self._unsent = data
        self.server.writes.soon(self._flush)

    def _flush(self) -> None:
        data, self._unsent = self._unsent, b""
        if data and self.transport is not None and not self.transport.is_closing():
            self.transport.write(data)

    async def _finish(self, response: web.StreamResponse) -> None:
        """Send an aiohttp response, and read past what is left of the request."""
        if type(response) is web.Response and type(response.body) is bytes and _is_plain(response):
            self.reusable &= response.keep_alive is not False
            response.headers["Date"] = rfc822_formatted_time()
            whole = Response(response.status, response.headers)
            self.side.whole(whole, response.body, len(response.body))
            if self._paused:
                with self.stalled(), self.buffers.holding(self._abort) as count:
                    count(len(response.body))
                    await self.drain()
        elif response is not SENT:
            if not self.reusable:
                response.force_close()
            _, lost = await self.finish_response(self.request(), response, None)
            self.reusable = bool(response.keep_alive) and not lost
        if self.body.is_eof():
            return
        await asyncio.sleep(0)  # Lets a cancelled reader of the body leave.
        # Closing on unread bytes would reset the connection before the client had the answer.
        try:
            with self.stalled():
                async with asyncio.timeout(LINGER_SECONDS):
                    while self.transport is not None and not self.body.is_eof():
                        await read_some(self.body)
        except (TimeoutError, Refusal):
            self.reusable = False

    def divert_body(self, length: int, sink: Callable[[bytes], None]) -> bool:
        """Pass the rest of a sized body to `sink` unparsed, and so uncopied, if none is queued."""
        if self.body.is_eof() or self.body._buffer or self._reading_paused:
            return False
        self.body_left, self.body_sink = length - self.body.total_bytes, sink
        self._parser = self._new_parser(HttpRequestParser)
        return True

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        super().connection_made(transport)
        self.ip = str((self.peername or ("",))[0])
        self.scheme = "https" if self.ssl_context else "http"
        assert self._task_handler is not None
        self.task = self._task_handler

    def connection_lost(self, exc: BaseException | None) -> None:
        if self._head_timer is not None:
            self._head_timer.cancel()
        super().connection_lost(exc)

    def data_received(self, data: bytes) -> None:
        if self.tunnel is not None:
            self.tunnel(data)
            return
        if self.body_left:
            self._pass_body(data)
            return
        seen = self._request_count
        newest = self._messages[-1][1] if self._messages else self.body
        received = newest.total_bytes
        awaiting_head = data and not self._messages and (self._waiter is not None or not seen)
        if awaiting_head and data[:4] not in _USUAL_STARTS:
            if not seen and self._head_bytes < len(_HTTP2_START) and self._hand_over(data):
                return
            if not self._head_bytes:
                self._admit_any_method(data)
        elif self._trailer_reader is not None and not self._trailer_reader.feed(data):
            self._trailer_reader = None
        try:
            web.RequestHandler.data_received(self, data)
        except IndexError:  # From yarl, for a target such as "http://[]@/".
            if awaiting_head:
                self._refuse_head(Refusal(400, "malformed request target", reason="bad_framing"))
            self.force_close()
            return
        if self._request_count != seen:
            self._head_bytes = 0
            if self._head_timer is not None:
                self._head_timer.cancel()
                self._head_timer = None
            if awaiting_head and self._messages[0][1] is not EMPTY_PAYLOAD:
                self._watch_for_trailers(data)
            if not awaiting_head and not self.body.is_eof():
                message = self._messages[-1][0]
                if isinstance(message, _ErrInfo):
                    # aiohttp would leave the handler waiting for a body that cannot come.
                    self.body.set_exception(RequestPayloadError(message.message))
        elif newest.total_bytes != received:
            self._head_bytes = 0
        elif data and not self._upgraded:
            self._watch_overhead(len(data), awaiting_head=bool(awaiting_head))
        if not awaiting_head and self._messages:
            # Requests that wait their turn get one head's worth of memory between them.
            self._ahead += len(data)
            if self._ahead > MAX_HEAD and not self._buffer_paused:
                self._pause_reading_for_buffer()

    def fed_by(self, feeder: Side | None) -> None:
        self.feeder = feeder
        if self._paused:
            self.pause_writing()

    def pause_writing(self) -> None:
        self._paused = True
        if self.feeder is not None:
            self.feeder.pause()

    def resume_writing(self) -> None:
        if self._paused:
            super().resume_writing()
        if self.feeder is not None:
            self.feeder.resume()

    async def drain(self) -> None:
        if self._paused and self.transport is not None:
            await self._drain_helper()

    def open_tunnel(self, receive: Callable[[bytes], None]) -> None:
        """Hand over the connection, with any bytes that came right behind the handshake."""
        early, self._message_tail = self._message_tail, b""
        self.tunnel = receive
        self._resume_reading_for_buffer()
        if early:
            receive(early)

    def force_close(self) -> None:
        self._flush()
        if self.transport is not None:
            close_soon(self.transport)
        super().force_close()

    def break_off(self, reset: bool) -> None:
        """End an unfinished answer. `reset` is for a body that a plain close would complete."""
        if self.transport is None:
            return
        if reset and (sock := self.transport.get_extra_info("socket")) is not None:
            sock.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))
        if reset or self._paused:
            self.transport.abort()
        self.force_close()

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
        self.server.adopt(transport, self.ip, self.scheme, opening)
        return True

    def _watch_for_trailers(self, data: bytes) -> None:
        message, body = self._messages[0]
        if not isinstance(message, _ErrInfo) and message.chunked and "Trailer" in message.headers:
            reader = TrailerReader()
            self.trailers = body, reader.fields
            self._trailer_reader = reader if reader.feed(data.partition(b"\r\n\r\n")[2]) else None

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
            limit = self.server.header_timeout
            late = Refusal(408, f"the headers took over {limit:g} s", reason="header_timeout")
            self._head_timer = self._loop.call_later(limit, self._refuse_head, late)

    def _refuse_head(self, refusal: Refusal) -> None:
        self._flush()
        if self.transport is not None:
            current_request.set(serial := next_serial())
            response = self.server.refuse(refusal, self.ip)
            assert isinstance(response.body, bytes)
            head = (
                f"HTTP/1.1 {response.status} {response.reason}\r\nConnection: close\r\n"
                f"{REQUEST_ID}: {request_id(serial)}\r\n"
                f"{REFUSAL}: {response.headers[REFUSAL]}\r\n"
                f"Content-Type: application/json\r\nContent-Length: {len(response.body)}\r\n\r\n"
            )
            self.transport.write(head.encode() + response.body)
            self.force_close()


class ResolvingConnector(TCPConnector):
    """Dials only what `resolve` gives. aiohttp does not ask its resolver about IP literals."""

    def __init__(
        self, resolve: Callable[[str, int], Awaitable[list[ResolveResult]]], **options: Any
    ) -> None:
        super().__init__(**options)
        self.resolve = resolve

    async def _resolve_host(self, host: str, port: int, traces: Any = None) -> list[ResolveResult]:
        return await self.resolve(host, port)


def _by_its_target(message: RawRequestMessage) -> RawRequestMessage:
    """An absolute target's authority outranks the Host header."""
    found = re.match(r"(?i:https?)://([^/?#]*)", message.path)
    if found is None:
        return message
    headers = message.headers.copy()
    headers["Host"] = found[1]
    return message._replace(headers=CIMultiDictProxy(headers))


def _is_plain(response: web.Response) -> bool:
    """Whether aiohttp would add nothing to it but a date and its framing."""
    changed = response.prepared or response._cookies or response.compression
    return not changed and "Content-Type" in response.headers


def _malformed(error: BaseException) -> Refusal:
    message = getattr(error, "message", "")
    if isinstance(error, LineTooLong) or "Too many headers" in message:
        text = f"a request has at most {MAX_HEADERS} headers, 64 KiB in a line and 256 KiB in all"
        return Refusal(431, text, reason="headers_too_large")
    return Refusal(400, f"malformed request: {parser_cause(message)}", reason="bad_framing")
