"""Payments that a rail collects late, once the app has answered well.

The attempt is stored first. So a crash, or an answer that never comes, leaves a record for the
rail's `settle` to follow up, and money that did move reaches the payer's balance.
"""

import msgspec

from ce_gateway.errors import Refusal
from ce_gateway.payments import ledger
from ce_gateway.store import Store, Transaction, encode

SPACE = "collection"


class Attempt(msgspec.Struct, frozen=True):
    """`time` is Unix milliseconds, `note` is the payment's, and `usd` is in parts."""

    id: str
    rail: str
    payer: str
    amount: int
    time: int
    request_id: str
    note: str
    usd: int = 0


def unknown_outcome() -> Refusal:
    text = "it is not yet known whether the payment went through; if so, it is in your balance"
    return Refusal(503, text, reason="collection_unknown")


def begin_attempt(tx: Transaction, attempt: Attempt) -> None:
    tx.put(f"{SPACE}/{attempt.id}", encode(attempt))


def resolve_attempt(tx: Transaction, attempt: Attempt, reference: str | None) -> None:
    """With a reference, the money has arrived. Only the first answer for an attempt counts."""
    if tx.get(key := f"{SPACE}/{attempt.id}") is None:
        return
    tx.delete(key)
    if reference is not None:
        ledger.credit(tx, attempt.rail, attempt.payer, attempt.amount, attempt.usd)
        ledger.record_receipt(tx, attempt.rail, attempt.payer, attempt.amount, 0, reference)


async def open_attempts(store: Store, rail: str) -> list[Attempt]:
    """Those whose outcome is unknown, oldest first. The newest may still be under way."""
    stored = (await store.scan(SPACE)).values()
    attempts = (msgspec.json.decode(each, type=Attempt) for each in stored)
    return sorted((each for each in attempts if each.rail == rail), key=lambda each: each.time)
