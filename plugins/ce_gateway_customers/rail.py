"""Takes a key as payment."""

import time
from collections.abc import Awaitable

from ce_gateway import Flow, Price, hookimpl
from ce_gateway.payments import Payment, Quote
from ce_gateway.store import Transaction
from ce_gateway_customers import limits
from ce_gateway_customers.hiding import hide_keys
from ce_gateway_customers.keys import HEADERS, Keys, confirmed, key_in, wrong_key
from ce_gateway_customers.records import PER_USD, RAIL, Customer, usd_text

#: What `POST /top-up` sells.
TOP_UP = "top-up"
SEND_A_KEY = "payment required: send an API key, in Authorization: Bearer or X-Api-Key"


class Rail:
    def __init__(self, keys: Keys) -> None:
        self._keys = keys

    # Last, so that a plugin has chosen the shape of errors.
    @hookimpl(trylast=True)
    def requestheaders(self, flow: Flow) -> Awaitable[None] | None:
        if flow.kind not in ("call", "reservation"):
            return None
        key = key_in(flow.request.headers)
        hide_keys(flow.request)
        if key is None:
            return None
        if (customer := self._keys.known(key)) is None:
            return self._look_up(flow, key)
        _identified(flow, customer)
        return None

    # Last, so that a customer whose balance is low can pay on another rail.
    @hookimpl(trylast=True)
    def accept_payment(
        self, flow: Flow, quote: Quote
    ) -> Payment | Awaitable[Payment | None] | None:
        if (customer := flow.notes.get(Customer)) is not None:
            return _payment(flow, quote, customer)
        return self._outside_a_call(flow, quote) if flow.kind == "payment" else None

    @hookimpl
    def payment_challenge(self, flow: Flow, quote: Quote) -> dict[str, object] | None:
        if _is_top_up(flow, quote):
            return None
        if Customer not in flow.notes and _has_credentials(flow):
            raise wrong_key()  # It is the answer only if no other rail offers a way to pay.
        offer: dict[str, object] = {RAIL: {"headers": HEADERS}}
        if _is_only_rail(flow):
            return offer | {"error": SEND_A_KEY}
        return offer | {"top_up_url": f"{quote.service_url}/{TOP_UP}"}

    @hookimpl
    def advertise_price(self, price: Price) -> dict[str, object]:
        return {RAIL: {"price_usd": usd_text(price.convert(PER_USD)), "unit": price.unit}}

    @hookimpl
    def rail_rate(self, rail: str) -> int | None:
        return PER_USD if rail == RAIL else None

    @hookimpl
    async def identify_payer(self, flow: Flow) -> tuple[str, str] | None:
        key = key_in(flow.request.headers)
        return None if key is None else (RAIL, (await self._keys.current_owner(key)).id)

    async def _look_up(self, flow: Flow, key: str) -> None:
        _identified(flow, await self._keys.owner(key))

    async def _outside_a_call(self, flow: Flow, quote: Quote) -> Payment | None:
        if _is_top_up(flow, quote) or (key := key_in(flow.request.headers)) is None:
            return None
        customer = await self._keys.current_owner(key)
        if quote.session is None:
            return _payment(flow, quote, customer)
        if quote.session.rail != RAIL:
            return None
        return Payment(
            quote.terms(RAIL, quote.session.id, customer.id), customer.id, 0, "", gives_token=False
        )


def _payment(flow: Flow, quote: Quote, customer: Customer) -> Payment:
    app, model = quote.runner.app, flow.model

    def admit(tx: Transaction) -> None:
        limits.admit(tx, confirmed(tx, customer), app, model, time.time_ns() // 10**6)

    terms = quote.direct(RAIL, quote.price.convert(PER_USD))
    return Payment(terms, customer.id, 0, "", update=admit, gives_token=False, key=customer.key_id)


def _identified(flow: Flow, customer: Customer) -> None:
    flow.notes[Customer] = customer
    flow.apps, flow.models = customer.limits.apps, customer.limits.models
    if flow.payer is None:
        flow.rail, flow.payer = RAIL, customer.id


def _has_credentials(flow: Flow) -> bool:
    return any(name in flow.request.headers for name in HEADERS)


def _is_only_rail(flow: Flow) -> bool:
    return len(flow.hooks.accept_payment.implementations) == 1


def _is_top_up(flow: Flow, quote: Quote) -> bool:
    return flow.kind == "payment" and quote.session is None and quote.runner.id == TOP_UP
