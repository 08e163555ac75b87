"""The accounts, over the admin API."""

from collections.abc import Iterator
from contextlib import contextmanager
from fractions import Fraction
from typing import get_args

from aiohttp import web

from ce_gateway.gateway import Gateway
from ce_gateway.money import decimal_text
from ce_gateway.payments.accounts import reports
from ce_gateway.payments.accounts.journal import Kind
from ce_gateway.payments.accounts.reports import Selection
from ce_gateway.payments.accounts.spreadsheets import spreadsheet
from ce_gateway.payments.challenges import known_rate
from ce_gateway.routing import Router, json_response, pages
from ce_gateway.routing.listing import LISTING, Listing

_SELECTORS = ("since", "until", *reports.FILTERS)


class AccountRoutes:
    def __init__(self, gateway: Gateway, api: Router) -> None:
        self._gateway = gateway
        api.add("GET", "/api/earnings", self.earnings)
        api.add("GET", "/api/earnings.csv", self.earnings_csv)
        api.add("GET", "/api/charges", self.charges)

    async def earnings(self, request: web.BaseRequest) -> web.Response:
        gateway, store, query = self._gateway, self._gateway.store, request.query
        with _bad_query():
            selection = await self._selection(request, "by", *LISTING)
            by = reports.headings(query.get("by", "day"))
            if query.keys() & {"q", "order", "limit"}:
                page = await self._listed(request, by, selection)
            else:
                rows, more = await reports.total_page(store, by, selection, query.get("next", ""))
                await gateway.payers.name(rows)
                page = {"rows": rows, "next": more}
        unsettled = await reports.unsettled(gateway.hooks, gateway.config, store)
        rails = await reports.summary(store, selection, unsettled)
        in_usd = [await self._in_usd(each) for each in rails]
        return json_response(page | {"rails": rails, "rails_usd": in_usd})

    async def _listed(
        self, request: web.BaseRequest, by: tuple[str, ...], selection: Selection
    ) -> reports.Row:
        """A search, an order or a count takes reading every total of the period."""
        listing = Listing(request, self._gateway.payers.name)
        after: str | None = ""
        while after is not None:
            rows, after = await reports.total_page(self._gateway.store, by, selection, after)
            await listing.add(rows)
        return await listing.page("rows")

    async def earnings_csv(self, request: web.BaseRequest) -> web.StreamResponse:
        """Totals with `by`, and otherwise every charge."""
        with _bad_query():
            selection = await self._selection(request, "by")
            store = self._gateway.store
            by = reports.headings(request.query["by"]) if request.query.get("by") else ()
        headers = {"Content-Type": "text/csv; charset=utf-8", "Cache-Control": "no-store"}
        response = web.StreamResponse(headers=headers)
        async for text in spreadsheet(store, by, selection, self._gateway.payers):
            await response.prepare(request)
            await response.write(text.encode())
        return response

    async def _in_usd(self, rail: dict[str, str]) -> dict[str, str | None]:
        """Earnings are at their quoted prices; the rest is at today's rate, if that is known."""
        rate = await known_rate(self._gateway.hooks, rail["rail"])
        usd: dict[str, str | None] = {"rail": rail["rail"], "earned": rail["earned_usd"]}
        for name in ("owed", "awaiting_settlement", "received", "costs"):
            usd[name] = decimal_text(int(rail[name]) / Fraction(rate), 18) if rate else None
        return usd

    async def charges(self, request: web.BaseRequest) -> web.Response:
        with _bad_query():
            selection = await self._selection(request, "request_id", "kind", "limit", "next")
            limit = pages.limit_of(request)
            if (kind := request.query.get("kind", "charge")) not in (*get_args(Kind), "all"):
                raise ValueError(f"kind must be {', '.join(get_args(Kind))} or all")
        after = request.query.get("next", "")
        store = self._gateway.store
        found, more = await reports.entries(store, selection, kind, limit, after)
        await self._gateway.payers.name(found)
        return json_response({"charges": found, "next": more})

    async def _selection(self, request: web.BaseRequest, *others: str) -> Selection:
        pages.require_known(request, *_SELECTORS, *others)
        given = {name: request.query.get(name, "") for name in (*_SELECTORS, "request_id")}
        return Selection.parse(**given | {"payer": await self._gateway.payers.find(given["payer"])})


@contextmanager
def _bad_query() -> Iterator[None]:
    try:
        yield
    except ValueError as error:
        raise pages.bad_query(str(error)) from None
