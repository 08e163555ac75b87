"""Amounts that a person types into a command."""

import click

from ce_gateway.settings.fields import unambiguous


def typed_amount(text: str) -> str:
    """A click type. It refuses 1.000, which is a thousand in much of the world."""
    try:
        unambiguous(text)
    except ValueError as error:
        raise click.BadParameter(f"{error}, or with a fourth decimal") from None
    return text
