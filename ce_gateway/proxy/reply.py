"""Writes one answer to the client's transport."""

from aiohttp import HttpVersion11, web
from multidict import CIMultiDict

from ce_gateway.flow import Response
from ce_gateway.metrics import Series
from ce_gateway.proxy.headers import HOP_BY_HOP, SESSION_TOKEN, STATUS_LINES, Names, serialize
from ce_gateway.proxy.server import Client

_OURS = Names([*HOP_BY_HOP, "content-length", SESSION_TOKEN])
_ONE_WRITE = 64 << 10
UNCOUNTED = Series()


class Reply:
    """`status` is 0 until the head has gone."""

    __slots__ = (
        "_chunked",
        "_ends_by_close",
        "_request",
        "client",
        "counted",
        "ended",
        "keep_alive",
        "status",
    )

    def __init__(self, request: web.BaseRequest, client: Client) -> None:
        self._request = request
        self.client = client
        self.keep_alive = request.keep_alive
        self.status = 0
        self.ended = self._chunked = self._ends_by_close = False
        self.counted = UNCOUNTED

    def whole(self, response: Response, body: bytes, length: int | None) -> None:
        """Send all of it in one write. `length` may describe a body that a HEAD leaves out."""
        status = response.status_code
        if status in (204, 304) or self._request.method == "HEAD":
            body = b""
        framing = "" if length is None or status == 204 else f"Content-Length: {length}\r\n"
        head = self._head(response, framing)
        self.counted.value += len(body)
        self._send([head + body] if len(body) < _ONE_WRITE else [head, body])
        self.ended = True

    def start(self, response: Response, length: int | None) -> None:
        if length is not None:
            framing = f"Content-Length: {length}\r\n"
        elif self._request.version >= HttpVersion11:
            framing, self._chunked = "Transfer-Encoding: chunked\r\n", True
        else:
            framing, self.keep_alive, self._ends_by_close = "", False, True
        self._send([self._head(response, framing)])

    def switch(self, response: Response) -> None:
        lines = serialize(response.headers, _OURS)
        head = f"{STATUS_LINES[101]}{lines}Connection: Upgrade\r\nUpgrade: websocket\r\n\r\n"
        self._send([head.encode("utf-8", "surrogateescape")])
        self.status, self.keep_alive = 101, False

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
        self.keep_alive = False
        self.client.break_off(reset=self._ends_by_close)

    def _head(self, response: Response, framing: str) -> bytes:
        if not self.keep_alive:
            framing += "Connection: close\r\n"
        elif self._request.version < HttpVersion11:
            framing += "Connection: keep-alive\r\n"
        lines = serialize(response.headers, _OURS)
        head = f"{STATUS_LINES[response.status_code]}{lines}{framing}\r\n"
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
