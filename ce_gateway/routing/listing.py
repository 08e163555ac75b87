"""A list that can be searched and ordered, however long it is, while requests go on."""

import asyncio
import math
import re
import unicodedata
from collections.abc import Callable, Iterable, Mapping
from itertools import islice
from operator import itemgetter
from time import perf_counter
from typing import Any

from aiohttp import web

from ce_gateway.routing.pages import bad_query, limit_of, number
from ce_gateway.settings import suggestion

Row = Mapping[str, Any]
#: The parameters of a query that a `Listing` reads.
LISTING = ("q", "order", "limit", "next")
ROWS_AT_ONCE, TURN_SECONDS = 100, 0.003
_is_number = re.compile(r"-?[0-9]+(\.[0-9]+)?").fullmatch


class Listing:
    """One page of the rows that it is given, and their count. It keeps no others.

    The query's `q` is a part of any text in a row. Its `order` names a field, with "-" before it
    for the largest first.
    """

    def __init__(self, request: web.BaseRequest) -> None:
        self.text = _folded(request.query.get("q", ""))
        order = request.query.get("order", "")
        self.field, self._is_reversed = order.removeprefix("-"), order.startswith("-")
        self._start = number(request, "next", 0)
        self._end = self._start + limit_of(request)
        self._best: list[tuple[object, Row]] = []
        self._count = 0

    async def add(self, rows: Iterable[Row]) -> "Listing":
        """Other work runs meanwhile, so `rows` must not be a view of anything that changes."""
        rows, pause_at = iter(rows), perf_counter() + TURN_SECONDS
        while some := list(islice(rows, ROWS_AT_ONCE)):
            self._take(some)
            if perf_counter() > pause_at:
                await asyncio.sleep(0)
                pause_at = perf_counter() + TURN_SECONDS
        return self

    def page(self, name: str, shown: Callable[[Row], Row] = dict) -> dict[str, Any]:
        self._trim()
        rows = [shown(row) for _, row in self._best[self._start :]]
        more = str(self._end) if self._count > self._end else None
        return {name: rows, "count": self._count, "next": more}

    def _take(self, rows: list[Row]) -> None:
        field = self.field
        if field and field not in rows[0]:
            raise bad_query(f'order: there is no field "{field}"{suggestion(field, rows[0])}')
        if self.text:
            rows = [row for row in rows if self.text in _texts(row)]
        self._count += len(rows)
        self._best += [(field and _rank(row[field]), row) for row in rows]
        if len(self._best) > 2 * self._end + ROWS_AT_ONCE:
            self._trim()

    def _trim(self) -> None:
        if self.field:
            self._best.sort(key=itemgetter(0), reverse=self._is_reversed)
        del self._best[self._end :]


def _folded(text: str) -> str:
    return unicodedata.normalize("NFKC", text).casefold().strip()


def _texts(row: Row) -> str:
    return _folded("\n".join([each for each in row.values() if type(each) is str]))


def _rank(value: object) -> tuple[float, str]:
    """Amounts are text, and must be ordered as numbers."""
    if isinstance(value, int | float) or (isinstance(value, str) and _is_number(value)):
        return float(value), ""
    return (-math.inf, "") if value is None else (math.inf, str(value).casefold())
