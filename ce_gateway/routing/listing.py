"""A list that can be searched and ordered, however long it is, while requests go on."""

import asyncio
import math
import re
import unicodedata
from collections.abc import Awaitable, Callable, Iterable
from itertools import islice
from operator import itemgetter
from time import perf_counter
from typing import Any

from aiohttp import web

from ce_gateway.routing.pages import bad_query, limit_of, number
from ce_gateway.settings import suggestion

Row = dict[str, Any]
#: Adds to rows the fields that are dear to find, such as their payers' names.
Complete = Callable[[list[Row]], Awaitable[object]]
#: The parameters of a query that a `Listing` reads.
LISTING = ("q", "order", "limit", "next")
ROWS_AT_ONCE, TURN_SECONDS = 100, 0.003
_is_number = re.compile(r"-?[0-9]+(\.[0-9]+)?").fullmatch


async def _as_they_are(rows: list[Row]) -> None:
    pass


class Listing:
    """One page of the rows that it is given, and their count. It keeps no others.

    The query's `q` is a part of any text in a row. Its `order` names a field, with "-" before it
    for the largest first. Only the page is completed, unless the search or the order needs more.
    """

    def __init__(
        self, request: web.BaseRequest, complete: Complete = _as_they_are, adds_text: bool = True
    ) -> None:
        self.text = _folded(request.query.get("q", ""))
        order = request.query.get("order", "")
        self.field = order.removeprefix("-")
        self._is_reversed = order.startswith("-")
        self._complete, self._adds_text = complete, adds_text
        self._start = number(request, "next", 0)
        self._end = self._start + limit_of(request)
        self._best: list[tuple[object, Row]] = []
        self._count = 0

    async def add(self, rows: Iterable[Row]) -> None:
        """Other work runs meanwhile, so `rows` must not be a view of anything that changes."""
        rows = iter(rows)
        pause_at = perf_counter() + TURN_SECONDS
        while some := list(islice(rows, ROWS_AT_ONCE)):
            await self._take(some)
            if perf_counter() > pause_at:
                await asyncio.sleep(0)
                pause_at = perf_counter() + TURN_SECONDS

    async def page(self, name: str, rows: Iterable[Row] = ()) -> Row:
        """`rows` are added first."""
        await self.add(rows)
        self._trim()
        await self._complete(shown := [row for _, row in self._best[self._start :]])
        more = str(self._end) if self._count > self._end else None
        return {name: shown, "count": self._count, "next": more}

    async def _take(self, rows: list[Row]) -> None:
        field = self.field
        if (self.text and self._adds_text) or (field and field not in rows[0]):
            await self._complete(rows)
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
