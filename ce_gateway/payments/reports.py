"""Reads the accounts, a page at a time, so that a long report holds nothing up."""

import calendar
from collections import defaultdict
from collections.abc import AsyncIterator, Iterable
from dataclasses import dataclass
from datetime import UTC, date, datetime, timedelta
from typing import Any

import msgspec

from ce_gateway.money import load_units, usd_text
from ce_gateway.payments import earnings
from ce_gateway.payments.balances import all_balances
from ce_gateway.payments.earnings import COLUMNS, Entry
from ce_gateway.payments.types import Unsettled
from ce_gateway.plugins.dispatch import Hooks
from ce_gateway.store import Store

HEADINGS = ("day", "rail", "app", "payer")
ENTRY_COLUMNS = ("id", *Entry.__struct_fields__)
PAGE = 2000
#: A page of a filtered list looks at no more entries than this, and then gives `next`.
MAX_EXAMINED = 100_000
_decode = msgspec.json.Decoder(Entry).decode


@dataclass(frozen=True)
class Selection:
    """Days are in UTC, and both ends count. An empty text selects all."""

    since: date = date(2000, 1, 1)
    until: date = date(2999, 12, 31)
    rail: str = ""
    app: str = ""
    payer: str = ""

    @classmethod
    def parse(cls, since: str = "", until: str = "", **others: str) -> "Selection":
        """A month is its first day in `since`, and its last in `until`. Raises ValueError."""
        first = _day("since", since, last=False) if since else cls.since
        last = _day("until", until, last=True) if until else cls.until
        if first > last:
            raise ValueError("since must not be after until")
        return cls(first, last, **{name: text.strip() for name, text in others.items()})

    def admits(self, rail: str, app: str, payer: str) -> bool:
        # An address is the same in any letter case.
        is_payer = not self.payer or self.payer.lower() == payer.lower()
        return is_payer and self.rail in ("", rail) and self.app in ("", app)


def headings(text: str) -> tuple[str, ...]:
    """Raises ValueError."""
    names = tuple(dict.fromkeys(name.strip().lower() for name in text.split(",")))
    if not set(names) <= set(HEADINGS):
        raise ValueError(f"by must be {', '.join(HEADINGS)}, or several with commas between")
    return names


def total_columns(by: tuple[str, ...]) -> tuple[str, ...]:
    return tuple(dict.fromkeys((*by, "rail", "calls", "uncharged", "amount", "usd")))


async def totals(store: Store, by: tuple[str, ...], selection: Selection) -> list[dict[str, Any]]:
    """A row has an `amount` only if all of it is in one rail's unit."""
    sums = await _sums(store, (*by, "rail"), selection)
    rows: dict[tuple[str, ...], dict[str, Any]] = {}
    for (*key, rail), (calls, uncharged, amount, usd, _, _) in sorted(sums.items()):
        if not calls + uncharged:
            continue
        if (row := rows.get(tuple(key))) is None:
            row = rows[tuple(key)] = dict(zip(by, key, strict=True))
            row |= {"rail": rail, "calls": 0, "uncharged": 0, "amount": str(amount), "usd": 0}
        else:
            row["rail"] = row["amount"] = None
        row["calls"] += calls
        row["uncharged"] += uncharged
        row["usd"] += usd
    return [row | {"usd": usd_text(row["usd"])} for row in rows.values()]


async def unsettled(hooks: Hooks, config: object, store: Store) -> list[Unsettled]:
    rails = await hooks.unsettled_funds.each(config=config, store=store)
    return [each for rail in rails for each in rail or ()]


async def summary(
    store: Store, selection: Selection, unsettled: Iterable[Unsettled]
) -> list[dict[str, str]]:
    """For each rail, in its unit: the period's earnings and receipts, and what is open now."""
    names = ("earned", "earned_usd", "owed", "awaiting_settlement", "received", "costs")
    rails: defaultdict[str, dict[str, int]] = defaultdict(lambda: dict.fromkeys(names, 0))
    for (rail,), (_, _, amount, usd, received, costs) in (
        await _sums(store, ("rail",), selection)
    ).items():
        rails[rail].update(earned=amount, earned_usd=usd, received=received - costs, costs=costs)
    if not selection.payer and selection.since == Selection.since:
        for (rail, app), amount in (await _carried(store)).items():
            if selection.admits(rail, app, ""):
                rails[rail]["earned"] += amount
    for (rail, payer), balance in (await all_balances(store)).items():
        if selection.admits(rail, selection.app, payer):
            rails[rail]["owed"] += int(balance.paid_in - balance.charged)
    for rail, payer, amount in unsettled:
        if selection.admits(rail, selection.app, payer):
            rails[rail]["awaiting_settlement"] += amount
    return [
        {"rail": rail, **{name: str(value) for name, value in row.items()}}
        | {"earned_usd": usd_text(row["earned_usd"])}
        for rail, row in sorted(rails.items())
    ]


async def lifetime(store: Store) -> list[dict[str, str]]:
    """All that each rail has earned for each app, format 1's totals included."""
    amounts = await _carried(store)
    for (rail, app), row in (await _sums(store, ("rail", "app"), Selection())).items():
        if app:
            amounts[rail, app] = amounts.get((rail, app), 0) + row[COLUMNS.index("amount")]
    return [
        {"rail": rail, "app": app, "amount": str(amount)}
        for (rail, app), amount in sorted(amounts.items())
    ]


async def entries(
    store: Store, selection: Selection, kind: str = "charge", limit: int = 100, after: str = ""
) -> tuple[list[dict[str, Any]], str | None]:
    """Newest first, and what to give as `after` for the next page. `kind` may be `all`."""
    first = earnings.entry_name(_milliseconds(selection.since))
    past = earnings.entry_name(_milliseconds(selection.until + timedelta(days=1)))
    past, found = min(past, after or past), list[dict[str, Any]]()
    size = min(limit + 1, PAGE)
    for _ in range(MAX_EXAMINED // PAGE):
        page = await store.page(earnings.ENTRIES, first, past, size, backwards=True)
        for name, stored in page:
            entry = _decode(stored)
            if kind in ("all", entry.kind) and selection.admits(entry.rail, entry.app, entry.payer):
                if len(found) == limit:
                    return found, past
                found.append(_shown(name, entry))
            past = name
        if len(page) < size:
            return found, None
        size = PAGE
    return found, past


def shown_entry(name: str, stored: bytes) -> dict[str, Any]:
    """An entry as the admin API gives it."""
    return _shown(name, _decode(stored))


def _shown(name: str, entry: Entry) -> dict[str, Any]:
    when = datetime.fromtimestamp(entry.time / 1000, UTC).isoformat(timespec="milliseconds")
    return {"id": name, **msgspec.structs.asdict(entry)} | {
        "time": when.replace("+00:00", "Z"),
        "amount": str(entry.amount),
        "usd": usd_text(entry.usd),
        "usage": entry.usage or {},
        "costs": str(entry.costs),
    }


async def _carried(store: Store) -> dict[tuple[str, str], int]:
    stored = await store.scan(earnings.CARRIED)
    parts = ((name.partition("/"), value) for name, value in stored.items())
    return {(rail, app): int(load_units(value.decode())) for (rail, _, app), value in parts}


async def _sums(
    store: Store, by: tuple[str, ...], selection: Selection
) -> dict[tuple[str, ...], list[int]]:
    places = [HEADINGS.index(name) for name in by]
    is_filtered = selection.rail or selection.app or selection.payer
    sums: dict[tuple[str, ...], list[int]] = {}
    for space, first, last in _ranges(by, selection):
        async for page in _pages(store, space, first, f"{last}\n"):
            for name, stored in page:
                parts = name.split("\t", 3)
                if is_filtered and not selection.admits(*parts[1:]):
                    continue
                key, row = tuple(map(parts.__getitem__, places)), map(int, stored.split())
                known = sums.get(key)
                sums[key] = list(row if known is None else map(int.__add__, known, row))
    return sums


def _ranges(by: tuple[str, ...], selection: Selection) -> list[tuple[str, str, str]]:
    """The fewest rows that cover the period: whole months where they will do."""
    since, until = selection.since, selection.until
    if "payer" not in by and not selection.payer:
        return [(earnings.DAYS, str(since), str(until))]
    day = timedelta(days=1)
    first = since if since.day == 1 else _month_end(since) + day
    last = until if until == _month_end(until) else until.replace(day=1) - day
    if "day" in by or first > last:
        return [(earnings.PAYERS_DAYS, str(since), str(until))]
    return [
        (earnings.PAYERS_DAYS, str(since), str(first - day)),
        (earnings.PAYERS_MONTHS, str(first)[:7], str(last)[:7]),
        (earnings.PAYERS_DAYS, str(last + day), str(until)),
    ]


async def _pages(
    store: Store, space: str, first: str, past: str
) -> AsyncIterator[list[tuple[str, bytes]]]:
    while first < past and (page := await store.page(space, first, past, PAGE)):
        yield page
        first = f"{page[-1][0]}\x01" if len(page) == PAGE else past


def _day(name: str, text: str, last: bool) -> date:
    text = text.strip()
    try:
        day = date.fromisoformat(f"{text}-01" if len(text) == 7 else text)
    except ValueError:
        day = date.min
    if not Selection.since <= day <= Selection.until:
        raise ValueError(f"{name} must be a day or a month, such as 2027-03-31 or 2027-03")
    return _month_end(day) if last and len(text) == 7 else day


def _month_end(day: date) -> date:
    return day.replace(day=calendar.monthrange(day.year, day.month)[1])


def _milliseconds(day: date) -> int:
    return calendar.timegm(day.timetuple()) * 1000
