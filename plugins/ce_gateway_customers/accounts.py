"""What a plugin that takes money, such as by card, needs of customers' accounts.

Each function that takes `tx` runs inside the caller's transaction, so that the caller's own record
of a payment and the balance change together.
"""

from fractions import Fraction

import msgspec
from msgspec.structs import replace
from multidict import MultiMapping

from ce_gateway import Refusal
from ce_gateway.store import Transaction
from ce_gateway_customers import records
from ce_gateway_customers.keys import key_in, require_usable, wrong_key
from ce_gateway_customers.records import KEY_FORM, KEY_PREFIX, moved
from ce_gateway_customers.restores import keep_customer

__all__ = [
    "Buyer",
    "credit",
    "debit",
    "find_buyer",
    "keep_customer",
    "moved",
    "restore",
    "sent_key",
    "stop",
]


class Buyer(msgspec.Struct, frozen=True):
    """Whom a payment is for. It holds no secret, so it may be stored with an order."""

    customer_id: str
    #: The digest of the buyer's own new key, if the customer is yet to be made with it.
    new_key: str = ""


def sent_key(headers: MultiMapping[str], is_new: bool = False) -> str:
    """The request's key. Raises the 401 for none, or the 400 for a new one of the wrong form."""
    key = key_in(headers)
    if is_new and not (key and KEY_FORM.fullmatch(key)):
        text = f"with new=true, send a key of your own: {KEY_PREFIX} and 48 random hex digits"
        raise Refusal(400, text, reason="bad_key")
    if key is None:
        raise wrong_key("send an API key, in Authorization: Bearer or X-Api-Key")
    return key


def find_buyer(tx: Transaction, key: str, is_new: bool, max_customers: int) -> Buyer:
    """The key's customer. With `is_new`, a key that was never seen is that of a customer to come.

    It writes nothing. It raises the `Refusal` for a key that may not pay, so call it before any
    money moves.
    """
    digest = records.digest(key)
    if (owner := tx.get(f"{records.USED_KEYS}/{digest}")) is None and is_new:
        records.require_room(tx, max_customers)
        return Buyer(records.new_customer(digest).id, digest)
    customer = records.load(tx, owner.decode()) if owner else None
    found = (
        next((each for each in customer.keys if each.digest == digest), None) if customer else None
    )
    if customer is None or found is None:
        raise wrong_key()
    require_usable(customer, found)
    return Buyer(customer.id)


def credit(tx: Transaction, buyer: Buyer, usd: Fraction, reference: str) -> bool:
    """Add money that has arrived, and make the customer if need be. False for a repeat.

    It refuses nothing that has changed since `find_buyer`, since the money has been taken. The
    same reference with another amount raises a 409 `Refusal`.
    """
    create(tx, buyer)
    return records.move_once(tx, "credit", buyer.customer_id, usd, reference)


def debit(tx: Transaction, customer_id: str, usd: Fraction, reference: str) -> bool:
    """Take money back, which may leave a debt. False for a repeat."""
    return records.move_once(tx, "debit", records.find(tx, customer_id).id, usd, reference)


def stop(tx: Transaction, customer_id: str, cause: str) -> None:
    """Stop all of a customer's keys and sessions, until each `cause` has been restored."""
    if cause not in (customer := records.find(tx, customer_id)).stops:
        records.save(tx, replace(customer, stops=(*customer.stops, cause)))


def restore(tx: Transaction, customer_id: str, cause: str) -> None:
    """Lift one `stop`. A customer that the operator has revoked stays revoked."""
    if cause in (customer := records.find(tx, customer_id)).stops:
        stops = tuple(each for each in customer.stops if each != cause)
        records.save(tx, replace(customer, stops=stops))


def create(tx: Transaction, buyer: Buyer) -> None:
    """Make the customer of a new key, unless another payment has."""
    if buyer.new_key and records.load(tx, buyer.customer_id) is None:
        records.insert(tx, records.new_customer(buyer.new_key))
