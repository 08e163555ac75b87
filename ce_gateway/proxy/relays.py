"""The ways in which an answer that has not fully arrived goes on to the client."""

import asyncio
from collections.abc import Awaitable, Callable
from functools import partial
from typing import TYPE_CHECKING

from ce_gateway.flow import Response
from ce_gateway.proxy import bodies, sse
from ce_gateway.proxy.http1.app_side import Upstream
from ce_gateway.proxy.tunnel import MessageRelay, pass_bytes

if TYPE_CHECKING:
    from ce_gateway.proxy.exchange import Exchange

#: Waits until body bytes may pass, and says whether the rest may pass unasked.
Gate = Callable[[], Awaitable[bool]]


async def stream(
    exchange: "Exchange", response: Response, upstream: Upstream, gate: Gate | None
) -> None:
    """From the upstream's protocol straight to the client's transport, with no task between."""
    reply = exchange.reply
    reply.start(response, upstream.length)
    while gate is not None and (chunk := await upstream.read()):
        gate = None if await gate() else gate
        reply.write([chunk])
        await reply.client.drain()
    reply.write(upstream.take())
    if upstream.remaining and upstream.failure is None:
        await _splice(exchange, upstream)
    reply.client.fed_by(upstream.transport)
    upstream.sink = reply.write
    while not upstream.complete:
        if upstream.failure is not None:
            raise upstream.failure
        await upstream.changed()
    reply.end(upstream.trailers)


async def _splice(exchange: "Exchange", upstream: Upstream) -> None:
    def taken(count: int) -> None:
        exchange.reply.counted.value += count
        upstream.remaining -= count

    if (client := exchange.client.transport) is not None:
        move = exchange.front.proxy.splicer.move
        await move(upstream.transport, client, upstream.remaining, taken, upstream.changed())


async def through_plugins(
    exchange: "Exchange", response: Response, upstream: Upstream, gate: Gate | None
) -> None:
    flow, reply, hooks = exchange.flow, exchange.reply, exchange.front.hooks
    limit = exchange.front.settings.max_buffered_body
    body = bodies.chunks(upstream.read)
    if exchange.protocol == "sse" and hooks.sse_event.implementations:
        encoding = ",".join(response.headers.popall("Content-Encoding", ()))
        body = sse.hooked(sse.decoded(body, encoding), flow, hooks.sse_event, limit)
    if callable(response.stream):
        body = bodies.mapped(body, response.stream)
    if response.stream is False:
        response.content = await bodies.collected(body, limit)
        exchange.responded = True
        await hooks.response.each(flow=flow)
        assert flow.response is not None
        content = flow.response.content or b""
        if gate is None:
            return exchange.answer(flow.response)
        reply.start(flow.response, len(content))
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


async def tunnel(
    exchange: "Exchange", response: Response, upstream: Upstream, gate: Gate | None
) -> None:
    reply, client, hook = exchange.reply, exchange.client, exchange.front.hooks.websocket_message
    reply.switch(response)
    if gate is not None:
        await gate()
    if client.transport is None:
        raise ConnectionResetError
    carry = partial(pass_bytes, client, upstream)
    if hook.implementations:
        limit = exchange.front.settings.max_buffered_body
        carry = partial(MessageRelay(exchange.flow, hook, limit, client, upstream).run)
    try:
        await carry(exchange.inward, reply.counted)
    except asyncio.CancelledError:
        # Either side may hang up a WebSocket, so the client doing so is no failure.
        reply.ended = exchange.interruption is None
        raise
    reply.ended = True
