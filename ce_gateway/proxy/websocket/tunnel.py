"""A request after its 101: bytes both ways, or whole messages if a plugin wants them."""

import asyncio
from collections.abc import Awaitable, Callable

from wsproto.frame_protocol import CloseReason, ParseFailed

from ce_gateway.errors import Refusal
from ce_gateway.flow import Flow, WebSocketMessage
from ce_gateway.proxy import bodies
from ce_gateway.proxy.sides import AppSide, ClientSide, Side
from ce_gateway.proxy.websocket.frames import Boundaries, Direction

MAX_BACKLOG = 256 << 10
#: A frame that is half way through gets a second to end.
CLOSING_STEPS = 50
_Observer = Callable[[WebSocketMessage], object] | None


async def carry(
    flow: Flow,
    client: ClientSide,
    app: AppSide,
    limit: int,
    observer: _Observer,
    cause: Callable[[], Exception | None],
) -> None:
    """Returns when the app closes. If it is cancelled with a `cause`, both sides are told that."""
    if client.closed:
        raise ConnectionResetError
    inward, outward = Boundaries(app.pass_on), Boundaries(client.pass_on)
    try:
        if observer is not None or flow.hooks.websocket_message.implementations:
            return await _MessageRelay(flow, limit, observer, client, app).run()
        client.fed_by(app)
        app.fed_by(client)
        app.open_tunnel(outward.pass_on)
        client.open_tunnel(inward.pass_on)
        while not app.complete and app.failure is None:
            await app.changed()
    except asyncio.CancelledError:
        if (error := cause()) is not None:
            inward.close(Direction(True, 0).close(CloseReason.GOING_AWAY, str(error)))
            outward.close(Direction(False, 0).close(CloseReason.GOING_AWAY, str(error)))
            for _ in range(CLOSING_STEPS):
                if outward.closed or app.closed:
                    break
                await asyncio.sleep(0.02)
        raise


class _MessageRelay:
    def __init__(
        self, flow: Flow, limit: int, observer: _Observer, client: ClientSide, app: AppSide
    ) -> None:
        self._flow = flow
        self._observer = observer
        self._client = client
        self._app = app
        self._inward, self._outward = Direction(True, limit), Direction(False, limit)
        self._backlog = bytearray()
        self._arrived = asyncio.Event()

    async def run(self) -> None:
        client, app = self._client, self._app
        client.open_tunnel(self._receive)
        directions = [
            asyncio.create_task(self._carry(self._inward, self._read_client, app)),
            asyncio.create_task(self._carry(self._outward, app.read, client)),
        ]
        try:
            done, _ = await asyncio.wait(directions, return_when=asyncio.FIRST_COMPLETED)
            code = done.pop().result()
        except asyncio.CancelledError:
            # A client may send its close frame and hang up at once; the app still gets both.
            directions[1].cancel()
            self._arrived.set()
            if client.closed:
                await asyncio.wait(directions[:1], timeout=1)
            raise
        finally:
            for direction in directions:
                direction.cancel()
        if code:
            client.pass_on(self._outward.close(code))
            app.pass_on(self._inward.close(code))
            raise Refusal(500, f"the WebSocket was closed with {code:d}", reason="websocket_closed")

    def _receive(self, data: bytes) -> None:
        self._backlog += data
        self._arrived.set()
        if len(self._backlog) > MAX_BACKLOG:
            self._client.pause()

    async def _read_client(self) -> bytes:
        while not self._backlog and not self._client.closed:
            self._arrived.clear()
            await self._arrived.wait()
        data = bytes(self._backlog)
        self._backlog = bytearray()
        if len(data) > MAX_BACKLOG:
            self._client.resume()
        return data

    async def _carry(
        self, direction: Direction, read: Callable[[], Awaitable[bytes]], to: Side
    ) -> int:
        """Returns the close code to send both sides, or 0 if this side simply ended."""
        flow = self._flow
        try:
            while data := await read():
                before = direction.buffered
                for each in direction.feed(data):
                    if not isinstance(each, bytes):
                        if pending := flow.hooks.websocket_message.edit(flow, each):
                            await pending
                        if each.dropped:
                            continue
                        if self._observer is not None:
                            bodies.tell(self._observer, each)
                        each = direction.framed(each)
                    to.pass_on(each)
                    await to.drain()
                flow.keep(direction.buffered - before)
        except ParseFailed as error:
            return error.code
        except (Refusal, TypeError, UnicodeError):
            return CloseReason.INTERNAL_ERROR
        except ConnectionError:
            pass
        return 0
