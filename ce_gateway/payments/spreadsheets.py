"""Reports as CSV that a spreadsheet opens without running anything in it."""

import csv
import io
from collections.abc import AsyncIterator, Iterable, Mapping, Sequence

from ce_gateway.payments import reports
from ce_gateway.payments.reports import Selection
from ce_gateway.store import Store

_NUMBERS = frozenset({"calls", "uncharged", "usd", "amount", "costs"})


async def spreadsheet(
    store: Store, by: tuple[str, ...], selection: Selection
) -> AsyncIterator[str]:
    """Totals, or with no headings the entries, in pieces: there may be millions."""
    columns = reports.total_columns(by) if by else reports.ENTRY_COLUMNS
    after: str | None = ""
    while after is not None:
        is_first = not after
        if by:
            rows, after = await reports.total_page(store, by, selection, after)
        else:
            rows, after = await reports.entries(
                store, selection, limit=reports.PAGE - 1, after=after
            )
        yield csv_lines(columns, rows, is_first)


def csv_lines(columns: Sequence[str], rows: Iterable[Mapping[str, object]], head: bool) -> str:
    writer = csv.writer(text := io.StringIO())
    writer.writerows([columns] if head else [])
    writer.writerows([_cell(name, row[name]) for name in columns] for row in rows)
    return text.getvalue()


def _cell(column: str, value: object) -> str:
    if isinstance(value, Mapping):
        value = " ".join(f"{name}={count}" for name, count in value.items())
    text = "" if value is None else str(value)
    is_formula = text.lstrip()[:1] in tuple("=+-@") or text[:1] in tuple("\t\r\n")
    return f"'{text}" if is_formula and column not in _NUMBERS else text
