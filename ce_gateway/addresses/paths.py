"""Raw paths: split by whole segments, and never allowed to climb."""

import re
import unicodedata
from collections.abc import Iterator
from urllib.parse import unquote_to_bytes

from ce_gateway.errors import Refusal

_PARENT = re.compile(r"(?:^|[/\\])\.\.(?:[/\\;?#\x00 ]|$)")
_IIS_ESCAPE = re.compile(r"%u([0-9a-f]{4})", re.IGNORECASE)
_OVERLONG = ((b"\xc0\xae", b"."), (b"\xc0\xaf", b"/"), (b"\xc1\x9c", b"\\"))
_IGNORED_BY_URL_PARSERS = dict.fromkeys(b"\t\r\n")
MAX_DECODINGS = 5


def climbs(path: str) -> bool:
    """Whether any server behind us might read a `..` segment in `path`."""
    stages = list(decodings(path))
    return len(stages) > MAX_DECODINGS or any(map(_PARENT.search, stages))


def decodings(path: str) -> Iterator[str]:
    """The path, then what each round of decoding makes of it, as the laxest server would decode.

    The gateway refuses a request whose path is still changing in the last round.
    """
    yield path
    for _ in range(MAX_DECODINGS):
        if (decoded := _decoded(path)) == path:
            return
        yield (path := decoded)


def _decoded(path: str) -> str:
    path = _IIS_ESCAPE.sub(lambda escape: chr(int(escape[1], 16)), path)
    raw = unquote_to_bytes(path.encode(errors="replace"))
    for overlong, plain in _OVERLONG:
        raw = raw.replace(overlong, plain)
    text = unicodedata.normalize("NFKC", raw.decode(errors="replace"))
    return text.translate(_IGNORED_BY_URL_PARSERS)


def split_target(target: str) -> tuple[str, str]:
    """A request target's path, and its query with the `?`."""
    if target[:1] != "/":
        absolute = re.fullmatch(r"(?i:https?)://[^/?]*/?(.*)", target)
        if absolute is None:
            raise Refusal(400, "the request target must be a path", reason="bad_path")
        target = "/" + absolute[1]
    path, mark, query = target.partition("?")
    if (".." in path or "%" in path or not path.isascii()) and climbs(path):
        raise Refusal(400, 'the path has a ".." segment', reason="bad_path")
    return path, mark + query


def strip_prefix(path: str, prefix: str) -> str | None:
    """What follows `prefix`, or None unless the prefix ends at a segment's end."""
    if not path.startswith(prefix):
        return None
    rest = path[len(prefix) :]
    return rest if not rest or rest[0] == "/" else None
