"""Orders as they are stored. Each function that takes `tx` runs inside a transaction."""

import secrets
from typing import Literal

import msgspec

from ce_gateway import Refusal
from ce_gateway.store import Transaction
from ce_gateway_customers.accounts import Buyer
from ce_gateway_stripe.settings import StripeSettings

#: An order is in the first until it is paid, and then in the second for good.
OPEN, PAYMENTS = "stripe_checkout", "sorted_stripe_payment"
#: The order's id, by its session's and by its payment's id at Stripe.
INDEX = "stripe_order_of"
#: Why a payment needs a person, by its id.
REVIEWS = "sorted_stripe_review"
#: The customers whose card has paid before.
BUYERS = "stripe_buyer"
_COUNTS, _ALL = "stripe_checkouts", "all"
ID_PREFIX = "ord_"


class Order(msgspec.Struct, frozen=True):
    """One purchase of credit. Times are Unix seconds."""

    id: str
    buyer: Buyer
    cents: int
    created: int
    expires: int
    #: The address that it counts against, while it is open.
    address: str
    session: str = ""
    intent: str = ""
    state: Literal["open", "credited", "not_credited"] = "open"
    taken_back: int = 0
    #: How many times `taken_back` has changed, which numbers the entries.
    changes: int = 0
    has_reversals: bool = False
    #: The disputes and fraud warnings that stand. Each stops the keys when it first appears.
    alarms: tuple[str, ...] = ()
    #: Counts the writes, so that an older reading of Stripe cannot overwrite a newer one.
    revision: int = 0
    format: Literal[1] = 1


decode = msgspec.json.Decoder(Order).decode


def new_id(now: int) -> str:
    """Ids sort by time."""
    return f"{ID_PREFIX}{now:09x}{secrets.token_hex(12)}"


def reference(order: Order, cause: str = "", number: int = 0) -> str:
    """Of its credit in the accounts, or of the numbered change to what is taken back."""
    return f"{cause} {number} of card {order.session}" if cause else f"card {order.session}"


def find(tx: Transaction, name: str) -> Order | None:
    """By its own id, its session's or its payment's."""
    order_id = name if name.startswith(ID_PREFIX) else (tx.get(f"{INDEX}/{name}") or b"-").decode()
    return tx.load(f"{OPEN}/{order_id}", decode) or tx.load(f"{PAYMENTS}/{order_id}", decode)


def count_open(tx: Transaction, address: str = _ALL) -> int:
    return int(tx.get(f"{_COUNTS}/{address}") or 0)


def add(tx: Transaction, order: Order, settings: StripeSettings) -> None:
    if count_open(tx, order.address) >= settings.max_checkouts_per_address:
        raise _too_many("your address has too many unpaid checkouts; pay one, or let it expire")
    if count_open(tx) >= settings.max_checkouts:
        raise _too_many("too many checkouts are open; try again later")
    add_open(tx, order)


def add_open(tx: Transaction, order: Order) -> None:
    _count(tx, order, 1)
    save(tx, order)


def save(tx: Transaction, order: Order) -> None:
    tx.save(f"{OPEN if order.state == 'open' else PAYMENTS}/{order.id}", order)
    for name in filter(None, (order.session, order.intent)):
        tx.put(f"{INDEX}/{name}", order.id.encode())


def remove_open(tx: Transaction, order_id: str) -> None:
    """Leave no trace of an open order. A payment stays."""
    if (order := tx.load(f"{OPEN}/{order_id}", decode)) is not None:
        tx.delete(f"{OPEN}/{order_id}")
        tx.delete(f"{INDEX}/{order.session}")
        _count(tx, order, -1)


def _count(tx: Transaction, order: Order, change: int) -> None:
    for address in (order.address, _ALL):
        if count := count_open(tx, address) + change:
            tx.put(f"{_COUNTS}/{address}", b"%d" % count)
        else:
            tx.delete(f"{_COUNTS}/{address}")


def _too_many(text: str) -> Refusal:
    return Refusal(429, text, reason="too_many_checkouts", headers={"Retry-After": "300"})
