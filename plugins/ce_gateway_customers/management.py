"""What an operator does to customers. Bodies and results are those of the admin API."""

from collections.abc import Callable
from typing import Annotated, Any, TypeVar

import msgspec

from ce_gateway import Refusal
from ce_gateway.payments import balance_of, bar
from ce_gateway.store import Store, Transaction
from ce_gateway_customers import records
from ce_gateway_customers.records import RAIL, Customer, Limits, Movement, usd_text
from ce_gateway_customers.settings import CustomerSettings

T = TypeVar("T")
Json = dict[str, Any]
Label = Annotated[str, msgspec.Meta(min_length=1, max_length=200)]

PAGE = 500


class _New(msgspec.Struct, forbid_unknown_fields=True):
    name: Label
    credit_usd: Any = 0
    limits: Limits = Limits()


class _Movement(msgspec.Struct, forbid_unknown_fields=True):
    usd: Any
    reference: Label


class Management:
    def __init__(self, store: Store, settings: CustomerSettings) -> None:
        self._store = store
        self._most = settings.max_customers

    async def add(self, body: object) -> Json:
        asked = _checked(body, _New)
        name, usd = _label(asked.name, "name"), records.dollars(asked.credit_usd, "credit_usd")
        if name.startswith(records.ID_PREFIX) or name in (".", ".."):
            raise _bad(f'name must not be "." or "..", or start with "{records.ID_PREFIX}"')
        key = records.new_key()
        customer = records.new_customer(name, key, asked.limits)

        def add(tx: Transaction) -> Json:
            records.insert(tx, customer, self._most)
            if usd:
                records.credit(tx, customer.id, usd, "opening credit")
            return shown(tx, customer) | {"key": key}

        return await self._store.transact(add)

    async def page(self, after: str = "") -> Json:
        found = await self._store.page(records.SPACE, after, "~", PAGE + 1)
        customers = [records.decode(stored) for _, stored in found[:PAGE]]
        rows = await self._store.transact(lambda tx: [shown(tx, each) for each in customers])
        return {"customers": rows, "next": found[PAGE][0] if len(found) > PAGE else None}

    async def show(self, who: str) -> Json:
        return await self._store.transact(lambda tx: shown(tx, records.find(tx, who)))

    async def move(self, movement: Movement, who: str, body: object) -> Json:
        """Add to a balance, or take from it, which may leave a debt."""
        asked = _checked(body, _Movement)
        reference = _label(asked.reference, "reference")
        if not (usd := records.dollars(asked.usd, "usd")):
            raise _bad("usd must be more than zero")

        def move(tx: Transaction) -> Json:
            customer = records.find(tx, who)
            is_new = records.move_once(tx, movement, customer.id, usd, reference)
            return shown(tx, customer) | {f"{movement}ed": is_new}

        return await self._store.transact(move)

    async def limit(self, who: str, body: object) -> Json:
        """Limits that `body` does not name stay as they are."""
        given = _checked(body, Json)

        def limited(customer: Customer) -> Customer:
            limits = _checked(msgspec.structs.asdict(customer.limits) | given, Limits)
            return msgspec.structs.replace(customer, limits=limits)

        return await self._change(who, limited)

    async def revoke(self, who: str) -> Json:
        return await self._change(who, lambda old: msgspec.structs.replace(old, revoked=True))

    async def rekey(self, who: str) -> Json:
        key = records.new_key()
        fresh = {"digest": records.digest(key), "revoked": False}
        changed = await self._change(who, lambda old: msgspec.structs.replace(old, **fresh))
        return changed | {"key": key}

    async def _change(self, who: str, change: Callable[[Customer], Customer]) -> Json:
        def store(tx: Transaction) -> Json:
            new = change(old := records.find(tx, who))
            records.save(tx, new)
            if new.revoked != old.revoked:
                # So that its open sessions draw no more.
                bar(tx, RAIL, new.id, new.revoked)
            return shown(tx, new)

        return await self._store.transact(store)


def shown(tx: Transaction, customer: Customer) -> Json:
    balance = balance_of(tx, RAIL, customer.id)
    return {
        "id": customer.id,
        "name": customer.name,
        "balance_usd": usd_text(balance.available),
        "held_usd": usd_text(balance.held),
        "spent_usd": usd_text(balance.charged),
        "limits": msgspec.to_builtins(customer.limits),
        "revoked": customer.revoked,
        "created": customer.created,
    }


def _checked(body: object, shape: type[T]) -> T:
    try:
        return msgspec.convert(body, shape)
    except (msgspec.ValidationError, UnicodeError) as error:
        raise _bad(str(error)) from None


def _label(text: str, field: str) -> str:
    if not text.isprintable() or text != text.strip():
        raise _bad(f"{field} must be printable text, with no space at either end")
    return text


def _bad(text: str) -> Refusal:
    return Refusal(400, text, reason="bad_field")
