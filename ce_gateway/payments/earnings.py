"""Writes the accounts: one entry for each event, and the totals that outlive it.

Each function runs inside the transaction that moves the money.
"""

import time
from collections.abc import Iterable, Mapping
from fractions import Fraction
from functools import lru_cache
from typing import Literal

import msgspec

from ce_gateway.money import Units, dump_units, load_units, usd_parts
from ce_gateway.payments.balances import balance_of
from ce_gateway.runtime.ids import random_id
from ce_gateway.store import Transaction

ENTRIES = "sorted_entry"
#: The same totals three times over, so that a year of them is quick to read by any heading.
DAYS, PAYERS_DAYS, PAYERS_MONTHS = "sorted_day", "sorted_payer_day", "sorted_payer_month"
#: Format 1 kept one total for each rail and app, of all that was paid.
CARRIED = "earned"
KEEP_ENTRIES = 400 * 86400

#: Only a charge is earned. A `transfer` has bought a `credit` on another rail, and a `receipt` is
#: money that has arrived.
Kind = Literal["charge", "credit", "transfer", "receipt"]


class Entry(msgspec.Struct, omit_defaults=True):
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


#: A row of totals, in its order. `calls` were charged, and `uncharged` ones were not.
COLUMNS = ("calls", "uncharged", "amount", "usd", "received", "costs")
_encode = msgspec.json.Encoder().encode


def now_ms() -> int:
    return time.time_ns() // 1_000_000


def entry_name(milliseconds: int) -> str:
    return f"{milliseconds:014d}"


def write(tx: Transaction, entry: Entry, copies: Iterable[str] = ()) -> None:
    name, stored = f"{entry_name(entry.time)}-{random_id(10)}", _encode(entry)
    tx.put(f"{ENTRIES}/{name}", stored, entry.time // 1000 + KEEP_ENTRIES)
    for space in copies:
        tx.put(f"{space}/{name}", stored)
    if entry.kind == "charge":
        _add(tx, entry, (bool(entry.amount), not entry.amount, entry.amount, entry.usd, 0, 0))
    elif entry.kind == "receipt":
        _add(tx, entry, (0, 0, 0, 0, entry.amount, entry.costs))


def record_credit(
    tx: Transaction, rail: str, payer: str, amount: int, usd: Fraction, reference: str = ""
) -> None:
    """Add to a balance with no proof, as an operator does for a customer. Guard against repeats."""
    if amount <= 0:
        raise ValueError("a credit must be more than zero")
    balance = balance_of(tx, rail, payer)
    balance.paid_in += amount
    balance.save(tx)
    write(tx, Entry("credit", now_ms(), rail, payer, amount, usd_parts(usd), reference=reference))


def record_receipt(
    tx: Transaction, rail: str, payer: str, amount: int, costs: int = 0, reference: str = ""
) -> None:
    """Settlement has paid `amount`, of which `costs` went on gas, fees or a burn."""
    write(tx, Entry("receipt", now_ms(), rail, payer, amount, reference=reference, costs=costs))


def uncarry(tx: Transaction, rail: str, app: str, amount: Units) -> None:
    """Format 1 counted this as earned when it was paid. It is yet to be charged, or not."""
    key = f"{CARRIED}/{rail}/{app}"
    carried = load_units((tx.get(key) or b"0").decode())
    tx.put(key, dump_units(max(carried - amount, 0)).encode())


@lru_cache(4)
def _date(day: int) -> str:
    return time.strftime("%Y-%m-%d", time.gmtime(day * 86400))


def _add(tx: Transaction, entry: Entry, row: tuple[int, int, int, int, int, int]) -> None:
    date, what = _date(entry.time // 86_400_000), f"{entry.rail}\t{entry.app}"
    for key in (
        f"{DAYS}/{date}\t{what}\t",
        f"{PAYERS_DAYS}/{date}\t{what}\t{entry.payer}",
        f"{PAYERS_MONTHS}/{date[:7]}\t{what}\t{entry.payer}",
    ):
        stored = tx.get(key)
        total = tuple(map(int.__add__, map(int, stored.split()), row)) if stored else row
        tx.put(key, b"%d %d %d %d %d %d" % total)
