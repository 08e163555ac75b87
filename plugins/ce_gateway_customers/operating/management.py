"""What an operator does to customers. Bodies and results are those of the admin API."""

from collections.abc import AsyncIterator, Callable
from fractions import Fraction
from typing import Annotated, Any

import msgspec
from msgspec import UNSET, UnsetType
from msgspec.structs import asdict, replace

from ce_gateway.gateway import Gateway
from ce_gateway.money import PARTS_PER_USD, decimal_text, usd_text
from ce_gateway.payments import Balance, all_balances, balance_of, set_credit_limit
from ce_gateway.routing import blocked_payers, is_blocked
from ce_gateway.store import Transaction
from ce_gateway_customers import fields, records
from ce_gateway_customers.fields import checked
from ce_gateway_customers.keyring import Json, Keyring, without_keys
from ce_gateway_customers.records import RAIL, Customer, Limits, Movement
from ce_gateway_customers.settings import CustomerSettings

PAGE = 500
#: How many customers a search, or a whole list, reads at a time.
READ_AT_ONCE = 3000


class _New(msgspec.Struct, forbid_unknown_fields=True):
    name: str
    credit_usd: Any = 0
    limits: Limits = Limits()


class _Movement(msgspec.Struct, forbid_unknown_fields=True):
    usd: Any
    reference: str


class _Terms(msgspec.Struct, forbid_unknown_fields=True):
    name: str | UnsetType = UNSET
    discount_percent: Any = UNSET
    credit_limit_usd: Any = UNSET
    priority: Annotated[int, msgspec.Meta(ge=-1000, le=1000)] | UnsetType = UNSET


class CustomerRegistry:
    """Every customer in the store, as the operator reads and changes them."""

    def __init__(self, gateway: Gateway, settings: CustomerSettings) -> None:
        self._gateway, self._store = gateway, gateway.store
        self._most = settings.max_customers

    def keys(self, who: str) -> Keyring:
        return Keyring(self._gateway, lambda tx: records.find(tx, who))

    async def add(self, body: object) -> Json:
        asked = checked(body, _New)
        key = records.new_key()
        usd = records.dollars(asked.credit_usd, "credit_usd")
        customer = records.new_customer(records.digest(key), fields.customer_name(asked.name))
        customer = replace(customer, limits=await self._as_sold(asked.limits))

        def add(tx: Transaction) -> Json:
            records.require_room(tx, self._most)
            records.insert(tx, customer)
            if usd:
                records.credit(tx, customer.id, usd, "opening credit")
            return shown(tx, customer) | {"key": key}

        return await self._store.transact(add)

    async def page(self, after: str = "", search: str = "") -> Json:
        """In the order of their ids. `search` is any part of a name or an id."""
        found = list[Customer]()
        async for some in self._matching(search, after, READ_AT_ONCE if search else PAGE + 1):
            found += some
            if len(found) > PAGE:
                break
        rows = await self._store.transact(lambda tx: [shown(tx, each) for each in found[:PAGE]])
        return {"customers": rows, "next": found[PAGE].id if len(found) > PAGE else None}

    async def everyone(self, search: str) -> AsyncIterator[list[Json]]:
        """All that match, some at a time. Balances are read by range, and not one by one."""
        blocked = await blocked_payers(self._store)
        nothing = Balance()
        async for some in self._matching(search, "", READ_AT_ONCE):
            in_range = all_balances(self._store, RAIL, some[0].id, some[-1].id)
            balances = {payer: balance async for payer, balance in in_range}
            yield [_shown(x, balances.get(x.id, nothing), x.id in blocked) for x in some]

    async def _matching(self, search: str, first: str, step: int) -> AsyncIterator[list[Customer]]:
        text = records.folded(search)
        while page := await self._store.page(records.SPACE, first, "~", step):
            some = [records.decode(stored) for _, stored in page]
            if some := [x for x in some if text in x.id or text in records.folded(x.name)]:
                yield some
            first = f"{page[-1][0]}\x01"

    async def show(self, who: str) -> Json:
        return await self._store.transact(lambda tx: shown(tx, records.find(tx, who)))

    async def move(self, movement: Movement, who: str, body: object) -> Json:
        """Add to a balance, or take from it, which may leave a debt."""
        asked = checked(body, _Movement)
        reference = fields.label(asked.reference, "reference")
        if not (usd := records.dollars(asked.usd, "usd")):
            raise fields.bad("usd must be more than zero")

        def move(tx: Transaction) -> Json:
            customer = records.find(tx, who)
            is_new = records.move_once(tx, movement, customer.id, usd, reference)
            return shown(tx, customer) | {f"{movement}ed": is_new}

        return await self._store.transact(move)

    async def set_terms(self, who: str, body: object) -> Json:
        """Terms that `body` does not name stay as they are."""
        asked = checked(body, _Terms)
        changes = Json()
        limit = None
        if asked.name is not UNSET:
            changes["name"] = fields.customer_name(asked.name)
        if asked.discount_percent is not UNSET:
            changes["discount"] = fields.discount(asked.discount_percent)
        if asked.priority is not UNSET:
            changes["priority"] = asked.priority
        if asked.credit_limit_usd is not UNSET:
            limit = int(records.dollars(asked.credit_limit_usd, "credit_limit_usd") * PARTS_PER_USD)

        def change(tx: Transaction, old: Customer) -> Customer:
            if limit is not None:
                set_credit_limit(tx, RAIL, old.id, limit)
            return replace(old, **changes)

        return await self._change(who, change)

    async def limit(self, who: str, body: object) -> Json:
        """Limits that `body` does not name stay as they are."""
        limits = await self._as_sold(checked(body, Limits))
        given = {name: getattr(limits, name) for name in checked(body, Json)}
        return await self._change(
            who, lambda _, old: replace(old, limits=replace(old.limits, **given))
        )

    async def revoke(self, who: str) -> Json:
        """Its further keys go for good, since whoever had the first may have made them."""

        def revoke(tx: Transaction, old: Customer) -> Customer:
            return replace(without_keys(tx, old, *old.keys[1:]), revoked=True)

        return await self._change(who, revoke)

    async def rekey(self, who: str) -> Json:
        key = records.new_key()

        def rekey(tx: Transaction, old: Customer) -> Customer:
            return replace(records.with_first_key(old, records.digest(key)), revoked=False)

        return await self._change(who, rekey) | {"key": key}

    async def resume(self, who: str) -> Json:
        return await self._change(who, lambda _, old: replace(old, stops=()))

    async def _as_sold(self, limits: Limits) -> Limits:
        apps = limits.apps and fields.apps(self._gateway, limits.apps)
        return replace(limits, apps=apps, models=await fields.models(self._gateway, limits.models))

    async def _change(self, who: str, change: Callable[[Transaction, Customer], Customer]) -> Json:
        def store(tx: Transaction) -> Json:
            records.save(tx, new := change(tx, records.find(tx, who)))
            return shown(tx, new)

        return await self._store.transact(store)


def shown(tx: Transaction, customer: Customer) -> Json:
    return _shown(customer, balance_of(tx, RAIL, customer.id), is_blocked(tx, customer.id))


def _shown(customer: Customer, balance: Balance, blocked: bool) -> Json:
    return {
        "id": customer.id,
        "name": customer.name,
        "balance_usd": usd_text(balance.available),
        "held_usd": usd_text(balance.held),
        "spent_usd": usd_text(balance.charged),
        "discount_percent": percent_text(customer),
        "credit_limit_usd": usd_text(balance.credit_limit),
        "priority": customer.priority,
        "limits": asdict(customer.limits),
        "revoked": customer.revoked,
        "stopped": bool(customer.stops),
        "blocked": blocked,
        "created": customer.created,
    }


def percent_text(customer: Customer) -> str:
    return decimal_text(Fraction(customer.discount, 100), 2) if customer.discount else "0"
