"""Keeps the client's secrets from sellers, and payments from whoever is on the way."""

import asyncio
import re
import socket
from collections.abc import Collection, Iterable
from ipaddress import IPv6Address, ip_address

from multidict import CIMultiDict, MultiMapping

from ce_gateway import ConfigError
from ce_gateway.settings import http_url

MAX_COOKIES = MAX_HOSTS = 1024
_SECRET = re.compile(
    r"auth(?!or\b)|token(?!s)|secret|passw|credential|jwt|assertion|apikey|[-_]key$|^key$"
)
#: These look like secrets, and are not the client's own.
_HARMLESS = re.compile(r"[cx]srf|idempotency|^sec-websocket-key$")
_PROTOCOLS = "Sec-WebSocket-Protocol"


class Credentials:
    """`passed` are the lowercase names of headers that the user wants sellers to get."""

    def __init__(self, passed: Collection[str]) -> None:
        self._passed = passed
        #: By origin and name. Browsers share cookies among all of localhost's ports.
        self._cookies: dict[tuple[str, str], str] = {}

    def for_seller(self, headers: MultiMapping[str], origin: str) -> CIMultiDict[str]:
        kept = CIMultiDict((n, value) for n, value in headers.items() if self._may_pass(n.lower()))
        if "cookie" not in self._passed:
            pairs = _split(kept.popall("Cookie", ()), ";")
            if own := [pair for pair in pairs if self._was_set(origin, pair)]:
                kept["Cookie"] = "; ".join(own)
        if _PROTOCOLS in kept and _PROTOCOLS.lower() not in self._passed:
            # Browsers cannot set a header on a WebSocket, so OpenAI's clients put the key here.
            offered = _split(kept.popall(_PROTOCOLS), ",")
            if plain := [each for each in offered if "api-key" not in each.lower()]:
                kept[_PROTOCOLS] = ", ".join(plain)
        return kept

    def note_cookies(self, answer: MultiMapping[str], origin: str) -> None:
        for line in answer.getall("Set-Cookie", ()):
            name, value = _pair(line.partition(";")[0])
            self._cookies.pop((origin, name), None)
            self._cookies[origin, name] = value
            if len(self._cookies) > MAX_COOKIES:
                del self._cookies[next(iter(self._cookies))]

    def _may_pass(self, name: str) -> bool:
        return name in self._passed or not _SECRET.search(name) or bool(_HARMLESS.search(name))

    def _was_set(self, origin: str, pair: str) -> bool:
        name, value = _pair(pair)
        return self._cookies.get((origin, name)) == value


class PlainHttp:
    """Whoever reads a balance token on its way can spend the balance."""

    def __init__(self, allowed: bool) -> None:
        self._allowed = allowed
        self._private: set[str] = set()

    async def require_safe(self, url: str) -> None:
        parsed = http_url(url)
        host = parsed.raw_host or ""
        if self._allowed or parsed.scheme == "https" or host in self._private:
            return
        try:
            loop = asyncio.get_running_loop()
            found = await loop.getaddrinfo(host, parsed.port, type=socket.SOCK_STREAM)
        except (OSError, ValueError):
            return  # Dialling it will fail too, and it is checked again at its next use.
        if any(_is_public(str(each[4][0])) for each in found):
            raise ConfigError(
                f"{parsed.origin()} is plain HTTP to a public address, where payments can be "
                "stolen on the way; use https, or give --allow-http"
            )
        if len(self._private) < MAX_HOSTS:
            self._private.add(host)


def _is_public(address: str) -> bool:
    ip = ip_address(address)
    return ((ip.ipv4_mapped or ip) if isinstance(ip, IPv6Address) else ip).is_global


def _split(lines: Iterable[str], separator: str) -> list[str]:
    return [part.strip() for line in lines for part in line.split(separator)]


def _pair(text: str) -> tuple[str, str]:
    name, _, value = text.partition("=")
    # Clients differ on whether they send a value's quotes back.
    return name.strip(), value.strip().strip('"')
