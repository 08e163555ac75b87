"""The paying proxy, for clients that know nothing of payment. Each rail brings its wallet."""

from collections.abc import Sequence

import click

from ce_gateway import hookimpl
from ce_gateway_payer import hookspecs


@hookimpl
def declare_hooks() -> object:
    return hookspecs


@hookimpl
def declare_commands() -> Sequence[click.Command]:
    from ce_gateway_payer.command import pay

    return [pay]
