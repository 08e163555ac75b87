"""One client request and its answer, as hooks see them. Names follow mitmproxy's."""

from collections.abc import AsyncIterator, Awaitable, Callable, Hashable, Iterable, Mapping
from dataclasses import dataclass
from typing import Any, Literal, Protocol
from urllib.parse import parse_qsl, unquote

import msgspec
from multidict import CIMultiDict, MultiDict, MultiDictProxy

from ce_gateway.errors import Refusal
from ce_gateway.money import Price, Terms, Units
from ce_gateway.plugins.dispatch import Hooks
from ce_gateway.runtime.ids import next_serial, request_id

Kind = Literal["call", "reservation", "trickle", "edge", "relay", "payment", "discovery"]
Stream = bool | Callable[[bytes], bytes]


class RunnerView(Protocol):
    """What a plugin may read of a runner."""

    id: str
    app: str
    mode: str
    price: Price
    metadata: str


class ServerView(RunnerView, Protocol):
    """A runner that a call may be given to. `facts` are from the `inspect_runner` hooks."""

    facts: Mapping[str, object]

    @property
    def used(self) -> int: ...
    @property
    def free(self) -> int: ...


class SessionView(Protocol):
    """What a plugin may read of a session."""

    @property
    def id(self) -> str: ...
    @property
    def runner(self) -> RunnerView: ...
    @property
    def mode(self) -> str: ...
    @property
    def rail(self) -> str | None: ...
    @property
    def payer(self) -> str | None: ...
    @property
    def terms(self) -> Terms | None: ...


class EntryView(Protocol):
    """What a plugin may read of a call's entry in the accounts. `usd` is in 10^-18 USD."""

    @property
    def amount(self) -> int: ...
    @property
    def usd(self) -> int: ...
    @property
    def model(self) -> str: ...
    @property
    def estimated(self) -> bool: ...
    @property
    def outcome(self) -> str: ...
    @property
    def usage(self) -> Mapping[str, int] | None: ...


class Spool(Protocol):
    """Where a plugin keeps a request's body, in place of `request.content`."""

    async def fill(self, read: Callable[[], Awaitable[bytes]]) -> None:
        """Take the client's body. `read` gives no bytes at its end."""

    def body(self) -> tuple[AsyncIterator[bytes], int]:
        """What the app gets, and its length. It is asked for at each try."""


class _Record(msgspec.Struct, eq=False):
    """A struct, because each request makes three and its constructor runs no Python."""

    def __repr__(self) -> str:
        return object.__repr__(self)  # Fields hold credentials, and a plugin may log a flow.


class Request(_Record):
    """`path` is the app's own path and query, exactly as the client encoded them."""

    method: str
    path: str
    headers: CIMultiDict[str]
    content: bytes | None = None
    stream: Stream = True
    #: The most that may be buffered of it, in place of `proxy.max_buffered_body`.
    limit: int | None = None
    #: The most that is buffered while its payer is unknown. The rest waits until it has paid.
    unpaid_limit: int | None = None
    #: Whether `content` stays for later hooks to read, once the app has it.
    retained: bool = True
    #: Takes a body that is to be buffered. With an `unpaid_limit`, none of it is read unpaid.
    spool: Spool | None = None

    @property
    def path_components(self) -> tuple[str, ...]:
        """The decoded segments, without the query or empty and `.` ones. Match policy on these."""
        segments = unquote(self.path.partition("?")[0]).split("/")
        return tuple(segment for segment in segments if segment not in ("", "."))

    @property
    def query(self) -> MultiDictProxy[str]:
        pairs = parse_qsl(self.path.partition("?")[2], keep_blank_values=True)
        return MultiDictProxy(MultiDict(pairs))


class Response(_Record):
    status_code: int
    headers: CIMultiDict[str]
    content: bytes | None = None
    stream: Stream = True

    @classmethod
    def make(
        cls,
        status_code: int = 200,
        content: bytes | str = b"",
        headers: Mapping[str, str] | Iterable[tuple[str, str]] = (),
    ) -> "Response":
        if not 200 <= status_code <= 599:
            raise ValueError("status_code must be from 200 to 599")
        body = content.encode() if isinstance(content, str) else content
        return cls(status_code, CIMultiDict(headers), body)


class Flow(_Record):
    kind: Kind
    request: Request
    client_ip: str
    prefix: str = ""
    #: The hooks that it began with. It keeps them, whatever is loaded or closed meanwhile.
    hooks: Hooks = msgspec.field(default_factory=Hooks)
    serial: int = msgspec.field(default_factory=next_serial)
    response: Response | None = None
    error: Refusal | None = None
    #: Makes the JSON body of the gateway's refusals, for clients that expect their own API's.
    error_body: Callable[[Refusal], object] | None = None
    runner: RunnerView | None = None
    session: SessionView | None = None
    #: Who pays, once that is known, and the model that the call is for.
    rail: str | None = None
    payer: str | None = None
    model: str | None = None
    #: Its app, if it is a call at the root.
    app: str | None = None
    #: The apps and the models that its payer may use. Empty is all.
    apps: tuple[str, ...] = ()
    models: tuple[str, ...] = ()
    #: The share of each price that its payer is let off, for lists of prices.
    discount: Units = 0
    #: In the queue, the highest goes first.
    priority: int = 0
    #: Calls with an equal one go to the same runner, unless that is much busier than another.
    affinity: Hashable = None
    #: The id of the only runner that may serve it.
    pinned: str | None = None
    #: Whether a second runner may get the request, after one has had it and failed.
    repeatable: bool = False
    #: The seconds that it has spent in the queue, and each runner that it has left, with why.
    waited: float = 0.0
    tries: tuple[tuple[str, str], ...] = ()
    #: A paid call's entry, once it has ended.
    entry: EntryView | None = None
    #: The operator's alone. Packaged plugins use `notes`, with an object of their own as the key.
    metadata: dict[str, Any] = {}
    notes: dict[object, Any] = {}
    #: The time in each plugin's hooks so far, by the plugin's name.
    plugin_seconds: dict[str, float] = {}
    #: How many flows the time in its hooks stands for. With 0 they are not timed.
    timing: int = 1

    def __repr__(self) -> str:
        return f"<Flow {self.id}>"

    @property
    def charge_usd(self) -> int | None:
        return None if self.entry is None else self.entry.usd

    def keep(self, size: int, drop: Callable[[], object] | None = None) -> None:
        """Count bytes against `proxy.max_buffered_total`. `drop` frees them if the flow is cut."""

    @property
    def id(self) -> str:
        return request_id(self.serial)


@dataclass(slots=True)
class WebSocketMessage:
    content: bytes
    from_client: bool
    is_text: bool
    dropped: bool = False

    def drop(self) -> None:
        self.dropped = True


class SseEvent(msgspec.Struct):
    data: str
    event: str | None = None
    id: str | None = None
    dropped: bool = False

    def drop(self) -> None:
        self.dropped = True
