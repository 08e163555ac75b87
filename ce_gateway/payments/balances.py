"""Each payer's account on each rail. All that was paid in is charged, held or in the balance."""

from math import ceil

from ce_gateway.money import Terms, Units, dump_units, load_units
from ce_gateway.store import Store, Transaction

SPACE = "balance"


class Balance:
    """As of a transaction. `holds` counts the calls and sessions that share `held`."""

    __slots__ = ("barred", "charged", "held", "holds", "key", "paid_in")

    def __init__(self, key: str, stored: bytes | None) -> None:
        self.key = key
        paid_in, charged, held, holds, barred = (stored or b"0 0 0 0 0").decode().split()
        self.paid_in, self.held = load_units(paid_in), load_units(held)
        self.charged, self.holds, self.barred = int(charged), int(holds), barred == "1"

    @property
    def available(self) -> Units:
        return self.paid_in - (self.charged + self.held)

    def save(self, tx: Transaction) -> None:
        paid_in, held = dump_units(self.paid_in), dump_units(self.held)
        tx.put(self.key, f"{paid_in} {self.charged} {held} {self.holds} {self.barred:d}".encode())


def balance_of(tx: Transaction, rail: str, payer: str) -> Balance:
    key = f"{SPACE}/{rail}\t{payer}"
    return Balance(key, tx.get(key))


def bar(tx: Transaction, rail: str, payer: str, barred: bool = True) -> None:
    """A barred payer keeps its balance, but can start nothing with it and prolong nothing."""
    balance = balance_of(tx, rail, payer)
    balance.barred = barred
    balance.save(tx)


async def missing(store: Store, terms: Terms, payer: str) -> int:
    """At least one unit, since spending a balance takes a proof."""
    if terms.unit != "fixed":
        return terms.price
    available = await store.transact(lambda tx: balance_of(tx, terms.rail, payer).available)
    return max(ceil(terms.price - available), 1)


async def all_balances(store: Store) -> dict[tuple[str, str], Balance]:
    """By rail and payer."""
    found = {}
    for name, stored in (await store.scan(SPACE)).items():
        rail, _, payer = name.partition("\t")
        found[rail, payer] = Balance(f"{SPACE}/{name}", stored)
    return found
