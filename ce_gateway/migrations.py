"""Brings the entries of formats 1 and 2 to format 3, at start-up, on any store.

Each step removes what it has converted, in the same transaction. So an interrupted migration goes
on where it stopped, and replicas may run it at once.
"""

import logging
import time
from collections.abc import Callable
from fractions import Fraction
from functools import partial
from operator import sub
from typing import Any

import msgspec

from ce_gateway.money import Terms
from ce_gateway.payments import ledger
from ce_gateway.payments.accounts import journal
from ce_gateway.payments.ledger import Charge, Hold
from ce_gateway.payments.manifests import LIFETIME
from ce_gateway.payments.proofs import CLOCK_MARGIN
from ce_gateway.payments.stored_sale import StoredSale
from ce_gateway.store import MIGRATED, Store, Transaction, encode

log = logging.getLogger(__name__)

AT_ONCE = 2000
_ENTRIES, _TOTALS, _EARNED = "sorted_entry", "sorted_payer_day", "earned"
#: What each payer's entries add up to, until its balance is converted.
_EXPLAINED = "migrating"
#: Format 1 kept no dates.
_FIRST_DAY = "2000-01-01"
_Step = Callable[[Transaction, str, bytes], None]


async def is_done(store: Store) -> bool:
    return not store.exists or await store.get(MIGRATED) is not None


async def last_written(store: Store) -> float:
    """The Unix time of the newest entry in format 2, or else now."""
    newest = await store.page(_ENTRIES, "", "~", 1, backwards=True)
    return journal.decode(newest[0][1]).time / 1000 if newest else time.time()


async def run(store: Store) -> None:
    if await is_done(store):
        return
    steps: dict[str, _Step] = {
        _ENTRIES: _entry,
        _TOTALS: _total,
        "sorted_day": _repeated_total,
        "sorted_payer_month": _repeated_total,
        "balance": _balance,
        ledger.OF_CALLS: partial(_hold, ledger.OF_CALLS),
        ledger.OF_SESSIONS: partial(_hold, ledger.OF_SESSIONS),
        "session": _session,
        "unserved": _unserved,
        _EARNED: _earned,
    }
    if await store.page(_ENTRIES, "", "~", 1):
        log.info("migrating the store to format 3, which takes about 10 s for 100,000 entries")
    for space, step in steps.items():
        await _convert(store, space, step)
    await store.transact(lambda tx: tx.put(MIGRATED, b""))


async def _convert(store: Store, space: str, step: _Step) -> None:
    def some(names: list[str], tx: Transaction) -> None:
        for name in names:
            if (stored := tx.get(f"{space}/{name}")) is not None:
                step(tx, name, stored)
                if space not in (ledger.OF_CALLS, ledger.OF_SESSIONS, "session", "unserved"):
                    tx.delete(f"{space}/{name}")

    if space.startswith("sorted_"):
        while page := await store.page(space, "", "~", AT_ONCE):
            await store.transact(partial(some, [name for name, _ in page]))
        return
    names = list(await store.scan(space))
    for start in range(0, len(names), AT_ONCE):
        await store.transact(partial(some, names[start : start + AT_ONCE]))


def _entry(tx: Transaction, name: str, stored: bytes) -> None:
    """It adds itself to the new totals, so only what has expired must be left in the old."""
    entry = journal.decode(stored)
    journal.write(tx, entry, name=name)
    who = f"{entry.rail}\t{entry.payer}"
    journal.add_to(tx, f"{_EXPLAINED}/{who}", journal.SIGNS[entry.kind] * entry.amount)
    day = journal.date_of(entry.time // journal.DAY_MS)
    key = f"{_TOTALS}/{day}\t{entry.rail}\t{entry.app}\t{entry.payer}"
    if (row := journal.row_of([entry])) and (total := tx.get(key)):
        tx.put(key, b"%d %d %d %d %d %d" % tuple(map(sub, map(int, total.split()), row)))


def _total(tx: Transaction, name: str, stored: bytes) -> None:
    day, rail, app, payer = name.split("\t", 3)
    if any(row := tuple(map(int, stored.split()))):
        journal.add_totals(tx, {(day, rail, app, "", "", "", payer): [row]})


def _repeated_total(tx: Transaction, name: str, stored: bytes) -> None:
    """It only added up those of `_total`."""


def _balance(tx: Transaction, name: str, stored: bytes) -> None:
    """Its holds are taken from it again as they are converted."""
    rail, _, payer = name.partition("\t")
    paid_in, charged, _, _, barred = stored.decode().split()
    explained = int(tx.get(f"{_EXPLAINED}/{name}") or 0)
    tx.delete(f"{_EXPLAINED}/{name}")
    ledger.bring_forward(tx, rail, payer, Fraction(paid_in), int(charged), explained)
    ledger.bar(tx, rail, payer, barred == "1")


def _hold(space: str, tx: Transaction, name: str, stored: bytes) -> None:
    if "terms" not in (old := msgspec.json.decode(stored)):
        return
    terms = msgspec.convert(old["terms"], Terms)
    amount = int(Fraction(old.get("amount", 0)))
    hold = Hold(
        *(terms.rail, old["payer"], amount, old["request_id"], old["app"], terms.runner_id),
        reference=old.get("reference", ""),
        accrued=msgspec.convert(old.get("accrued", {}), Charge),
    )
    ledger.hold(tx, f"{space}/{name}", hold)
    if terms.unit != "fixed" and tx.get(f"session/{terms.manifest_id}") is not None:
        tx.put(f"{_EXPLAINED}/{terms.manifest_id}", old["usd"].encode())


def _session(tx: Transaction, name: str, stored: bytes) -> None:
    usd = (tx.get(f"{_EXPLAINED}/{name}") or b"0").decode()
    tx.delete(f"{_EXPLAINED}/{name}")
    record = msgspec.json.decode(stored)
    if record.get("reason") or (account := record.pop("account", None)) is None:
        return
    terms = msgspec.convert(account["terms"], Terms)
    held = Fraction(account.get("credited", 0))
    hold = account.get("hold") or f"{ledger.OF_SESSIONS}/{name}"
    sale = StoredSale(terms, account["payer"], hold, int(held), usd, record.get("started_at", 0))
    sale.proof, sale.draws = account["proof"], account.get("draws", False)
    if hold.endswith(name):
        _of_format_1(tx, record, sale, held, has_hold=bool(account.get("hold")))
    tx.put(f"session/{name}", encode(record | {"sale": sale}))


def _of_format_1(
    tx: Transaction, record: dict[str, Any], sale: StoredSale, paid: Fraction, has_hold: bool
) -> None:
    """Format 1 counted a payment as earned at once, and knew a payer of credits by its channel."""
    terms, named = sale.terms, sale.payer
    if terms.rail == "credits" and (tab := tx.get(f"credit_tab/{named}")):
        sale.payer = msgspec.json.decode(tab)["channel"]["payer"]
    if not sale.is_timed and not record.get("pending"):
        record["charged"] = terms.price
        return
    if has_hold and named == sale.payer:
        return
    if has_hold:
        ledger.release(tx, sale.hold)
        if sale.held:
            ledger.record_debit(tx, terms.rail, named, paid := Fraction(sale.held), 0)
    else:
        _unearn(tx, terms.rail, record["app"], paid)
    ledger.bring_forward(tx, terms.rail, sale.payer, paid, 0, 0)
    hold = Hold(terms.rail, sale.payer, sale.held, "", record["app"], terms.runner_id)
    ledger.hold(tx, sale.hold, hold)


def _unserved(tx: Transaction, name: str, stored: bytes) -> None:
    """Format 1 kept the terms of a fee that bought nothing. It had no balance for the fee."""
    if not stored.startswith(b"{"):
        return
    terms = msgspec.json.decode(stored, type=Terms)
    tx.put(f"unserved/{name}", b"%d" % terms.price, int(time.time()) + LIFETIME + CLOCK_MARGIN)
    if runner := tx.get(f"runner/{terms.runner_id}"):
        _unearn(tx, terms.rail, msgspec.json.decode(runner)["spec"]["app"], terms.price)


def _unearn(tx: Transaction, rail: str, app: str, amount: Fraction | int) -> None:
    earned = Fraction((tx.get(key := f"{_EARNED}/{rail}/{app}") or b"0").decode())
    tx.put(key, str(max(earned - amount, 0)).encode())


def _earned(tx: Transaction, name: str, stored: bytes) -> None:
    rail, _, app = name.partition("/")
    row = 0, 0, int(Fraction(stored.decode())), 0, 0, 0
    journal.add_totals(tx, {(_FIRST_DAY, rail, app, "", "", "", ""): [row]})
