"""Reports as CSV that a spreadsheet opens without running anything in it."""

import csv
import io
from collections.abc import Iterable, Mapping, Sequence

_NUMBERS = frozenset({"calls", "uncharged", "usd", "amount", "costs"})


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
