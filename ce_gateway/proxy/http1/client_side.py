"""A client's connection as the `ClientSide` of the request that it is serving."""

import asyncio
import socket
import struct
from http import HTTPStatus

from aiohttp import HttpVersion11, web
from aiohttp.hdrs import CONTENT_LENGTH
from aiohttp.http import RawRequestMessage
from multidict import CIMultiDict, CIMultiDictProxy

from ce_gateway.errors import Refusal
from ce_gateway.flow import Response
from ce_gateway.proxy import handlers
from ce_gateway.proxy.headers import SET_FOR_CLIENT, Peer, require_known_expectation, serialize
from ce_gateway.proxy.http1.receiver import Receiver
from ce_gateway.proxy.http1.splice import Splicer
from ce_gateway.proxy.sides import AppSide, HeaderEdit, Side, Stall, Upgrade
from ce_gateway.routing.incoming import read_some
from ce_gateway.runtime.buffers import Buffers
from ce_gateway.runtime.ids import ID_PREFIX
from ce_gateway.runtime.writes import Writes, close_soon

_PHRASES = {status.value: status.phrase for status in HTTPStatus}
_STATUS_LINES = {code: f"HTTP/1.1 {code} {_PHRASES.get(code, '')}\r\n" for code in range(101, 1000)}
_ONE_WRITE = 64 << 10


class Incoming(Receiver):
    """The writing half of a connection. `Connection` sets its fields anew for each request."""

    __slots__ = (
        "_chunked",
        "_drained",
        "_ends_by_close",
        "_feeder",
        "_invited",
        "_request",
        "_splicer",
        "_unsent",
        "_writes",
        "buffers",
        "ended",
        "has_body",
        "header_edits",
        "headers",
        "message",
        "method",
        "peer",
        "reusable",
        "serial",
        "stalled_since",
        "status",
        "target",
        "task",
    )
    peer: Peer
    task: asyncio.Task[None]
    message: RawRequestMessage
    method: str
    target: str
    headers: CIMultiDictProxy[str]
    header_edits: tuple[HeaderEdit, ...]
    has_body: bool
    serial: int
    status: int

    def __init__(self, writes: Writes, splicer: Splicer, buffers: Buffers) -> None:
        super().__init__()
        self._writes = writes
        self._splicer = splicer
        self.buffers = buffers
        #: Whether another request may follow this one.
        self.reusable = True
        self.stalled_since = 0.0
        self.ended = self._chunked = self._ends_by_close = False
        #: The last request that was asked for its body.
        self._invited = 0
        self._unsent = b""
        self._request: web.BaseRequest | None = None
        self._drained: asyncio.Future[None] | None = None
        #: The side whose bytes are being written to this client. It pauses when we do.
        self._feeder: Side | None = None

    @property
    def closed(self) -> bool:
        return self.transport.is_closing()

    @property
    def socket(self) -> asyncio.Transport | None:
        return None if self.transport.is_closing() else self.transport

    @property
    def length(self) -> int | None:
        stated = self.headers.get(CONTENT_LENGTH)
        return None if stated is None else int(stated)

    @property
    def sent_several_messages(self) -> bool:
        return self.has_body

    def request(self) -> web.BaseRequest:
        if self._request is None:
            self._request = handlers.request_of(self, self.message, self.body, self.transport)
        return self._request

    def upgrade(self) -> Upgrade:
        """Other upgrades, such as h2c, would carry requests past the hooks."""
        headers, message = self.headers, self.message
        codings = [coding.lower() for coding in headers.getall("Transfer-Encoding", ())]
        if codings and (codings != ["chunked"] or message.version < HttpVersion11):
            text = 'Transfer-Encoding must be "chunked" alone, over HTTP/1.1'
            raise Refusal(400, text, reason="bad_framing")
        require_known_expectation(headers)
        is_websocket = message.upgrade and headers.get("Upgrade", "").lower() == "websocket"
        if is_websocket and not self.has_body:
            return "websocket"
        return "trailers" if "trailers" in headers.get("TE", "").lower() else ""

    def invite(self) -> None:
        if self._invited == self.serial:
            return
        self._invited, message = self.serial, self.message
        expects = message.headers.get("Expect", "").lower() == "100-continue"
        if expects and message.version >= HttpVersion11 and not self.status:
            self._send([b"HTTP/1.1 100 Continue\r\n\r\n"])
            self.reusable = not message.should_close and not message.upgrade

    def stalled(self) -> Stall:
        return Stall(self)

    def arrived(self) -> bytes | None:
        body = self.body
        return body.read_nowait() if body.is_eof() else None

    async def read(self) -> bytes:
        self.invite()
        return await read_some(self.body)

    async def pour(self, app: AppSide) -> None:
        length, body = self.length, self.body
        while not app.closed and (chunk := await self.read()):
            app.write([chunk])
            await app.drain()
            if length and not body.is_eof():
                self.divert_body(length, app.pass_on)
                try:
                    await self._splice(app)
                    app.fed_by(self)
                    await body.wait_eof()
                finally:
                    self.body_sink = None
                    app.fed_by(None)
                    self.resume()
                return

    def hint(self, lines: str) -> None:
        if self.message.version >= HttpVersion11:
            self._send([f"{_STATUS_LINES[103]}{lines}\r\n".encode("utf-8", "surrogateescape")])

    def whole(self, response: Response, body: bytes, length: int | None) -> None:
        status = response.status_code
        if status in (204, 304) or self.method == "HEAD":
            body = b""
            length = None if status == 204 else length
        head = self._head(response, length, "")
        self.carried = size = len(body)
        self.ended = True
        if size >= _ONE_WRITE:
            return self._send([head, body])
        # It goes at the end of the loop's turn, and before anything that the next request writes.
        self._unsent = head + body
        self._writes.soon(self._flush)

    def start(self, response: Response, length: int | None) -> None:
        self._chunked = length is None and self.message.version >= HttpVersion11
        self.last_stall = None
        if length is None:
            self._ends_by_close = not self._chunked
            self.reusable &= self._chunked
        framing = "Transfer-Encoding: chunked\r\n" if self._chunked else ""
        self._send([self._head(response, length, framing)])

    def switch(self, response: Response) -> None:
        self.reusable = True  # So that the head has no other word on the connection.
        try:
            head = self._head(response, None, "Connection: Upgrade\r\nUpgrade: websocket\r\n")
        finally:
            self.reusable = False
        self._send([head])

    def write(self, parts: list[bytes]) -> None:
        if not (size := len(parts[0]) if len(parts) == 1 else sum(map(len, parts))):
            return
        self.carried += size
        if not self._chunked:
            self._send(parts)
        elif size >= _ONE_WRITE or len(parts) > 1 or self.full_since:
            self._send([b"%x\r\n" % size, *parts, b"\r\n"])
        elif not self.transport.is_closing():
            # An event: copying it costs less than a write of three pieces.
            self.transport.write(b"%x\r\n%b\r\n" % (size, parts[0]))

    def pass_on(self, data: bytes) -> None:
        if not self.transport.is_closing():
            self.carried += len(data)
            self.transport.write(data)

    def end(self, trailers: CIMultiDict[str] | None = None) -> None:
        if self._chunked:
            self._chunked = False
            lines = serialize(trailers, SET_FOR_CLIENT) if trailers else ""
            self._send([f"0\r\n{lines}\r\n".encode("utf-8", "surrogateescape")])
        self.ended = True

    async def drain(self) -> None:
        if self._drained is not None:
            await asyncio.shield(self._drained)

    def fed_by(self, source: Side | None) -> None:
        self._feeder = source
        if source is not None and self._drained is not None:
            source.pause()

    def pause_writing(self) -> None:
        self._drained = self._drained or self._loop.create_future()
        self.filled()
        if self._feeder is not None:
            self._feeder.pause()
        self.recount()

    def resume_writing(self) -> None:
        if self._drained is not None:
            self._drained.set_result(None)
            self._drained = None
        self.emptied()
        self.recount()
        if self._feeder is not None:
            self._feeder.resume()

    def break_off(self, cause: Refusal | None = None) -> None:
        # A plain close would complete a body that has no length and no chunks.
        if self._ends_by_close and not self.transport.is_closing():
            linger = socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0)
            self.transport.get_extra_info("socket").setsockopt(*linger)
        (self.abort if self._ends_by_close or self._drained else self.close)()

    def cancel(self) -> None:
        self.task.cancel()

    def close(self) -> None:
        self.reusable, self._parser = False, None
        self._flush()
        close_soon(self.transport)

    def abort(self) -> None:
        self.reusable, self._parser = False, None
        self.transport.abort()

    async def _splice(self, app: AppSide) -> None:
        def taken(count: int) -> None:
            app.carried += count
            app.heard_from_client()
            self.body_left -= count

        if self.socket is not None:
            stopped = self._loop.create_future()
            if not await self._splicer.move(self.transport, app, self.body_left, taken, stopped):
                app.was_reset = True

    def _head(self, response: Response, length: int | None, framing: str) -> bytes:
        headers = response.headers
        for edit in self.header_edits:
            edit(headers)
        if not self.reusable:
            framing += "Connection: close\r\n"
        elif self.message.version is not HttpVersion11:
            framing += "Connection: keep-alive\r\n"
        if length is not None:
            framing += f"Content-Length: {length}\r\n"
        stated = headers.pop(CONTENT_LENGTH, None)
        head = (
            f"{_STATUS_LINES[response.status_code]}{serialize(headers, SET_FOR_CLIENT)}{framing}"
            f"X-Request-Id: {ID_PREFIX}{self.serial}\r\n\r\n"
        )
        if stated is not None:
            headers[CONTENT_LENGTH] = stated  # Hooks that follow may read it.
        encoded = head.encode("utf-8", "surrogateescape")
        self.status = response.status_code
        return encoded

    def _flush(self) -> None:
        data = self._unsent
        self._unsent = b""
        if data and not self.transport.is_closing():
            self.transport.write(data)

    def _send(self, parts: list[bytes]) -> None:
        if not self.transport.is_closing():
            self.transport.writelines(parts)
            if self.full_since:
                self.recount()
