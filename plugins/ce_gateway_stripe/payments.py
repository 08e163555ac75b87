"""Brings balances into line with Stripe.

The return page, the poll and the webhook all call `Payments.reconcile` with only an id, so their
order and their repeats do not matter.
"""

import logging
from collections.abc import Sequence
from contextlib import suppress
from fractions import Fraction
from functools import partial
from time import time as now
from typing import NamedTuple

from msgspec.structs import replace

from ce_gateway.metrics import Metrics
from ce_gateway.store import Store, Transaction
from ce_gateway_customers import accounts
from ce_gateway_stripe import orders
from ce_gateway_stripe.orders import Order
from ce_gateway_stripe.pages import dollars
from ce_gateway_stripe.processor import (
    FRAUD_WARNING,
    Dispute,
    Event,
    Processor,
    ProcessorFailed,
    Refund,
    Session,
)

log = logging.getLogger(__name__)

#: How many times a payment is read, if others keep writing it first.
MAX_READINGS = 5
#: An order that has no session after this long lost its gateway. Nobody has seen its page.
SECONDS_TO_CREATE = 120
_FRAUD = "fraud warning"


class Paid(NamedTuple):
    """What Stripe says of a payment. One with a `doubt` is not credited."""

    intent: str
    refunds: Sequence[Refund] = ()
    disputes: Sequence[Dispute] = ()
    doubt: str = ""


class _Overtaken(Exception):
    """The order has been written since it was read."""


class Payments:
    """The one place where what Stripe says of an order changes a balance."""

    def __init__(self, store: Store, processor: Processor, is_live: bool, metrics: Metrics) -> None:
        self._store, self._processor, self._is_live = store, processor, is_live
        moved = metrics.counter("stripe_usd_total", "USD moved by cards.", ("movement",))
        self._credited, self._taken_back = moved.labels("credited"), moved.labels("taken_back")
        self._returned = moved.labels("returned")

    async def handle(self, event: Event) -> None:
        """Most of an account's events may be about other products."""
        subject = event.data.object
        if event.type.startswith("checkout.session."):
            await self.reconcile(subject.id)
        elif intent := subject.payment_intent:
            name: str | None = intent
            # A refund may come before we have seen its payment.
            if await self._store.transact(partial(_may_be_unseen, intent)):
                name = await self._processor.session_of(intent)
            if name:
                await self.reconcile(name, subject.id if event.type == FRAUD_WARNING else "")

    async def reconcile(self, name: str, fraud_warning: str = "") -> Order | None:
        """`name` is any of an order's ids. Returns the order as it is now, if there is one."""
        first = order = await self._find(name)
        for _ in range(MAX_READINGS):
            if first is None or order is None:
                return None
            # The second write since this call began rests on a reading that began after it.
            if order.revision >= first.revision + 2 and not fraud_warning:
                return order
            with suppress(_Overtaken):
                return await self._reconcile(order, fraud_warning)
            order = await self._find(name)
        raise ProcessorFailed("the payment kept changing while it was read")

    async def _find(self, name: str) -> Order | None:
        return await self._store.transact(lambda tx: orders.find(tx, name))

    async def _reconcile(self, order: Order, fraud_warning: str) -> Order | None:
        if order.state == "credited":
            return await self._record(order, await self._reversals(order.intent), fraud_warning)
        if not order.session:
            is_lost = now() > order.created + SECONDS_TO_CREATE
            return await self._drop(order) if is_lost else order
        try:
            session = await self._processor.session(order.session)
        except ProcessorFailed as failure:
            if failure.answered != 404 or now() < order.expires:
                raise
            doubt = "Stripe does not know the session; has the key changed to another account's?"
            return await self._record(order, Paid(order.intent, doubt=doubt), "")
        if session.payment_status != "paid":
            return await self._drop(order) if await self._is_over(session) else order
        intent = session.payment_intent or ""
        if doubt := self._mismatch(order, session):
            return await self._record(order, Paid(intent, doubt=doubt), "")
        return await self._record(order, await self._reversals(intent), fraud_warning)

    async def _reversals(self, intent: str) -> Paid:
        processor = self._processor
        return Paid(intent, await processor.refunds(intent), await processor.disputes(intent))

    async def _is_over(self, unpaid: Session) -> bool:
        if unpaid.status == "expired" or unpaid.payment_status == "no_payment_required":
            return True
        intent = unpaid.payment_intent if unpaid.status == "complete" else None
        return intent is not None and await self._processor.has_failed(intent)

    def _mismatch(self, order: Order, session: Session) -> str:
        expected = {
            "id": order.session,
            "client_reference_id": order.id,
            "livemode": self._is_live,
            "currency": "usd",
            "amount_subtotal": order.cents,
        }
        wrong = [name for name, value in expected.items() if getattr(session, name) != value]
        wrong += [] if session.payment_intent else ["payment_intent"]
        return f"the session does not match the order in {', '.join(wrong)}" if wrong else ""

    async def _drop(self, order: Order) -> Order | None:
        def drop(tx: Transaction) -> Order | None:
            _require_unchanged(tx, order)
            orders.remove_open(tx, order.id)
            return orders.find(tx, order.id)

        return await self._store.transact(drop)

    async def _record(self, before: Order, paid: Paid, fraud_warning: str) -> Order:
        def record(tx: Transaction) -> tuple[Order, str]:
            _require_unchanged(tx, before)
            orders.remove_open(tx, before.id)
            order = replace(before, address="", intent=paid.intent, revision=before.revision + 1)
            if paid.doubt:
                order = replace(order, state="not_credited")
                review = f"not credited: {paid.doubt}" if before.state == "open" else ""
            else:
                order = _take_back(tx, credit(tx, order), paid)
                order, review = _stop_keys(tx, order, paid.disputes, fraud_warning)
            if review:
                tx.put(f"{orders.REVIEWS}/{order.id}", review.encode())
            orders.save(tx, order)
            return order, review

        after, review = await self._store.transact(record)
        self._report(before, after, review)
        return after

    def _report(self, before: Order, after: Order, review: str) -> None:
        whose = f"payment {after.id} of {after.buyer.customer_id}"
        if after.state == "credited" != before.state:
            self._credited.value += after.cents / 100
            log.info("stripe: credited %s for %s", dollars(after.cents), whose)
        if (change := after.taken_back - before.taken_back) > 0:
            self._taken_back.value += change / 100
            log.info("stripe: took back %s of %s", dollars(change), whose)
        elif change:
            self._returned.value -= change / 100
            log.info("stripe: returned %s of %s", dollars(-change), whose)
        if review:
            log.warning("stripe: %s needs you: %s", whose, review)


def _may_be_unseen(intent: str, tx: Transaction) -> bool:
    return orders.find(tx, intent) is None and orders.count_open(tx) > 0


def _require_unchanged(tx: Transaction, order: Order) -> None:
    if (now := orders.find(tx, order.id)) is None or now.revision != order.revision:
        raise _Overtaken


def credit(tx: Transaction, order: Order) -> Order:
    if order.state != "credited":
        accounts.credit(tx, order.buyer, Fraction(order.cents, 100), orders.reference(order))
        tx.put(f"{orders.BUYERS}/{order.buyer.customer_id}", b"")
        tx.delete(f"{orders.REVIEWS}/{order.id}")
    return replace(order, state="credited")


def _take_back(tx: Transaction, order: Order, paid: Paid) -> Order:
    """Apply the change in what refunds and disputes have taken, which is at most the credit."""
    reversals: list[Refund | Dispute] = [*paid.refunds, *paid.disputes]
    # An amount in another currency cannot be compared, so it counts as the whole payment.
    gone = sum(
        each.amount if each.currency == "usd" else order.cents
        for each in reversals
        if each.took_money
    )
    order = replace(order, has_reversals=bool(reversals))
    if not (change := min(gone, order.cents) - order.taken_back):
        return order
    usd = Fraction(abs(change), 100)
    number = order.changes + 1
    if change < 0:
        accounts.credit(tx, order.buyer, usd, orders.reference(order, "return", number))
    else:
        cause = "dispute" if any(each.took_money for each in paid.disputes) else "refund"
        accounts.debit(tx, order.buyer.customer_id, usd, orders.reference(order, cause, number))
    return replace(order, taken_back=order.taken_back + change, changes=number)


def _stop_keys(
    tx: Transaction, order: Order, disputes: Sequence[Dispute], fraud_warning: str
) -> tuple[Order, str]:
    """Stop the keys for each new alarm, and lift the stop of each that has ended.

    Also returns what to tell the operator, if there is a new one.
    """
    alarms = {name for name in order.alarms if name.startswith(_FRAUD)}
    alarms |= {f"{_FRAUD} {fraud_warning}"} if fraud_warning else set()
    # An inquiry that becomes a dispute keeps its id, and is a new alarm all the same.
    alarms |= {
        f"{'inquiry' if each.is_inquiry else 'dispute'} {each.id}"
        for each in disputes
        if not each.is_cleared
    }
    new = sorted(alarms.difference(order.alarms))
    ended = set(order.alarms) - alarms
    for cause in new:
        accounts.stop(tx, order.buyer.customer_id, cause)
    for cause in ended:
        accounts.restore(tx, order.buyer.customer_id, cause)
    if ended and not alarms:
        tx.delete(f"{orders.REVIEWS}/{order.id}")
    review = f"{' and '.join(new)} stopped the customer's keys" if new else ""
    return replace(order, alarms=tuple(sorted(alarms))), review
