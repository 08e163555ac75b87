"""Keeps a restore from bringing a revoked or replaced key back.

Either store may be the newer. Each knows every key that it has ever had, so a key that one has
known and no longer has is dead, whichever came first.
"""

from functools import partial
from typing import NamedTuple

from msgspec.structs import replace

from ce_gateway.backup import Restore, counted
from ce_gateway.money import PARTS_PER_USD
from ce_gateway.payments import Entry
from ce_gateway.store import Transaction
from ce_gateway_customers import migration, records
from ce_gateway_customers.keyring import without_keys
from ce_gateway_customers.records import RAIL, SPACE, USED_KEYS, Customer

#: Dead keys of customers that a restore has lost, in case a later one brings those back.
_ENDED = "customer_key_ended"
#: Keys' digests, each with its customer's id.
_Owners = list[tuple[str, bytes]]


class _Other(NamedTuple):
    """A customer in the replaced store, and which of the backup's keys have been ended there."""

    customer: Customer
    dead: set[str]


async def keep_revocations(restore: Restore) -> None:
    await _migrate(restore)
    restore.repeated.append(_has_moved)
    lost = lost_keys = changed = 0
    for page in restore.differences(SPACE):
        theirs = [records.decode(stored) for _, stored in page]
        ours = await restore.store.transact(partial(_load, theirs))
        pairs = [(mine, other) for mine, other in zip(ours, theirs, strict=True) if mine]
        others = await restore.replaced.transact(partial(_compare, pairs))
        changed += await restore.store.transact(partial(_merge_all, others))
        lost_keys += await restore.store.transact(partial(_count_unknown_keys, others))
        lost += ours.count(None)
    for page in restore.differences(_ENDED):
        changed += await restore.store.transact(partial(_end_keys, page))
    for page in restore.differences(USED_KEYS):
        dead = await restore.replaced.transact(partial(_unusable, page))
        await restore.store.transact(partial(_remember_dead, dead))
    if lost:
        restore.say(f"Lost: {counted(lost, 'customer')} that the backup has not.")
    if lost_keys:
        restore.say(f"Lost: {counted(lost_keys, 'further key')} that the backup has not.")
    if changed:
        restore.say(f"Kept: the revoked and replaced keys of {counted(changed, 'customer')}.")


async def _migrate(restore: Restore) -> None:
    await migration.run(restore.store)
    await migration.run(restore.replaced)


async def keep_customer(restore: Restore, customer_id: str) -> Customer | None:
    """For one whose money is kept: add it if the backup has not, with its first key as it is now.

    Returns it as the replaced store has it.
    """
    await _migrate(restore)
    theirs = await restore.replaced.transact(lambda tx: records.load(tx, customer_id))
    if theirs is not None:
        await restore.store.transact(partial(_add_if_absent, theirs))
    return theirs


def _add_if_absent(customer: Customer, tx: Transaction) -> None:
    if records.load(tx, customer.id) is None:
        name = "" if records.ids_named(tx, customer.name) else customer.name
        records.insert(tx, replace(customer, name=name, keys=customer.keys[:1]))


def _has_moved(tx: Transaction, entry: Entry) -> bool:
    usd = records.moved(tx, entry.kind, entry.payer, entry.reference)
    return entry.rail == RAIL and usd is not None and usd * PARTS_PER_USD == entry.amount


def _unusable(page: _Owners, tx: Transaction) -> _Owners:
    def is_dead(digest: str, owner: bytes) -> bool:
        if (customer := records.load(tx, owner.decode())) is None:
            return False  # It is in `_ENDED`, or the store is damaged.
        return customer.revoked or all(key.digest != digest for key in customer.keys)

    return [each for each in page if is_dead(*each)]


def _remember_dead(dead: _Owners, tx: Transaction) -> None:
    """Another backup, made while they were good, may be restored next."""
    for digest, owner in dead:
        tx.put(f"{USED_KEYS}/{digest}", owner)
        if records.load(tx, owner.decode()) is None:
            tx.put(f"{_ENDED}/{digest}", owner)


def _end_keys(page: _Owners, tx: Transaction) -> int:
    changed = set[str]()
    for digest, owner in page:
        tx.put(f"{_ENDED}/{digest}", owner)
        if (customer := records.load(tx, owner.decode())) is None:
            continue
        first, *further = customer.keys
        revoked = customer.revoked or first.digest == digest
        gone = [key for key in further if revoked or key.digest == digest]
        if (ended := without_keys(tx, replace(customer, revoked=revoked), *gone)) != customer:
            records.save(tx, ended)
            changed.add(customer.id)
    return len(changed)


def _load(customers: list[Customer], tx: Transaction) -> list[Customer | None]:
    return [records.load(tx, each.id) for each in customers]


def _dead(tx: Transaction, here: Customer, there: Customer) -> set[str]:
    """Those of `there`'s keys that this store has known, and `here` no longer has."""
    digests = {key.digest for key in there.keys} - {key.digest for key in here.keys}
    return {each for each in digests if tx.get(f"{USED_KEYS}/{each}") is not None}


def _compare(pairs: list[tuple[Customer, Customer]], tx: Transaction) -> list[_Other]:
    return [_Other(theirs, _dead(tx, theirs, ours)) for ours, theirs in pairs]


def _merge_all(others: list[_Other], tx: Transaction) -> int:
    count = 0
    for other in others:
        ours = records.find(tx, other.customer.id)
        if (merged := _merged(tx, ours, other)) != ours:
            records.save(tx, merged)
            count += 1
    return count


def _merged(tx: Transaction, ours: Customer, other: _Other) -> Customer:
    theirs = other.customer
    dead_here = _dead(tx, ours, other.customer)
    successors = {key.id: key for key in theirs.keys if key.digest not in dead_here}
    keys = [successors.get(key.id, key) if key.digest in other.dead else key for key in ours.keys]
    first, *further = keys
    if first.digest in other.dead:
        revoked = True  # Neither store has a first key that is still good.
    elif first != ours.keys[0]:
        revoked = theirs.revoked
    else:
        revoked = ours.revoked or (theirs.revoked and theirs.keys[0].digest not in dead_here)
    gone = further if revoked else [key for key in further if key.digest in other.dead]
    return without_keys(tx, replace(ours, keys=tuple(keys), revoked=revoked), *gone)


def _count_unknown_keys(others: list[_Other], tx: Transaction) -> int:
    keys = (key for other in others for key in other.customer.keys)
    return sum(tx.get(f"{USED_KEYS}/{key.digest}") is None for key in keys)
