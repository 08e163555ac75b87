"""One request on a client's connection, and its answer."""

import asyncio
from collections.abc import Callable
from http import HTTPStatus

from aiohttp import EMPTY_PAYLOAD, HttpVersion11, web
from aiohttp.hdrs import CONTENT_LENGTH
from multidict import CIMultiDict

from ce_gateway.errors import Refusal
from ce_gateway.flow import Response
from ce_gateway.proxy.headers import (
    SET_FOR_CLIENT,
    require_known_expectation,
    serialize,
)
from ce_gateway.proxy.http1.connection import Connection
from ce_gateway.proxy.sides import UNCOUNTED, AppSide, Side, Wish
from ce_gateway.routing.incoming import read_some
from ce_gateway.runtime.ids import ID_PREFIX, next_serial

_PHRASES = {status.value: status.phrase for status in HTTPStatus}
_STATUS_LINES = {code: f"HTTP/1.1 {code} {_PHRASES.get(code, '')}\r\n" for code in range(101, 1000)}
_ONE_WRITE = 64 << 10


class Incoming:
    """The `ClientSide` of the request that `peer` is serving."""

    __slots__ = (
        "_chunked",
        "_ends_by_close",
        "_invited",
        "carried",
        "counted",
        "ended",
        "has_body",
        "headers",
        "method",
        "peer",
        "serial",
        "stamps",
        "status",
        "target",
    )

    def __init__(self, peer: Connection) -> None:
        self.peer = peer
        message = peer.message
        self.method, self.target, self.headers = message.method, message.path, message.headers
        self.has_body = peer.body is not EMPTY_PAYLOAD
        self.status = 0
        self.ended = self._chunked = self._ends_by_close = self._invited = False
        self.counted, self.carried = UNCOUNTED, 0
        self.serial = next_serial()
        self.stamps: tuple[Callable[[CIMultiDict[str]], None], ...] = ()

    @property
    def closed(self) -> bool:
        return self.socket is None

    @property
    def socket(self) -> asyncio.Transport | None:
        transport = self.peer.transport
        return None if transport is None or transport.is_closing() else transport

    @property
    def length(self) -> int | None:
        stated = self.headers.get(CONTENT_LENGTH)
        return None if stated is None else int(stated)

    @property
    def trailers(self) -> CIMultiDict[str] | None:
        body, fields = self.peer.trailers or (None, None)
        return fields if body is self.peer.body else None

    @property
    def sent_several_messages(self) -> bool:
        return self.has_body

    def request(self) -> web.BaseRequest:
        return self.peer.request()

    def wish(self) -> Wish:
        """Other upgrades, such as h2c, would carry requests past the hooks."""
        headers, message = self.headers, self.peer.message
        codings = [coding.lower() for coding in headers.getall("Transfer-Encoding", ())]
        if codings and (codings != ["chunked"] or message.version < HttpVersion11):
            text = 'Transfer-Encoding must be "chunked" alone, over HTTP/1.1'
            raise Refusal(400, text, reason="bad_framing")
        require_known_expectation(headers)
        if (
            message.upgrade
            and not self.has_body
            and headers.get("Upgrade", "").lower() == "websocket"
        ):
            return "websocket"
        return "trailers" if "trailers" in headers.get("TE", "").lower() else ""

    def arrived(self) -> bytes | None:
        body = self.peer.body
        return body.read_nowait() if body.is_eof() else None

    async def read(self) -> bytes:
        if not self._invited:
            self._invited = True
            self.peer.invite()
        return await read_some(self.peer.body)

    async def pour(self, app: AppSide) -> None:
        peer, length = self.peer, self.length
        while not app.closed and (chunk := await self.read()):
            app.write([chunk])
            await app.drain()
            if length and peer.divert_body(length, app.pass_on):
                try:
                    await self._splice(app)
                    app.fed_by(self)
                    await peer.body.wait_eof()
                finally:
                    peer.body_sink = None
                    app.fed_by(None)
                    self.resume()

    def hint(self, lines: str) -> None:
        if self.peer.message.version >= HttpVersion11:
            self._send([f"{_STATUS_LINES[103]}{lines}\r\n".encode("utf-8", "surrogateescape")])

    def whole(self, response: Response, body: bytes, length: int | None) -> None:
        status = response.status_code
        if status == 204 or status == 304 or self.method == "HEAD":
            body = b""
        head = self._head(response, None if status == 204 else length, "")
        self.counted.value += len(body)
        self.carried += len(body)
        self.ended = True
        if len(body) >= _ONE_WRITE:
            self._send([head, body])
        else:
            self.peer.send_last(head + body)

    def start(self, response: Response, length: int | None) -> None:
        if length is None:
            self._chunked = self.peer.message.version >= HttpVersion11
            self._ends_by_close = not self._chunked
            self.peer.reusable &= self._chunked
        framing = "Transfer-Encoding: chunked\r\n" if self._chunked else ""
        self._send([self._head(response, length, framing)])

    def switch(self, response: Response) -> None:
        self.peer.reusable = True  # So that the head has no other word on the connection.
        self._send([self._head(response, None, "Connection: Upgrade\r\nUpgrade: websocket\r\n")])
        self.peer.reusable = False

    def write(self, parts: list[bytes]) -> None:
        if not (size := len(parts[0]) if len(parts) == 1 else sum(map(len, parts))):
            return
        self.counted.value += size
        self.carried += size
        if not self._chunked:
            self._send(parts)
        elif size >= _ONE_WRITE or len(parts) > 1:
            self._send([b"%x\r\n" % size, *parts, b"\r\n"])
        elif (transport := self.peer.transport) is not None and not transport.is_closing():
            # An event: copying it costs less than a write of three pieces.
            transport.write(b"%x\r\n%b\r\n" % (size, parts[0]))

    def pass_on(self, data: bytes) -> None:
        transport = self.peer.transport
        if transport is not None and not transport.is_closing():
            self.counted.value += len(data)
            self.carried += len(data)
            transport.write(data)

    def end(self, trailers: CIMultiDict[str] | None = None) -> None:
        if self._chunked:
            lines = serialize(trailers, SET_FOR_CLIENT) if trailers else ""
            self._send([f"0\r\n{lines}\r\n".encode("utf-8", "surrogateescape")])
        self.ended = True

    async def drain(self) -> None:
        await self.peer.drain()

    def fed_by(self, source: Side | None) -> None:
        self.peer.fed_by(source)

    def pause(self) -> None:
        if (socket := self.socket) is not None:
            socket.pause_reading()

    def resume(self) -> None:
        if (socket := self.socket) is not None:
            socket.resume_reading()

    def open_tunnel(self, receive: Callable[[bytes], None]) -> None:
        self.peer.open_tunnel(receive)

    def break_off(self, cause: Refusal | None = None) -> None:
        self.peer.break_off(reset=self._ends_by_close)

    def cancel(self) -> None:
        self.peer.task.cancel()

    async def _splice(self, app: AppSide) -> None:
        peer = self.peer

        def taken(count: int) -> None:
            app.counted.value += count
            app.carried += count
            app.heard_from_client()
            peer.body_left -= count

        if (source := self.socket) is not None and (sink := app.socket) is not None:
            stopped = asyncio.get_running_loop().create_future()
            if not await peer.server.splicer.move(source, sink, peer.body_left, taken, stopped):
                app.was_reset = True

    def _head(self, response: Response, length: int | None, framing: str) -> bytes:
        headers, peer = response.headers, self.peer
        for stamp in self.stamps:
            stamp(headers)
        if not peer.reusable:
            framing += "Connection: close\r\n"
        elif peer.message.version is not HttpVersion11:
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

    def _send(self, parts: list[bytes]) -> None:
        transport = self.peer.transport
        if transport is None or transport.is_closing():
            return
        if len(parts) == 1:
            transport.write(parts[0])
        else:
            transport.writelines(parts)
