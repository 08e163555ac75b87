"""Writes one answer to the client's transport."""

from typing import TYPE_CHECKING

from aiohttp import HttpVersion11
from aiohttp.hdrs import CONTENT_LENGTH
from multidict import CIMultiDict

from ce_gateway.flow import Response
from ce_gateway.metrics import Series
from ce_gateway.proxy.headers import HOP_BY_HOP, SESSION_TOKEN, STATUS_LINES, Names, serialize

if TYPE_CHECKING:
    from ce_gateway.proxy.http1.server import Client

_OURS = Names([*HOP_BY_HOP, "content-length", SESSION_TOKEN])
_ONE_WRITE = 64 << 10
UNCOUNTED = Series()


class Reply:
    """`status` is 0 until the head has gone."""

    __slots__ = ("_chunked", "_ends_by_close", "client", "counted", "ended", "status")

    def __init__(self, client: "Client") -> None:
        self.client = client
        self.status = 0
        self.ended = self._chunked = self._ends_by_close = False
        self.counted = UNCOUNTED

    def whole(self, response: Response, body: bytes, length: int | None) -> None:
        """Send all of it in one write. `length` may describe a body that a HEAD leaves out."""
        status = response.status_code
        if status == 204 or status == 304 or self.client.message.method == "HEAD":
            body = b""
        head = self._head(response, None if status == 204 else length, "")
        self.counted.value += len(body)
        self.ended = True
        if len(body) >= _ONE_WRITE:
            self._send([head, body])
        else:
            self.client.send_last(head + body)

    def start(self, response: Response, length: int | None) -> None:
        if length is None:
            self._chunked = self.client.message.version >= HttpVersion11
            self._ends_by_close = not self._chunked
            self.client.reusable &= self._chunked
        framing = "Transfer-Encoding: chunked\r\n" if self._chunked else ""
        self._send([self._head(response, length, framing)])

    def switch(self, response: Response) -> None:
        lines = serialize(response.headers, _OURS)
        head = f"{STATUS_LINES[101]}{lines}Connection: Upgrade\r\nUpgrade: websocket\r\n\r\n"
        self._send([head.encode("utf-8", "surrogateescape")])
        self.status, self.client.reusable = 101, False

    def write(self, parts: list[bytes]) -> None:
        size = sum(map(len, parts))
        if size:
            self.counted.value += size
            self._send([b"%x\r\n" % size, *parts, b"\r\n"] if self._chunked else parts)

    def end(self, trailers: CIMultiDict[str] | None = None) -> None:
        if self._chunked:
            lines = serialize(trailers, _OURS) if trailers else ""
            self._send([f"0\r\n{lines}\r\n".encode("utf-8", "surrogateescape")])
        self.ended = True

    def break_off(self) -> None:
        self.client.break_off(reset=self._ends_by_close)

    def _head(self, response: Response, length: int | None, framing: str) -> bytes:
        headers, client = response.headers, self.client
        if not client.reusable:
            framing += "Connection: close\r\n"
        elif client.message.version is not HttpVersion11:
            framing += "Connection: keep-alive\r\n"
        if length is not None:
            framing += f"Content-Length: {length}\r\n"
        stated = headers.pop(CONTENT_LENGTH, None)
        head = f"{STATUS_LINES[response.status_code]}{serialize(headers, _OURS)}{framing}\r\n"
        if stated is not None:
            headers[CONTENT_LENGTH] = stated  # Hooks that follow may read it.
        encoded = head.encode("utf-8", "surrogateescape")
        self.status = response.status_code
        return encoded

    def _send(self, parts: list[bytes]) -> None:
        transport = self.client.transport
        if transport is None or transport.is_closing():
            return
        if len(parts) == 1:
            transport.write(parts[0])
        else:
            transport.writelines(parts)
