"""A customer's limits. Checked in the transaction that makes the hold, they span replicas."""

import time

from ce_gateway import Refusal
from ce_gateway.payments import balance_of
from ce_gateway.store import Transaction
from ce_gateway_customers.records import RAIL, Customer

MINUTES = "customer_minute"
MINUTE_MS = 60_000


def require_among(noun: str, allowed: tuple[str, ...], wanted: str | None) -> None:
    if wanted not in allowed:
        text = f"this key is only for the {noun}s {', '.join(allowed)}"
        raise Refusal(403, text, reason=f"{noun}_not_allowed")


def admit(tx: Transaction, customer: Customer) -> None:
    """Count one more call."""
    limits = customer.limits
    if limits.calls_at_once and balance_of(tx, RAIL, customer.id).holds >= limits.calls_at_once:
        raise _too_many(f"{limits.calls_at_once} calls at once", "too_many_calls", 1)
    if most := limits.requests_per_minute:
        now = time.time_ns() // 10**6
        count(tx, f"{MINUTES}/{customer.id}", most, "requests a minute", MINUTE_MS, now)


def count(tx: Transaction, key: str, most: int, what: str, period: int, now: int) -> None:
    """Count one more in a period that starts at its first. Times are in milliseconds."""
    began, so_far = map(int, (tx.get(key) or b"0 0").split())
    # Either way, since the clock may have been set back.
    if abs(now - began) >= period:
        began, so_far = now, 0
    if so_far >= most:
        raise _too_many(f"{most} {what}", "rate_limited", -((now - began - period) // 1000))
    tx.put(key, b"%d %d" % (began, so_far + 1))


def _too_many(limit: str, reason: str, wait: int) -> Refusal:
    text = f"this key is limited to {limit}"
    return Refusal(429, text, reason=reason, headers={"Retry-After": str(wait)})
