"""Rows for a terminal."""

from collections.abc import Iterable, Mapping, Sequence

import click

from ce_gateway.runtime.logs import printable

Rows = Sequence[Mapping[str, object]]


def print_table(title: str, rows: Rows, most: int | None = None) -> None:
    table = Table(title)
    table.add(rows[:most])
    table.print()
    if most is not None and len(rows) > most:
        click.echo(" more with --json")


class Table:
    """A table at its full width, since an amount that is folded or cut reads as another.

    No line can be printed until every width is known, so the rows wait as plain text.
    """

    def __init__(self, title: str) -> None:
        self._title = title
        self._widths: dict[str, int] = {}
        #: For each batch of rows, each column's cells, one to a line.
        self._batches: list[list[str]] = []

    def add(self, rows: Rows) -> None:
        """The first row of all names the columns."""
        if not rows:
            return
        self._widths = self._widths or {name: len(name) for name in rows[0]}
        self._batches.append(batch := [])
        for name, widest in self._widths.items():
            cells = _cells([row.get(name) for row in rows])
            self._widths[name] = max(widest, *_widths(cells))
            batch.append("\n".join(cells))

    def print(self) -> None:
        click.echo(f"\n{self._title}{'' if self._batches else ': none'}")
        if self._batches:
            click.secho(self._lines(name.replace("_", " ") for name in self._widths), bold=True)
        for batch in self._batches:
            click.echo(self._lines(batch))

    def _lines(self, columns: Iterable[str]) -> str:
        padded = map(_padded, columns, self._widths.values())
        return "\n".join(" " + "  ".join(cells).rstrip() for cells in zip(*padded, strict=True))


def _cells(values: list[object]) -> list[str]:
    cells = [
        "-" if each is None else "yes" if each is True else "no" if each is False else str(each)
        for each in values
    ]
    return cells if "".join(cells).isprintable() else [*map(printable, cells)]


def _widths(cells: list[str]) -> Iterable[int]:
    if "".join(cells).isascii():
        return map(len, cells)
    from rich.cells import cell_len

    return map(cell_len, cells)


def _padded(column: str, widest: int) -> list[str]:
    cells = column.split("\n")
    return [
        text + " " * (widest - width) for text, width in zip(cells, _widths(cells), strict=True)
    ]
