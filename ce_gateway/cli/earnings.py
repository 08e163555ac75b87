"""`ce-gateway earnings`: reads the store, whether or not a gateway is running."""

import json
from dataclasses import replace
from typing import Any

import click

from ce_gateway.commands import looking_on
from ce_gateway.commands.tables import print_table
from ce_gateway.config import Config
from ce_gateway.errors import ConfigError, Refusal
from ce_gateway.payments.accounts import reports
from ce_gateway.payments.accounts.reports import Payers, Selection
from ce_gateway.payments.accounts.spreadsheets import spreadsheet
from ce_gateway.store import Store
from ce_gateway.store.files import FILE

ENTRIES_IN_TABLE = 50
_ENTRY_COLUMNS = ("time", "app", "rail", "payer", "outcome", "usd", "amount")


async def report(config: Config, by: tuple[str, ...], selection: Selection, form: str) -> None:
    """With no headings, the entries."""
    async with looking_on(config) as gateway:
        store, folder = gateway.store, config.core.data_dir
        if not store.shared and not (folder / FILE).exists():
            raise ConfigError(f"{folder} has no accounts; give the gateway's --config")
        payers = gateway.payers
        try:
            selection = replace(selection, payer=await payers.find(selection.payer))
        except Refusal as refusal:
            raise ConfigError(f"--payer: {refusal.message}") from None
        if form == "csv":
            async for text in spreadsheet(store, by, selection, payers):
                click.echo(text, nl=False)
            return None
        unsettled = await reports.unsettled(gateway.hooks, config, store)
        rails = await reports.summary(store, selection, unsettled)
        if not by and form != "table":
            return await _print_all_entries(store, selection, rails, payers)
        if by:
            title = f"Earnings by {' and '.join(by)}"
            rows = await reports.totals(store, by, selection)
        else:
            found, more = await reports.entries(store, selection, limit=ENTRIES_IN_TABLE)
            title = f"The newest {ENTRIES_IN_TABLE} charges; --csv has all" if more else "Charges"
            rows = [{name: each[name] for name in _ENTRY_COLUMNS} for each in found]
        await payers.name(rows)
    if form == "json":
        click.echo(json.dumps({"rows": rows, "rails": rails}, indent=2))
    else:
        print_table(title, rows)
        print_table("Where it stands, in each rail's smallest unit", rails)


async def _print_all_entries(
    store: Store, selection: Selection, rails: Any, payers: Payers
) -> None:
    """Written as they are read, since there may be millions."""
    separator = "\n"
    click.echo('{"charges": [', nl=False)
    async for found in reports.earnings(store, selection):
        await payers.name(found)
        if found:
            click.echo(separator + ",\n".join(map(json.dumps, found)), nl=False)
            separator = ",\n"
    click.echo(f'\n], "rails": {json.dumps(rails)}}}')
