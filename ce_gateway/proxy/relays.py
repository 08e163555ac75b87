"""The ways in which an answer that has not fully arrived goes on to the client."""

from collections.abc import AsyncIterator, Awaitable, Callable
from typing import Protocol

from ce_gateway.errors import Refusal
from ce_gateway.flow import Flow, Response
from ce_gateway.proxy import bodies, sse
from ce_gateway.proxy.sides import AppSide, ClientSide

#: Waits until body bytes may pass, and says whether the rest may pass unasked.
Gate = Callable[[], Awaitable[bool]]
#: Maps each chunk of a body, and gets b"" at its end.
Tap = Callable[[bytes], bytes]


class Toll(Protocol):
    """What payment asks of an answer. With a `gate`, the body waits but the headers do not."""

    gate: Gate | None
    tap: Tap | None

    def before_answer(self, response: Response) -> Awaitable[None] | None:
        """Plugins have seen the head, and nothing has gone to the client."""


async def stream(client: ClientSide, response: Response, app: AppSide, gate: Gate | None) -> None:
    """From one side straight to the other, with no task between."""
    client.start(response, app.length)
    while gate is not None and (chunk := await app.read()):
        gate = None if await gate() else gate
        client.write([chunk])
        await client.drain()
    try:
        await app.pour(client)
    finally:
        client.fed_by(None)
    client.end(app.trailers)


async def tapped(client: ClientSide, response: Response, app: AppSide, tap: Tap) -> None:
    """Like `stream`: the tap runs where the bytes arrive."""

    def write(parts: list[bytes]) -> None:
        try:
            if chunk := b"".join(parts):
                client.write([bodies.apply(tap, chunk)])
        except Refusal as refusal:
            failures.append(refusal)
            app.fail(refusal)

    failures: list[Refusal] = []
    client.start(response, None)
    try:
        await app.pour(client, write)
    finally:
        client.fed_by(None)
    if failures:
        raise failures[0]
    client.write([bodies.apply(tap, b"")])
    client.end(app.trailers)


def edited(
    flow: Flow, response: Response, app: AppSide, is_sse: bool, limit: int, tap: Tap | None
) -> AsyncIterator[bytes]:
    """The body after the plugins that see it as it passes."""
    body = bodies.chunks(app.read)
    if tap is not None:
        body = bodies.mapped(body, tap)
    if is_sse and flow.hooks.sse_event.implementations:
        encoding = ",".join(response.headers.popall("Content-Encoding", ()))
        body = sse.hooked(sse.decoded(body, encoding), flow, limit)
    return bodies.mapped(body, response.stream) if callable(response.stream) else body


async def chunks(
    client: ClientSide,
    response: Response,
    body: AsyncIterator[bytes],
    app: AppSide,
    gate: Gate | None,
) -> None:
    client.start(response, None)
    async for chunk in body:
        if gate is not None and await gate():
            gate = None
        client.write([chunk])
        await client.drain()
    client.end(app.trailers)


async def buffered(client: ClientSide, response: Response, app: AppSide, gate: Gate | None) -> None:
    content = response.content or b""
    if gate is None and not app.trailers:
        return client.whole(response, content, len(content))
    client.start(response, None if app.trailers else len(content))
    if gate is not None:
        await gate()
    client.write([content])
    client.end(app.trailers)
