"""The client's connection. Everything that leans on aiohttp's internals is in this file."""

import asyncio
import logging
import re
import socket
import struct
from collections.abc import Awaitable, Callable
from typing import Any

from aiohttp import HttpVersion11, StreamReader, web
from aiohttp.http_exceptions import HttpProcessingError, LineTooLong
from aiohttp.http_parser import HttpRequestParserPy
from aiohttp.web_protocol import MAX_MSG_QUEUE_SIZE, RequestPayloadError, _ErrInfo

from ce_gateway.errors import Refusal

log = logging.getLogger(__name__)

MAX_LINE = 64 << 10
MAX_HEADERS = 256
MAX_HEAD = 256 << 10
IDLE_TIMEOUT = 90
FLUSH_TIMEOUT = 30
READ_BUFFER = 256 << 10
_LIMITS: dict[str, Any] = {
    "max_line_size": MAX_LINE,
    "max_field_size": MAX_LINE,
    "max_headers": MAX_HEADERS,
    "auto_decompress": False,
}
_USUAL_STARTS = frozenset({b"GET ", b"POST", b"PUT ", b"HEAD"})
_OTHER_METHOD = re.compile(rb"(?!(?:GET|POST|PUT|HEAD|DELETE|PATCH|OPTIONS|PRI) )[A-Z_-]{1,32} /")


class Sent(web.StreamResponse):
    """Tells aiohttp that the answer has already been written to the transport."""

    def __init__(self, keep_alive: bool) -> None:
        super().__init__()
        self._keep_alive = keep_alive

    async def prepare(self, request: web.BaseRequest) -> None:
        return None

    async def write_eof(self, data: bytes = b"") -> None:
        return None


SENT, SENT_AND_CLOSE = Sent(True), Sent(False)


class Client(web.RequestHandler):
    __slots__ = ("_head_bytes", "_head_timer", "_server", "feeder", "ip", "scheme", "tunnel")

    def __init__(self, server: "Server") -> None:
        super().__init__(
            server,
            loop=asyncio.get_running_loop(),
            access_log=None,  # type: ignore[arg-type]
            keepalive_timeout=IDLE_TIMEOUT,
            read_bufsize=READ_BUFFER,
            **_LIMITS,
        )
        self._server = server
        self._head_timer: asyncio.TimerHandle | None = None
        self._head_bytes = 0
        #: The transport whose bytes are being written to this client. It pauses when we do.
        self.feeder: asyncio.Transport | None = None
        #: Takes every byte from the client once a WebSocket is open.
        self.tunnel: Callable[[bytes], None] | None = None

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        super().connection_made(transport)
        self.ip = str((self.peername or ("",))[0])
        self.scheme = "https" if self.ssl_context else "http"

    def connection_lost(self, exc: BaseException | None) -> None:
        if self._head_timer is not None:
            self._head_timer.cancel()
        super().connection_lost(exc)

    def data_received(self, data: bytes) -> None:
        if self.tunnel is not None:
            self.tunnel(data)
            return
        seen = self._request_count
        awaiting_head = data and not self._messages and (self._waiter is not None or not seen)
        if awaiting_head and data[:4] not in _USUAL_STARTS and not self._head_bytes:
            self._admit_any_method(data)
        super().data_received(data)
        if self._request_count != seen:
            if self._head_timer is not None:
                self._head_timer.cancel()
                self._head_timer, self._head_bytes = None, 0
            message = self._messages[-1][0]
            if isinstance(message, _ErrInfo) and self._current_request is not None:
                # aiohttp would leave the handler waiting for a body that cannot come.
                body = self._current_request.content
                if not body.is_eof():
                    body.set_exception(RequestPayloadError(message.message))
        elif awaiting_head:
            self._watch_partial_head(len(data))

    def pause_writing(self) -> None:
        self._paused = True
        if self.feeder is not None and not self.feeder.is_closing():
            self.feeder.pause_reading()

    def resume_writing(self) -> None:
        if self._paused:
            super().resume_writing()
        if self.feeder is not None and not self.feeder.is_closing():
            self.feeder.resume_reading()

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

    def handle_error(
        self,
        request: web.BaseRequest,
        status: int = 500,
        exc: BaseException | None = None,
        message: str | None = None,
    ) -> web.StreamResponse:
        if isinstance(exc, ConnectionError):
            raise exc
        if not isinstance(exc, HttpProcessingError):
            return super().handle_error(request, status, exc, message)
        if isinstance(exc, LineTooLong) or "Too many headers" in exc.message:
            text = f"a request has at most {MAX_HEADERS} headers, and 64 KiB in a line"
            refusal = Refusal(431, text, reason="headers_too_large")
        else:
            refusal = Refusal(
                400, f"malformed request: {_cause(exc.message)}", reason="bad_framing"
            )
        response = self._server.refuse(refusal)
        response.force_close()
        return response

    def _admit_any_method(self, data: bytes) -> None:
        # The C parser knows a fixed list of methods; the Python one takes any.
        if _OTHER_METHOD.match(data) and not isinstance(self._parser, HttpRequestParserPy):
            self._parser = HttpRequestParserPy(
                self,
                self._loop,
                READ_BUFFER,
                payload_exception=RequestPayloadError,
                max_msg_queue_size=MAX_MSG_QUEUE_SIZE,
                **_LIMITS,
            )

    def _watch_partial_head(self, size: int) -> None:
        self._head_bytes += size
        if self._head_bytes > MAX_HEAD:
            self._refuse_head(
                Refusal(431, "the headers exceed 256 KiB", reason="headers_too_large")
            )
        elif self._head_timer is None:
            limit = self._server.header_timeout
            late = Refusal(408, f"the headers took over {limit:g} s", reason="header_timeout")
            self._head_timer = self._loop.call_later(limit, self._refuse_head, late)

    def _refuse_head(self, refusal: Refusal) -> None:
        if self.transport is not None:
            response = self._server.refuse(refusal)
            assert isinstance(response.body, bytes)
            head = (
                f"HTTP/1.1 {response.status} {response.reason}\r\nConnection: close\r\n"
                f"Content-Type: application/json\r\nContent-Length: {len(response.body)}\r\n\r\n"
            )
            self.transport.write(head.encode() + response.body)
            self.force_close()


class Server(web.Server):
    def __init__(
        self,
        handler: Callable[[web.BaseRequest], Awaitable[web.StreamResponse]],
        refuse: Callable[[Refusal], web.Response],
        header_timeout: float,
    ) -> None:
        super().__init__(handler, handler_cancellation=True)
        self.refuse = refuse
        self.header_timeout = header_timeout

    def __call__(self) -> Client:
        return Client(self)

    def __len__(self) -> int:
        return len(self._connections)

    async def close(self) -> None:
        """Cancel what is still running and drop every connection."""
        clients = self.connections
        tasks = [client._task_handler for client in clients if client._task_handler]
        for task in tasks:
            task.cancel()
        if tasks:
            await asyncio.wait(tasks, timeout=1)
        for client in clients:
            client.force_close()


def close_soon(transport: asyncio.Transport) -> None:
    """Close after flushing, but do not wait for ever on a peer that has stopped reading."""
    if not transport.is_closing():
        if transport.get_write_buffer_size():
            asyncio.get_running_loop().call_later(FLUSH_TIMEOUT, transport.abort)
        transport.close()


def invite_body(request: web.BaseRequest) -> None:
    """Answer `Expect: 100-continue`. Call it only once the body is wanted."""
    expects = request.headers.get("Expect", "").lower() == "100-continue"
    if expects and request.version >= HttpVersion11 and request.transport is not None:
        request.transport.write(b"HTTP/1.1 100 Continue\r\n\r\n")


async def read_some(body: StreamReader) -> bytes:
    """The next bytes of a request body, or none at its end."""
    try:
        return await body.readany()
    except (RequestPayloadError, HttpProcessingError) as error:
        text = f"malformed request body: {_cause(getattr(error, 'message', str(error)))}"
        raise Refusal(400, text, reason="bad_framing") from None


async def read_whole(request: web.BaseRequest, limit: int, seconds: float, too_large: int) -> bytes:
    body = request.content
    parts: list[bytes] = []
    if body.is_eof():
        parts.append(body.read_nowait())
        size = len(parts[0])
    elif (size := request.content_length or 0) <= limit:
        invite_body(request)
        size = 0
        try:
            async with asyncio.timeout(seconds):
                while size <= limit and (part := await read_some(body)):
                    parts.append(part)
                    size += len(part)
        except TimeoutError:
            raise Refusal(408, f"the body took over {seconds:g} s", reason="body_timeout") from None
    if size > limit:
        raise Refusal(too_large, f"the body is larger than {limit} bytes", reason="body_too_large")
    return b"".join(parts)


def _cause(message: str) -> str:
    """aiohttp's reason, without the bytes of the request that it quotes."""
    return " ".join(re.split(r"""\s+b['"]""", message, maxsplit=1)[0].split()).rstrip(":")[:120]
