"""A request body that goes to the upstream while the answer may already be coming back."""

import asyncio
from collections.abc import AsyncIterator

from ce_gateway.errors import Refusal
from ce_gateway.flow import Flow
from ce_gateway.proxy import bodies
from ce_gateway.proxy.sides import AppSide, ClientSide


class Upload:
    """`given` replaces the client's body. `length` is None if it is not known."""

    _task: asyncio.Task[None]

    def __init__(
        self, flow: Flow, client: ClientSide, given: tuple[AsyncIterator[bytes], int | None] | None
    ) -> None:
        self._flow = flow
        self._client = client
        self._is_clients = given is None
        self.done = False
        self._body: AsyncIterator[bytes] | None = None
        if given is not None:
            self._body, self.length = given
        elif callable(stream := flow.request.stream):
            self._body, self.length = bodies.mapped(bodies.chunks(client.read), stream), None
        else:
            self.length = client.request().content_length

    def start(self, app: AppSide, patience: float) -> None:
        """The app has `patience` seconds from the last bytes of the body to answer."""
        app.patience = patience
        app.heard_from_client()
        self._task = asyncio.create_task(self._send(app))

    def stop(self) -> bool:
        """Says whether all of it was sent."""
        self._task.cancel()
        return self.done

    async def _send(self, app: AppSide) -> None:
        try:
            if self._body is None:
                await self._client.pour(app)
            else:
                async for chunk in self._body:
                    app.write([chunk])
                    await app.drain()
                    if app.closed:
                        break
        except Refusal as refusal:
            app.fail(refusal)
        except Exception:
            app.fail(Refusal(400, "the request body broke off", reason="bad_framing"))
        if app.closed:
            return
        self.done = True
        app.end()
        if self._is_clients:
            self._flow.hooks.request.notify(self._flow)
        app.heard_from_client()
