"""Reads the accounts, a page at a time, so that a long report holds nothing up."""

import asyncio
import calendar
import heapq
import re
from collections import defaultdict
from collections.abc import AsyncIterator, Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from datetime import UTC, date, datetime, timedelta
from functools import partial
from operator import add, itemgetter
from typing import Any

import msgspec

from ce_gateway.money import usd_text
from ce_gateway.payments import ledger
from ce_gateway.payments.accounts import journal
from ce_gateway.payments.accounts.journal import BY_DAY, BY_MONTH, BY_PAYER, BY_RUNNER, Entry, Table
from ce_gateway.payments.accounts.retention import SteadyReading
from ce_gateway.payments.types import Unsettled
from ce_gateway.plugins.dispatch import Hooks
from ce_gateway.store import Store, StoreUnavailable, Transaction

HEADINGS = ("day", "rail", "app", "payer", "model", "runner", "key")
FILTERS = HEADINGS[1:]
ENTRY_COLUMNS = ("id", *Entry.__struct_fields__)
#: The kinds of entry that make up what was earned.
EARNINGS = "charge,refund"
PAGE = 1000
#: A page of totals ends once it has this many rows.
MAX_ROWS = 5000
#: A page of a filtered list looks at no more entries than this, and then gives `next`.
MAX_EXAMINED = 100_000
#: A wallet's or a node's, which may be blocked before it has ever paid.
_ADDRESS = re.compile(r"(0x)?([0-9a-f]{40}|[0-9a-f]{64})", re.IGNORECASE)

Row = dict[str, Any]
#: The totals of one heading, in the order of `journal.COLUMNS`.
_Sums = dict[tuple[str, ...], list[int]]


@dataclass(frozen=True)
class Selection:
    """Days are in UTC, and both ends count. An empty text selects all."""

    since: date = date(2000, 1, 1)
    until: date = date(2999, 12, 31)
    rail: str = ""
    app: str = ""
    payer: str = ""
    model: str = ""
    runner: str = ""
    key: str = ""
    request_id: str = ""

    @classmethod
    def parse(cls, since: str = "", until: str = "", **others: str) -> "Selection":
        """A month is its first day in `since`, and its last in `until`. Raises ValueError."""
        first = _day("since", since, last=False) if since else cls.since
        last = _day("until", until, last=True) if until else cls.until
        if first > last:
            raise ValueError("since must not be after until")
        return cls(first, last, **{name: text.strip() for name, text in others.items()})

    @property
    def exact(self) -> dict[str, str]:
        """The filters that must match to the letter. An address is the same in any case."""
        return {name: text for name in FILTERS if name != "payer" and (text := getattr(self, name))}

    def admits(self, rail: str, payer: str) -> bool:
        is_payer = not self.payer or self.payer.lower() == payer.lower()
        return is_payer and self.rail in ("", rail)


class Payers:
    """Payers as an operator knows them: by the names that plugins give them, and by id."""

    def __init__(self, hooks: Hooks, config: object, store: Store) -> None:
        self._hooks, self._config, self._store = hooks, config, store

    async def find(self, text: str) -> str:
        """The id for an id or a name, or "" for no text. Raises `Refusal` for an unknown one."""
        if not (text := text.strip()) or _ADDRESS.fullmatch(text):
            return text
        if await ledger.balances(self._store, text):
            return text
        return await self._hooks.find_payer.ask(self._config, self._store, text) or text

    async def name(self, rows: Sequence[Row], field: str = "payer") -> None:
        """Give `payer_name` to each row that has a payer, if any plugin keeps names."""
        for start in range(0, len(rows), PAGE):
            some = [row for row in rows[start : start + PAGE] if field in row]
            payers = list({row[field] for row in some if row[field]})
            for plugin in self._hooks.name_payers.implementations if some else ():
                if (names := await plugin.call(self._config, self._store, payers)) is not None:
                    for row in some:
                        row["payer_name"] = row.get("payer_name") or names.get(row[field])

    async def name_if_able(self, rows: Sequence[Row]) -> None:
        """For lists that are most needed while the store is away."""
        if self._store.fault is None:
            with suppress(StoreUnavailable):
                await self.name(rows)
        for row in rows:
            row.setdefault("payer_name", None)


def headings(text: str) -> tuple[str, ...]:
    """Raises ValueError."""
    names = tuple(dict.fromkeys(name.strip().lower() for name in text.split(",")))
    if not set(names) <= set(HEADINGS):
        raise ValueError(f"by must be {', '.join(HEADINGS)}, or several with commas between")
    return names


def total_columns(by: tuple[str, ...]) -> tuple[str, ...]:
    return tuple(dict.fromkeys((*by, "rail", "calls", "uncharged", "amount", "usd")))


async def totals(store: Store, by: tuple[str, ...], selection: Selection) -> list[Row]:
    """All at once, for a command. A row has an `amount` only if that is in one rail's unit."""
    return await _rows(by, (await _sums(store, (*by, "rail"), selection))[0])


async def total_page(
    store: Store, by: tuple[str, ...], selection: Selection, after: str = ""
) -> tuple[list[Row], str | None]:
    """Some rows, and what to give as `after` for the next. Raises ValueError."""
    if "payer" in by:
        # Pages go by payer, so that each reads only its own part of the totals.
        sums, more = await _sums(store, (*by, "rail"), selection, after, MAX_ROWS)
        return await _rows(by, sums), more
    if not (after or "0").isdecimal() or len(after) > 11:
        raise ValueError("next must be as the last page gave it")
    rows = await totals(store, by, selection)
    end = int(after or 0) + MAX_ROWS
    return rows[end - MAX_ROWS : end], str(end) if end < len(rows) else None


async def unsettled(hooks: Hooks, config: object, store: Store) -> list[Unsettled]:
    rails = await hooks.unsettled_funds.each(config=config, store=store)
    return [each for rail in rails for each in rail or ()]


async def summary(
    store: Store, selection: Selection, unsettled: Iterable[Unsettled]
) -> list[dict[str, str]]:
    """For each rail, in its unit: the period's earnings and receipts, and what is open now."""
    names = ("earned", "earned_usd", "owed", "awaiting_settlement", "received", "costs")
    rails: defaultdict[str, dict[str, int]] = defaultdict(lambda: dict.fromkeys(names, 0))
    sums, _ = await _sums(store, ("rail",), selection)
    for (rail,), (_, _, amount, usd, received, costs) in sums.items():
        rails[rail].update(earned=amount, earned_usd=usd, received=received - costs, costs=costs)
    for rail, amount in await _owed(store, selection.payer):
        if selection.rail in ("", rail):
            rails[rail]["owed"] += amount
    for rail, payer, amount in unsettled:
        if selection.admits(rail, payer):
            rails[rail]["awaiting_settlement"] += amount
    return [
        {"rail": rail, **{name: str(value) for name, value in row.items()}}
        | {"earned_usd": usd_text(row["earned_usd"])}
        for rail, row in sorted(rails.items())
    ]


async def lifetime(store: Store) -> list[dict[str, str]]:
    """All that each rail has earned for each app."""
    sums, _ = await _sums(store, ("rail", "app"), Selection())
    return [
        {"rail": rail, "app": app, "amount": str(row[journal.COLUMNS.index("amount")])}
        for (rail, app), row in sorted(sums.items())
        if app
    ]


async def entries(
    store: Store, selection: Selection, kind: str = "charge", limit: int = 100, after: str = ""
) -> tuple[list[Row], str | None]:
    """Newest first, and the `after` of the next page. `kind` is `all`, or kinds with commas."""
    first = journal.name_at(_milliseconds(selection.since))
    past = journal.name_at(_milliseconds(selection.until + timedelta(days=1)))
    past = min(past, after or past)
    found = list[Row]()
    exact = selection.exact.items()
    size = min(limit + 1, PAGE)
    kinds = kind.split(",")
    for _ in range(MAX_EXAMINED // PAGE):
        page = await _entry_page(store, selection, kinds, first, past, size)
        for name, stored in page:
            entry = journal.decode(stored) if stored else None
            is_wanted = entry and (kind == "all" or entry.kind in kinds)
            if entry and is_wanted and selection.admits(entry.rail, entry.payer):  # noqa: SIM102
                if all(getattr(entry, field) == text for field, text in exact):
                    if len(found) == limit:
                        return found, past
                    found.append(_shown(name, entry))
            past = name
        if len(page) < size:
            return found, None
        size = PAGE
    return found, past


async def earnings(store: Store, selection: Selection) -> AsyncIterator[list[Row]]:
    """Every selected charge and refund, newest first, a page at a time. There is always a page."""
    await (reading := SteadyReading(store)).begin()
    after: str | None = ""
    while (edge := after) is not None:
        rows, after = await entries(store, selection, EARNINGS, PAGE - 1, edge)
        await reading.check(edge)
        yield rows


async def history(
    store: Store, rail: str, payer: str, selection: Selection
) -> AsyncIterator[tuple[int, list[Entry]]]:
    """One payer's entries of the selected days, oldest first, each page with the balance before it.

    There is always a page. A balance includes what is held, since a hold is no entry.
    """
    prefix = f"{journal.folded(payer)}\t"
    since = _milliseconds(selection.since)
    first, balance = prefix, 0
    past = prefix + journal.name_at(_milliseconds(selection.until + timedelta(days=1)))

    def read(names: list[str], tx: Transaction) -> list[Entry]:
        stored = (tx.get(f"{journal.ENTRIES}/{name.removeprefix(prefix)}") for name in names)
        found = map(journal.decode, filter(None, stored))
        return [each for each in found if (each.rail, each.payer) == (rail, payer)]

    await (reading := SteadyReading(store)).begin()
    while first < past:
        edge = first.removeprefix(prefix)
        names = [name for name, _ in await store.page(journal.OF_PAYER, first, past, PAGE)]
        first = f"{names[-1]}\x01" if len(names) == PAGE else past
        page = await store.transact(partial(read, names))
        await reading.check(edge)
        balance += sum(each.change for each in page if each.time < since)
        if (page := [each for each in page if each.time >= since]) or first == past:
            yield balance, page
            balance += sum(each.change for each in page)


def shown_entry(name: str, stored: bytes) -> Row:
    """An entry as the admin API gives it."""
    return _shown(name, journal.decode(stored))


def time_text(milliseconds: int) -> str:
    when = datetime.fromtimestamp(milliseconds / 1000, UTC)
    return when.isoformat(timespec="milliseconds").replace("+00:00", "Z")


def _shown(name: str, entry: Entry) -> Row:
    return {"id": name, **msgspec.structs.asdict(entry)} | {
        "time": time_text(entry.time),
        "amount": str(entry.amount),
        "usd": usd_text(entry.usd),
        "usage": entry.usage or {},
        "costs": str(entry.costs),
    }


async def _entry_page(
    store: Store, selection: Selection, kinds: list[str], first: str, past: str, size: int
) -> list[tuple[str, bytes]]:
    """Through an index where there is one. An entry that has just been summed is empty."""
    if selection.request_id:
        index = journal.OF_REQUEST
        prefix = f"{selection.request_id}\t"
    elif selection.payer:
        index = journal.OF_PAYER if {"all", "charge"} & {*kinds} else journal.NOT_CHARGES
        prefix = f"{journal.folded(selection.payer)}\t"
    else:
        return await store.page(journal.ENTRIES, first, past, size, backwards=True)

    def read(names: list[str], tx: Transaction) -> list[tuple[str, bytes]]:
        return [(name, tx.get(f"{journal.ENTRIES}/{name}") or b"") for name in names]

    page = await store.page(index, prefix + first, prefix + past, size, backwards=True)
    return await store.transact(partial(read, [name.removeprefix(prefix) for name, _ in page]))


async def _owed(store: Store, payer: str) -> list[tuple[str, int]]:
    if not payer:
        shares = (await store.scan(journal.OWED)).items()
        return [(name.rpartition("\t")[0], int(amount)) for name, amount in shares]
    by_rail = (await ledger.balances(store, payer)).items()
    return [(rail, each.available + each.held) for rail, some in by_rail for each in some]


async def _rows(by: tuple[str, ...], sums: _Sums) -> list[Row]:
    rows = list[Row]()
    row = Row()
    heading = None
    parts = 0
    for count, key in enumerate(sorted(sums), 1):
        (calls, uncharged, amount, usd, _, _), rail = sums[key], key[-1]
        if not count % PAGE:
            await asyncio.sleep(0)
        if not (calls or uncharged or amount):
            continue
        if key[:-1] != heading:
            heading = key[:-1]
            parts = 0
            row = dict(zip(by, key, strict=False))
            row |= {"rail": rail, "calls": 0, "uncharged": 0, "amount": str(amount)}
            rows.append(row)
        else:
            row["rail"] = row["amount"] = None
        row["calls"] += calls
        row["uncharged"] += uncharged
        row["usd"] = usd_text(parts := parts + usd)
    return rows


async def _sums(
    store: Store, by: tuple[str, ...], selection: Selection, after: str = "", most: int = 0
) -> tuple[_Sums, str | None]:
    """With `most`, it stops between two payers once it has that many, and returns the next."""
    exact = selection.exact
    sums = _Sums()
    payer = after
    needed = {*by, *exact, *(["payer"] if selection.payer else [])}
    if needed <= {*BY_RUNNER.fields}:
        table = BY_RUNNER if "runner" in needed else BY_DAY
        sources = [_read(store, table, f"{selection.since}", f"{selection.until}\n", PAGE)]
    else:
        sources = await _by_payer(store, needed, selection, after)
    pickers = {
        table: (
            itemgetter(*map(table.fields.index, (*by, by[0]))),
            [(table.fields.index(name), text) for name, text in exact.items()],
        )
        for table in (BY_DAY, BY_RUNNER, BY_MONTH, BY_PAYER)
        if needed <= {*table.fields}
    }
    async for table, parts, stored in sources[0] if len(sources) == 1 else _merged(sources):
        if most and parts[1] != payer:
            if len(sums) >= most:
                return sums, parts[1]
            payer = parts[1]
        heading_of, filters = pickers[table]
        if not filters or all(parts[place] == text for place, text in filters):
            key = heading_of(parts)[:-1]
            row = map(int, stored.split())
            known = sums.get(key)
            sums[key] = list(row if known is None else map(add, known, row))
    return sums, None


_Source = AsyncIterator[tuple[Table, list[str], bytes]]


async def _by_payer(
    store: Store, needed: set[str], selection: Selection, after: str
) -> list[_Source]:
    """One source for each day that has totals, or for each whole month where that will do."""
    since = f"{selection.since}"
    until = f"{selection.until}"
    periods = dict[str, Table]()
    who = journal.folded(selection.payer)
    async for day in _days_of(store, who, selection) if who else _days(store, selection):
        last = f"{_month_end(date.fromisoformat(day))}"
        if needed <= {*BY_MONTH.fields} and since <= f"{day[:7]}-01" and last <= until:
            periods[day[:7]] = BY_MONTH
        else:
            periods[day] = BY_PAYER
    first, past = (f"\t{who}\t", f"\t{who}\n") if who else (f"\t{after}", "\n")
    # Together, a little more than a page of totals takes, since the next page reads the rest again.
    size = min(max(MAX_ROWS * 5 // 4 // (len(periods) or 1), 100), PAGE)
    return [_read(store, table, at + first, at + past, size) for at, table in periods.items()]


async def _days(store: Store, selection: Selection) -> AsyncIterator[str]:
    first = f"{selection.since}"
    past = f"{selection.until}\n"
    async for _, (day, *_), _ in _read(store, BY_DAY, first, past, PAGE):
        yield day


async def _days_of(store: Store, who: str, selection: Selection) -> AsyncIterator[str]:
    """The days of the months in which a payer has totals. It reads none of the other payers'."""
    day = selection.since
    past = f"{selection.until}\n"
    while page := await store.page(BY_DAY.space, f"{day}", past, 1):
        day = date.fromisoformat(page[0][0][:10])
        month = f"{day:%Y-%m}\t{who}"
        end = _month_end(day)
        if await store.page(BY_MONTH.space, f"{month}\t", f"{month}\n", 1):
            for number in range(day.day, min(end, selection.until).day + 1):
                yield f"{day.replace(day=number)}"
        day = end + timedelta(days=1)


async def _read(store: Store, table: Table, first: str, past: str, size: int) -> _Source:
    while first < past and (page := await store.page(table.space, first, past, size)):
        for name, stored in page:
            yield table, name.split("\t", len(table.fields) - 1), stored
        first = f"{page[-1][0]}\x01" if len(page) == size else past


async def _merged(sources: list[_Source]) -> _Source:
    """In the order of their payers."""
    heap, count = [], 0
    for place, source in enumerate(sources):
        if row := await anext(source, None):
            heap.append((row[1][1] + "\t", place, row))
    heapq.heapify(heap)
    while heap:
        _, place, row = heap[0]
        yield row
        if following := await anext(sources[place], None):
            heapq.heapreplace(heap, (following[1][1] + "\t", place, following))
        else:
            heapq.heappop(heap)
        if not (count := count + 1) % PAGE:
            await asyncio.sleep(0)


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
