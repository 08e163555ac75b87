"""A customer's limits. Checked in the transaction that makes the hold, they span replicas."""

from ce_gateway import Refusal
from ce_gateway.payments import balance_of
from ce_gateway.store import Transaction
from ce_gateway_customers.records import RAIL, Customer

MINUTES = "customer_minute"
MINUTE_MS = 60_000


def admit(tx: Transaction, customer: Customer, app: str, model: str | None, now: int) -> None:
    """`now` is Unix milliseconds."""
    limits = customer.limits
    if limits.apps and app not in limits.apps:
        text = f"this key is only for the apps {', '.join(limits.apps)}"
        raise Refusal(403, text, reason="app_not_allowed")
    if limits.models and model not in limits.models:
        text = f"this key is only for the models {', '.join(limits.models)}"
        raise Refusal(403, text, reason="model_not_allowed")
    if limits.calls_at_once and balance_of(tx, RAIL, customer.id).holds >= limits.calls_at_once:
        raise _too_many(f"{limits.calls_at_once} calls at once", "too_many_calls", 1)
    if limits.requests_per_minute:
        key = f"{MINUTES}/{customer.id}"
        began, count = map(int, (tx.get(key) or b"0 0").split())
        # Either way, since the clock may have been set back.
        if abs(now - began) >= MINUTE_MS:
            began, count = now, 0
        if count >= limits.requests_per_minute:
            wait = -((now - began - MINUTE_MS) // 1000)
            raise _too_many(f"{limits.requests_per_minute} requests a minute", "rate_limited", wait)
        tx.put(key, b"%d %d" % (began, count + 1))


def _too_many(limit: str, reason: str, wait: int) -> Refusal:
    text = f"this key is limited to {limit}"
    return Refusal(429, text, reason=reason, headers={"Retry-After": str(wait)})
