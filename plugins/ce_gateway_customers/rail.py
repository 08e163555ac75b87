"""Takes a key as payment."""

from collections.abc import Awaitable

from msgspec.structs import replace

from ce_gateway import Flow, Price, hookimpl
from ce_gateway.money import PARTS_PER_USD, usd_text
from ce_gateway.payments import Payment, Quote, Repriced, Terms
from ce_gateway.store import Transaction
from ce_gateway_customers import limits
from ce_gateway_customers.hiding import hide_keys
from ce_gateway_customers.keys import HEADERS, Caller, Keys, key_in, wrong_key
from ce_gateway_customers.records import RAIL

#: What `POST /top-up` sells.
TOP_UP = "top-up"
SEND_A_KEY = "payment required: send an API key, in Authorization: Bearer or X-Api-Key"


class KeyRail:
    """The rail that takes an API key, and draws on its customer's balance."""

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
        caller = self._keys.known(key)
        if caller is None or caller.customer.stops or caller.key.expires:
            return self._look_up(flow, key)
        _identified(flow, caller)
        return None

    # Last, so that a customer whose balance is low can pay on another rail.
    @hookimpl(trylast=True)
    def accept_payment(
        self, flow: Flow, quote: Quote
    ) -> Payment | Awaitable[Payment | None] | None:
        if (caller := flow.notes.get(Caller)) is not None:
            return _payment(flow, quote, caller)
        if flow.kind == "call" and flow.session is not None and flow.session.rail == RAIL:
            return _payment(flow, quote, self._opener(flow.session.payer, flow.session.terms))
        return self._outside_a_call(flow, quote) if flow.kind == "payment" else None

    @hookimpl
    def payment_challenge(self, flow: Flow, quote: Quote) -> dict[str, object] | None:
        if _is_top_up(flow, quote):
            return None
        if Caller not in flow.notes and _has_credentials(flow):
            raise wrong_key()  # It is the answer only if no other rail offers a way to pay.
        offer: dict[str, object] = {RAIL: {"headers": HEADERS}}
        if _is_only_rail(flow):
            return offer | {"error": SEND_A_KEY}
        return offer | {"top_up_url": f"{quote.service_url}/{TOP_UP}"}

    @hookimpl
    def advertise_price(self, price: Price) -> dict[str, object]:
        return {RAIL: {"price_usd": usd_text(price.convert(PARTS_PER_USD)), "unit": price.unit}}

    @hookimpl
    def rail_rate(self, rail: str) -> int | None:
        return PARTS_PER_USD if rail == RAIL else None

    @hookimpl
    async def identify_payer(self, flow: Flow) -> tuple[str, str] | None:
        if (key := key_in(flow.request.headers)) is None:
            return None
        customer, _ = await self._keys.current_caller(key)
        flow.discount = customer.share_off
        return RAIL, customer.id

    async def _look_up(self, flow: Flow, key: str) -> None:
        _identified(flow, await self._keys.caller(key))

    def _opener(self, payer: str | None, terms: Terms | None) -> Caller:
        """A metered call on a session is paid as the session was: by its key, within its budget."""
        if (customer := self._keys.customers.get(payer or "")) and terms:
            for key in customer.keys:
                if terms.holder in (key.digest, ""):
                    return Caller(customer, key)
        raise wrong_key()

    async def _outside_a_call(self, flow: Flow, quote: Quote) -> Payment | None:
        if _is_top_up(flow, quote) or (key := key_in(flow.request.headers)) is None:
            return None
        caller = await self._keys.current_caller(key)
        if quote.session is None:
            return _payment(flow, quote, caller)
        if quote.session.rail != RAIL:
            return None
        payer = caller.customer.id
        return Payment(quote.terms(RAIL, quote.session.id, payer), payer, 0, "", gives_token=False)


def _payment(flow: Flow, quote: Quote, caller: Caller, manifest_id: str = "") -> Payment:
    """With a `manifest_id`, it takes the place of a payment whose discount was out of date."""
    customer, key = caller
    app, model = quote.runner.app, flow.model
    # What a plugin sells outside a call may be money, such as credit on another rail.
    is_for_work = flow.kind != "payment"
    is_counted = Caller in flow.notes or flow.session is None

    def admit(tx: Transaction) -> None:
        now = caller.confirmed(tx)
        if now.discount != customer.discount and is_for_work:
            raise Repriced(_payment(flow, quote, Caller(now, key), terms.manifest_id))
        if now.limits.apps:
            limits.require_among("app", now.limits.apps, app)
        if now.limits.models:
            limits.require_among("model", now.limits.models, model)
        if key.models:
            limits.require_among("model", key.models, model)
        if is_counted:
            limits.admit(tx, now)

    discount = customer.share_off if customer.discount and is_for_work else 0
    price = quote.price.convert(PARTS_PER_USD * (1 - discount) if discount else PARTS_PER_USD)
    terms = quote.direct(RAIL, price, key.digest)
    if manifest_id:
        terms = replace(terms, manifest_id=manifest_id)
    return Payment(
        terms,
        customer.id,
        0,
        "",
        update=admit,
        gives_token=False,
        key=key.id,
        budgeted=key.budgeted,
        discount=discount,
    )


def _identified(flow: Flow, caller: Caller) -> None:
    customer, key = flow.notes[Caller] = caller
    flow.apps, flow.models = customer.limits.apps, key.models or customer.limits.models
    if customer.discount:
        flow.discount = customer.share_off
    if not flow.priority:  # An operator's plugin has the last word.
        flow.priority = customer.priority
    if flow.payer is None:
        flow.rail, flow.payer = RAIL, customer.id


def _has_credentials(flow: Flow) -> bool:
    return any(name in flow.request.headers for name in HEADERS)


def _is_only_rail(flow: Flow) -> bool:
    return len(flow.hooks.accept_payment.implementations) == 1


def _is_top_up(flow: Flow, quote: Quote) -> bool:
    return flow.kind == "payment" and quote.session is None and quote.runner.id == TOP_UP
