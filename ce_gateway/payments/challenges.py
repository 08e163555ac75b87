"""Asks plugins for prices, and each rail for its part of a 402 or a listing."""

from collections.abc import Mapping

from ce_gateway.errors import Refusal
from ce_gateway.flow import Flow, RunnerView
from ce_gateway.money import Price, Units, decimal_text, fraction
from ce_gateway.payments import tokens
from ce_gateway.payments.types import Challenge, Quote
from ce_gateway.plugins.dispatch import Hook, Hooks

#: With a token, names the challenge whose `payment_url` the client will post top-ups to.
MANIFEST = "Gateway-Manifest"
BALANCE, HOLD, SECONDS_LEFT = "Gateway-Balance", "Gateway-Hold", "Gateway-Seconds-Left"


def may_charge(hooks: Hooks) -> bool:
    return bool(
        hooks.accept_payment.implementations
        or hooks.quote_price.implementations
        or hooks.meter_usage.implementations
        or hooks.meter_session_call.implementations
    )


def balance_headers(balance: int, held: int, token: str) -> dict[str, str]:
    """What an answer tells a payer whose proof was taken."""
    headers = {BALANCE: str(balance), HOLD: str(held)}
    return headers | {tokens.HEADER: token} if token else headers


async def asked_price(flow: Flow, runner: RunnerView) -> Price | None:
    for plugin in flow.hooks.quote_price.implementations:
        if isinstance(price := await plugin.call(flow, runner), Price):
            return price
        if price is not None:
            raise plugin.failure(TypeError('return None, or a Price such as Price.of("1", "hour")'))
    return None


async def known_rate(hooks: Hooks, rail: str) -> Units | None:
    try:
        return fraction(await hooks.rail_rate.ask(rail) or 0) or None
    except Refusal:
        return None


async def challenge(
    flow: Flow,
    quote: Quote,
    short: tuple[str, Mapping[str, str]] | None = None,
    discount: Units = 0,
) -> Refusal:
    """The one 402. `short` says what a balance lacks, in words and in headers."""
    offered, headers = await _merged(flow.hooks.payment_challenge, flow, quote)
    usd = decimal_text(quote.price.usd * (1 - discount), 18)
    unit = "usage" if quote.by_usage else quote.price.unit
    text, reason = "payment required", "payment_required"
    if short is not None:
        text += f"; {short[0]}"
        reason = "underpaid"
        offered |= {"error": offered.get("error", text) and text, "reason": reason}
        headers |= short[1]
    fields = {"error": text, **offered, "unit": unit, "price_usd": usd}
    if fields["error"] is None:
        del fields["error"]
        fields["message"] = text
    if quote.full_prices:
        fields["full_prices"] = quote.full_prices
    headers["Cache-Control"] = "no-store"
    return Refusal(402, text, reason=reason, headers=headers, fields=fields)


async def advertised(flow: Flow, runner: RunnerView) -> Mapping[str, object]:
    """Each rail's fields, for the most that the runner may ask. Raises `Refusal`."""
    price = await asked_price(flow, runner)
    usage = await flow.hooks.meter_usage.ask(flow, runner)
    if usage is not None and (price is None or fraction(usage.ceiling) > price.usd):
        price = Price(fraction(usage.ceiling), "fixed")
    price = price or runner.price
    return (await _merged(flow.hooks.advertise_price, price))[0] if price.usd else {}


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
        # To Livepeer's clients an `error` means "no challenge", so one rail's None drops them all.
        fields |= {**own_fields, "error": None} if fields.get("error", "") is None else own_fields
        for name, value in own_headers.items():
            known = next((each for each in headers if each.lower() == name.lower()), None)
            headers[known or name] = f"{headers[known]}, {value}" if known else value
    if fault is not None and not headers and not fields.keys() - {"error"}:
        raise fault
    return fields, headers
