"""One request on its way to an upstream, and the answer on its way back."""

import asyncio
from collections.abc import AsyncIterator, Awaitable, Callable
from functools import partial
from time import perf_counter
from typing import TYPE_CHECKING, cast

from aiohttp import web

from ce_gateway.errors import Refusal
from ce_gateway.flow import Flow, Response
from ce_gateway.proxy import bodies, sse, tunnel
from ce_gateway.proxy.headers import HOP_BY_HOP, Names, Origin, end_to_end, serialize
from ce_gateway.proxy.pool import Target
from ce_gateway.proxy.reply import UNCOUNTED, Reply
from ce_gateway.proxy.server import Client, close_soon, invite_body, read_some
from ce_gateway.proxy.upstream import Upstream, UpstreamFailed

if TYPE_CHECKING:
    from ce_gateway.proxy.front import Front
    from ce_gateway.runners.stats import RunnerStats

#: Waits until body bytes may pass, and says whether the rest may pass unasked.
Gate = Callable[[], Awaitable[bool]]

_SAFE_TO_REPEAT = frozenset({"GET", "HEAD", "OPTIONS"})
_HOP_BY_HOP = Names(HOP_BY_HOP)


class Exchange:
    __slots__ = (
        "_arrived",
        "_inward",
        "_target",
        "_task",
        "_upload",
        "_uploaded",
        "_upstream",
        "delivered",
        "flow",
        "front",
        "headers_at",
        "interruption",
        "origin",
        "protocol",
        "reply",
        "request",
        "responded",
        "stats",
    )

    def __init__(
        self, front: "Front", request: web.BaseRequest, flow: Flow, origin: Origin
    ) -> None:
        self.front = front
        self.request = request
        self.flow = flow
        self.origin = origin
        self.reply = Reply(request, cast(Client, request.protocol))
        self.stats: RunnerStats | None = None
        self.protocol = "http"
        #: Whether any byte has been written to an upstream.
        self.delivered = False
        #: Whether the `response` hook has fired.
        self.responded = False
        self.headers_at = 0.0
        self.interruption: Exception | None = None
        self._task = asyncio.current_task()
        self._upstream: Upstream | None = None
        self._upload: asyncio.Task[None] | None = None
        self._uploaded = False
        self._arrived: bytes | None = None
        self._inward = UNCOUNTED

    def interrupt(self, cause: Exception) -> None:
        """Stop from outside. The client gets `cause` if nothing has been sent yet."""
        if self.interruption is None and self._task is not None:
            self.interruption = cause
            self._task.cancel()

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
        self._release()
        self._target = target
        request, proxy = self.flow.request, self.front.proxy
        if "Upgrade" in self.request.headers and self._wants_websocket():
            self.protocol = "websocket"
        if self.stats is not None:
            self._inward = self.stats["stream_transfer_bytes_total", self.protocol, "in"]
        whole = self._whole_body() if body is None else None
        if whole is None and body is None:
            body = self._streamed_body()
        head = self._head(target, extra, len(whole or b"") if body is None else body[1])

        began = perf_counter()
        upstream = proxy.pool.reuse(target, began)
        # The app may close a pooled connection just as it is reused.
        repeat = upstream is not None and body is None and request.method in _SAFE_TO_REPEAT
        while True:
            self._upstream = upstream = upstream or await proxy.pool.connect(target)
            upstream.expect(request.method == "HEAD")
            self.delivered = True
            if body is None:
                self._inward.value += len(whole or b"")
                upstream.transport.write(head + whole if whole else head)
                self._finish_upload(upstream)
            else:
                upstream.transport.write(head)
                self._upload = asyncio.create_task(self._send_body(upstream, *body))
            while not upstream.status and upstream.failure is None:
                await upstream.changed()
            if upstream.failure is None or upstream.status:
                break
            if not repeat or upstream.head_bytes or upstream.failure.reason != "upstream_closed":
                raise upstream.failure
            upstream, repeat = None, False

        self.headers_at = perf_counter()
        if self.stats is not None:
            self.stats.upstream_duration.observe(self.headers_at - began)
        if upstream.status == 101 and self.protocol != "websocket":
            raise UpstreamFailed("malformed", "the app switched protocols unasked")
        return Response(upstream.status, end_to_end(upstream.headers, _HOP_BY_HOP))

    async def read(self, limit: int) -> bytes:
        """The body of the answer from `ask`, for a caller that will not relay it."""
        assert self._upstream is not None
        return await bodies.collected(bodies.chunks(self._upstream.read), limit)

    async def relay(self, response: Response, gate: Gate | None = None) -> None:
        """Pass the answer on. With a `gate`, the body waits for it, but the headers do not."""
        flow, reply, upstream, hooks = self.flow, self.reply, self._upstream, self.front.hooks
        assert upstream is not None
        flow.response = response
        if hooks.responseheaders.implementations:
            await hooks.responseheaders.each(flow=flow)
            if flow.response is not response or response.content is not None:
                self.answer(flow.response)
                return
        if upstream.status != 101:
            kind = upstream.headers.get("Content-Type", "")[:17].lower()
            self.protocol = "sse" if kind == "text/event-stream" else "http"
        if self.stats is not None:
            reply.counted = self.stats["stream_transfer_bytes_total", self.protocol, "out"]

        if upstream.status == 101:
            await self._tunnel(response, upstream, gate)
        elif flow.request.method == "HEAD" or upstream.status in (204, 304):
            kept = self.request.method == "HEAD" or response.status_code in (204, 304)
            reply.whole(response, b"", upstream.length if kept else 0)
        elif self.request.method == "HEAD" or response.status_code in (204, 304):
            reply.whole(response, b"", upstream.length)
        elif response.stream is not True or (
            self.protocol == "sse" and hooks.sse_event.implementations
        ):
            await self._relay_through_plugins(response, upstream, gate)
        elif upstream.complete and gate is None and not upstream.trailers:
            body = b"".join(upstream.take())
            reply.whole(response, body, len(body))
        else:
            reply.start(response, upstream.length)
            while gate is not None and (chunk := await upstream.read()):
                gate = None if await gate() else gate
                reply.write([chunk])
                await reply.client.drain()
            parts = upstream.take()
            reply.client.feeder = upstream.transport
            reply.write(parts)
            upstream.sink = reply.write
            while not upstream.complete:
                if upstream.failure is not None:
                    raise upstream.failure
                await upstream.changed()
            reply.end(upstream.trailers)

    def close(self) -> None:
        self._task = None
        self._release()

    def _wants_websocket(self) -> bool:
        # Other upgrades, such as h2c, would carry requests past the hooks.
        headers = self.request.headers
        return (
            headers["Upgrade"].lower() == "websocket"
            and "upgrade" in ",".join(headers.getall("Connection", ())).lower()
            and not self.request.body_exists
        )

    def _whole_body(self) -> bytes | None:
        """The request body if all of it is here, so that it can go in one write."""
        request, incoming = self.flow.request, self.request.content
        if request.content is not None:
            return request.content
        if self._arrived is None and incoming.is_eof() and request.stream is True:
            self._arrived = incoming.read_nowait()
            if self.front.hooks.request.implementations:
                self.front.hooks.request.notify(flow=self.flow)
        return self._arrived

    def _streamed_body(self) -> tuple[AsyncIterator[bytes], int | None]:
        stream = self.flow.request.stream
        if callable(stream):
            return bodies.mapped(self._incoming(), stream), None
        return self._incoming(), self.request.content_length

    async def _incoming(self) -> AsyncIterator[bytes]:
        invite_body(self.request)
        while chunk := await read_some(self.request.content):
            yield chunk
        self.front.hooks.request.notify(flow=self.flow)

    def _head(self, target: Target, extra: str, length: int | None) -> bytes:
        request, origin = self.flow.request, self.origin
        headers = request.headers
        if self.protocol == "websocket":
            extra += "Connection: Upgrade\r\nUpgrade: websocket\r\n"
            if self.front.hooks.websocket_message.implementations:
                headers.popall("Sec-WebSocket-Extensions", None)
        elif "TE" in self.request.headers and "trailers" in self.request.headers["TE"].lower():
            extra += "TE: trailers\r\nConnection: TE\r\n"
        if length is None:
            extra += "Transfer-Encoding: chunked\r\n"
        elif length or "Content-Length" in headers or self.request.body_exists:
            extra += f"Content-Length: {length}\r\n"
        if prefix := self.flow.prefix:
            extra += f"X-Forwarded-Prefix: {prefix}\r\n"
        if target.headers:
            # On a copy, so that hooks never see the operator's upstream secrets.
            headers = headers.copy()
            headers.update(target.headers)
        host = origin.host if target.preserve_host else target.authority
        return (
            f"{request.method} {target.request_target(request.path)} HTTP/1.1\r\n"
            f"Host: {host}\r\n{serialize(headers, self.front.withheld)}"
            f"X-Forwarded-For: {origin.chain}\r\nX-Forwarded-Host: {origin.host}\r\n"
            f"X-Forwarded-Proto: {origin.scheme}\r\n{extra}\r\n"
        ).encode("utf-8", "surrogateescape")

    async def _send_body(
        self, upstream: Upstream, body: AsyncIterator[bytes], length: int | None
    ) -> None:
        transport = upstream.transport
        try:
            async for chunk in body:
                if transport.is_closing():
                    return
                self._inward.value += len(chunk)
                if length is not None:
                    transport.write(chunk)
                elif chunk:
                    transport.writelines([b"%x\r\n" % len(chunk), chunk, b"\r\n"])
                await upstream.drain()
            if not transport.is_closing():
                if length is None:
                    transport.write(b"0\r\n\r\n")
                self._finish_upload(upstream)
        except Refusal as refusal:
            upstream.fail(refusal)
        except Exception:
            upstream.fail(Refusal(400, "the request body broke off", reason="bad_framing"))

    def _finish_upload(self, upstream: Upstream) -> None:
        self._uploaded = True
        if not upstream.status and not self._target.patient:
            upstream.deadline = perf_counter() + self.front.settings.response_header_timeout

    async def _relay_through_plugins(
        self, response: Response, upstream: Upstream, gate: Gate | None
    ) -> None:
        flow, reply, hooks = self.flow, self.reply, self.front.hooks
        limit = self.front.settings.max_buffered_body
        body = bodies.chunks(upstream.read)
        if self.protocol == "sse" and hooks.sse_event.implementations:
            encoding = ",".join(response.headers.popall("Content-Encoding", ()))
            body = sse.hooked(sse.decoded(body, encoding), flow, hooks.sse_event, limit)
        if callable(response.stream):
            body = bodies.mapped(body, response.stream)
        if response.stream is False:
            response.content = await bodies.collected(body, limit)
            self.responded = True
            await hooks.response.each(flow=flow)
            assert flow.response is not None
            content = flow.response.content or b""
            reply.start(flow.response, len(content))
            if gate is not None:
                await gate()
            reply.write([content])
        else:
            reply.start(response, None)
            async for chunk in body:
                if gate is not None and await gate():
                    gate = None
                reply.write([chunk])
                await reply.client.drain()
        reply.end(upstream.trailers)

    async def _tunnel(self, response: Response, upstream: Upstream, gate: Gate | None) -> None:
        reply, hook = self.reply, self.front.hooks.websocket_message
        reply.switch(response)
        if gate is not None:
            await gate()
        if reply.client.transport is None:
            raise ConnectionResetError
        carry = partial(tunnel.pass_bytes, reply.client, upstream)
        if hook.implementations:
            limit = self.front.settings.max_buffered_body
            carry = partial(tunnel.MessageRelay(self.flow, hook, limit, reply.client, upstream).run)
        try:
            await carry(self._inward, reply.counted)
        except asyncio.CancelledError:
            # Either side may hang up a WebSocket, so the client doing so is no failure.
            reply.ended = self.interruption is None
            raise
        reply.ended = True

    def _release(self) -> None:
        upstream, self._upstream = self._upstream, None
        if self._upload is not None:
            self._upload.cancel()
            self._upload = None
        if upstream is None:
            return
        streamed, self.reply.client.feeder = self.reply.client.feeder, None
        upstream.sink = upstream.feeder = None
        if upstream.complete and upstream.reusable and self._uploaded and not upstream.parts:
            if streamed is not None:
                upstream.transport.resume_reading()
            self.front.proxy.pool.give_back(self._target, upstream, perf_counter())
        elif upstream.status == 101:
            close_soon(upstream.transport)
        else:
            upstream.transport.abort()
        self._uploaded = False
