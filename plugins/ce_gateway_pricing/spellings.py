"""What an app may take a request to mean. Servers differ, and we cannot know which this one is."""

import re
import unicodedata
from collections.abc import Iterator
from urllib.parse import unquote, unquote_to_bytes

from ce_gateway import Request

Segments = tuple[str, ...]

#: The gateway refuses a path that is encoded more often than this.
MAX_DECODINGS = 5
MAX_OTHER_PATHS = 2
_PLAIN = re.compile(r"(?:/[a-z0-9_~-]+)+").fullmatch
_PARAMETERS = re.compile(r";[^/]*")
_END = re.compile(r"[\x00?#]")
_IIS_ESCAPE = re.compile(r"%u([0-9a-f]{4})", re.IGNORECASE)
_OVERLONG = ((b"\xc0\xae", b"."), (b"\xc0\xaf", b"/"), (b"\xc1\x9c", b"\\"))
_IGNORED_BY_URL_PARSERS = dict.fromkeys(b"\t\r\n")
_DOTLESS = str.maketrans({"\u0131": "i", "\u0307": None})
_METHOD_HEADERS = ("X-HTTP-Method-Override", "X-HTTP-Method", "X-Method-Override")
_PATH_HEADERS = ("X-Original-URL", "X-Rewrite-URL")
_OVERRIDES = {name.lower(): name for name in (*_METHOD_HEADERS, *_PATH_HEADERS)}


class Meanings:
    """`literal` paths are as the standard reads them, and `loose` ones as any server may."""

    __slots__ = ("literal", "loose", "methods")

    def __init__(self, request: Request) -> None:
        path, _, query = request.path.partition("?")
        paths, self.methods = [path], {request.method.upper()}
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


def folded(path: str) -> Segments:
    """With no case, no empty segments, and none of the endings that Windows ignores."""
    text = unicodedata.normalize("NFKC", path).casefold().translate(_DOTLESS)
    return tuple(filter(None, (each.strip().rstrip(". ") for each in text.split("/"))))


def _readings(path: str) -> Iterator[Segments]:
    """`;parameters` may be removed before or after any round of decoding."""
    for stage in {_PARAMETERS.sub("", each) for each in _stages(path)} | {path}:
        *_, decoded = _stages(stage)
        text = _END.split(_PARAMETERS.sub("", decoded.replace("\\", "/")), 1)[0]
        yield (segments := folded(text))
        if text.startswith("//"):
            yield segments[1:]  # A URL parser takes the first for a host.


def _stages(path: str) -> Iterator[str]:
    yield path
    for _ in range(MAX_DECODINGS):
        unescaped = _IIS_ESCAPE.sub(lambda escape: chr(int(escape[1], 16)), path)
        raw = unquote_to_bytes(unescaped.encode(errors="replace"))
        for overlong, plain in _OVERLONG:
            raw = raw.replace(overlong, plain)
        text = unicodedata.normalize("NFKC", raw.decode(errors="replace"))
        if (text := text.translate(_IGNORED_BY_URL_PARSERS)) == path:
            return
        yield (path := text)
