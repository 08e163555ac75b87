"""Which headers cross the proxy, and who is believed about the client."""

from collections import Counter
from collections.abc import Callable, Iterable
from functools import lru_cache

from multidict import CIMultiDict, MultiMapping, istr

from ce_gateway.addresses.destination import Grant, parse_ip
from ce_gateway.addresses.hosts import AUTHORITY
from ce_gateway.addresses.target import TOKEN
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
REQUEST_ID = "X-Request-Id"
RELAY = "Ce-Gateway-Relay"
PAYER = "Gateway-Payer"
#: Only the gateway or its plugins may set these. A name that ends in "-" or "*" is a prefix.
RESERVED = (
    "livepeer-session-",
    "livepeer-runner-route",
    "x-forwarded-",
    "x-real-ip",
    "forwarded",
    "expect",
    "gateway-usage",
    RELAY,
    PAYER,
)
_MAX_REMEMBERED = 2000
_LONGEST_REMEMBERED = 100
#: Header names that `spelled` has met, so that each is decoded, lowered and hashed once.
SPELLINGS: dict[bytes, istr] = {}
_join_header = ": ".join


class Names:
    """Header names to drop, in any spelling: CGI-style servers read `A_B` as `A-B`.

    Peers send the same few names again and again. So spellings found harmless are remembered,
    and most messages need one set operation, not a look at each header.
    """

    def __init__(self, names: Iterable[str], watched: Iterable[str] = ()) -> None:
        #: Not dropped, but never harmless, since the proxy has to look at them.
        self._watched = frozenset(watched)
        self._counts = Counter[str]()
        self.extend(names)

    def extend(self, names: Iterable[str]) -> None:
        self._counts.update(name.lower().replace("_", "-") for name in names)
        self._changed()

    def retract(self, names: Iterable[str]) -> None:
        """Undo one `extend`. A name stays for as long as anyone wants it dropped."""
        self._counts -= Counter(name.lower().replace("_", "-") for name in names)
        self._changed()

    def _changed(self) -> None:
        self._names = set(self._counts)
        self._prefixes = tuple(
            name.rstrip("*") for name in self._names if name.endswith(("-", "*"))
        )
        self.harmless: set[str] = set()

    def __contains__(self, header: object) -> bool:
        name = str(header).lower().replace("_", "-")
        return name in self._names or name.startswith(self._prefixes)

    def remove_from(self, headers: CIMultiDict[str]) -> None:
        for header in set(headers).difference(self.harmless):
            if header in self:
                headers.popall(header, None)
            elif not TOKEN.fullmatch(header):
                raise Refusal(500, "a gateway plugin made a bad header name", reason="plugin_error")
            elif len(header) < _LONGEST_REMEMBERED and header.lower() not in self._watched:
                if len(self.harmless) >= _MAX_REMEMBERED:
                    self.harmless.clear()
                self.harmless.add(header)


#: What an answer does not take from the app or a plugin, whatever the version of HTTP.
SET_FOR_CLIENT = Names([*HOP_BY_HOP, "content-length", SESSION_TOKEN, REQUEST_ID])


def require_known_expectation(headers: MultiMapping[str]) -> None:
    if headers.get("Expect", "100-continue").lower() != "100-continue":
        raise Refusal(417, 'only "Expect: 100-continue" is supported', reason="bad_expectation")


def spelled(raw: bytes) -> istr:
    name = istr(raw.decode())
    if len(raw) < _LONGEST_REMEMBERED:
        if len(SPELLINGS) >= _MAX_REMEMBERED:
            SPELLINGS.clear()
        SPELLINGS[raw] = name
    return name


def keep_end_to_end(headers: CIMultiDict[str], dropped: Names) -> None:
    """Remove the `dropped` names, and those that `Connection` lists."""
    for listed in headers.popall("Connection", ()):
        for name in listed.split(","):
            headers.popall(name.strip(), None)
    if not dropped.harmless.issuperset(headers):
        dropped.remove_from(headers)


def serialize(headers: CIMultiDict[str], dropped: Names) -> str:
    """Header lines. A line break from a plugin would forge a header, so it is refused."""
    if not dropped.harmless.issuperset(headers):
        dropped.remove_from(headers := headers.copy())
    try:
        lines = [*map(_join_header, headers.items()), ""]
    except TypeError:
        return serialize(
            CIMultiDict((name, str(value)) for name, value in headers.items()), dropped
        )
    if "\n" in (run_together := "".join(lines)) or "\r" in run_together:
        raise Refusal(500, "a gateway plugin put a line break in a header", reason="plugin_error")
    return "\r\n".join(lines)


class Origin:
    """The client's side of a request. `prefix` is what a proxy in front of us stripped.

    `is_ours` says that `host` really is this gateway, and not a page's name for it.
    """

    __slots__ = ("client_ip", "host", "is_ours", "lines", "prefix")

    def __init__(self, client_ip: str, chain: str, host: str, scheme: str, prefix: str) -> None:
        if not AUTHORITY.fullmatch(host):
            raise Refusal(400, "the Host header must be a host and a port", reason="bad_host")
        self.is_ours = True
        self.client_ip = client_ip
        self.host = host
        self.prefix = prefix
        self.lines = (
            f"X-Forwarded-For: {chain}\r\nX-Forwarded-Host: {host}\r\n"
            f"X-Forwarded-Proto: {scheme}\r\n"
        )


class Peer:
    """What a connection's requests have in common."""

    __slots__ = ("ip", "origin", "scheme")

    def __init__(self, ip: str, scheme: str) -> None:
        self.ip = ip
        self.scheme = scheme
        #: Kept from one request to the next.
        self.origin: Origin | None = None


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
        headers.get("X-Forwarded-Host", "").partition(",")[0].strip() or headers.get("Host", ""),
        headers.get("X-Forwarded-Proto", scheme),
        headers.get("X-Forwarded-Prefix", "").rstrip("/"),
    )
