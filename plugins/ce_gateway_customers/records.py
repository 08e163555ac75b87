"""Customers as they are stored. Each function that takes `tx` runs inside a transaction."""

import hashlib
import re
import secrets
from datetime import UTC, datetime
from fractions import Fraction
from typing import Annotated, Literal

import msgspec

from ce_gateway import Refusal
from ce_gateway.money import Units, decimal_text, exact
from ce_gateway.payments import record_credit, record_debit
from ce_gateway.store import Transaction

RAIL = "customers"
#: Fine enough that a token's price is a whole number of units.
PER_USD = 10**18
MAX_USD = 10**9
KEY_PREFIX, ID_PREFIX = "sk-ce-", "cus_"
KEY_FORM = re.compile(rf"{KEY_PREFIX}[0-9a-f]{{48}}")
SPACE, NAMES = "sorted_customer", "customer_name"
COUNT = "customer_count/all"
#: The digest of every key that a customer has ever had.
USED_KEYS = "customer_key"

Movement = Literal["credit", "debit"]
Count = Annotated[int, msgspec.Meta(ge=0, le=10**9)]
Names = Annotated[
    tuple[Annotated[str, msgspec.Meta(min_length=1, max_length=256)], ...],
    msgspec.Meta(max_length=100),
]


class Limits(msgspec.Struct, frozen=True, forbid_unknown_fields=True):
    """Zero, or an empty list, is no limit."""

    requests_per_minute: Count = 0
    calls_at_once: Count = 0
    apps: Names = ()
    models: Names = ()


class Customer(msgspec.Struct, frozen=True):
    id: str
    name: str
    #: Of its key.
    digest: str
    created: str
    limits: Limits = Limits()
    revoked: bool = False
    format: Literal[1] = 1

    @property
    def key_id(self) -> str:
        """Names its key in the accounts."""
        return f"key_{self.digest[:12]}"


decode = msgspec.json.Decoder(Customer).decode


def digest(key: str) -> str:
    """A key has 192 random bits, so a slow hash would add nothing."""
    return hashlib.sha256(key.encode(errors="surrogateescape")).hexdigest()


def new_key() -> str:
    return KEY_PREFIX + secrets.token_hex(24)


def is_well_formed(key: str) -> bool:
    return KEY_FORM.fullmatch(key) is not None


def new_customer(name: str, key: str, limits: Limits) -> Customer:
    created = datetime.now(UTC).strftime("%Y-%m-%dT%H:%M:%SZ")
    # From its first key, so that top-ups which race with one new key make one customer.
    return Customer(ID_PREFIX + digest(key)[:16], name, digest(key), created, limits)


def dollars(value: object, field: str) -> Fraction:
    try:
        usd = exact(value)
        if usd > MAX_USD or (usd * PER_USD).denominator != 1:
            raise ValueError(f"must be at most {MAX_USD}, with at most 18 decimals")
    except ValueError as error:
        raise Refusal(400, f"{field} {error}", reason="bad_amount") from None
    return usd


def usd_text(units: Units) -> str:
    return decimal_text(Fraction(units, PER_USD), 18)


def find(tx: Transaction, who: str) -> Customer:
    """By id or by name."""
    known = who if who.startswith(ID_PREFIX) else (tx.get(f"{NAMES}/{who}") or b"-").decode()
    if (customer := tx.load(f"{SPACE}/{known}", decode)) is None:
        raise Refusal(404, "no customer has that id or name", reason="unknown_customer")
    return customer


def exists(tx: Transaction, customer: Customer) -> bool:
    return tx.get(f"{SPACE}/{customer.id}") is not None


def has_used_key(tx: Transaction, customer: Customer) -> bool:
    return tx.get(f"{USED_KEYS}/{customer.digest}") is not None


def save(tx: Transaction, customer: Customer) -> None:
    tx.put(f"{USED_KEYS}/{customer.digest}", b"")
    tx.put(f"{SPACE}/{customer.id}", msgspec.json.encode(customer))


def require_room(tx: Transaction, most: int) -> int:
    if (count := int(tx.get(COUNT) or 0)) >= most:
        text = "no more customers are taken; the operator can raise customers.max_customers"
        raise Refusal(403, text, reason="too_many_customers")
    return count


def insert(tx: Transaction, customer: Customer, most: int) -> None:
    tx.put(COUNT, b"%d" % (require_room(tx, most) + 1))
    if customer.name:
        if tx.get(f"{NAMES}/{customer.name}") is not None:
            raise Refusal(409, "another customer has that name", reason="name_taken")
        tx.put(f"{NAMES}/{customer.name}", customer.id.encode())
    save(tx, customer)


def credit(tx: Transaction, customer_id: str, usd: Fraction, reference: str) -> None:
    record_credit(tx, RAIL, customer_id, int(usd * PER_USD), usd, reference)


def move_once(
    tx: Transaction, movement: Movement, customer_id: str, usd: Fraction, reference: str
) -> bool:
    """False if the reference has been used before. Credits and debits each have their own."""
    key, units = f"customer_{movement}/{customer_id}\t{reference}", int(usd * PER_USD)
    if (before := tx.get(key)) is None:
        tx.put(key, b"%d" % units)
        record = record_credit if movement == "credit" else record_debit
        record(tx, RAIL, customer_id, units, usd, reference)
    elif int(before) != units:
        text = f"that reference has been {movement}ed with another amount"
        raise Refusal(409, text, reason="reference_used")
    return before is None
