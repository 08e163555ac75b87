"""Rows for a terminal."""

from collections.abc import Mapping, Sequence

from ce_gateway.runtime.logs import printable


def print_table(title: str, rows: Sequence[Mapping[str, object]], most: int | None = None) -> None:
    from rich.console import Console
    from rich.table import Table
    from rich.text import Text

    console = Console(markup=False, highlight=False, emoji=False)
    console.print(f"\n{title}{'' if rows else ': none'}")
    if not rows:
        return
    drawn = Table(box=None, caption="more with --json" if len(rows) > (most or len(rows)) else None)
    for name in rows[0]:
        drawn.add_column(name.replace("_", " "), no_wrap=True)
    for row in rows[:most]:
        drawn.add_row(*(Text(_cell(value)) for value in row.values()))
    # At its full width, since an amount that is folded or cut reads as another.
    drawn.width = console.measure(drawn, options=console.options.update_width(10_000)).maximum
    console.print(drawn, crop=False)


def _cell(value: object) -> str:
    if isinstance(value, bool):
        return "yes" if value else "no"
    return "-" if value is None else printable(str(value))
