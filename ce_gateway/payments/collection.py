"""Payments that a rail collects late, once the app has answered well or the client has left.

The attempt is stored first. So a crash, or an answer that never comes, leaves a record for the
rail's `settle` to follow up, and money that did move reaches the payer's balance.
"""

import asyncio
import logging

import msgspec

from ce_gateway.errors import Refusal
from ce_gateway.payments import earnings, holds, proofs
from ce_gateway.payments.balances import balance_of
from ce_gateway.payments.sale import Sale
from ce_gateway.payments.types import NotCollected
from ce_gateway.runtime.tasks import shielded
from ce_gateway.store import Store, Transaction

log = logging.getLogger(__name__)

SPACE = "collection"


class Attempt(msgspec.Struct, frozen=True):
    """`time` is Unix milliseconds, and `note` is the payment's."""

    id: str
    rail: str
    payer: str
    amount: int
    time: int
    request_id: str
    note: str


async def collect(store: Store, sale: Sale) -> None:
    """Raises `NotCollected`, or a 503 if the outcome is unknown.

    It outlasts the client. A second call waits for the first.
    """
    if not sale.opening.uncollected:
        return
    sale.collecting = sale.collecting or asyncio.create_task(_collect(store, sale))
    if not await shielded(sale.collecting):
        text = "the payment went to your balance, but could not be held for this call; try again"
        raise Refusal(503, text, reason="collection_not_held")


async def _collect(store: Store, sale: Sale) -> bool:
    """Says whether the whole price is held now."""
    # Once it may have moved money, the proof must not be let in again.
    payment, proof, sale.proof = sale.payment, sale.proof, ""
    assert payment.collect is not None
    rail, amount = payment.terms.rail, int(payment.amount)
    name, now = sale.key.partition("/")[2], earnings.now_ms()
    attempt = Attempt(name, rail, payment.payer, amount, now, sale.request_id, payment.note)

    def note_it(tx: Transaction) -> None:
        tx.put(f"{SPACE}/{name}", msgspec.json.encode(attempt))
        # If the outcome stays unknown, a later payment under these keys could be taken for it.
        proofs.keep_guards(tx, payment, for_good=True)

    def drop_it(tx: Transaction) -> None:
        resolve_attempt(tx, attempt, None)
        proofs.keep_guards(tx, payment)
        proofs.leave_unserved(tx, payment.terms, proof)

    await store.transact(note_it)
    try:
        collected = await payment.collect()
    except NotCollected:
        await store.transact(drop_it)
        raise
    except Exception as error:
        log.warning("%s: it is unknown whether a payment was collected: %s", rail, error)
        text = "it is not yet known whether the payment went through; if so, it is in your balance"
        raise Refusal(503, text, reason="collection_unknown") from None

    def hold_it(tx: Transaction) -> bool:
        resolve_attempt(tx, attempt, collected.reference)
        proofs.keep_guards(tx, payment)
        balance, hold = balance_of(tx, rail, payment.payer), holds.load(tx, sale.key)
        # The rail's `settle` may have credited it first, and another call spent it.
        if hold is None or balance.available < (lacking := sale.tariff.price - hold.held):
            return False
        hold.reference = collected.reference
        holds.grow(tx, sale.key, hold, balance, lacking)
        return True

    if is_held := await store.transact(hold_it):
        sale.opening = sale.opening._replace(held=sale.tariff.price)
    sale.collected = collected.headers
    return is_held


def resolve_attempt(tx: Transaction, attempt: Attempt, reference: str | None) -> None:
    """With a reference, the money has arrived. Only the first answer for an attempt counts."""
    if tx.get(key := f"{SPACE}/{attempt.id}") is None:
        return
    tx.delete(key)
    if reference is not None:
        balance = balance_of(tx, attempt.rail, attempt.payer)
        balance.paid_in += attempt.amount
        balance.save(tx)
        earnings.record_receipt(tx, attempt.rail, attempt.payer, attempt.amount, 0, reference)


async def open_attempts(store: Store, rail: str) -> list[Attempt]:
    """Those whose outcome is unknown, oldest first. The newest may still be under way."""
    stored = (await store.scan(SPACE)).values()
    attempts = (msgspec.json.decode(each, type=Attempt) for each in stored)
    return sorted((each for each in attempts if each.rail == rail), key=lambda each: each.time)
