"""A buyer's own routes. The key alone says whose data is read: no parameter can name a payer."""

from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from typing import get_args
from urllib.parse import unquote

from aiohttp import web

from ce_gateway import Refusal
from ce_gateway.gateway import Gateway
from ce_gateway.money import PARTS_PER_USD
from ce_gateway.payments import Entry, Selection, read_entries, read_totals, statement
from ce_gateway.routing import (
    Router,
    bad_query,
    json_response,
    limit_of,
    parse_json,
    read_body,
    require_known,
)
from ce_gateway.store import Store, Transaction
from ce_gateway_customers.accounts import sent_key
from ce_gateway_customers.keyring import Json, Keyring, shown_key
from ce_gateway_customers.keys import Caller, Keys
from ce_gateway_customers.operating.management import shown
from ce_gateway_customers.records import RAIL

PRIVATE = {"Cache-Control": "no-store"}
HEADINGS = ("day", "model", "key", "app")
KINDS = get_args(Entry.__annotations__["kind"])
#: A report may read all of a customer's history, so one customer may have only so many under way.
REPORTS_AT_ONCE = 8
_FILTERS = ("since", "until", "model", "key", "app")
_CHARGE = (
    *("id", "time", "kind", "request_id", "app", "model", "key"),
    *("usd", "usage", "estimated", "outcome", "reference"),
)
_ACCOUNT = (
    *("id", "name", "balance_usd", "held_usd", "spent_usd"),
    *("discount_percent", "credit_limit_usd", "limits", "created"),
)


class BuyerRoutes:
    """The routes by which a key's holder reads its account and manages its keys."""

    def __init__(self, gateway: Gateway, routes: Router, keys: Keys) -> None:
        self._gateway, self._store = gateway, gateway.store
        self._keys = keys
        self._reports = Counter[str]()
        routes.add("GET", "/account", self.account)
        routes.add("GET", "/usage", self.usage)
        routes.add("GET", "/charges", self.own_charges)
        routes.add("GET", "/statement.csv", self.statement)
        routes.add("GET", "/keys", self.list_keys)
        routes.add("POST", "/keys", self.add_key)
        routes.add("DELETE", "/keys/{which}", self.delete_key)
        routes.add("POST", "/keys/{which}/rotate", self.rotate_key)

    async def account(self, request: web.BaseRequest) -> web.Response:
        caller = await self._caller(request)

        def read(tx: Transaction) -> Json:
            account = shown(tx, customer := caller.confirmed(tx))
            if not caller.has_first_key:
                account |= {"held_usd": None, "spent_usd": None}
            key = shown_key(tx, customer, caller.key)
            return {name: account[name] for name in _ACCOUNT} | {"key": key}

        return json_response(await self._store.transact(read), headers=PRIVATE)

    async def usage(self, request: web.BaseRequest) -> web.Response:
        caller = await self._caller(request)
        selection = _selection(request, caller, *_FILTERS, "by")
        by = tuple(
            dict.fromkeys(map(str.strip, (request.query.get("by") or "day").lower().split(",")))
        )
        if not set(by) <= set(HEADINGS):
            raise bad_query(f"by must be {', '.join(HEADINGS)}, or several with commas between")
        with self._reporting(caller):
            rows = await read_totals(self._store, by, selection)
        rows = [{name: row[name] for name in (*by, "calls", "uncharged", "usd")} for row in rows]
        return json_response({"rows": _with_key_names(caller, rows)}, headers=PRIVATE)

    async def own_charges(self, request: web.BaseRequest) -> web.Response:
        caller = await self._caller(request)
        query = request.query
        selection = _selection(request, caller, *_FILTERS, "request_id", "kind", "limit", "next")
        kind = query.get("kind") or "charge"
        if kind != "all" and not set(kind.split(",")) <= set(KINDS):
            raise bad_query("kind must be all, or some of charge, refund, credit and debit")
        with self._reporting(caller):
            found, more = await read_entries(
                self._store, selection, kind, limit_of(request), query.get("next", "")
            )
        rows = _with_key_names(caller, [{name: each[name] for name in _CHARGE} for each in found])
        return json_response({"charges": rows, "next": more}, headers=PRIVATE)

    async def statement(self, request: web.BaseRequest) -> web.StreamResponse:
        caller = _require_first(await self._caller(request))
        selection = _selection(request, caller, "since", "until")
        with self._reporting(caller):
            return await send_statement(request, self._store, caller.customer.id, selection)

    async def list_keys(self, request: web.BaseRequest) -> web.Response:
        return json_response(await (await self._keyring(request)).list(), headers=PRIVATE)

    async def add_key(self, request: web.BaseRequest) -> web.Response:
        keyring = await self._keyring(request)
        body = parse_json(await read_body(request) or b"{}")
        return json_response(await keyring.add(body), headers=PRIVATE)

    async def delete_key(self, request: web.BaseRequest, which: str) -> web.Response:
        keyring = await self._keyring(request)
        return json_response(await keyring.delete(unquote(which)), headers=PRIVATE)

    async def rotate_key(self, request: web.BaseRequest, which: str) -> web.Response:
        keyring = await self._keyring(request)
        return json_response(await keyring.rotate(unquote(which)), headers=PRIVATE)

    async def _caller(self, request: web.BaseRequest) -> Caller:
        return await self._keys.current_caller(sent_key(request.headers))

    async def _keyring(self, request: web.BaseRequest) -> Keyring:
        return Keyring(self._gateway, _require_first(await self._caller(request)).confirmed)

    @contextmanager
    def _reporting(self, caller: Caller) -> Iterator[None]:
        if self._reports[who := caller.customer.id] >= REPORTS_AT_ONCE:
            text = f"this customer has {REPORTS_AT_ONCE} reports under way; try again"
            raise Refusal(429, text, reason="too_many_reports", headers={"Retry-After": "1"})
        self._reports[who] += 1
        try:
            yield
        finally:
            self._reports[who] -= 1
            if not self._reports[who]:
                del self._reports[who]


async def send_statement(
    request: web.BaseRequest, store: Store, payer: str, selection: Selection
) -> web.StreamResponse:
    response = web.StreamResponse(headers=PRIVATE | {"Content-Type": "text/csv; charset=utf-8"})
    async for text in statement(store, RAIL, payer, PARTS_PER_USD, selection):
        await response.prepare(request)
        await response.write(text.encode())
    return response


def _require_first(caller: Caller) -> Caller:
    if not caller.has_first_key:
        raise Refusal(403, "only the account's first key may do this", reason="not_first_key")
    return caller


def _selection(request: web.BaseRequest, caller: Caller, *known: str) -> Selection:
    require_known(request, *known)
    given = {name: request.query.get(name, "") for name in (*_FILTERS, "request_id")}
    if not caller.has_first_key:
        if given["key"] not in ("", caller.key.id):
            _require_first(caller)
        given["key"] = caller.key.id
    try:
        return Selection.parse(**given, rail=RAIL, payer=caller.customer.id)
    except ValueError as error:
        raise bad_query(str(error)) from None


def _with_key_names(caller: Caller, rows: list[Json]) -> list[Json]:
    """A key that has been deleted has the name None."""
    names = {key.id: key.name for key in caller.customer.keys}
    return [row | {"key_name": names.get(row["key"])} if "key" in row else row for row in rows]
