"""Customers as they are stored. Each function that takes `tx` runs inside a transaction."""

import hashlib
import re
import secrets
import unicodedata
from datetime import UTC, datetime
from fractions import Fraction
from typing import Annotated, Literal

import msgspec

from ce_gateway import Refusal
from ce_gateway.money import PARTS_PER_USD, Units, exact
from ce_gateway.payments import bar, record_credit, record_debit, retire
from ce_gateway.store import Transaction

RAIL = "customers"
MAX_USD = 10**9
KEY_PREFIX, ID_PREFIX = "sk-ce-", "cus_"
KEY_FORM = re.compile(rf"{KEY_PREFIX}[0-9a-f]{{48}}")
SPACE = "sorted_customer"
#: The ids for each folded name. Only names from format 1 can share one.
NAMES = "customer_named"
COUNT = "customer_count/all"
#: The digest of every key that there has ever been, with its customer's id.
USED_KEYS = "customer_key"
#: Present once every customer is in format 2.
MIGRATED = "customer_format/2"

Movement = Literal["credit", "debit"]
Count = Annotated[int, msgspec.Meta(ge=0, le=10**9)]
Names = Annotated[
    tuple[Annotated[str, msgspec.Meta(min_length=1, max_length=256)], ...],
    msgspec.Meta(max_length=100),
]


class Limits(msgspec.Struct, frozen=True, forbid_unknown_fields=True):
    """What a customer's calls are limited to. Zero, or an empty list, is no limit."""

    requests_per_minute: Count = 0
    calls_at_once: Count = 0
    apps: Names = ()
    models: Names = ()


class ApiKey(msgspec.Struct, frozen=True, omit_defaults=True, gc=False):
    """One of a customer's keys. Only its digest is kept."""

    #: Names it in the accounts, and stays when it is rotated.
    id: str
    digest: str
    created: str
    name: str = ""
    #: Whether the ledger has a limit on what it spends.
    budgeted: bool = False
    #: Unix time.
    expires: int | None = None
    models: tuple[str, ...] = ()


class Customer(msgspec.Struct, frozen=True, omit_defaults=True, gc=False):
    """The holder of a balance and its keys.

    Its credit limit and its keys' budgets are in the ledger, beside the money.
    """

    format: Literal[2]
    id: str
    name: str
    created: str
    #: The first manages the others.
    keys: tuple[ApiKey, ...]
    limits: Limits = Limits()
    revoked: bool = False
    #: Why its keys are stopped for now, such as the id of each open dispute.
    stops: tuple[str, ...] = ()
    #: In hundredths of a percent.
    discount: int = 0
    priority: int = 0

    @property
    def share_off(self) -> Units:
        return self.discount and Fraction(self.discount, 10_000)

    @property
    def is_barred(self) -> bool:
        return self.revoked or bool(self.stops)


decode = msgspec.json.Decoder(Customer).decode


def digest(key: str) -> str:
    """A key has 192 random bits, so a slow hash would add nothing."""
    return hashlib.sha256(key.encode(errors="surrogateescape")).hexdigest()


def new_key() -> str:
    return KEY_PREFIX + secrets.token_hex(24)


def key_record(key_digest: str, created: str = "") -> ApiKey:
    return ApiKey(f"key_{key_digest[:12]}", key_digest, created or time_text(datetime.now(UTC)))


def new_customer(key_digest: str, name: str = "") -> Customer:
    key = key_record(key_digest)
    # From its first key, so that payments which race with one new key make one customer.
    return Customer(2, ID_PREFIX + key_digest[:16], name, key.created, (key,))


def with_first_key(customer: Customer, key_digest: str) -> Customer:
    first, *others = customer.keys
    keys = msgspec.structs.replace(first, digest=key_digest), *others
    return msgspec.structs.replace(customer, keys=keys)


def time_text(moment: datetime) -> str:
    return moment.strftime("%Y-%m-%dT%H:%M:%SZ")


def dollars(value: object, field: str) -> Fraction:
    try:
        usd = exact(value)
        if usd > MAX_USD or (usd * PARTS_PER_USD).denominator != 1:
            raise ValueError(f"must be at most {MAX_USD}, with at most 18 decimals")
    except ValueError as error:
        raise Refusal(400, f"{field} {error}", reason="bad_amount") from None
    return usd


def folded(name: str) -> str:
    """A name is the same in any letter case, width and spacing."""
    return " ".join(unicodedata.normalize("NFKC", name).casefold().split())


def load(tx: Transaction, customer_id: str) -> Customer | None:
    return tx.load(f"{SPACE}/{customer_id}", decode)


def find(tx: Transaction, who: str) -> Customer:
    """By id or by name."""
    name = folded(who)
    ids = [name] if name.startswith(ID_PREFIX) else []
    found = [each for each in (load(tx, id_) for id_ in ids + ids_named(tx, who)) if each]
    if len(found) > 1:
        found = [each for each in found if who in (each.name, each.id)]
    if not found:
        text = f'no customer has the id or name "{who[:200]}"'
        raise Refusal(404, text, reason="unknown_customer")
    return found[0]


def ids_named(tx: Transaction, name: str) -> list[str]:
    return (tx.get(f"{NAMES}/{folded(name)}") or b"").decode().split()


def index_name(tx: Transaction, name: str, ids: list[str]) -> None:
    if name and ids:
        tx.put(f"{NAMES}/{folded(name)}", " ".join(ids).encode())
    elif name:
        tx.delete(f"{NAMES}/{folded(name)}")


def save(tx: Transaction, new: Customer) -> None:
    """Also keeps the indexes and the ledger's bar in step with it."""
    old = load(tx, new.id) or msgspec.structs.replace(new, name="", keys=())
    if folded(new.name) != folded(old.name):
        if ids_named(tx, new.name):
            raise Refusal(409, "another customer has that name", reason="name_taken")
        index_name(tx, old.name, [each for each in ids_named(tx, old.name) if each != new.id])
        index_name(tx, new.name, [new.id])
    for key in set(new.keys) - set(old.keys):
        tx.put(f"{USED_KEYS}/{key.digest}", new.id.encode())
    for gone in {key.digest for key in old.keys} - {key.digest for key in new.keys}:
        retire(tx, RAIL, gone)  # Whoever had it may have left a session open.
    if new.is_barred != old.is_barred:
        bar(tx, RAIL, new.id, new.is_barred)  # So that its open sessions draw no more.
    tx.put(stored_at := f"{SPACE}/{new.id}", msgspec.json.encode(new))
    tx.mark_tentative(stored_at)


def require_room(tx: Transaction, most: int) -> None:
    if int(tx.get(COUNT) or 0) >= most:
        text = "no more customers are taken; the operator can raise customers.max_customers"
        raise Refusal(403, text, reason="too_many_customers")


def insert(tx: Transaction, customer: Customer) -> None:
    if not (count := int(tx.get(COUNT) or 0)):
        tx.put(MIGRATED, b"")
    tx.put(COUNT, b"%d" % (count + 1))
    save(tx, customer)


def credit(tx: Transaction, customer_id: str, usd: Fraction, reference: str) -> None:
    record_credit(tx, RAIL, customer_id, int(usd * PARTS_PER_USD), usd, reference)


def moved(tx: Transaction, movement: str, customer_id: str, reference: str) -> Fraction | None:
    """The USD that `move_once` has moved with this reference."""
    units = tx.get(_movement_key(movement, customer_id, reference))
    return None if units is None else Fraction(int(units), PARTS_PER_USD)


def _movement_key(movement: str, customer_id: str, reference: str) -> str:
    return f"customer_{movement}/{customer_id}\t{reference}"


def move_once(
    tx: Transaction, movement: Movement, customer_id: str, usd: Fraction, reference: str
) -> bool:
    """False if the reference has been used before. Credits and debits each have their own."""
    key = _movement_key(movement, customer_id, reference)
    units = int(usd * PARTS_PER_USD)
    tx.mark_tentative(key)  # A repeat acknowledges the first, whose answer may have been lost.
    if (before := tx.get(key)) is None:
        tx.put(key, b"%d" % units)
        record = record_credit if movement == "credit" else record_debit
        record(tx, RAIL, customer_id, units, usd, reference)
    elif int(before) != units:
        text = f"that reference has been {movement}ed with another amount"
        raise Refusal(409, text, reason="reference_used")
    return before is None
