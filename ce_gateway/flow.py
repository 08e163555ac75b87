"""One client request and its answer, as hooks see them. Names follow mitmproxy's."""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, Literal
from urllib.parse import parse_qsl, unquote

from multidict import CIMultiDict, MultiDict, MultiDictProxy

from ce_gateway.errors import Refusal
from ce_gateway.ids import next_serial, request_id

if TYPE_CHECKING:
    from ce_gateway.runners.runner import Runner
    from ce_gateway.sessions.session import Session

Kind = Literal["call", "reservation", "trickle", "edge", "relay", "payment", "discovery"]
Stream = bool | Callable[[bytes], bytes]


class Request:
    """`path` is the app's own path and query, exactly as the client encoded them."""

    __slots__ = ("content", "headers", "method", "path", "stream")

    def __init__(self, method: str, path: str, headers: CIMultiDict[str]) -> None:
        self.method = method
        self.path = path
        self.headers = headers
        self.content: bytes | None = None
        self.stream: Stream = True

    @property
    def path_components(self) -> tuple[str, ...]:
        """The decoded segments, without the query or empty and `.` ones. Match policy on these."""
        segments = unquote(self.path.partition("?")[0]).split("/")
        return tuple(segment for segment in segments if segment not in ("", "."))

    @property
    def query(self) -> MultiDictProxy[str]:
        pairs = parse_qsl(self.path.partition("?")[2], keep_blank_values=True)
        return MultiDictProxy(MultiDict(pairs))


class Response:
    __slots__ = ("content", "headers", "status_code", "stream")

    def __init__(
        self, status_code: int, headers: CIMultiDict[str], content: bytes | None = None
    ) -> None:
        self.status_code = status_code
        self.headers = headers
        self.content = content
        self.stream: Stream = True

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


class Flow:
    __slots__ = (
        "client_ip",
        "error",
        "kind",
        "metadata",
        "prefix",
        "request",
        "response",
        "runner",
        "serial",
        "session",
    )

    def __init__(self, kind: Kind, request: Request, client_ip: str, prefix: str = "") -> None:
        self.serial = next_serial()
        self.kind = kind
        self.request = request
        self.client_ip = client_ip
        self.prefix = prefix
        self.response: Response | None = None
        self.error: Refusal | None = None
        self.runner: Runner | None = None
        self.session: Session | None = None
        self.metadata: dict[str, Any] = {}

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


@dataclass(slots=True)
class SseEvent:
    data: str
    event: str | None = None
    id: str | None = None
    dropped: bool = False

    def drop(self) -> None:
        self.dropped = True
