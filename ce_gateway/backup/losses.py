"""Says which money the replaced store knows of, and the backup does not."""

import json
from collections import Counter
from functools import partial

import msgspec

from ce_gateway.backup.draft import Difference, Restore, counted
from ce_gateway.money import usd_text
from ce_gateway.payments import collection
from ce_gateway.payments.accounts import journal
from ce_gateway.payments.accounts.reports import time_text
from ce_gateway.store import Transaction

#: How many movements are named one by one.
MAX_LISTED = 20
_CALLS, _USD = journal.COLUMNS.index("calls"), journal.COLUMNS.index("usd")
_TO_REPEAT = {
    "credit": "give them again with `customer credit`",
    "debit": "take them again with `customer debit`",
    "payment": "their payers lose what they had not spent",
    "refund": "a failed job is refunded again only if its buyer asks about it again",
}


async def say_lost_money(restore: Restore) -> None:
    await _say_charges(restore)
    await _say_movements(restore)
    _say_attempts(restore)


async def _say_charges(restore: Restore) -> None:
    """From the totals, since old charges may have been added up in only one of the stores."""
    calls = usd = 0
    for page in restore.differences(journal.BY_DAY.space):
        kept = await restore.store.transact(partial(_values, journal.BY_DAY.space, page))
        for (_, replaced), restored in zip(page, kept, strict=True):
            old = replaced.split()
            new = (restored or b"0 " * len(journal.COLUMNS)).split()
            if (more := int(old[_CALLS]) - int(new[_CALLS])) > 0:
                calls += more
                usd += int(old[_USD]) - int(new[_USD])
    if calls:
        restore.say(f"Lost: {counted(calls, 'charge')}, of {usd_text(usd)} USD after refunds.")


async def _say_movements(restore: Restore) -> None:
    counts = Counter[str]()
    usd = Counter[str]()
    listed = list[str]()
    for page in restore.differences(journal.ENTRIES):
        page = [each for each in page if journal.decode(each[1]).kind in _TO_REPEAT]
        page = await restore.store.transact(partial(_unrepeated, restore, page))
        kept = await restore.store.transact(partial(_values, journal.ENTRIES, page))
        for (_, replaced), restored in zip(page, kept, strict=True):
            entry = journal.decode(replaced)
            before = restored and journal.decode(restored)
            if before and before.amount >= entry.amount:
                continue  # An hour's payments share an entry, and the backup's has more.
            counts[entry.kind] += 1
            usd[entry.kind] += (lost := entry.usd - (before.usd if before else 0))
            if len(listed) < MAX_LISTED:
                who, why = json.dumps(entry.payer), json.dumps(entry.reference)
                when = time_text(entry.time)
                listed.append(f"  {when} {entry.kind} of {usd_text(lost)} USD, {who}, {why}")
    for kind, count in counts.items():
        total = usd_text(usd[kind])
        restore.say(f"Lost: {counted(count, kind)}, of {total} USD in all; {_TO_REPEAT[kind]}.")
    for line in listed:
        restore.say(line)
    if (unlisted := counts.total() - len(listed)) > 0:
        restore.say(f"  and {unlisted:,} more")


def _say_attempts(restore: Restore) -> None:
    lost = [
        msgspec.json.decode(stored, type=collection.Attempt)
        for page in restore.differences(collection.SPACE)
        for _, stored in page
    ]
    if lost:
        count = counted(len(lost), "unknown payment")
        usd = sum(each.usd for each in lost)
        restore.say(
            f"Lost: {count}, of {usd_text(usd)} USD in all; any that arrives is not credited."
        )
    for each in lost[:MAX_LISTED]:
        restore.say(f"  {time_text(each.time)} {usd_text(each.usd)} USD, {json.dumps(each.payer)}")


def _unrepeated(restore: Restore, page: list[Difference], tx: Transaction) -> list[Difference]:
    """One that was made again has another entry, and must not be made a third time."""
    return [
        (name, stored)
        for name, stored in page
        if not any(has_had(tx, journal.decode(stored)) for has_had in restore.repeated)
    ]


def _values(space: str, page: list[Difference], tx: Transaction) -> list[bytes | None]:
    return [tx.get(f"{space}/{name}") for name, _ in page]
