"""The accounts: one entry for each movement of money, and their totals.

The ledger writes an entry in the transaction that moves the money.
"""

import hashlib
import itertools
import os
import time
from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping, Sequence
from functools import lru_cache
from operator import add, attrgetter
from typing import Any, Literal, NamedTuple

import msgspec

from ce_gateway.money import usd_text
from ce_gateway.runtime.ids import ID_PREFIX
from ce_gateway.store import Store, Transaction, encode

ENTRIES = "sorted_journal"
#: Indexes. A name is a payer or a request id, a tab, and the name of an entry.
OF_PAYER, OF_REQUEST = "sorted_journal_by_payer", "sorted_journal_by_request"
#: Like `OF_PAYER`, without the charges, among which a busy payer's few credits would be lost.
NOT_CHARGES = "sorted_journal_not_charges"
#: What all of a rail's payers have, in a few shares, so that replicas seldom write the same one.
OWED, _SHARE = "owed", os.urandom(1).hex()[0]
#: For how long each charge has an entry of its own.
KEEP_ENTRIES = 400 * 86400
HOUR_MS, DAY_MS = 3_600_000, 86_400_000

Kind = Literal["charge", "refund", "transfer", "credit", "payment", "debit", "opening", "receipt"]
#: What an entry's amount does to its payer's balance. A receipt is the seller's money arriving.
SIGNS: dict[Kind, int] = {
    **dict.fromkeys(("credit", "payment", "opening", "refund"), 1),
    **dict.fromkeys(("charge", "transfer", "debit"), -1),
    "receipt": 0,
}


class Entry(msgspec.Struct, frozen=True, omit_defaults=True):
    """`time` is Unix milliseconds. `amount` and `costs` are in the rail's unit, `usd` in parts."""

    kind: Kind
    time: int
    rail: str
    payer: str
    amount: int
    usd: int = 0
    request_id: str = ""
    app: str = ""
    runner: str = ""
    outcome: str = ""
    usage: Mapping[str, int] | None = None
    estimated: bool = False
    reference: str = ""
    costs: int = 0
    model: str = ""
    key: str = ""

    @property
    def change(self) -> int:
        """What it adds to its payer's balance."""
        return SIGNS[self.kind] * self.amount

    def __str__(self) -> str:
        what = f"a {self.kind} of {self.amount} ({usd_text(self.usd)} USD)"
        return f'{what} for "{self.payer}" on {self.rail}, request {self.request_id or "-"}'


class Table(NamedTuple):
    """Totals. A row's name has the values of `fields`, with tabs between."""

    space: str
    fields: tuple[str, ...]


#: The same totals four times over, so that a year of them is quick to read by any heading.
BY_DAY = Table("sorted_totals", ("day", "rail", "app", "model"))
BY_RUNNER = Table("sorted_totals_by_runner", (*BY_DAY.fields, "runner"))
BY_MONTH = Table("sorted_totals_by_month", ("month", "folded", "rail", "app", "model", "payer"))
BY_PAYER = Table("sorted_totals_by_payer", ("day", "folded", *BY_RUNNER.fields[1:], "key", "payer"))
#: A row of totals, in its order. `calls` were charged, and `uncharged` ones were not.
COLUMNS = ("calls", "uncharged", "amount", "usd", "received", "costs")
#: Day, rail, app, model, runner, key and payer.
Heading = tuple[str, str, str, str, str, str, str]

decode = msgspec.json.Decoder(Entry).decode
_next_number = itertools.count(10**9).__next__
_amount, _usd = attrgetter("amount"), attrgetter("usd")
heading_of = attrgetter("rail", "app", "model", "runner", "key", "payer")


def now_ms() -> int:
    return time.time_ns() // 1_000_000


def name_at(milliseconds: int) -> str:
    """How the names of entries from that time begin."""
    return f"{milliseconds:014d}"


@lru_cache(4096)
def folded(payer: str) -> str:
    """A payer as names in the store begin with it: an address is the same in any letter case."""
    return payer.lower().replace("\t", " ")


def write(tx: Transaction, entry: Entry, copies: Sequence[str] = (), name: str = "") -> None:
    """`copies` are further spaces that get it. It is encoded now, so that a bad one fails here."""
    tx.later(_write_all, (entry, encode(entry), copies, name))


async def charge_of(store: Store, request_id: str) -> Entry | None:
    """None until it is stored, and once it is old enough to be added up with others."""
    for name, _ in await store.page(OF_REQUEST, f"{request_id}\t", f"{request_id}\n", 10_000):
        stored = await store.get(f"{ENTRIES}/{name.removeprefix(request_id)[1:]}")
        if stored and (entry := decode(stored)).kind == "charge":
            return entry
    return None


def row_of(entries: Sequence[Entry]) -> tuple[int, ...] | None:
    """What entries of one kind add to the totals."""
    amounts = list(map(_amount, entries))
    if entries[0].kind == "charge":
        free = amounts.count(0)
        return len(amounts) - free, free, sum(amounts), sum(map(_usd, entries)), 0, 0
    if entries[0].kind == "refund":
        return 0, 0, -sum(amounts), -sum(map(_usd, entries)), 0, 0
    if entries[0].kind == "receipt":
        return 0, 0, 0, 0, sum(amounts), sum(entry.costs for entry in entries)
    return None


@lru_cache(4)
def date_of(day: int) -> str:
    return time.strftime("%Y-%m-%d", time.gmtime(day * 86400))


def add_totals(tx: Transaction, rows: Mapping[Heading, list[tuple[int, ...]]]) -> None:
    by_key = defaultdict[str, list[tuple[int, ...]]](list)
    for (day, rail, app, model, runner, key, payer), some in rows.items():
        what, who, row = f"{rail}\t{app}\t{model}", folded(payer), tuple(map(sum, zip(*some)))  # noqa: B905
        by_key[f"{BY_DAY.space}/{day}\t{what}"].append(row)
        by_key[f"{BY_RUNNER.space}/{day}\t{what}\t{runner}"].append(row)
        if payer:
            by_key[f"{BY_MONTH.space}/{day[:7]}\t{who}\t{what}\t{payer}"].append(row)
            by_key[f"{BY_PAYER.space}/{day}\t{who}\t{what}\t{runner}\t{key}\t{payer}"].append(row)
    for key, some in by_key.items():
        total: Iterable[int] = some[0] if len(some) == 1 else map(sum, zip(*some))  # noqa: B905
        if stored := tx.get(key):
            total = map(add, map(int, stored.split()), total)
        tx.put(key, b"%d %d %d %d %d %d" % tuple(total))


def add_to(tx: Transaction, key: str, amount: int) -> None:
    if amount:
        tx.put(key, b"%d" % (int(tx.get(key) or 0) + amount))


def _write_all(tx: Transaction, items: list[tuple[Entry, bytes, Sequence[str], str]]) -> None:
    alike = defaultdict[tuple[Any, ...], list[Entry]](list)
    for entry, stored, copies, name in items:
        if entry.kind == "payment":
            name, stored = _shared(tx, entry)
        name = name or f"{entry.time:014d}-{ID_PREFIX}{_next_number()}"
        tx.put(f"{ENTRIES}/{name}", stored)
        tx.put(f"{OF_PAYER}/{folded(entry.payer)}\t{name}", b"")
        if entry.kind != "charge":
            tx.put(f"{NOT_CHARGES}/{folded(entry.payer)}\t{name}", b"")
        if entry.request_id:
            tx.put(f"{OF_REQUEST}/{entry.request_id}\t{name}", b"")
        for space in copies:
            tx.put(f"{space}/{name}", stored)
        alike[entry.kind, entry.time // DAY_MS, *heading_of(entry)].append(entry)
    rows = defaultdict[Heading, list[tuple[int, ...]]](list)
    owed = Counter[str]()
    for (kind, day, rail, app, model, runner, key, payer), entries in alike.items():
        owed[rail] += SIGNS[kind] * sum(map(_amount, entries))
        if (row := row_of(entries)) is not None:
            rows[date_of(day), rail, app, model, runner, key, payer].append(row)
    add_totals(tx, rows)
    for rail, amount in owed.items():
        add_to(tx, f"{OWED}/{rail}\t{_SHARE}", amount)


def _shared(tx: Transaction, entry: Entry) -> tuple[str, bytes]:
    """A payer's proofs of one hour share an entry: a live session sends one every few seconds."""
    hour = entry.time - entry.time % HOUR_MS
    who = hashlib.blake2b(f"{entry.rail}\t{entry.payer}".encode(), digest_size=12).hexdigest()
    amount = entry.amount
    usd = entry.usd
    name = f"{name_at(hour)}-{who}"
    if (before := tx.load(f"{ENTRIES}/{name}", decode)) is not None:
        amount = amount + before.amount
        usd = usd + before.usd
    return name, encode(Entry("payment", hour, entry.rail, entry.payer, amount, usd))
