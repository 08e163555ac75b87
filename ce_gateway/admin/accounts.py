"""The accounts, over the admin API."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import get_args

from aiohttp import web

from ce_gateway.errors import Refusal
from ce_gateway.gateway import Gateway
from ce_gateway.payments import reports
from ce_gateway.payments.earnings import Kind
from ce_gateway.payments.reports import Selection
from ce_gateway.routing import Router, json_response
from ce_gateway.settings import suggestion

MAX_LIMIT = 1000
MAX_ROWS = 5000
_SELECTORS = ("since", "until", "rail", "app", "payer")


class Accounts:
    def __init__(self, gateway: Gateway, api: Router) -> None:
        self._gateway = gateway
        api.add("GET", "/api/earnings", self.earnings)
        api.add("GET", "/api/charges", self.charges)

    async def earnings(self, request: web.BaseRequest) -> web.Response:
        gateway, store, query = self._gateway, self._gateway.store, request.query
        with _bad_query():
            selection = _selection(request, "by", "next")
            by, start = reports.headings(query.get("by", "day")), _number(request, "next", 0, 10**9)
        rows = await reports.totals(store, by, selection)
        unsettled = await reports.unsettled(gateway.hooks, gateway.config, store)
        more = start + MAX_ROWS < len(rows)
        return json_response(
            {
                "rows": rows[start : start + MAX_ROWS],
                "next": str(start + MAX_ROWS) if more else None,
                "rails": await reports.summary(store, selection, unsettled),
            }
        )

    async def charges(self, request: web.BaseRequest) -> web.Response:
        with _bad_query():
            selection = _selection(request, "kind", "limit", "next")
            limit = max(_number(request, "limit", 100, MAX_LIMIT), 1)
            if (kind := request.query.get("kind", "charge")) not in (*get_args(Kind), "all"):
                raise ValueError(f"kind must be {', '.join(get_args(Kind))} or all")
        after, store = request.query.get("next", ""), self._gateway.store
        found, more = await reports.entries(store, selection, kind, limit, after)
        return json_response({"charges": found, "next": more})


def _selection(request: web.BaseRequest, *others: str) -> Selection:
    known = (*_SELECTORS, *others)
    for name in request.query.keys() - known:
        raise ValueError(f'unknown parameter "{name}"{suggestion(name, known)}')
    return Selection.parse(**{name: request.query.get(name, "") for name in _SELECTORS})


def _number(request: web.BaseRequest, name: str, default: int, most: int) -> int:
    text = request.query.get(name) or str(default)
    if not (text.isascii() and text.isdecimal() and len(text) < 12 and int(text) <= most):
        raise ValueError(f"{name} must be a whole number, up to {most}")
    return int(text)


@contextmanager
def _bad_query() -> Iterator[None]:
    try:
        yield
    except ValueError as error:
        raise Refusal(400, str(error), reason="bad_query") from None
