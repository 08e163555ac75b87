"""A client's HTTP/1.1 connection: one task serves its requests in turn."""

import asyncio
import logging
import re
from collections.abc import Callable
from time import monotonic
from typing import cast

import msgspec
from aiohttp import EMPTY_PAYLOAD, web
from aiohttp.http import RawRequestMessage
from multidict import CIMultiDictProxy

from ce_gateway.errors import REFUSAL, Refusal
from ce_gateway.proxy import handlers
from ce_gateway.proxy.headers import REQUEST_ID, Peer
from ce_gateway.proxy.http1.client_side import Incoming
from ce_gateway.proxy.http1.receiver import READ_BUFFER, UNREAD_BODY
from ce_gateway.proxy.http1.splice import Splicer
from ce_gateway.proxy.sides import SENT, Route
from ce_gateway.routing.incoming import read_some
from ce_gateway.runtime.buffers import Buffers
from ce_gateway.runtime.ids import next_serial, request_id
from ce_gateway.runtime.logs import current_request
from ce_gateway.runtime.writes import Writes

log = logging.getLogger(__name__)

IDLE_TIMEOUT = 90
LINGER_SECONDS = 10

#: Takes over a socket that speaks HTTP/2, given its peer and its first bytes.
Adopt = Callable[[asyncio.Transport, Peer, bytes], None]


class Host(msgspec.Struct, eq=False):
    """What the connections of one listener share."""

    route: Route
    refuse: Callable[[Exception, web.BaseRequest | str], web.Response]
    header_timeout: float
    writes: Writes
    splicer: Splicer
    buffers: Buffers
    #: Called for each new connection, to make room for it.
    on_accept: Callable[[], None]
    adopt: Adopt
    clients: set["Connection"] = set()
    #: When each connection that has a part of a head got the first of it.
    awaiting_head: dict["Connection", float] = {}


class Connection(Incoming):
    __slots__ = ("_server", "idle_since")

    def __init__(self, server: Host) -> None:
        super().__init__(server.writes, server.splicer, server.buffers)
        self._server = server
        self.idle_since = monotonic()

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self.transport = cast(asyncio.Transport, transport)
        self.connected = True
        address = transport.get_extra_info("peername") or ("",)
        self.peer = Peer(address[0], "https" if transport.get_extra_info("sslcontext") else "http")
        self._waiter = self._loop.create_future()
        self._server.clients.add(self)
        self.task = self._loop.create_task(self._serve())

    def connection_lost(self, exc: Exception | None) -> None:
        self.connected = self.reusable = False
        self._server.clients.discard(self)
        self._server.awaiting_head.pop(self, None)
        self.task.cancel()
        if not self.body.is_eof():
            self.body.set_exception(ConnectionResetError("the client left"))
        self._parser = self.tunnel = self.body_sink = self._feeder = None
        self._queue.clear()
        self.resume_writing()

    @property
    def useless_since(self) -> float | None:
        """None while it is being served. One that stalls a request counts as idle for longer."""
        if self.stalled_since:
            return self.stalled_since - IDLE_TIMEOUT
        return None if self._waiter is None else self.idle_since

    def shed(self) -> None:
        (self.abort if self.stalled_since else self.close)()

    def become_http2(self, opening: bytes) -> None:
        self.connection_lost(None)
        self._server.adopt(self.transport, self.peer, opening)

    def head_began(self) -> None:
        self._server.awaiting_head.setdefault(self, monotonic())

    def head_timed_out(self, seconds: float) -> None:
        self._refuse(Refusal(408, f"the headers took over {seconds:g} s", reason="header_timeout"))

    def recount(self) -> None:
        unsent = self.transport.get_write_buffer_size() if self.full_since else 0
        unread = 2 * READ_BUFFER if self._paused_for & UNREAD_BODY else 0
        self.buffers.count(self.abort, unsent + unread if self.connected else 0)

    async def _serve(self) -> None:
        queue, server = self._queue, self._server
        try:
            while self.reusable:
                if not queue and self._fault is None:
                    self.idle_since = monotonic()
                    self._waiter = waiter = self._waiter or self._loop.create_future()
                    await waiter
                if server.awaiting_head:
                    server.awaiting_head.pop(self, None)
                if not queue:
                    return self._answer_fault()
                self._begin_request()
                try:
                    response = await server.route(self)
                except ConnectionError:
                    return
                except Exception as error:
                    response = server.refuse(error, self.request())
                if response is not SENT:
                    await self._send_own(response)
                if self.has_body:
                    if not self.body.is_eof():
                        await self._skip_body()
                    # What is left unread of it must neither stay in memory nor hold up the next.
                    self.body = EMPTY_PAYLOAD
                    self.resume_reading()
                self._request = None
                if queue or self.full_since:
                    self._flush()
                    await self.drain()
        except (ConnectionError, asyncio.CancelledError):
            pass  # A cancelled task would keep its traceback, and so the last request's bodies.
        except Exception:
            log.exception("an answer could not be sent")
            self.break_off()
        finally:
            self._request, self.body = None, EMPTY_PAYLOAD
            if self.connected:
                self.close()

    def _begin_request(self) -> None:
        message, self.body = self._queue.popleft()
        if self._parser is not None:
            self._parser.message_consumed()
        if self._ahead and not self._queue:
            self._queue_emptied()
        self.target = target = message.path
        if target[0] != "/":
            message = _by_its_target(message)
        self.message = message
        self.method = message.method
        self.headers = message.headers
        self.has_body = has_body = self.body is not EMPTY_PAYLOAD
        self.status = self.carried = 0
        self.ended = False
        self.header_edits = ()
        self.serial = serial = next_serial()
        current_request.set(serial)
        # What follows a refused upgrade is not a request.
        if message.should_close or message.upgrade:
            self.reusable = False
        elif has_body and "Expect" in message.headers and not self.body.is_eof():
            # Unless it is invited, nobody knows whether the body will come.
            self.reusable = False

    async def _send_own(self, response: web.StreamResponse) -> None:
        if response.keep_alive is False:
            self.reusable = False
        await handlers.send(self, response)
        if self.full_since:
            with self.stalled():
                await self.drain()

    async def _skip_body(self) -> None:
        """Closing on unread bytes would reset the connection before the client had the answer."""
        await asyncio.sleep(0)  # Lets a cancelled reader of the body leave.
        try:
            with self.stalled():
                async with asyncio.timeout(LINGER_SECONDS):
                    while not self.body.is_eof() and not self.transport.is_closing():
                        await read_some(self.body)
        except (TimeoutError, Refusal):
            self.reusable = False

    def _answer_fault(self) -> None:
        assert self._fault is not None
        current_request.set(serial := next_serial())
        response = self._server.refuse(self._fault, self.peer.ip)
        assert isinstance(response.body, bytes)
        head = (
            f"HTTP/1.1 {response.status} {response.reason}\r\nConnection: close\r\n"
            f"{REQUEST_ID}: {request_id(serial)}\r\n"
            f"{REFUSAL}: {response.headers[REFUSAL]}\r\n"
            f"Content-Type: application/json\r\nContent-Length: {len(response.body)}\r\n\r\n"
        )
        self._flush()
        self._send([head.encode() + response.body])


def _by_its_target(message: RawRequestMessage) -> RawRequestMessage:
    """An absolute target's authority outranks the Host header."""
    found = re.match(r"(?i:https?)://([^/?#]*)", message.path)
    if found is None:
        return message
    headers = message.headers.copy()
    headers["Host"] = found[1]
    return message._replace(headers=CIMultiDictProxy(headers))
