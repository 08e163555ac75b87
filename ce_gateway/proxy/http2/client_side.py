"""One request on a client's HTTP/2 connection, and its answer."""

import asyncio
import re
from typing import Any

from aiohttp import EMPTY_PAYLOAD, HttpVersion, web
from aiohttp.hdrs import CONTENT_LENGTH, CONTENT_TYPE, COOKIE, HOST
from aiohttp.http import RawRequestMessage
from multidict import CIMultiDict, CIMultiDictProxy
from yarl import URL

from ce_gateway.errors import Refusal
from ce_gateway.flow import Response
from ce_gateway.proxy.handlers import request_of
from ce_gateway.proxy.headers import SET_FOR_CLIENT, Peer, require_known_expectation, serialize
from ce_gateway.proxy.http2 import grpc
from ce_gateway.proxy.http2.fields import decoded, encoded
from ce_gateway.proxy.http2.inbox import Inbox
from ce_gateway.proxy.http2.link import INTERNAL_ERROR, MAX_HEAD, Fields, Link
from ce_gateway.proxy.http2.stream import Stream, Window
from ce_gateway.proxy.sides import AppSide, HeaderEdit, Stall, Upgrade
from ce_gateway.runtime.ids import ID_PREFIX, next_serial

MAX_HEADERS = 256
_VERSION = HttpVersion(2, 0)
#: As on HTTP/1.1. An app might take "post" for the POST that a rule has priced.
_METHOD = re.compile(r"(?!CONNECT$)[A-Z_-]{1,32}")


class Incoming(Stream):
    """The `ClientSide` of a stream. `task` serves it, and is cancelled if the client leaves."""

    __slots__ = (
        "_inbox",
        "_invited",
        "_request",
        "buffers",
        "ended",
        "has_body",
        "header_edits",
        "headers",
        "is_grpc",
        "method",
        "moved",
        "peer",
        "serial",
        "stalled_since",
        "status",
        "target",
        "task",
        "trailers",
    )

    def __init__(
        self, link: Link[Any], peer: Peer, stream: int, fields: Fields, is_last: bool
    ) -> None:
        Stream.__init__(self, link, stream)
        self.peer, self.buffers = peer, link.buffers
        headers = decoded(fields)
        self.method, self.target = headers.pop(":method"), headers.pop(":path", "")
        headers.pop(":scheme", None)
        if (authority := headers.pop(":authority", None)) is not None:
            headers[HOST] = authority
        if COOKIE in headers:
            headers[COOKIE] = "; ".join(headers.getall(COOKIE))
        self.headers = CIMultiDictProxy(headers)
        self.has_body = not is_last
        self.is_grpc = self.method == "POST" and grpc.is_grpc(headers.get(CONTENT_TYPE, ""))
        self.status = 0
        self.ended = self._invited = False
        self.serial = next_serial()
        self.header_edits: tuple[HeaderEdit, ...] = ()
        self.trailers: CIMultiDict[str] | None = None
        self.task: asyncio.Task[None] | None = None
        self.stalled_since = 0.0
        #: How much of the answer had left when a sweep last saw that change, and when that was.
        self.moved = -1, 0.0
        self._request: web.BaseRequest | None = None
        self._inbox: Inbox | None = None
        if not is_last:
            self._window = Window(link, stream)
            self._inbox = Inbox(self._window)

    def require_valid_head(self) -> None:
        headers, method, target = self.headers, self.method, self.target
        if len(headers) > MAX_HEADERS or len(target) + len("".join(headers.values())) > MAX_HEAD:
            text = f"a request on HTTP/2 has at most {MAX_HEADERS} headers, with 64 KiB of values"
            raise Refusal(431, text, reason="headers_too_large")
        if method not in ("GET", "POST") and not _METHOD.fullmatch(method):
            raise Refusal(400, "malformed request: bad method", reason="bad_framing")
        if "#" in target or (target[:1] != "/" and (method, target) != ("OPTIONS", "*")):
            raise Refusal(400, "malformed request target", reason="bad_framing")
        if CONTENT_TYPE in headers and len(headers.getall(CONTENT_TYPE)) > 1:
            raise Refusal(400, "malformed request: two Content-Types", reason="bad_framing")

    @property
    def length(self) -> int | None:
        # Only a body in chunks can bring its trailers to an HTTP/1.1 app.
        stated = None if "Trailer" in self.headers else self.headers.get(CONTENT_LENGTH)
        return None if stated is None else int(stated)

    @property
    def sent_several_messages(self) -> bool:
        return self._inbox is not None and self._inbox.exceeds_one_message

    def request(self) -> web.BaseRequest:
        if self._request is None:
            body = EMPTY_PAYLOAD if self._inbox is None else self._inbox.reader
            self._request = request_of(self, self._message(), body, self._link.transport)
        return self._request

    def upgrade(self) -> Upgrade:
        require_known_expectation(self.headers)
        return "grpc" if self.is_grpc else "trailers" if "TE" in self.headers else ""

    def invite(self) -> None:
        if not self._invited and not self.status and "Expect" in self.headers:
            self._link.inform(self.id, [(b":status", b"100")])
        self._invited = True

    def stalled(self) -> Stall:
        return Stall(self)

    def arrived(self) -> bytes | None:
        if self._inbox is None:
            return b""
        reader = self._inbox.reader
        return reader.read_nowait() if reader.is_eof() else None

    async def read(self) -> bytes:
        if self._inbox is None:
            return b""
        self.invite()
        return await self._inbox.reader.readany()

    async def pour(self, app: AppSide) -> None:
        while not app.closed and (chunk := await self.read()):
            app.write([chunk])
            await app.drain()

    def hint(self, lines: str) -> None:
        self._link.inform(self.id, encoded(f":status: 103\r\n{lines}"))

    def whole(self, response: Response, body: bytes, length: int | None) -> None:
        status = response.status_code
        if self.is_grpc and status >= 400:
            self._head(200, grpc.in_place_of(response, body), None, True)
        else:
            if status == 204 or status == 304 or self.method == "HEAD":
                body = b""
            self._head(status, response.headers, None if status == 204 else length, not body)
            if body and not self.closed:
                self._send(body, True)
        self.status, self.ended = status, True

    def start(self, response: Response, length: int | None) -> None:
        # A gRPC status among the headers counts only if they end the stream.
        is_last = self.is_grpc and grpc.STATUS in response.headers
        self._head(response.status_code, response.headers, length, is_last)
        self.status, self.ended = response.status_code, is_last

    def switch(self, response: Response) -> None:
        raise ConnectionAbortedError("HTTP/2 has no switch of protocols")

    def end(self, trailers: CIMultiDict[str] | None = None) -> None:
        if not self.closed:
            self._link.end(
                self.id, encoded(serialize(trailers, SET_FOR_CLIENT)) if trailers else ()
            )
        self.ended = True

    def break_off(self, cause: Refusal | None = None) -> None:
        if self.closed or self.ended:
            return
        if not self.is_grpc or cause is None:
            self._link.flush()  # A reset would overtake what has been written.
            self._link.reset(self.id, INTERNAL_ERROR)
        elif self.status:
            self._link.end(self.id, encoded(serialize(grpc.status_of(cause), SET_FOR_CLIENT)))
        else:
            headers = grpc.status_of(cause)
            headers[CONTENT_TYPE] = "application/grpc"
            self._head(200, headers, None, True)
        self._shut()

    def cancel(self) -> None:
        if self.task is not None:
            self.task.cancel()

    close = Stream.abort

    def expire(self) -> None:
        """A gRPC deadline is the client's notice that it leaves, whether or not it then does."""
        if not self.closed and not self.ended:
            self.break_off(Refusal(504, "the call's deadline has passed", reason="deadline"))
            self.cancel()

    def finish(self) -> None:
        """Its task is done."""
        self.task = self._request = None
        if not self.ended:
            self.break_off()
        if self._inbox is not None:
            self._inbox.abandon()

    def on_head(self, fields: Fields, is_last: bool) -> None:
        """Only an app answers."""

    def on_data(self, data: bytes, is_last: bool) -> None:
        assert self._inbox is not None
        self._inbox.add(data)
        if is_last:
            self._inbox.end()

    def on_trailers(self, fields: Fields) -> None:
        assert self._inbox is not None
        self.trailers = decoded(fields)
        self._inbox.end()

    def on_closed(self, code: int) -> None:
        if not self.closed and not self.ended:
            self.cancel()
        self._shut()
        if self._inbox is not None:
            self._inbox.abandon()

    def _message(self) -> RawRequestMessage:
        path, _, query = self.target.partition("?")
        raw = tuple(
            (name.encode(), value.encode("utf-8", "surrogateescape"))
            for name, value in self.headers.items()
        )
        url = URL.build(path=path, query_string=query, encoded=True)
        return RawRequestMessage(
            self.method, self.target, _VERSION, self.headers, raw, False, None, False, False, url
        )

    def _head(
        self, status: int, headers: CIMultiDict[str], length: int | None, is_last: bool
    ) -> None:
        for edit in self.header_edits:
            edit(headers)
        stated = headers.pop(CONTENT_LENGTH, None)
        lines = f":status: {status}\r\n{serialize(headers, SET_FOR_CLIENT)}"
        if stated is not None:
            headers[CONTENT_LENGTH] = stated  # Hooks that follow may read it.
        if length is not None and not self.is_grpc:
            lines += f"content-length: {length}\r\n"
        if not self.closed:
            fields = encoded(f"{lines}x-request-id: {ID_PREFIX}{self.serial}")
            self._link.respond(self.id, fields, is_last)
