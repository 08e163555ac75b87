"""One request as each side of the proxy carries it, whatever the version of HTTP.

The exchange knows only this. A side may share its connection with other requests, so pausing or
cancelling one is the side's own business.
"""

import asyncio
from collections.abc import Awaitable, Callable
from time import monotonic
from typing import Literal, Protocol

from aiohttp import web
from multidict import CIMultiDict, CIMultiDictProxy

from ce_gateway.addresses.target import Target
from ce_gateway.errors import Refusal
from ce_gateway.flow import Response
from ce_gateway.proxy.headers import Peer
from ce_gateway.runtime.buffers import Buffers

#: The length of a request that has no body, and does not say so. None is an unknown length.
NO_BODY = -1
#: What a route returns if it has answered through its `ClientSide`.
SENT = web.StreamResponse()
#: What a client asks of the hop itself.
Upgrade = Literal["", "websocket", "trailers", "grpc"]
#: How many 103 answers to one request are passed on.
MAX_HINTS = 8
#: A peer that sends or takes nothing for this long has stalled.
STALL_SECONDS = 0.5
#: Gets each request of a listener, and returns the answer.
Route = Callable[["ClientSide"], Awaitable[web.StreamResponse]]
HeaderEdit = Callable[[CIMultiDict[str]], None]


class UpstreamFailed(Refusal):
    """The client is told what happened, but never the app's address."""

    def __init__(self, outcome: str, message: str) -> None:
        super().__init__(
            504 if outcome == "timeout" else 502, message, reason=f"upstream_{outcome}"
        )
        self.outcome = outcome


class Outlet:
    """The writing end of a side: how much of a body it has taken, and when its peer took none."""

    __slots__ = ("carried", "full_since", "last_stall")

    def __init__(self) -> None:
        self.carried = 0
        self.full_since = 0.0
        #: What it had `carried` when its last stall ended.
        self.last_stall: int | None = None

    def filled(self) -> None:
        self.full_since = self.full_since or monotonic()

    def emptied(self) -> None:
        if self._is_stalled:
            self.last_stall = self.carried
        self.full_since = 0.0

    def stalled_within(self, size: int) -> bool:
        """Whether its peer has stalled at any point of the last `size` bytes."""
        is_recent = self.last_stall is not None and self.carried - self.last_stall <= size
        return is_recent or self._is_stalled

    @property
    def _is_stalled(self) -> bool:
        return bool(self.full_since) and monotonic() - self.full_since >= STALL_SECONDS


class Stall:
    """A wait for the client, during which it may be dropped if descriptors run short."""

    def __init__(self, side: "ClientSide") -> None:
        self._side = side

    def __enter__(self) -> None:
        self._side.stalled_since = monotonic()

    def __exit__(self, *exception: object) -> None:
        self._side.stalled_since = 0.0


class Side(Protocol):
    """An `Outlet`, and a source of bytes that can be paused."""

    carried: int
    full_since: float

    def filled(self) -> None: ...
    def emptied(self) -> None: ...
    def stalled_within(self, size: int) -> bool: ...

    @property
    def closed(self) -> bool:
        """Whether nothing more can be written."""

    @property
    def socket(self) -> asyncio.Transport | None:
        """The connection, if it is open and this request has it to itself."""

    def write(self, parts: list[bytes]) -> None: ...

    def pass_on(self, data: bytes) -> None:
        """Like `write`, for a tunnel or a body of known length."""

    async def drain(self) -> None:
        """Wait until the peer takes more."""

    def fed_by(self, source: "Side | None") -> None:
        """Pause `source` for as long as this side's peer takes no more."""

    def pause(self) -> None: ...

    def resume(self) -> None: ...

    def open_tunnel(self, receive: Callable[[bytes], None]) -> None:
        """After a switch of protocols, give all that arrives to `receive`."""


class AppSide(Side, Protocol):
    """`status` is 0 until the answer's head is in."""

    status: int
    headers: CIMultiDict[str]
    length: int | None
    trailers: CIMultiDict[str] | None
    #: The headers of 103 answers that have arrived, and have not been taken.
    hints: list[CIMultiDict[str]]
    #: Body bytes that have arrived, and have not been taken.
    parts: list[bytes]
    complete: bool
    failure: Refusal | None
    #: True until the first byte of the request has gone.
    unsent: bytes
    #: When to give up waiting for the head, by `perf_counter`. Zero is never.
    deadline: float
    #: How far each piece of the request's body puts that off.
    timeout: float
    #: When the last piece came, by `perf_counter`.
    heard_at: float
    #: How much of an answer's head has come.
    head_bytes: int
    #: The client's side wrote to `socket` itself, and met a reset.
    was_reset: bool

    def begin(
        self,
        method: str,
        path: str,
        host: str,
        fields: str,
        upgrade: Upgrade,
        length: int | None,
        body: bytes | None,
    ) -> None:
        """Send the head, with `Name: value` lines. Without `body`, `write` and `end` follow."""

    def end(self, trailers: str = "") -> None: ...

    def heard_from_client(self) -> None:
        """More of the body has been written to `socket`."""

    def changed(self) -> asyncio.Future[None]:
        """Resolves at hints, at the head, at body parts and at the end."""

    def take(self) -> list[bytes]: ...

    async def read(self) -> bytes:
        """The next bytes of the body, or none at its end."""

    async def pour(self, client: Side, write: Callable[[list[bytes]], None] | None = None) -> None:
        """Write the rest of the body to `client`: through `write`, or as directly as both allow."""

    def fail(self, failure: Refusal) -> None: ...

    def release(self, sent_all: bool) -> None:
        """Be done with the request, and cancel it if it is not over."""


class Apps(Protocol):
    """Where requests to apps come from."""

    @property
    def size(self) -> int:
        """How many connections are open."""

    def reuse(self, target: Target, now: float) -> AppSide | None: ...

    async def connect(self, target: Target) -> AppSide: ...


class ClientSide(Side, Protocol):
    """`status` is 0 until the answer's head has gone."""

    method: str
    target: str
    headers: CIMultiDictProxy[str]
    has_body: bool
    #: The number in its id.
    serial: int
    #: Each edits the headers of whatever answer it gets, after the plugins.
    header_edits: tuple[HeaderEdit, ...]
    status: int
    ended: bool
    peer: Peer
    buffers: Buffers
    stalled_since: float

    @property
    def length(self) -> int | None:
        """That of the body, if it can be passed on with one."""

    @property
    def trailers(self) -> CIMultiDict[str] | None:
        """The request's, once its body has been read."""

    @property
    def sent_several_messages(self) -> bool:
        """Whether the body may be more than one gRPC message. Only HTTP/2 counts them."""

    def request(self) -> web.BaseRequest:
        """The request as aiohttp's handlers know it."""

    def upgrade(self) -> Upgrade:
        """Raises `Refusal` for a head that cannot be passed on."""

    def invite(self) -> None:
        """Answer `Expect: 100-continue`."""

    def stalled(self) -> Stall: ...

    def arrived(self) -> bytes | None:
        """The whole body, if it is here already. Ask once."""

    async def read(self) -> bytes:
        """The next bytes of the body, or none at its end."""

    async def pour(self, app: AppSide) -> None:
        """Write the body to `app`, as directly as both allow."""

    def hint(self, lines: str) -> None:
        """Send a 103 with these `Name: value` lines."""

    def whole(self, response: Response, body: bytes, length: int | None) -> None:
        """Send all of an answer. `length` may describe a body that a HEAD leaves out."""

    def start(self, response: Response, length: int | None) -> None: ...

    def switch(self, response: Response) -> None:
        """Accept a WebSocket."""

    def end(self, trailers: CIMultiDict[str] | None = None) -> None: ...

    def break_off(self, cause: Refusal | None = None) -> None:
        """End an unfinished answer, so that the client cannot take it for a whole one."""

    def cancel(self) -> None:
        """Cancel whatever is serving the request."""

    def close(self) -> None:
        """Drop the client, after what has been written where that is possible."""

    def abort(self) -> None:
        """Drop the client and all that is queued for it, as if it had left."""
