"""Keeps what has happened to card payments since a backup, which Stripe will not undo.

Stripe's events alone would not do: they find no order that the backup lacks, and come too late for
a disputed key. Each movement keeps its reference, so hearing of it again changes nothing.
"""

from fractions import Fraction
from functools import partial
from typing import NamedTuple

from msgspec.structs import replace

from ce_gateway.backup import Restore, counted
from ce_gateway.store import Transaction
from ce_gateway_customers import accounts
from ce_gateway_stripe import orders, payments
from ce_gateway_stripe.orders import Order

_MOVEMENTS = {
    "return": "credit",
    "refund": "debit",
    "dispute": "debit",
}


class _News(NamedTuple):
    """An order in the replaced store, and what goes with it there."""

    order: Order
    changes: list[tuple[str, Fraction, str]]
    review: bytes | None
    stops: tuple[str, ...]


async def keep_payments(restore: Restore, is_on: bool) -> None:
    kept = 0
    for space in (orders.OPEN, orders.PAYMENTS) if await restore.has_same_money() else ():
        for page in restore.differences(space):
            for _, stored in page:
                kept += await _keep(restore, orders.decode(stored))
    if kept:
        restore.say(f"Kept: the news of {counted(kept, 'card payment')}.")
    if is_on and not restore.knows_what_followed:
        restore.say(
            "A checkout that began after the backup may be unknown: find it in Stripe's dashboard, "
            "and credit it by hand. The gateway follows up earlier ones by itself."
        )


async def _keep(restore: Restore, theirs: Order) -> bool:
    ours = await restore.store.transact(lambda tx: orders.find(tx, theirs.id))
    if ours is not None and _progress(ours) >= _progress(theirs):
        return False
    customer = await accounts.keep_customer(restore, theirs.buyer.customer_id)
    if customer is None and not theirs.buyer.new_key:
        return False  # The replaced store is damaged.
    if ours is None:
        ours = replace(theirs, state="open", taken_back=0, changes=0, alarms=())
    stops = customer.stops if customer else theirs.alarms
    news = await restore.replaced.transact(partial(_news, ours, theirs, stops))
    await restore.store.transact(partial(_apply, ours, news))
    return True


def _progress(order: Order) -> tuple[bool, int, int, bool]:
    return order.state == "credited", order.changes, order.revision, bool(order.session)


def _news(ours: Order, theirs: Order, stops: tuple[str, ...], tx: Transaction) -> _News:
    changes = []
    for number in range(ours.changes + 1, theirs.changes + 1):
        for cause, movement in _MOVEMENTS.items():
            reference = orders.reference(theirs, cause, number)
            if usd := accounts.moved(tx, movement, theirs.buyer.customer_id, reference):
                changes.append((movement, usd, reference))
    return _News(theirs, changes, tx.get(f"{orders.REVIEWS}/{theirs.id}"), stops)


def _apply(ours: Order, news: _News, tx: Transaction) -> None:
    theirs, customer_id = news.order, news.order.buyer.customer_id
    orders.remove_open(tx, theirs.id)
    if theirs.state == "open":
        return orders.add_open(tx, theirs)
    if theirs.state == "credited":
        payments.credit(tx, replace(theirs, state=ours.state))
    taken_back = ours.taken_back
    for movement, usd, reference in news.changes:
        if movement == "debit":
            accounts.debit(tx, customer_id, usd, reference)
            taken_back += int(usd * 100)
        else:
            accounts.credit(tx, theirs.buyer, usd, reference)
            taken_back -= int(usd * 100)
    for cause in {*ours.alarms, *theirs.alarms}:
        (accounts.stop if cause in news.stops else accounts.restore)(tx, customer_id, cause)
    if news.review is None:
        tx.delete(f"{orders.REVIEWS}/{theirs.id}")
    else:
        tx.put(f"{orders.REVIEWS}/{theirs.id}", news.review)
    orders.save(tx, replace(theirs, taken_back=taken_back))
