"""One request on its way to an upstream, and the answer on its way back."""

from collections.abc import AsyncIterator
from inspect import isawaitable
from time import perf_counter
from typing import TYPE_CHECKING

from aiohttp import EMPTY_PAYLOAD, web
from aiohttp.hdrs import CONTENT_LENGTH, CONTENT_TYPE, HOST

from ce_gateway.addresses.paths import strip_prefix
from ce_gateway.flow import Flow, Kind, Request, Response
from ce_gateway.metrics import Series
from ce_gateway.proxy import bodies, relays
from ce_gateway.proxy.headers import HOP_BY_HOP, Names, Origin, keep_end_to_end, serialize
from ce_gateway.proxy.http1.app_side import Upstream, UpstreamFailed
from ce_gateway.proxy.http1.client_side import UNCOUNTED, Reply
from ce_gateway.proxy.http1.pool import Target
from ce_gateway.proxy.http1.server import Client, close_soon
from ce_gateway.proxy.relays import Gate
from ce_gateway.proxy.upload import Upload

if TYPE_CHECKING:
    from ce_gateway.proxy.front import Front
    from ce_gateway.runners.stats import RunnerStats

_SAFE_TO_REPEAT = frozenset({"GET", "HEAD", "OPTIONS"})
_HOP_BY_HOP = Names(HOP_BY_HOP)


class Exchange:
    """A flow for `path`, which is what remains of the request's target after `prefix`."""

    __slots__ = (
        "_arrived",
        "_closed",
        "_delivered",
        "_target",
        "_upload",
        "_upstream",
        "client",
        "flow",
        "front",
        "headers_at",
        "interruption",
        "origin",
        "protocol",
        "reply",
        "responded",
        "stats",
        "unusual",
    )

    def __init__(self, front: "Front", client: Client, kind: Kind, prefix: str, path: str) -> None:
        message = client.message
        headers = message.headers.copy()
        #: Whether the request may have a header that the proxy acts on, such as Expect.
        self.unusual = not front.ignored.harmless.issuperset(headers)
        if self.unusual:
            keep_end_to_end(headers, front.ignored)
        origin = client.origin
        if origin is None or origin.host != headers.get(HOST):
            origin = front.proxy.origin_of(client)
            # A proxy in front of us that passes a base path on reports the one that we stripped.
            if origin.prefix and strip_prefix(prefix, origin.prefix) is None:
                prefix = origin.prefix + prefix
        self.front = front
        self.client = client
        self.origin: Origin = origin
        self.reply = Reply(client)
        self.flow = Flow(kind, Request(message.method, path, headers), origin.client_ip, prefix)
        self.protocol = "http"
        self.stats: RunnerStats | None = None
        self._delivered = False
        #: Whether the `response` hook has fired.
        self.responded = False
        self.headers_at = 0.0
        self.interruption: Exception | None = None
        self._closed = False
        self._upstream: Upstream | None = None
        self._upload: Upload | None = None
        self._arrived: bytes | None = None

    @property
    def request(self) -> web.BaseRequest:
        """The request as the client sent it."""
        return self.client.request()

    @property
    def inward(self) -> Series:
        """The series that counts the request's bytes. SSE describes an answer only."""
        if self.stats is None:
            return UNCOUNTED
        return self.stats.by_protocol["http" if self.protocol == "sse" else self.protocol].inward

    @property
    def delivered(self) -> bool:
        """Whether any byte has been written to an upstream."""
        return self._delivered or (self._upstream is not None and not self._upstream.unsent)

    def interrupt(self, cause: Exception) -> None:
        """Stop from outside. The client gets `cause` if nothing has been sent yet."""
        if self.interruption is None and not self._closed:
            self.interruption = cause
            self.client.task.cancel()

    def answer(self, response: Response) -> None:
        """Answer without an upstream."""
        self.flow.response = response
        body = response.content or b""
        self.reply.whole(response, body, len(body))

    async def ask(
        self,
        target: Target,
        extra: str = "",
        body: tuple[AsyncIterator[bytes], int | None] | None = None,
    ) -> Response:
        """Send the request and wait for the answer's headers. Then `relay`, or `read` and ask anew.

        `extra` is header lines. `body`, with its length if known, replaces the client's.
        """
        if self._upstream is not None:
            self._release()
        self._target = target
        front, stats = self.front, self.stats
        if self.unusual:
            extra += self._negotiate()
        began = perf_counter()
        if body is not None or (whole := self._whole_body()) is None:
            upstream = await self._start_upload(target, extra, Upload(self, body))
            pooled = None
        else:
            message = self._head(target, extra, len(whole)) + whole
            pooled = front.pool.reuse(target, began)
            upstream = pooled or await front.pool.connect(target)
            self._send(upstream, message, began)
            if whole:
                self.inward.value += len(whole)
        while not upstream.status:
            if (failure := upstream.failure) is None:
                await upstream.changed()
            elif upstream is pooled and self._may_repeat(upstream):
                self._release()
                self._send(upstream := await front.pool.connect(target), message, began)
            else:
                raise failure

        self.headers_at = perf_counter()
        if stats is not None:
            stats.upstream_duration.observe(self.headers_at - began)
        if upstream.status == 101 and self.protocol != "websocket":
            raise UpstreamFailed("malformed", "the app switched protocols unasked")
        if not _HOP_BY_HOP.harmless.issuperset(upstream.headers):
            keep_end_to_end(upstream.headers, _HOP_BY_HOP)
        return Response(upstream.status, upstream.headers)

    async def read(self, limit: int) -> bytes:
        """The body of the answer from `ask`, for a caller that will not relay it."""
        assert self._upstream is not None
        return await bodies.collected(bodies.chunks(self._upstream.read), limit)

    async def relay(self, response: Response, gate: Gate | None = None) -> None:
        """Pass the answer on. With a `gate`, the body waits for it, but the headers do not."""
        flow, reply, upstream, hooks = self.flow, self.reply, self._upstream, self.front.hooks
        assert upstream is not None
        status = upstream.status
        if status != 101:
            is_sse = response.headers.get(CONTENT_TYPE, "")[:17].lower() == "text/event-stream"
            self.protocol = "sse" if is_sse else "http"
        flow.response = response
        for plugin in hooks.responseheaders.implementations:
            if (pending := plugin.invoke(flow)) is not None and isawaitable(pending):
                await plugin.finish(pending)
        if flow.response is not response or response.content is not None:
            return self.answer(flow.response)
        if self.stats is not None:
            reply.counted = self.stats.by_protocol[self.protocol].outward

        head_asked = self.client.message.method == "HEAD"
        if status == 101:
            await relays.tunnel(self, response, upstream, gate)
        elif head_asked or response.status_code in (204, 304):
            reply.whole(response, b"", upstream.length)
        elif response.stream is not True or (
            self.protocol == "sse" and hooks.sse_event.implementations
        ):
            await relays.through_plugins(self, response, upstream, gate)
        elif upstream.complete and (gate is None or not upstream.parts) and not upstream.trailers:
            body = b"".join(upstream.take())
            reply.whole(response, body, len(body))
        else:
            await relays.stream(self, response, upstream, gate)

    def start_over(self) -> None:
        """Drop the attempt so far, so that `delivered` tells of the next one alone."""
        if self._upstream is not None:
            self._release()
        self._delivered = False

    def close(self) -> None:
        self._closed = True
        if self._upstream is not None:
            self._release()

    def _send(self, upstream: Upstream, message: bytes, began: float) -> None:
        self._upstream = upstream
        upstream.expect(message, self.flow.request.method == "HEAD")
        upstream.deadline = began + self.front.patience + self._target.patience
        self.front.writes.soon(upstream.flush)

    async def _start_upload(self, target: Target, extra: str, upload: Upload) -> Upstream:
        head, pool = self._head(target, extra, upload.length), self.front.pool
        self._upstream = upstream = pool.reuse(target, perf_counter()) or await pool.connect(target)
        upstream.expect(head, self.flow.request.method == "HEAD")
        upstream.flush()
        self._upload = upload
        upload.start(upstream, self.front.patience + target.patience)
        return upstream

    def _may_repeat(self, upstream: Upstream) -> bool:
        """The app may close a pooled connection just as it is reused."""
        closed = upstream.failure is not None and upstream.failure.reason == "upstream_closed"
        harmless = bool(upstream.unsent) or self.flow.request.method in _SAFE_TO_REPEAT
        return closed and harmless and not upstream.head_bytes

    def _negotiate(self) -> str:
        """The hop-by-hop lines that go on. Other upgrades, such as h2c, would dodge the hooks."""
        headers = self.client.message.headers
        if (
            headers.get("Upgrade", "").lower() == "websocket"
            and self.client.message.upgrade
            and self.client.body is EMPTY_PAYLOAD
        ):
            self.protocol = "websocket"
            if self.front.hooks.websocket_message.implementations:
                self.flow.request.headers.popall("Sec-WebSocket-Extensions", None)
            return "Connection: Upgrade\r\nUpgrade: websocket\r\n"
        if "trailers" in headers.get("TE", "").lower():
            return "TE: trailers\r\nConnection: TE\r\n"
        return ""

    def _whole_body(self) -> bytes | None:
        """The request body if all of it is here, so that it can go in one write."""
        request, incoming = self.flow.request, self.client.body
        if request.content is not None:
            return request.content
        if self._arrived is None and request.stream is True:
            if incoming is EMPTY_PAYLOAD:
                self._arrived = b""
            elif incoming.is_eof():
                self._arrived = incoming.read_nowait()
            else:
                return None
            if self.front.hooks.request.implementations:
                self.front.hooks.request.notify(flow=self.flow)
        return self._arrived

    def _head(self, target: Target, extra: str, length: int | None) -> bytes:
        request, origin, prefix = self.flow.request, self.origin, self.flow.prefix
        # A copy, so that hooks still see what the client sent, and never an upstream's secrets.
        headers = request.headers.copy()
        headers.popall(HOST, None)
        if headers.popall(CONTENT_LENGTH, None) or length != 0:
            chunked = length is None
            extra += (
                "Transfer-Encoding: chunked\r\n" if chunked else f"Content-Length: {length}\r\n"
            )
        elif self.client.body is not EMPTY_PAYLOAD:
            extra += "Content-Length: 0\r\n"
        if target.headers:
            headers.update(target.headers)
        if prefix:
            extra = f"X-Forwarded-Prefix: {prefix}\r\n{extra}"
        path = target.with_query(request.path) if target.query else request.path
        return (
            f"{request.method} {target.path}{path} HTTP/1.1\r\n"
            f"Host: {origin.host if target.preserve_host else target.authority}\r\n"
            f"{serialize(headers, self.front.withheld)}{origin.lines}{extra}\r\n"
        ).encode("utf-8", "surrogateescape")

    def _release(self) -> None:
        upstream, self._upstream = self._upstream, None
        assert upstream is not None
        if not upstream.unsent:
            self._delivered = True
        uploaded = True
        if self._upload is not None:
            uploaded, self._upload = self._upload.stop(), None
        streamed = self.client.feeder is not None
        if streamed:
            self.client.feeder = upstream.sink = upstream.feeder = None
        if upstream.complete and upstream.reusable and uploaded and not upstream.parts:
            if streamed:
                upstream.transport.resume_reading()
            self.front.pool.give_back(self._target, upstream, perf_counter())
        elif upstream.status == 101:
            close_soon(upstream.transport)
        else:
            upstream.transport.abort()
