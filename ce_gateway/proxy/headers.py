"""Which headers cross the proxy, and who is believed about the client."""

import re
from collections.abc import Callable, Iterable
from functools import lru_cache
from http import HTTPStatus
from typing import NamedTuple

from multidict import CIMultiDict, MultiMapping

from ce_gateway.destination import Grant, parse_ip
from ce_gateway.errors import Refusal

HOP_BY_HOP = frozenset(
    {
        "connection",
        "keep-alive",
        "proxy-authenticate",
        "proxy-authorization",
        "proxy-connection",
        "te",
        "trailer",
        "transfer-encoding",
        "upgrade",
    }
)
SESSION_TOKEN = "Livepeer-Session-Token"
RELAY = "Ce-Gateway-Relay"
#: Only the gateway or its plugins may set these. A name that ends in "-" is a prefix.
RESERVED = (
    "livepeer-session-",
    "livepeer-runner-route",
    "x-forwarded-",
    "x-real-ip",
    "forwarded",
    "expect",
    RELAY.lower(),
)
TOKEN = re.compile(r"[!#$%&'*+.^_`|~0-9A-Za-z-]+")
_PHRASES = {status.value: status.phrase for status in HTTPStatus}
STATUS_LINES = {code: f"HTTP/1.1 {code} {_PHRASES.get(code, '')}\r\n" for code in range(100, 1000)}
_MAX_REMEMBERED = 2000


class Names(dict[str, bool]):
    """`names[header]` says whether a header is one of these, in any spelling.

    CGI-style servers read `A_B` as `A-B`, so that counts. Answers are remembered, because a
    lookup costs far less than a comparison, and clients send the same names again and again.
    """

    def __init__(self, names: Iterable[str]) -> None:
        self._names: set[str] = set()
        self.extend(names)

    def extend(self, names: Iterable[str]) -> None:
        self._names.update(name.lower() for name in names)
        self._prefixes = tuple(name for name in self._names if name.endswith("-"))
        self.clear()

    def __missing__(self, header: str) -> bool:
        name = header.lower().replace("_", "-")
        found = name in self._names or name.startswith(self._prefixes)
        if len(self) < _MAX_REMEMBERED and len(header) < 100:
            self[header] = found
        return found


def end_to_end(headers: MultiMapping[str], dropped: Names) -> CIMultiDict[str]:
    """A copy without the `dropped` names, and without those that `Connection` lists."""
    kept = CIMultiDict(headers)
    for name in filter(dropped.__getitem__, headers):
        kept.popall(name, None)
    if "Connection" in headers:
        for name in ",".join(headers.getall("Connection")).split(","):
            kept.popall(name.strip(), None)
    return kept


def serialize(headers: MultiMapping[str], dropped: Names) -> str:
    """Header lines. A line break from a plugin would forge a header, so it is refused."""
    lines = [f"{name}: {value}\r\n" for name, value in headers.items() if not dropped[name]]
    text = "".join(lines)
    if not text.count("\n") == text.count("\r") == len(lines):
        raise Refusal(500, "a gateway plugin put a line break in a header", reason="plugin_error")
    return text


class Origin(NamedTuple):
    """The client's side of a request. `chain` ends with the peer; `prefix` was stripped earlier."""

    client_ip: str
    chain: str
    host: str
    scheme: str
    prefix: str


def trust_test(grants: tuple[Grant, ...]) -> Callable[[str], bool]:
    @lru_cache(4096)
    def trusted(address: str) -> bool:
        try:
            ip = parse_ip(address)
        except ValueError:
            return False
        return any(ip in grant.network for grant in grants)

    return trusted


def forwarded_origin(
    headers: MultiMapping[str], peer: str, scheme: str, trusted: Callable[[str], bool]
) -> Origin:
    """Believe a trusted proxy. The client is the last hop that is not itself such a proxy."""
    listed = ",".join(headers.getall("X-Forwarded-For", ())).split(",")
    hops = [*filter(None, map(str.strip, listed)), peer]
    return Origin(
        next((hop for hop in reversed(hops) if not trusted(hop)), hops[0]),
        ", ".join(hops),
        headers.get("X-Forwarded-Host") or headers.get("Host", ""),
        headers.get("X-Forwarded-Proto", scheme),
        headers.get("X-Forwarded-Prefix", "").rstrip("/"),
    )
