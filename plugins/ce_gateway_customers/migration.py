"""Brings customers from format 1 to format 2, in which each one's only key is its first key.

Each customer is converted once, in one transaction. So an interrupted migration goes on where it
stopped, and replicas may run it at once.
"""

from functools import partial
from typing import Literal

import msgspec

from ce_gateway.store import Store, Transaction
from ce_gateway_customers import records
from ce_gateway_customers.records import MIGRATED, SPACE, Customer, Limits

AT_ONCE = 2000


class _Format1(msgspec.Struct):
    id: str
    name: str
    created: str
    digest: str = ""
    limits: Limits = Limits()
    revoked: bool = False
    format: Literal[1, 2] = 1


async def run(store: Store) -> None:
    if not store.exists or await store.get(MIGRATED) is not None:
        return
    first = ""
    while page := await store.page(SPACE, first, "~", AT_ONCE):
        await store.transact(partial(_convert, [name for name, _ in page]))
        first = f"{page[-1][0]}\x01"
    if first:
        await store.transact(lambda tx: tx.put(MIGRATED, b""))


def _convert(ids: list[str], tx: Transaction) -> None:
    for customer_id in ids:
        old = msgspec.json.decode(tx.get(f"{SPACE}/{customer_id}") or b"", type=_Format1)
        if old.format != 1:
            continue
        keys = (records.key_record(old.digest, old.created),)
        new = Customer(2, old.id, old.name, old.created, keys, old.limits, old.revoked)
        tx.put(f"{SPACE}/{old.id}", msgspec.json.encode(new))
        tx.put(f"{records.USED_KEYS}/{old.digest}", old.id.encode())
        if old.name:
            tx.delete(f"customer_name/{old.name}")
            records.index_name(tx, old.name, [*records.ids_named(tx, old.name), old.id])
