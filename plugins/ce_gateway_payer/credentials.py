"""Keeps the client's secrets from sellers."""

import re
from collections.abc import Collection, Iterable
from urllib.parse import unquote_plus

from multidict import CIMultiDict, MultiMapping

MAX_COOKIES = 1024
_SECRET = re.compile(
    r"auth(?!or\b)|token(?!s)|secret|passw|credential|jwt|assertion|apikey|[-_]key$|^key$"
)
#: These look like secrets, and are not the client's own.
_HARMLESS = re.compile(r"[cx]srf|idempotency|^sec-websocket-key$")
#: A parameter with an API key, by its name or by a vendor's form. Apps have their own `token`.
_KEY_PARAMETER = re.compile(
    r"[^=]*(?i:api[-_]?key|subscription-key)=|[^=]*=(Bearer )?(sk-|AIza)[\w-]{20,}$"
)
_PROTOCOLS = "Sec-WebSocket-Protocol"


class Credentials:
    """The filter of a client's headers, cookies and query.

    `passed` are the lowercase names of headers that the user wants sellers to get.
    """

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

    def without_keys(self, target: str) -> str:
        """Some clients send their API key in the query."""
        path, _, query = target.partition("?")
        pairs = query.split("&")
        kept = [
            pair
            for pair in pairs
            if pair.partition("=")[0].lower() in self._passed
            or not _KEY_PARAMETER.match(unquote_plus(pair))
        ]
        return target if kept == pairs else f"{path}?{'&'.join(kept)}".removesuffix("?")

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


def _split(lines: Iterable[str], separator: str) -> list[str]:
    return [part.strip() for line in lines for part in line.split(separator)]


def _pair(text: str) -> tuple[str, str]:
    name, _, value = text.partition("=")
    # Clients differ on whether they send a value's quotes back.
    return name.strip(), value.strip().strip('"')
