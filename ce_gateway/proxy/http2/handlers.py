"""A stream as aiohttp's handlers know a request, so that control routes serve both versions."""

import asyncio
import zlib
from contextlib import AbstractContextManager
from typing import Any, Protocol, cast

from aiohttp import HttpVersion, StreamReader, web
from aiohttp.abc import AbstractStreamWriter
from aiohttp.http import SERVER_SOFTWARE, RawRequestMessage
from multidict import CIMultiDict
from yarl import URL

from ce_gateway.flow import Response
from ce_gateway.proxy.http2.link import MAX_HEAD
from ce_gateway.proxy.sides import ClientSide
from ce_gateway.runtime.buffers import Buffers

MAX_HEADERS = 256
_VERSION = HttpVersion(2, 0)


class Served(ClientSide, Protocol):
    def invite(self) -> None: ...
    def stalled(self) -> AbstractContextManager[None]: ...
    def abort(self) -> None: ...


def request_of(
    side: Served, body: StreamReader, socket: asyncio.Transport, buffers: Buffers
) -> web.BaseRequest:
    path, _, query = side.target.partition("?")
    raw = tuple(
        (name.encode(), value.encode("utf-8", "surrogateescape"))
        for name, value in side.headers.items()
    )
    url = URL.build(path=path, query_string=query, encoded=True)
    message = RawRequestMessage(
        side.method, side.target, _VERSION, side.headers, raw, False, None, False, False, url
    )
    protocol, task = cast(Any, _Protocol(side, socket, buffers)), cast(Any, asyncio.current_task())
    return web.BaseRequest(message, body, protocol, _Writer(side), task, asyncio.get_running_loop())


class _Transport(asyncio.Transport):
    """A handler that drops its client ends the stream, and leaves the others alone."""

    def __init__(self, side: Served, socket: asyncio.Transport) -> None:
        self._side = side
        self._socket = socket

    def get_extra_info(self, name: str, default: Any = None) -> Any:
        return self._socket.get_extra_info(name, default)

    def is_closing(self) -> bool:
        return self._side.closed

    def close(self) -> None:
        self._side.abort()

    def abort(self) -> None:
        self._side.abort()


class _Protocol:
    """A request's `protocol`: what aiohttp, `Front.open` and `routing.incoming` ask of it."""

    max_field_size, max_headers = MAX_HEAD, MAX_HEADERS

    def __init__(self, side: Served, socket: asyncio.Transport, buffers: Buffers) -> None:
        self.side = side
        self.buffers = buffers
        self.invite, self.stalled = side.invite, side.stalled
        self.transport = _Transport(side, socket)
        # Only its truth is used, and a socket that has closed no longer tells.
        self.ssl_context = side.peer.scheme == "https" or None
        self.peername = socket.get_extra_info("peername") or (side.peer.ip, 0)
        self.sockname = socket.get_extra_info("sockname")


class _Writer(AbstractStreamWriter):
    """The head waits for `send_headers` or the body, so that a short answer goes as one."""

    def __init__(self, side: Served) -> None:
        self._side = side
        self._head: Response | None = None
        self._length: int | None = None
        self._packer: Any = None

    async def write_headers(self, status_line: str, headers: CIMultiDict[str]) -> None:
        if headers.get("Server") == SERVER_SOFTWARE:
            del headers["Server"]
        self._head = Response(int(status_line.split()[1]), headers)
        self._length = int(stated) if (stated := headers.get("Content-Length")) else None

    def send_headers(self) -> None:
        if self._head is not None:
            head, self._head = self._head, None
            self._side.start(head, self._length)
            self.output_size += 1  # The router takes any output for an answer that has begun.

    async def write(self, chunk: bytes | bytearray | memoryview) -> None:
        if self._side.closed:
            raise ConnectionResetError("the stream has ended")
        self.send_headers()
        if self._packer is not None:
            chunk = self._packer.compress(chunk) + self._packer.flush(zlib.Z_SYNC_FLUSH)
        self.output_size += len(chunk)
        self._side.pass_on(bytes(chunk))
        await self._side.drain()

    async def write_eof(self, chunk: bytes = b"") -> None:
        if self._packer is not None:
            chunk = self._packer.compress(chunk) + self._packer.flush()
        self.output_size += len(chunk)
        if self._head is not None:
            self._side.whole(self._head, bytes(chunk), self._length)
        else:
            self._side.pass_on(bytes(chunk))
            self._side.end()

    async def drain(self) -> None:
        await self._side.drain()

    def enable_compression(self, encoding: str = "deflate", strategy: int | None = None) -> None:
        self._packer = zlib.compressobj(wbits=zlib.MAX_WBITS + (16 if encoding == "gzip" else 0))

    def enable_chunking(self) -> None:
        """Frames take the place of chunks."""
