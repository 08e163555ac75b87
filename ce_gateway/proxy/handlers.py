"""A `ClientSide` as aiohttp's handlers know a request, in either version of HTTP."""

import asyncio
import time
import zlib
from email.utils import formatdate
from functools import lru_cache
from typing import Any, cast

from aiohttp import StreamReader, web
from aiohttp.abc import AbstractStreamWriter
from aiohttp.http import SERVER_SOFTWARE, RawRequestMessage
from multidict import CIMultiDict

from ce_gateway.flow import Response
from ce_gateway.proxy.aiohttp_internals import WebSocketProtocol
from ce_gateway.proxy.sides import ClientSide


def request_of(
    side: ClientSide, message: RawRequestMessage, body: StreamReader, socket: asyncio.Transport
) -> web.BaseRequest:
    protocol, task = cast(Any, _Protocol(side, socket)), cast(Any, asyncio.current_task())
    return web.BaseRequest(message, body, protocol, _Writer(side), task, task.get_loop())


async def send(side: ClientSide, response: web.StreamResponse) -> None:
    """Send what a handler has returned, or the end of it."""
    if side.status and not response.prepared:
        # The handler has begun another answer, whose body this one must not pass for.
        if not side.ended:
            side.break_off()
    elif type(response) is web.Response and type(response.body) is bytes and _is_plain(response):
        response.headers["Date"] = _date(int(time.time()))
        side.whole(Response(response.status, response.headers), response.body, len(response.body))
    else:
        await response.prepare(side.request())
        await response.write_eof()


def _is_plain(response: web.Response) -> bool:
    """Whether aiohttp would add nothing to it but a date and its framing."""
    changed = response.prepared or response.compression or response.cookies
    return not changed and "Content-Type" in response.headers


@lru_cache(1)
def _date(now: int) -> str:
    return formatdate(now, usegmt=True)


class _Transport(asyncio.Transport):
    """A handler that drops its client ends its own request, and leaves any others alone."""

    def __init__(self, side: ClientSide, socket: asyncio.Transport) -> None:
        self._side = side
        self._socket = socket

    def get_extra_info(self, name: str, default: Any = None) -> Any:
        return self._socket.get_extra_info(name, default)

    def is_closing(self) -> bool:
        return self._side.closed

    def write(self, data: bytes | bytearray | memoryview) -> None:
        self._side.pass_on(bytes(data))

    def close(self) -> None:
        self._side.close()

    def abort(self) -> None:
        self._side.abort()


class _Protocol(WebSocketProtocol):
    """A request's `protocol`. `Front.open` and `routing.incoming` reach the `side` through it."""

    max_field_size, max_headers = 64 << 10, 256

    def __init__(self, side: ClientSide, socket: asyncio.Transport) -> None:
        self.side = side
        self._socket = socket
        # Only its truth is used, and a socket that has closed no longer tells.
        self.ssl_context = side.peer.scheme == "https" or None
        self.peername = socket.get_extra_info("peername") or (side.peer.ip, 0)
        self.sockname = socket.get_extra_info("sockname")

    @property
    def transport(self) -> _Transport:
        return _Transport(self.side, self._socket)


class _Writer(AbstractStreamWriter):
    """The head waits for `send_headers` or the body, so that a short answer goes as one."""

    _head: Response | None = None
    _length: int | None = None
    _packer: Any = None

    def __init__(self, side: ClientSide) -> None:
        self._side = side
        self._serial = side.serial

    async def write_headers(self, status_line: str, headers: CIMultiDict[str]) -> None:
        if headers.get("Server") == SERVER_SOFTWARE:
            del headers["Server"]
        self._head = Response(int(status_line.split()[1]), headers)
        self._length = int(stated) if (stated := headers.get("Content-Length")) else None

    def send_headers(self) -> None:
        if (head := self._head) is None:
            return
        self._head, side = None, self._open_side()
        self.output_size += 1  # The router takes any output for an answer that has begun.
        if head.status_code == 101:
            side.switch(head)
        elif side.method == "HEAD" or head.status_code in (204, 304):
            side.whole(head, b"", self._length)
        else:
            side.start(head, self._length)

    async def write(self, chunk: bytes | bytearray | memoryview) -> None:
        side = self._open_side()
        self.send_headers()
        if self._packer is not None:
            chunk = self._packer.compress(chunk) + self._packer.flush(zlib.Z_SYNC_FLUSH)
        self._put(side, bytes(chunk))
        # The body of an answer to HEAD is dropped, so no full socket makes its writer wait.
        await (asyncio.sleep(0) if side.ended else side.drain())

    async def write_eof(self, chunk: bytes = b"") -> None:
        side = self._open_side()
        if self._packer is not None:
            chunk = self._packer.compress(chunk) + self._packer.flush()
        if self._head is not None and self._length == len(chunk):
            self.output_size += len(chunk) + 1
            return side.whole(self._head, bytes(chunk), self._length)
        self.send_headers()
        self._put(side, bytes(chunk))
        if side.ended:
            return
        # The next answer on the connection must not pass for the rest of this one.
        (side.break_off if side.carried < (self._length or 0) else side.end)()

    async def drain(self) -> None:
        await self._side.drain()

    def enable_compression(self, encoding: str = "deflate", strategy: int | None = None) -> None:
        self._packer = zlib.compressobj(wbits=zlib.MAX_WBITS + (16 if encoding == "gzip" else 0))

    def enable_chunking(self) -> None:
        """The side frames a body of unknown length in its own way."""

    def _put(self, side: ClientSide, chunk: bytes) -> None:
        self.output_size += len(chunk)
        if not side.ended:
            side.write([chunk if self._length is None else chunk[: self._length - side.carried]])

    def _open_side(self) -> ClientSide:
        """A connection serves other requests later, which a handler's task must not write into."""
        if self._side.closed or self._side.serial != self._serial:
            raise ConnectionResetError("the request has ended")
        return self._side
