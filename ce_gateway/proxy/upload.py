"""A request body that goes to the upstream while the answer may already be coming back."""

import asyncio
from collections.abc import AsyncIterator
from time import perf_counter
from typing import TYPE_CHECKING

from ce_gateway.errors import Refusal
from ce_gateway.proxy import bodies
from ce_gateway.proxy.http1.app_side import Upstream
from ce_gateway.routing.incoming import invite_body, read_some

if TYPE_CHECKING:
    from ce_gateway.proxy.exchange import Exchange


class Upload:
    """`given` replaces the client's body. `length` is None for one that goes in chunks."""

    _upstream: Upstream
    _task: asyncio.Task[None]

    def __init__(
        self, exchange: "Exchange", given: tuple[AsyncIterator[bytes], int | None] | None
    ) -> None:
        self._exchange = exchange
        self._done = False
        self._untouched = False
        stream = exchange.flow.request.stream
        if given is not None:
            self._body, self.length = given
        elif callable(stream):
            self._body, self.length = bodies.mapped(self._incoming(), stream), None
        else:
            self._body, self.length = self._incoming(), exchange.request.content_length
            self._untouched = True

    def start(self, upstream: Upstream, patience: float) -> None:
        """The app has `patience` seconds from the body's end to answer."""
        self._upstream = upstream
        self._task = asyncio.create_task(self._send(patience))

    def stop(self) -> bool:
        """Says whether all of it was sent."""
        self._task.cancel()
        client, upstream = self._exchange.client, self._upstream
        client.body_sink = None
        if self._untouched and upstream.feeder is not None:
            upstream.feeder = None
            if client.transport is not None and not client.transport.is_closing():
                client.transport.resume_reading()
        return self._done

    async def _incoming(self) -> AsyncIterator[bytes]:
        exchange, client = self._exchange, self._exchange.client
        invite_body(exchange.request)
        while chunk := await read_some(client.body):
            yield chunk
            if self._untouched and self.length and client.divert_body(self.length, self._write):
                await self._splice()
                self._upstream.feeder = client.transport
                await client.body.wait_eof()
        exchange.front.hooks.request.notify(flow=exchange.flow)

    async def _splice(self) -> None:
        exchange, client = self._exchange, self._exchange.client

        def taken(count: int) -> None:
            exchange.inward.value += count
            client.body_left -= count

        if client.transport is not None:
            move, app = exchange.front.proxy.splicer.move, self._upstream.transport
            stopped = asyncio.get_running_loop().create_future()
            if not await move(client.transport, app, client.body_left, taken, stopped):
                self._upstream.was_reset = True

    def _write(self, chunk: bytes) -> None:
        transport = self._upstream.transport
        if chunk and not transport.is_closing():
            self._exchange.inward.value += len(chunk)
            if self.length is None:
                transport.writelines([b"%x\r\n" % len(chunk), chunk, b"\r\n"])
            else:
                transport.write(chunk)

    async def _send(self, patience: float) -> None:
        upstream = self._upstream
        try:
            async for chunk in self._body:
                self._write(chunk)
                await upstream.drain()
                if upstream.transport.is_closing():
                    return
        except Refusal as refusal:
            upstream.fail(refusal)
        except Exception:
            upstream.fail(Refusal(400, "the request body broke off", reason="bad_framing"))
        else:
            self._done = not upstream.transport.is_closing()
            if self._done and self.length is None:
                upstream.transport.write(b"0\r\n\r\n")
            if not upstream.status:
                upstream.deadline = perf_counter() + patience
