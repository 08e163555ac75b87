"""Asks plugins for prices, challenges and verdicts on proofs. It knows no rail."""

import time
from collections.abc import Callable, Iterable, Mapping
from fractions import Fraction

from ce_gateway.errors import Refusal
from ce_gateway.flow import Flow, RunnerView, SessionView
from ce_gateway.money import Price, Terms, Units, decimal_text
from ce_gateway.payments import proofs, tokens
from ce_gateway.payments.balances import balance_of
from ce_gateway.payments.manifests import LIFETIME, Manifests
from ce_gateway.payments.sale import Sale
from ce_gateway.payments.tariffs import tariff_of
from ce_gateway.payments.tokens import Tokens
from ce_gateway.payments.types import Challenge, Payment, Quote, Usage
from ce_gateway.plugins.dispatch import Hook, Hooks
from ce_gateway.runtime.ids import random_id
from ce_gateway.store import Store, StoreUnavailable

#: With a token, names the challenge whose `payment_url` the client will post top-ups to.
MANIFEST = "Gateway-Manifest"
BALANCE, HOLD, SECONDS_LEFT = "Gateway-Balance", "Gateway-Hold", "Gateway-Seconds-Left"


class Billing:
    _manifests: Manifests
    _tokens: Tokens

    def __init__(self, service_url: str, store: Store, screen: Callable[[str], None]) -> None:
        """`screen` raises for a payer who is blocked."""
        self._screen = screen
        self._service_url = service_url
        self._store = store
        self._has_secrets = False

    async def start(self) -> None:
        """Only once there is a rail, so that a free gateway stores nothing."""
        if not self._has_secrets:
            self._manifests = Manifests(await self._store.secret("manifests"))
            self._tokens = Tokens(await self._store.secret("balance_tokens"))
            self._has_secrets = True

    async def quote(self, flow: Flow, runner: RunnerView) -> tuple[Quote, Usage | None] | None:
        """None if the work is free."""
        hooks = flow.hooks
        price, usage = await _asked_price(flow, runner), None
        if price is None and hooks.meter_usage.implementations:
            usage = await hooks.meter_usage.first(flow=flow, runner=runner)
            price = usage and Price(usage.ceiling, "fixed")
        has_rail = bool(hooks.accept_payment.implementations)
        if price is None:
            # With no rail, a runner's own price counts for nothing: Livepeer's off-chain mode.
            return (
                (await self.at(runner, runner.price), None)
                if has_rail and runner.price.usd
                else None
            )
        if price.usd and not has_rail:
            raise Refusal(503, "this has a price, but no way to pay is set up", reason="no_rail")
        return (
            (await self.at(runner, price, by_usage=usage is not None), usage) if price.usd else None
        )

    async def at(
        self,
        runner: RunnerView,
        price: Price,
        session: SessionView | None = None,
        by_usage: bool = False,
    ) -> Quote:
        if not self._has_secrets:
            await self.start()
        return Quote(
            runner, price, self._service_url, self._manifests, self._store, session, by_usage
        )

    async def verify(self, flow: Flow, quote: Quote, usage: Usage | None = None) -> Sale | None:
        """None if the request carries neither a proof nor a balance token."""
        if self._store.fault is not None:
            raise StoreUnavailable  # Before the 402, so that nobody pays to find that out.
        usd, is_named, has_rate = quote.price.usd, False, True
        if (payment := await _accepted(flow, quote)) is not None:
            terms, rate = payment.terms, await _known_rate(flow.hooks, payment.terms.rail)
            has_rate = bool(rate)
            if rate and quote.price.convert(rate) != terms.price:
                usd = terms.price / Fraction(rate)  # The list price has changed since the quote.
        elif (token := flow.request.headers.get(tokens.HEADER)) is not None:
            payment = await self._from_balance(flow, quote, *self._tokens.read(token))
            is_named = MANIFEST in flow.request.headers
        else:
            return None
        self._screen(payment.payer)
        tariff = tariff_of(payment.terms, usd, usage)
        if payment.collect is not None and tariff.is_timed:
            raise TypeError("a rail that collects late cannot take a price by the second")
        sale = Sale(quote, payment, tariff, flow.id, is_named)
        sale.token = self._token(payment) if has_rate else ""
        return sale

    async def verify_top_up(self, flow: Flow, session: SessionView) -> Payment:
        """A balance token gives a payment of nothing."""
        if (terms := session.terms) is None:
            raise Refusal(409, "this session is free", reason="not_metered")
        if not tariff_of(terms).is_timed:
            raise Refusal(409, "a fixed price is paid only once", reason="not_metered")
        payment = await _accepted(
            flow, await self.at(session.runner, session.runner.price, session)
        )
        if payment is None and (token := flow.request.headers.get(tokens.HEADER)) is not None:
            rail, payer = self._tokens.read(token)
            payment = Payment(terms, payer if rail == terms.rail else "", 0, "")
        if payment is None or payment.collect is not None:
            raise Refusal(402, "the request carries no payment", reason="payment_missing")
        self._screen(payment.payer)
        return payment

    async def challenge(self, flow: Flow, quote: Quote, short: Sale | None = None) -> Refusal:
        """The one 402. `short` is a sale that its payer's balance did not cover."""
        offered, headers = await _merged(flow.hooks.payment_challenge, flow, quote)
        usd = decimal_text(quote.price.usd, 18)
        unit = "usage" if quote.by_usage else quote.price.unit
        text, reason = "payment required", "payment_required"
        if short is not None:
            has = decimal_text(
                Fraction(short.opening.balance * short.tariff.usd, short.tariff.price), 18
            )
            text += f"; this needs {usd} USD, and the balance is {has} USD"
            reason = "underpaid"
            offered |= {"error": text, "reason": reason}
            headers |= self.headers(short)
        fields = {"error": text, **offered, "unit": unit, "price_usd": usd}
        if quote.full_prices:
            fields["full_prices"] = quote.full_prices
        headers["Cache-Control"] = "no-store"
        return Refusal(402, text, reason=reason, headers=headers, fields=fields)

    def headers(self, sale: Sale) -> dict[str, str]:
        """What an answer tells a payer whose proof was taken."""
        return told(sale.opening.balance, sale.opening.held or 0, sale.token)

    async def token(self, hooks: Hooks, payment: Payment) -> str:
        return self._token(payment) if await _known_rate(hooks, payment.terms.rail) else ""

    def _token(self, payment: Payment) -> str:
        return self._tokens.issue(payment.terms.rail, payment.payer) if payment.gives_token else ""

    async def balance(self, flow: Flow) -> dict[str, object]:
        await self.start()
        if (token := flow.request.headers.get(tokens.HEADER)) is not None:
            rail, payer = self._tokens.read(token)
        elif found := await flow.hooks.identify_payer.first(flow=flow):
            rail, payer = found
        else:
            raise Refusal(401, f"send a key or a {tokens.HEADER}", reason="unknown_payer")
        units = int(await self._store.transact(lambda tx: balance_of(tx, rail, payer).available))
        rate = await _known_rate(flow.hooks, rail)
        usd = decimal_text(units / Fraction(rate), 18) if rate else None
        return {"balance_usd": usd, "balance": str(units), "rail": rail}

    async def advertised(self, flow: Flow, runner: RunnerView) -> Mapping[str, object]:
        """Each rail's fields, for the most that the runner may ask. Raises `Refusal`."""
        price = await _asked_price(flow, runner)
        usage = await flow.hooks.meter_usage.first(flow=flow, runner=runner)
        if usage is not None and (price is None or usage.ceiling > price.usd):
            price = Price(usage.ceiling, "fixed")
        price = price or runner.price
        return (await _merged(flow.hooks.advertise_price, price))[0] if price.usd else {}

    async def unspent_terms(
        self, rail: str, manifest_id: str, holder: str, runners: Iterable[str]
    ) -> Terms | None:
        """The terms of a manifest that can still open a session on one of `runners`."""
        await self.start()
        terms = self._manifests.read(rail, manifest_id, holder, runners)
        if terms is None or time.time() > terms.expires_at:
            return None
        spent = await self._store.transact(lambda tx: proofs.is_spent(tx, terms))
        return None if spent else terms

    async def _from_balance(self, flow: Flow, quote: Quote, rail: str, payer: str) -> Payment:
        if not (rate := await flow.hooks.rail_rate.first(rail=rail)):
            text = f'the balance token is for the rail "{rail}", which is not on'
            raise Refusal(403, text, reason="bad_balance_token")
        if (manifest_id := flow.request.headers.get(MANIFEST)) is None:
            name, expiry = f"session_{random_id(16)}", int(time.time()) + LIFETIME
            price = quote.price
            terms = Terms(rail, name, quote.runner.id, "", price.convert(rate), price.unit, expiry)
        else:
            for_payer = self._manifests.read(rail, manifest_id, payer, [quote.runner.id])
            terms = quote.terms(rail, manifest_id, payer if for_payer else "")
        return Payment(terms, payer, 0, "")


def told(balance: Units, held: Units, token: str) -> dict[str, str]:
    headers = {BALANCE: str(int(balance)), HOLD: str(int(held))}
    return headers | {tokens.HEADER: token} if token else headers


def may_charge(hooks: Hooks) -> bool:
    return bool(
        hooks.accept_payment.implementations
        or hooks.quote_price.implementations
        or hooks.meter_usage.implementations
    )


async def _asked_price(flow: Flow, runner: RunnerView) -> Price | None:
    if not flow.hooks.quote_price.implementations:
        return None
    price = await flow.hooks.quote_price.first(flow=flow, runner=runner)
    if price is not None and not isinstance(price, Price):
        raise TypeError("quote_price must return a Price or None")
    return price


async def _accepted(flow: Flow, quote: Quote) -> Payment | None:
    payment = await flow.hooks.accept_payment.first(flow=flow, quote=quote)
    if payment is not None and not isinstance(payment, Payment):
        raise TypeError("accept_payment must return a Payment or None")
    return payment


async def _known_rate(hooks: Hooks, rail: str) -> Units | None:
    try:
        rate: Units | None = await hooks.rail_rate.first(rail=rail)
    except Refusal:
        return None
    return rate


async def _merged(hook: Hook, *values: object) -> tuple[dict[str, object], dict[str, str]]:
    """Every rail's fields and headers. One's fault is the answer only if no other offers any."""
    fields: dict[str, object] = {}
    headers: dict[str, str] = {}
    fault = None
    for implementation in hook.implementations:
        try:
            part = await implementation.call(*values) or {}
        except Refusal as refusal:
            if refusal.status != 402:
                fault = fault or refusal
                continue
            part = Challenge(refusal.fields or {"error": refusal.message}, refusal.headers or {})
        own_fields, own_headers = part if isinstance(part, Challenge) else (part, {})
        fields.update(own_fields)
        for name, value in own_headers.items():
            known = next((each for each in headers if each.lower() == name.lower()), None)
            headers[known or name] = f"{headers[known]}, {value}" if known else value
    if fault is not None and not headers and not fields.keys() - {"error"}:
        raise fault
    return fields, headers
