"""The paying proxy, for clients that know nothing of payment."""

from collections.abc import Sequence

import click

from ce_gateway import hookimpl
from ce_gateway.demo import Scene


@hookimpl
def declare_commands() -> Sequence[click.Command]:
    from ce_gateway_payer.command import pay

    return [pay]


@hookimpl
def declare_demo() -> Sequence[Scene]:
    from ce_gateway_payer.scenes import paid_in_credits, paid_in_tickets

    return [paid_in_tickets, paid_in_credits]
