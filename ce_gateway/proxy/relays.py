"""The ways in which an answer that has not fully arrived goes on to the client."""

import asyncio
from collections.abc import AsyncIterator, Awaitable, Callable
from typing import Protocol

import msgspec

from ce_gateway.errors import Refusal
from ce_gateway.flow import Flow, Response
from ce_gateway.proxy import bodies, sse
from ce_gateway.proxy.sides import AppSide, ClientSide
from ce_gateway.runtime.logs import current_request

#: Waits until body bytes may pass, and says whether the rest may pass unasked.
WaitForFunds = Callable[[], Awaitable[bool]]
#: Maps each chunk of a body, and gets b"" at its end.
Tap = Callable[[bytes], bytes]


class Watcher(Protocol):
    """A paid call, as its answer passes. While it waits for funds the headers have gone."""

    tap: Tap | None
    wait_for_funds: WaitForFunds | None

    def before_answer(self, response: Response) -> Awaitable[None] | None:
        """Plugins have seen the head, and nothing has gone to the client."""


async def stream(
    client: ClientSide, response: Response, app: AppSide, wait: WaitForFunds | None
) -> None:
    """From one side straight to the other, with no task between."""
    client.start(response, app.length)
    while wait is not None and (chunk := await app.read()):
        wait = None if await wait() else wait
        client.write([chunk])
        await client.drain()
    try:
        await app.pour(client)
    finally:
        client.fed_by(None)
    client.end(app.trailers)


def takes_events_directly(flow: Flow, response: Response) -> bool:
    """Whether `watched` may run the hooks."""
    is_plain = not any(each.is_async for each in flow.hooks.sse_event.implementations)
    return is_plain and response.stream is True and "Content-Encoding" not in response.headers


async def watched(
    client: ClientSide, response: Response, app: AppSide, tap: Tap | None, events: sse.Events | None
) -> None:
    """Like `stream`: the tap and `sse_event` hooks run where the bytes arrive."""
    client.start(response, None)
    await _Watching(client, app, tap, events).pour()
    last = b"" if tap is None else bodies.apply(tap, b"")
    if events is not None:
        last = await sse.done(events.feed(last)) + await sse.done(events.end())
    client.write([last])
    client.end(app.trailers)


class _Watching(msgspec.Struct, eq=False):
    """A body that goes through its tap and its event hooks in the app's own callback."""

    _client: ClientSide
    _app: AppSide
    _tap: Tap | None
    _events: sse.Events | None
    #: Runs while a hook is being awaited. What arrives meanwhile waits in the backlog.
    _late: asyncio.Task[None] | None = None
    _backlog: bytearray = bytearray()
    _failures: list[Exception] = []

    async def pour(self) -> None:
        try:
            await self._app.pour(self._client, self._write)
            if self._late is not None:
                await self._late
        except Refusal:
            if not self._failures:
                raise
        finally:
            self._client.fed_by(None)
            if self._late is not None:
                self._late.cancel()
        if self._failures:
            raise self._failures.pop(0)

    def _write(self, parts: list[bytes]) -> None:
        client = self._client
        try:
            chunk = b"".join(parts)
            if chunk and self._tap is not None:
                chunk = bodies.apply(self._tap, chunk)
            if (events := self._events) is None:
                client.write([chunk])
            elif self._late is not None:
                self._backlog.extend(chunk)
                self._app.pause()
            elif chunk:
                if current_request.get() != client.serial:
                    current_request.set(client.serial)
                if type(out := events.feed(chunk)) is bytes:
                    client.write([out])
                else:
                    self._late = asyncio.create_task(self._catch_up(events, out))
        except Exception as error:
            self._fail(error)

    async def _catch_up(self, events: sse.Events, out: bytes | Awaitable[bytes]) -> None:
        """A plain function has returned an awaitable after all."""
        try:
            while True:
                self._client.write([await sse.done(out)])
                await self._client.drain()
                if not self._backlog:
                    break
                chunk = bytes(self._backlog)
                self._backlog.clear()
                out = events.feed(chunk)
            self._late = None
            self._app.resume()
        except Exception as error:
            self._fail(error)

    def _fail(self, error: Exception) -> None:
        self._failures.append(error)
        self._app.fail(Refusal(500, "a gateway plugin failed", reason="plugin_error"))


def edited(
    flow: Flow, response: Response, app: AppSide, is_sse: bool, limit: int, tap: Tap | None
) -> AsyncIterator[bytes]:
    """The body after the plugins that see it as it passes."""
    body = bodies.chunks(app.read)
    if tap is not None:
        body = bodies.mapped(body, tap)
    if is_sse and flow.hooks.sse_event.implementations:
        encoding = ",".join(response.headers.popall("Content-Encoding", ()))
        body = sse.hooked(sse.decoded(body, encoding), sse.Events(flow, limit))
    return bodies.mapped(body, response.stream) if callable(response.stream) else body


async def chunks(
    client: ClientSide,
    response: Response,
    body: AsyncIterator[bytes],
    app: AppSide,
    wait: WaitForFunds | None,
) -> None:
    client.start(response, None)
    async for chunk in body:
        if wait is not None and await wait():
            wait = None
        client.write([chunk])
        await client.drain()
    client.end(app.trailers)


async def buffered(
    client: ClientSide, response: Response, app: AppSide, wait: WaitForFunds | None
) -> None:
    content = response.content or b""
    if wait is None and not app.trailers:
        return client.whole(response, content, len(content))
    client.start(response, None if app.trailers else len(content))
    if wait is not None:
        await wait()
    client.write([content])
    client.end(app.trailers)
