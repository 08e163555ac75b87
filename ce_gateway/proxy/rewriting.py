"""One rule for every route: the client sees the public address, and the app its own."""

import re
from collections.abc import Collection
from typing import NamedTuple
from urllib.parse import urljoin

from multidict import CIMultiDict

from ce_gateway.addresses.hosts import host_name, is_named, same_authority
from ce_gateway.addresses.paths import strip_prefix
from ce_gateway.addresses.target import Target
from ce_gateway.proxy.headers import REQUEST_ID, Origin

REDIRECTS = frozenset({301, 302, 303, 307, 308})
#: The names that are looked at, in a request and in an answer.
INWARD = ("origin", "referer", "cookie", "x-request-id")
OUTWARD = ("location", "content-location", "set-cookie", "x-request-id")
#: A browser takes a `__Host-` cookie only for the whole host, so under a prefix it is renamed.
_SCOPED = "__Secure-"
_URL = re.compile(r"(?:(?i:https?:)?//([^/?#]*))?([^?#]*)(.*)", re.DOTALL)
_LOCAL = frozenset({"localhost", "127.0.0.1", "0.0.0.0", "::1", "::"})
_SCHEME = re.compile(r"(?!(?i:https?)://)[A-Za-z][A-Za-z0-9+.-]*:")


class Rewriting(NamedTuple):
    """The public `origin` and `prefix` stand for `target`."""

    origin: Origin
    prefix: str
    target: Target

    def inward(self, headers: CIMultiDict[str], excluded_cookies: frozenset[str]) -> None:
        """A foreign page's Origin is left alone, so that the app still sees it as foreign."""
        if (theirs := headers.pop(REQUEST_ID, None)) is not None:
            headers.setdefault("X-Client-Request-Id", theirs)
        if (excluded_cookies or self.prefix) and "Cookie" in headers:
            _sort_cookies(headers, excluded_cookies)
        if self.target.preserve_host or not self.origin.is_ours:
            return
        for name in ("Origin", "Referer"):
            authority, path, tail = _split(headers.get(name, ""))
            if authority and same_authority(authority, self.origin.host):
                rest = strip_prefix(path, self.prefix) if path else None
                inner = path if rest is None else (self.target.path + rest or "/")
                headers[name] = f"{self.target.origin}{inner}{tail}"

    def outward(self, headers: CIMultiDict[str], asked: str, is_bare: bool) -> None:
        """`asked` is the app's path. `is_bare` says that the client asked for the prefix alone."""
        if (theirs := headers.pop(REQUEST_ID, None)) is not None:
            headers.setdefault("X-Upstream-Request-Id", theirs)
        for name in ("Location", "Content-Location"):
            if (location := headers.get(name)) is not None:
                headers[name] = self._location(location, asked, is_bare)
        cookies = headers.getall("Set-Cookie", [])
        if (moved := [self._cookie(cookie, is_bare) for cookie in cookies]) != cookies:
            headers.popall("Set-Cookie")
            headers.extend([("Set-Cookie", cookie) for cookie in moved])

    def leads_away(self, location: str, asked: str, our_hosts: Collection[str]) -> bool:
        """Whether a Location, as the app wrote it, is outside the app."""
        authority, path, _ = _split(location)
        if authority is None:
            return bool(_SCHEME.match(path))
        if self._is_the_app(authority):
            return False
        if not same_authority(authority, self.origin.host):
            return True
        # The client chooses the Host, and may name the one where the app keeps its results.
        same_path = (start + asked.rstrip("/") for start in (self.prefix, self.target.path))
        return not is_named(authority, our_hosts) and path.rstrip("/") not in same_path

    def _location(self, location: str, asked: str, is_bare: bool) -> str:
        authority, path, tail = _split(location)
        if authority is not None:
            is_public = same_authority(authority, self.origin.host)
            if not is_public and not self._is_the_app(authority):
                return location
            if (
                is_public
                and not self.target.preserve_host
                and strip_prefix(path, self.prefix) is not None
            ):
                return location  # The app has read X-Forwarded-Host and -Prefix.
        elif _SCHEME.match(path):
            return location
        elif not path.startswith("/"):
            if not path or not (is_bare or ".." in path):
                return location
            path = urljoin(self.target.path + asked, f"./{path}")
        return "/" + self._public(path or "/").lstrip("/\\") + tail

    def _is_the_app(self, authority: str) -> bool:
        # An app that listens on every address may give any name for this machine.
        name = host_name(authority)
        ours = self.target
        if name in _LOCAL and ours.host.lower() in _LOCAL:
            return authority.endswith(f":{ours.port}") or same_authority(authority, ours.authority)
        return same_authority(authority, ours.authority)

    def _public(self, path: str) -> str:
        inner = strip_prefix(path, self.target.path)
        if inner is None or not self.target.path:
            # An app that reads X-Forwarded-Prefix has added it already.
            inner = path if (bare := strip_prefix(path, self.prefix)) is None else bare
        return self.prefix + inner

    def _cookie(self, cookie: str, is_bare: bool) -> str:
        pair, *attributes = cookie.split(";")
        kept, path = [], None
        for attribute in attributes:
            name, _, value = (part.strip() for part in attribute.partition("="))
            if name.lower() == "path" and value.startswith("/"):
                path = value
            elif name.lower() != "domain" or not self._is_private(value.lower().lstrip(".")):
                kept.append(attribute)
        moved: str | None
        if path is not None:
            # A path above the app's own covers all of the app.
            is_above = strip_prefix(self.target.path, path.rstrip("/")) is not None
            moved = self.prefix if is_above else self._public(path)
            moved = self.prefix if moved == f"{self.prefix}/" else moved
        else:
            moved = self.prefix if is_bare else None
        if (moved or "/") == path and len(kept) + 1 == len(attributes):
            return cookie
        if moved and pair.lstrip().startswith("__Host-"):
            pair = _SCOPED + pair.lstrip()
        return ";".join([pair, *kept, *([] if moved is None else [f" Path={moved or '/'}"])])

    def _is_private(self, domain: str) -> bool:
        """Whether it covers the app's host and not the public one. Without it, ours is meant."""

        def covers(host: str) -> bool:
            return f".{host}".endswith(f".{domain}")

        return covers(self.target.host.lower()) and not covers(host_name(self.origin.host))


def _split(url: str) -> tuple[str | None, str, str]:
    found = _URL.fullmatch(url.strip())
    assert found is not None
    return found[1], found[2], found[3]


def _sort_cookies(headers: CIMultiDict[str], excluded: frozenset[str]) -> None:
    pairs = [each.strip() for line in headers.getall("Cookie") for each in line.split(";")]
    kept = [
        pair.removeprefix(_SCOPED) if pair.startswith(f"{_SCOPED}__Host-") else pair
        for pair in pairs
        if pair.partition("=")[0].strip() not in excluded
    ]
    if kept != pairs:
        headers.popall("Cookie")
        headers.extend([("Cookie", "; ".join(kept))] if kept else [])
