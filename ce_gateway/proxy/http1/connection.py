"""Serves a client's requests in turn, and writes their answers. It uses aiohttp's internals."""

import asyncio
import re
import socket
import struct
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Protocol, cast

from aiohttp import HttpVersion11, web
from aiohttp.helpers import rfc822_formatted_time
from aiohttp.http import RawRequestMessage, StreamWriter
from aiohttp.web_protocol import _ErrInfo
from multidict import CIMultiDictProxy

from ce_gateway.errors import REFUSAL, Refusal
from ce_gateway.flow import Response
from ce_gateway.proxy.headers import REQUEST_ID, Origin
from ce_gateway.proxy.http1.receiver import IDLE_TIMEOUT, Receiver, malformed
from ce_gateway.proxy.http1.splice import Splicer
from ce_gateway.proxy.sides import SENT, ClientSide, Route, Side
from ce_gateway.routing.incoming import read_some
from ce_gateway.runtime.buffers import Buffers
from ce_gateway.runtime.ids import next_serial, request_id
from ce_gateway.runtime.logs import current_request
from ce_gateway.runtime.writes import Writes, close_soon

LINGER_SECONDS = 10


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


class Connection(Receiver):
    """`side`, `message` and `reusable` are those of the request being served."""

    __slots__ = (
        "_stalled",
        "_unsent",
        "_wrapped",
        "feeder",
        "ip",
        "message",
        "origin",
        "reusable",
        "scheme",
        "server",
        "side",
        "task",
    )
    message: RawRequestMessage
    side: ClientSide
    task: asyncio.Task[None]

    def __init__(self, server: Host) -> None:
        super().__init__(cast(web.Server, server), server.header_timeout)
        self.server = server
        self._stalled = 0.0
        self._next_keepalive_close_time = self._loop.time() + IDLE_TIMEOUT
        self._unsent = b""
        self._wrapped: web.BaseRequest | None = None
        self.origin: Origin | None = None
        #: The side whose bytes are being written to this client. It pauses when we do.
        self.feeder: Side | None = None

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
                    self.refuse_head(malformed(message.exc))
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

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        super().connection_made(transport)
        self.ip = str((self.peername or ("",))[0])
        self.scheme = "https" if self.ssl_context else "http"
        assert self._task_handler is not None
        self.task = self._task_handler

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

    def become_http2(self, transport: asyncio.Transport, opening: bytes) -> None:
        self.server.adopt(transport, self.ip, self.scheme, opening)

    def refuse_head(self, refusal: Refusal) -> None:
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
