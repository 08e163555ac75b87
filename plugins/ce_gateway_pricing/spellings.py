"""What an app may take a request to mean. Servers differ, and we cannot know which this one is."""

import re
import unicodedata
from collections.abc import Iterator
from urllib.parse import unquote

from ce_gateway import Refusal, Request
from ce_gateway.forwarding import decodings

Segments = tuple[str, ...]

MAX_OTHER_PATHS = 2
_PLAIN = re.compile(r"(?:/[a-z0-9_~-]+)+").fullmatch
_PARAMETERS = re.compile(r";[^/]*")
_END = re.compile(r"[\x00?#]")
_DOTLESS = str.maketrans({"\u0131": "i", "\u0307": None})
_METHOD_HEADERS = ("X-HTTP-Method-Override", "X-HTTP-Method", "X-Method-Override")
_PATH_HEADERS = ("X-Original-URL", "X-Rewrite-URL")
_OVERRIDES = {name.lower(): name for name in (*_METHOD_HEADERS, *_PATH_HEADERS)}
_has_override = re.compile("|".join(_OVERRIDES).replace("-", "[-_]")).search


class Meanings:
    """`literal` paths are as the standard reads them, and `loose` ones as any server may."""

    __slots__ = ("literal", "loose", "methods")

    def __init__(self, request: Request) -> None:
        path, _, query = request.path.partition("?")
        paths = [path]
        self.methods = {request.method.upper()}
        for name, value in request.headers.items():
            # CGI and WSGI servers read an underscore as a hyphen.
            if name[0] in "xX" and (known := _OVERRIDES.get(name.lower().replace("_", "-"))):
                if known in _METHOD_HEADERS:
                    self.methods.update(each.strip() for each in value.upper().split(","))
                else:
                    paths.append(value.partition("?")[0])
        if query:
            self.methods.update(each.upper() for each in request.query.getall("_method", ()))
        if len(paths) > 1 + MAX_OTHER_PATHS:
            raise ValueError("the request names too many paths in its headers")
        if len(paths) == 1 and _PLAIN(path):
            self.literal = self.loose = {tuple(path[1:].split("/"))}
        else:
            self.literal = {tuple(map(unquote, each[1:].split("/"))) for each in paths}
            self.loose = {reading for each in paths for reading in _readings(each)}


def bare_path(request: Request) -> str | None:
    """Its path without the query, if that and its method are all that `Meanings` would go by."""
    path, _, query = request.path.partition("?")
    if query and ("_method" in query or "%" in query) and "_method" in request.query:
        return None
    return None if _has_override(" ".join(request.headers).lower()) else path


def meanings_of(request: Request) -> Meanings:
    try:
        return Meanings(request)
    except ValueError as error:
        raise Refusal(400, str(error), reason="ambiguous_price") from None


def is_preflight(request: Request) -> bool:
    """The gateway passes on only the verdict of such a request, and charges nothing."""
    asks = "Access-Control-Request-Method" in request.headers
    return request.method == "OPTIONS" and asks and "Origin" in request.headers


def folded(path: str) -> Segments:
    """With no case, no empty segments, and none of the endings that Windows ignores."""
    text = unicodedata.normalize("NFKC", path).casefold().translate(_DOTLESS)
    return tuple(filter(None, (each.strip().rstrip(". ") for each in text.split("/"))))


def _readings(path: str) -> Iterator[Segments]:
    """`;parameters` may be removed before or after any round of decoding."""
    for stage in {_PARAMETERS.sub("", each) for each in decodings(path)} | {path}:
        *_, decoded = decodings(stage)
        text = _END.split(_PARAMETERS.sub("", decoded.replace("\\", "/")), 1)[0]
        yield (segments := folded(text))
        if text.startswith("//"):
            yield segments[1:]  # A URL parser takes the first for a host.
