"""A customer's further keys, as the operator and the holder of its first key manage them."""

import time
from collections.abc import Callable
from datetime import UTC, datetime
from typing import Any

import msgspec
from msgspec.structs import replace

from ce_gateway import Refusal
from ce_gateway.gateway import Gateway
from ce_gateway.money import PARTS_PER_USD, usd_text
from ce_gateway.payments import budget_of, set_budget
from ce_gateway.store import Transaction
from ce_gateway_customers import fields, limits, records
from ce_gateway_customers.records import RAIL, ApiKey, Customer, Names

Json = dict[str, Any]
#: Gives the customer in the transaction, or raises if it may not be changed.
Owner = Callable[[Transaction], Customer]

MAX_KEYS, MAX_MODELS = 50, 20
#: The digest of each key is kept for good, so a customer may only make so many in a day.
KEYS_A_DAY = 200


class _New(msgspec.Struct, forbid_unknown_fields=True):
    name: str | None = None
    budget_usd: Any = None
    expires: str | int | None = None
    models: Names | None = None


class Keyring:
    """One customer's keys. Bodies and results are those of the routes."""

    def __init__(self, gateway: Gateway, owner: Owner) -> None:
        self._gateway, self._store = gateway, gateway.store
        self._owner = owner

    async def list(self) -> Json:
        def read(tx: Transaction) -> Json:
            customer = self._owner(tx)
            return {"keys": [shown_key(tx, customer, each) for each in customer.keys]}

        return await self._store.transact(read)

    async def add(self, body: object) -> Json:
        asked = fields.checked(body, _New)
        secret = records.new_key()
        if len(asked.models or ()) > MAX_MODELS:
            raise fields.bad(f"models must have at most {MAX_MODELS} names")
        budget = None
        if asked.budget_usd is not None:
            budget = int(records.dollars(asked.budget_usd, "budget_usd") * PARTS_PER_USD)
        key = replace(
            records.key_record(records.digest(secret)),
            name=fields.label(asked.name, "name") if asked.name else "",
            budgeted=budget is not None,
            expires=None if asked.expires is None else fields.expiry(asked.expires),
            models=await fields.models(self._gateway, asked.models or ()),
        )

        def add(tx: Transaction) -> Json:
            customer = self._owner(tx)
            _require_allowed(customer, key)
            _count_new_key(tx, customer)
            if key.budgeted or key.expires:
                set_budget(tx, RAIL, customer.id, key.id, budget, key.expires)
            records.save(tx, replace(customer, keys=(*customer.keys, key)))
            return shown_key(tx, customer, key) | {"key": secret}

        return await self._store.transact(add)

    async def delete(self, which: str) -> Json:
        def delete(tx: Transaction) -> Json:
            key = _find(customer := self._owner(tx), which)
            if key is customer.keys[0]:
                text = "the first key cannot be deleted; rotate it instead"
                raise Refusal(409, text, reason="first_key")
            records.save(tx, without_keys(tx, customer, key))
            return {"id": key.id, "deleted": True}

        return await self._store.transact(delete)

    async def rotate(self, which: str) -> Json:
        """The key keeps its id, its limits and what it has spent."""
        secret = records.new_key()

        def rotate(tx: Transaction) -> Json:
            old = _find(customer := self._owner(tx), which)
            new = replace(old, digest=records.digest(secret))
            _count_new_key(tx, customer)
            keys = tuple(new if each is old else each for each in customer.keys)
            records.save(tx, replace(customer, keys=keys))
            return shown_key(tx, customer, new) | {"key": secret}

        return await self._store.transact(rotate)


def without_keys(tx: Transaction, customer: Customer, *gone: ApiKey) -> Customer:
    for key in gone:
        set_budget(tx, RAIL, customer.id, key.id, 0)  # So that its open sessions draw no more.
    return replace(customer, keys=tuple(each for each in customer.keys if each not in gone))


def shown_key(tx: Transaction, customer: Customer, key: ApiKey) -> Json:
    budget = budget_of(tx, RAIL, customer.id, key.id) if key.budgeted else None
    return {
        "id": key.id,
        "name": key.name,
        "first": key.id == customer.keys[0].id,
        "created": key.created,
        "expires": key.expires and records.time_text(datetime.fromtimestamp(key.expires, UTC)),
        "models": key.models,
        "budget_usd": budget and usd_text(budget.limit or 0),
        "budget_left_usd": budget and usd_text((budget.limit or 0) - budget.charged - budget.held),
    }


def _find(customer: Customer, which: str) -> ApiKey:
    """By id or by name."""
    for key in customer.keys:
        if which == key.id or (key.name and records.folded(which) == records.folded(key.name)):
            return key
    raise Refusal(404, "this customer has no key with that id or name", reason="unknown_key")


def _require_allowed(customer: Customer, new: ApiKey) -> None:
    if customer.revoked:
        raise Refusal(409, "this customer is revoked; rekey it first", reason="revoked")
    if len(customer.keys) >= MAX_KEYS:
        text = f"a customer may have {MAX_KEYS} keys; delete one first"
        raise Refusal(409, text, reason="too_many_keys")
    if new.name and records.folded(new.name) in (records.folded(k.name) for k in customer.keys):
        raise Refusal(409, "another key has that name", reason="name_taken")
    if (allowed := customer.limits.models) and not set(new.models) <= set(allowed):
        raise fields.bad(f"models: this customer may only use {', '.join(allowed)}")


def _count_new_key(tx: Transaction, customer: Customer) -> None:
    key = f"customer_day/{customer.id}"
    now = time.time_ns() // 10**6
    limits.count(tx, key, KEYS_A_DAY, "new keys a day", 86_400_000, now)
