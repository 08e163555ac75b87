"""Lists that are given a page at a time."""

from aiohttp import web

from ce_gateway.errors import Refusal
from ce_gateway.settings import suggestion

MAX_LIMIT = 1000


def bad_query(text: str) -> Refusal:
    return Refusal(400, text, reason="bad_query")


def require_known(request: web.BaseRequest, *known: str) -> None:
    for name in request.query.keys() - known:
        raise bad_query(f'unknown parameter "{name}"{suggestion(name, known)}')


def number(request: web.BaseRequest, name: str, default: int, most: int = 10**11 - 1) -> int:
    text = request.query.get(name) or str(default)
    if not (text.isascii() and text.isdecimal() and len(text) < 12 and int(text) <= most):
        raise bad_query(f"{name} must be a whole number, up to {most}")
    return int(text)


def limit_of(request: web.BaseRequest) -> int:
    return max(number(request, "limit", 100, MAX_LIMIT), 1)
