"""A connection after its 101: bytes both ways, or whole messages if a plugin wants them."""

import asyncio
from collections.abc import Awaitable, Callable

from ce_gateway.errors import Refusal
from ce_gateway.flow import Flow, WebSocketMessage
from ce_gateway.metrics import Series
from ce_gateway.plugins.dispatch import Hook
from ce_gateway.proxy import websocket
from ce_gateway.proxy.http1.app_side import Upstream
from ce_gateway.proxy.http1.server import Client

MAX_BACKLOG = 256 << 10


async def pass_bytes(client: Client, upstream: Upstream, inward: Series, outward: Series) -> None:
    """Returns when the app closes. The client closing cancels it."""
    assert client.transport is not None
    early = upstream.take()
    client.feeder, upstream.feeder = upstream.transport, client.transport
    upstream.tunnel = _writer(client.transport, outward)
    for part in early:
        upstream.tunnel(part)
    client.open_tunnel(_writer(upstream.transport, inward))
    while not upstream.complete and upstream.failure is None:
        await upstream.changed()


def _writer(transport: asyncio.Transport, count: Series) -> Callable[[bytes], None]:
    def write(data: bytes) -> None:
        count.value += len(data)
        if not transport.is_closing():
            transport.write(data)

    return write


class MessageRelay:
    def __init__(self, flow: Flow, hook: Hook, limit: int, client: Client, app: Upstream) -> None:
        assert client.transport is not None
        self._flow = flow
        self._hook = hook
        self._limit = limit
        self._client = client
        self._transport = client.transport
        self._app = app
        self._backlog = bytearray()
        self._arrived = asyncio.Event()

    async def run(self, inward: Series, outward: Series) -> None:
        to_app = _writer(self._app.transport, inward)
        to_client = _writer(self._transport, outward)
        self._client.open_tunnel(self._receive)
        directions = [
            asyncio.create_task(self._carry(True, self._read_client, to_app, self._app.drain)),
            asyncio.create_task(self._carry(False, self._app.read, to_client, self._client.drain)),
        ]
        try:
            done, _ = await asyncio.wait(directions, return_when=asyncio.FIRST_COMPLETED)
            code = done.pop().result()
        except asyncio.CancelledError:
            # A client may send its close frame and hang up at once; the app still gets both.
            directions[1].cancel()
            self._arrived.set()
            if self._client.transport is None:
                await asyncio.wait(directions[:1], timeout=1)
            raise
        finally:
            for direction in directions:
                direction.cancel()
        if code:
            to_client(websocket.frame(websocket.CLOSE, code.to_bytes(2), masked=False))
            to_app(websocket.frame(websocket.CLOSE, code.to_bytes(2), masked=True))
            raise Refusal(500, f"the WebSocket was closed with {code}", reason="websocket_closed")

    def _receive(self, data: bytes) -> None:
        self._backlog += data
        self._arrived.set()
        if len(self._backlog) > MAX_BACKLOG:
            self._transport.pause_reading()

    async def _read_client(self) -> bytes:
        while not self._backlog and self._client.transport is not None:
            self._arrived.clear()
            await self._arrived.wait()
        data, self._backlog = bytes(self._backlog), bytearray()
        if len(data) > MAX_BACKLOG and not self._transport.is_closing():
            self._transport.resume_reading()
        return data

    async def _carry(
        self,
        from_client: bool,
        read: Callable[[], Awaitable[bytes]],
        write: Callable[[bytes], None],
        drain: Callable[[], Awaitable[None]],
    ) -> int:
        """Returns the close code to send both sides, or 0 if this side simply ended."""
        reader = websocket.MessageReader(from_client, self._limit)
        try:
            while data := await read():
                for opcode, payload in reader.feed(data):
                    edited = await self._edited(opcode, payload, from_client)
                    if edited is not None:
                        write(websocket.frame(*edited, masked=from_client))
                        await drain()
        except websocket.BadFrame as error:
            return error.close_code
        except (Refusal, TypeError):
            return websocket.INTERNAL_ERROR
        except ConnectionError:
            pass
        return 0

    async def _edited(
        self, opcode: int, payload: bytes, from_client: bool
    ) -> tuple[int, bytes] | None:
        if opcode >= websocket.CLOSE:
            return opcode, payload
        message = WebSocketMessage(payload, from_client, opcode == websocket.TEXT)
        for implementation in self._hook.implementations:
            await implementation.call({"flow": self._flow, "message": message})
            if message.dropped:
                return None
        return websocket.TEXT if message.is_text else websocket.BINARY, message.content
