"""Customers, over the admin API."""

from urllib.parse import unquote

from aiohttp import web

from ce_gateway.payments import Selection
from ce_gateway.routing import (
    Router,
    bad_query,
    json_response,
    parse_json,
    read_body,
    require_known,
)
from ce_gateway.store import Store
from ce_gateway_customers.buyers import send_statement
from ce_gateway_customers.keys import Keys
from ce_gateway_customers.operating.directory import ordered_page
from ce_gateway_customers.operating.management import CustomerRegistry
from ce_gateway_customers.records import Movement


class CustomersApi:
    """The admin routes under `/api/customers`."""

    def __init__(self, api: Router, store: Store, management: CustomerRegistry, keys: Keys) -> None:
        self._store, self._management, self._keys = store, management, keys
        api.add("POST", "/api/customers", self.add_customer)
        api.add("GET", "/api/customers", self.list_customers)
        api.add("GET", "/api/customers/{who}", self.show_customer)
        api.add("PATCH", "/api/customers/{who}", self.set_terms)
        api.add("DELETE", "/api/customers/{who}", self.revoke_customer)
        api.add("POST", "/api/customers/{who}/credit", self.credit_customer)
        api.add("POST", "/api/customers/{who}/debit", self.debit_customer)
        api.add("POST", "/api/customers/{who}/limit", self.limit_customer)
        api.add("POST", "/api/customers/{who}/rekey", self.rekey_customer)
        api.add("POST", "/api/customers/{who}/resume", self.resume_customer)
        api.add("GET", "/api/customers/{who}/statement.csv", self.customer_statement)
        api.add("GET", "/api/customers/{who}/keys", self.list_customer_keys)
        api.add("POST", "/api/customers/{who}/keys", self.add_customer_key)
        api.add("DELETE", "/api/customers/{who}/keys/{which}", self.delete_customer_key)
        api.add("POST", "/api/customers/{who}/keys/{which}/rotate", self.rotate_customer_key)

    async def add_customer(self, request: web.BaseRequest) -> web.Response:
        body = parse_json(await read_body(request))
        return json_response(await self._management.add(body))

    async def list_customers(self, request: web.BaseRequest) -> web.Response:
        if request.query.get("order"):
            return json_response(await ordered_page(request, self._store, self._keys))
        after, search = request.query.get("next", ""), request.query.get("q", "")
        return json_response(await self._management.page(after, search))

    async def customer_statement(self, request: web.BaseRequest, who: str) -> web.StreamResponse:
        require_known(request, "since", "until")
        payer = (await self._management.show(unquote(who)))["id"]
        try:
            selection = Selection.parse(**request.query)
        except ValueError as error:
            raise bad_query(str(error)) from None
        return await send_statement(request, self._store, payer, selection)

    async def set_terms(self, request: web.BaseRequest, who: str) -> web.Response:
        body = parse_json(await read_body(request))
        return json_response(await self._management.set_terms(unquote(who), body))

    async def show_customer(self, request: web.BaseRequest, who: str) -> web.Response:
        return json_response(await self._management.show(unquote(who)))

    async def revoke_customer(self, request: web.BaseRequest, who: str) -> web.Response:
        return json_response(await self._management.revoke(unquote(who)))

    async def credit_customer(self, request: web.BaseRequest, who: str) -> web.Response:
        return await self._move("credit", request, who)

    async def debit_customer(self, request: web.BaseRequest, who: str) -> web.Response:
        return await self._move("debit", request, who)

    async def limit_customer(self, request: web.BaseRequest, who: str) -> web.Response:
        body = parse_json(await read_body(request))
        return json_response(await self._management.limit(unquote(who), body))

    async def rekey_customer(self, request: web.BaseRequest, who: str) -> web.Response:
        return json_response(await self._management.rekey(unquote(who)))

    async def resume_customer(self, request: web.BaseRequest, who: str) -> web.Response:
        return json_response(await self._management.resume(unquote(who)))

    async def list_customer_keys(self, request: web.BaseRequest, who: str) -> web.Response:
        return json_response(await self._management.keys(unquote(who)).list())

    async def add_customer_key(self, request: web.BaseRequest, who: str) -> web.Response:
        body = parse_json(await read_body(request) or b"{}")
        return json_response(await self._management.keys(unquote(who)).add(body))

    async def delete_customer_key(
        self, request: web.BaseRequest, who: str, which: str
    ) -> web.Response:
        return json_response(await self._management.keys(unquote(who)).delete(unquote(which)))

    async def rotate_customer_key(
        self, request: web.BaseRequest, who: str, which: str
    ) -> web.Response:
        return json_response(await self._management.keys(unquote(who)).rotate(unquote(which)))

    async def _move(self, movement: Movement, request: web.BaseRequest, who: str) -> web.Response:
        body = parse_json(await read_body(request))
        if isinstance(body, dict) and "Idempotency-Key" in request.headers:
            body.setdefault("reference", request.headers["Idempotency-Key"])
        return json_response(await self._management.move(movement, unquote(who), body))
