"""A request body that goes to the upstream while the answer may already be coming back."""

import asyncio
from collections.abc import AsyncIterator, Callable
from dataclasses import dataclass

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
#: A body that is all in memory goes in pieces if it is larger than this.
ONE_WRITE = 256 << 10


async def in_pieces(body: bytes, sent: Callable[[], None]) -> AsyncIterator[bytes]:
    for start in range(0, len(body), ONE_WRITE):
        yield body[start : start + ONE_WRITE]
    sent()


@dataclass(eq=False, repr=False)
class Upload:
    """`_given` replaces the client's body, and `_observer` sees each chunk that goes to the app."""

    _flow: Flow
    _client: ClientSide
    _rules: HeaderRules
    _given: tuple[AsyncIterator[bytes], int | None] | None
    _observer: Callable[[bytes], object] | None
    _interrupt: Callable[[Refusal], None]
    #: What has been read of the client's body already.
    _ahead: list[bytes] | None
    _body: AsyncIterator[bytes] | None = None
    done: bool = False

    def __post_init__(self) -> None:
        self.is_clients = self._given is None
        if self._given is not None:
            self._body, self.length = self._given
        elif callable(stream := self._flow.request.stream):
            self._body = bodies.mapped(bodies.chunks(self._read), stream)
            self.length = None
        else:
            self._body = bodies.chunks(self._read) if self._observer or self._ahead else None
            self.length = self._client.length

    def start(self, app: AppSide, timeout: float) -> None:
        """The app has `timeout` seconds from the last bytes of the body to answer."""
        app.timeout = timeout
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

    async def _read(self) -> bytes:
        return self._ahead.pop(0) if self._ahead else await self._client.read()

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
                await self._send_chunks(self._body, app)
        except ConnectionError:
            return  # The client has left. What becomes of the app is for the flow to decide.
        except Refusal as refusal:
            if refusal.reason == "bad_framing" and not app.status:
                return self._interrupt(refusal)  # As if the client had left: the app may be busy.
            app.fail(refusal)
        except Exception:
            app.fail(Refusal(400, "the request body broke off", reason="bad_framing"))
        if app.closed:
            return
        self.done = True
        app.end(self._trailers())
        if self.is_clients:
            self._flow.hooks.request.notify(self._flow)
        app.heard_from_client()

    async def _send_chunks(self, body: AsyncIterator[bytes], app: AppSide) -> None:
        async for chunk in body:
            if self._observer is not None and chunk:
                bodies.tell(self._observer, chunk)
            app.write([chunk])
            await app.drain()
            if app.closed:
                return
        if self._observer is not None:
            bodies.tell(self._observer, b"")
