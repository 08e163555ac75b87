"""A request body that goes to the upstream while the answer may already be coming back."""

import asyncio
from collections.abc import AsyncIterator

from multidict import CIMultiDict

from ce_gateway.addresses.target import TOKEN
from ce_gateway.errors import Refusal
from ce_gateway.flow import Flow
from ce_gateway.proxy import bodies
from ce_gateway.proxy.headers import Names, serialize
from ce_gateway.proxy.shared import HeaderRules
from ce_gateway.proxy.sides import AppSide, ClientSide

#: No hook sees trailers, and an app may merge them into the headers that hooks did check.
_HEADERS_ONLY = Names(
    ["authorization", "cookie", "origin", "content-type", "content-encoding", "livepeer-"]
)


async def in_one_piece(body: bytes) -> AsyncIterator[bytes]:
    """For a body that is all here, but has trailers to follow it."""
    yield body


class Upload:
    """`given` replaces the client's body. `length` is None if it is not known."""

    _task: asyncio.Task[None]

    def __init__(
        self,
        flow: Flow,
        client: ClientSide,
        rules: HeaderRules,
        given: tuple[AsyncIterator[bytes], int | None] | None,
    ) -> None:
        self._rules = rules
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
            self.length = client.length

    def start(self, app: AppSide, patience: float) -> None:
        """The app has `patience` seconds from the last bytes of the body to answer."""
        app.patience = patience
        app.heard_from_client()
        self._task = asyncio.create_task(self._send(app))

    def stop(self) -> bool:
        """Says whether all of it was sent."""
        self._task.cancel()
        return self.done

    def announcement(self) -> str:
        """The line that names the trailers to come. Some servers drop any that it does not."""
        if self.length is not None or not (named := self._client.headers.get("Trailer")):
            return ""
        names = [name for name in map(str.strip, named.split(",")) if self._may_trail(name)]
        return f"Trailer: {', '.join(names)}\r\n" if names else ""

    def _trailers(self) -> str:
        if not (sent := self._client.trailers):
            return ""
        kept = CIMultiDict((name, value) for name, value in sent.items() if self._may_trail(name))
        return serialize(kept, self._rules.withheld)

    def _may_trail(self, name: str) -> bool:
        barred = (_HEADERS_ONLY, self._rules.ignored, self._rules.withheld)
        if not TOKEN.fullmatch(name) or any(name in names for names in barred):
            return False
        # Nor may one replace a header, be it the client's own or a plugin's.
        return name not in self._flow.request.headers and name not in self._client.headers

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
        app.end(self._trailers())
        if self._is_clients:
            self._flow.hooks.request.notify(self._flow)
        app.heard_from_client()
