"""Rows for a terminal."""

from collections.abc import Mapping, Sequence

import click

from ce_gateway.runtime.logs import printable


def print_table(title: str, rows: Sequence[Mapping[str, object]], most: int | None = None) -> None:
    """At its full width, since an amount that is folded or cut reads as another."""
    click.echo(f"\n{title}{'' if rows else ': none'}")
    if not rows:
        return
    columns = [
        _padded([name.replace("_", " "), *(_cell(row.get(name)) for row in rows[:most])])
        for name in rows[0]
    ]
    head, *lines = (" " + "  ".join(cells).rstrip() for cells in zip(*columns, strict=True))
    click.secho(head, bold=True)
    click.echo("\n".join(lines))
    if len(rows) > len(lines):
        click.echo(" more with --json")


def _padded(cells: list[str]) -> list[str]:
    from rich.cells import cell_len

    widths = [len(text) if text.isascii() else cell_len(text) for text in cells]
    widest = max(widths)
    return [text + " " * (widest - width) for text, width in zip(cells, widths, strict=True)]


def _cell(value: object) -> str:
    if isinstance(value, bool):
        return "yes" if value else "no"
    return "-" if value is None else printable(str(value))
