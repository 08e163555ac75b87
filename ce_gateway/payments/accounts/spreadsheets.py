"""Reports as CSV that a spreadsheet opens without running anything in it."""

import csv
import io
from collections.abc import AsyncIterator, Iterable, Mapping, Sequence

from ce_gateway.money import PARTS_PER_USD, usd_text
from ce_gateway.payments.accounts import reports
from ce_gateway.payments.accounts.reports import Payers, Selection
from ce_gateway.store import Store

_NUMBERS = frozenset({"calls", "uncharged", "usd", "amount", "costs", "balance_usd"})
#: The fields of an entry that its payer's statement has. The seller's runners are not among them.
_STATED = ("kind", "request_id", "app", "model", "key", "usage", "outcome", "reference")
_STATEMENT = ("time", *_STATED, "usd", "balance_usd")


async def spreadsheet(
    store: Store, by: tuple[str, ...], selection: Selection, payers: Payers
) -> AsyncIterator[str]:
    """Totals, or with no headings the entries, in pieces: there may be millions."""
    columns = reports.total_columns(by) if by else reports.ENTRY_COLUMNS
    if "payer" in columns:
        columns = (*columns, "payer_name")
    is_first = True
    async for rows in _totals(store, by, selection) if by else reports.earnings(store, selection):
        for row in rows:
            if row.get("kind") == "refund":  # Negative, so that a column adds up to the earnings.
                row.update(amount=f"-{row['amount']}", usd=f"-{row['usd']}")
        await payers.name(rows)
        yield csv_lines(columns, rows, is_first)
        is_first = False


async def _totals(
    store: Store, by: tuple[str, ...], selection: Selection
) -> AsyncIterator[list[reports.Row]]:
    after: str | None = ""
    while after is not None:
        rows, after = await reports.total_page(store, by, selection, after)
        yield rows


async def statement(
    store: Store, rail: str, payer: str, per_usd: int, selection: Selection
) -> AsyncIterator[str]:
    """A payer's entries between an opening and a closing balance. Money out is negative."""

    def usd(units: int) -> str:
        return usd_text(units * PARTS_PER_USD // per_usd)

    def balance_row(kind: str, units: int) -> dict[str, object]:
        return dict.fromkeys(_STATEMENT) | {"kind": kind, "balance_usd": usd(units)}

    is_first, balance = True, 0
    async for balance, entries in reports.history(store, rail, payer, selection):
        rows = [balance_row("opening_balance", balance)] if is_first else []
        for entry in entries:
            balance += entry.change
            row = {name: getattr(entry, name) for name in _STATED}
            money = {"usd": usd(entry.change), "balance_usd": usd(balance)}
            rows.append(row | money | {"time": reports.time_text(entry.time)})
        yield csv_lines(_STATEMENT, rows, is_first)
        is_first = False
    yield csv_lines(_STATEMENT, [balance_row("closing_balance", balance)], False)


def csv_lines(columns: Sequence[str], rows: Iterable[Mapping[str, object]], head: bool) -> str:
    writer = csv.writer(text := io.StringIO())
    writer.writerows([columns] if head else [])
    writer.writerows([_cell(name, row.get(name)) for name in columns] for row in rows)
    return text.getvalue()


def _cell(column: str, value: object) -> str:
    if isinstance(value, Mapping):
        value = " ".join(f"{name}={count}" for name, count in value.items())
    text = "" if value is None else str(value)
    is_formula = text.lstrip()[:1] in tuple("=+-@") or text[:1] in tuple("\t\r\n")
    return f"'{text}" if is_formula and column not in _NUMBERS else text
