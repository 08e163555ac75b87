"""`ce-gateway chain`: its options. The work is imported only when it is asked for."""

import json
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import click

from ce_gateway.commands import config_flags, read_config, run_async
from ce_gateway.money import exact

if TYPE_CHECKING:
    from ce_gateway_tickets.chain.interface import Call

_json_option = click.option("--json", "as_json", is_flag=True, help="Print JSON, with wei.")


def _wei(context: click.Context, option: click.Parameter, ether: str | None) -> int | None:
    if ether is None:
        return None
    try:
        wei = exact(ether) * 10**18
    except ValueError as error:
        raise click.BadParameter(str(error)) from None
    if wei.denominator != 1 or wei >= 2**128:
        raise click.BadParameter("must have at most 18 decimals, and 20 digits before them")
    return int(wei)


def _sending(command: Callable[..., None]) -> Callable[..., None]:
    for option in (
        click.option(
            "--beside-redeemer",
            is_flag=True,
            help="Use the key of [tickets] although a gateway may be redeeming with it.",
        ),
        click.option("--submit", is_flag=True, help="Send it. Without this, it is only tried."),
        click.option("--role", metavar="SECTION", help="Whose key: signer or tickets."),
        config_flags,
    ):
        command = option(command)
    return command


def _transact(call: "Call", **options: Any) -> None:
    from ce_gateway_tickets.commands.transactions import transact

    run_async(transact(read_config(), call, **options))


@click.group("chain", invoke_without_command=True)
@config_flags
@_json_option
@click.pass_context
def chain(context: click.Context, as_json: bool) -> None:
    """Show funds and winners, or move funds. Nothing is sent without --submit."""
    if context.invoked_subcommand is None:
        context.invoke(status, as_json=as_json)


@chain.command()
@config_flags
@_json_option
def status(as_json: bool) -> None:
    """Show each key's funds, and the winning tickets."""
    from ce_gateway_tickets.commands.status import gather, show

    statement = run_async(gather(read_config()))
    if as_json:
        click.echo(json.dumps(statement, indent=2))
    else:
        show(statement)


@chain.command()
@click.option("--deposit", metavar="ETH", default="0", callback=_wei, help="Add to the deposit.")
@click.option("--reserve", metavar="ETH", default="0", callback=_wei, help="Add to the reserve.")
@_sending
def fund(deposit: int, reserve: int, **options: Any) -> None:
    """Put ETH behind a payer's tickets. This cancels an unlock."""
    from ce_gateway_tickets.chain.interface import Fund

    if not deposit + reserve:
        raise click.UsageError("give --deposit ETH, --reserve ETH or both")
    _transact(Fund(deposit, reserve), **options)


@chain.command()
@_sending
def unlock(**options: Any) -> None:
    """Start the wait before a withdrawal. Recipients soon refuse this payer's tickets."""
    from ce_gateway_tickets.chain.interface import Unlock

    _transact(Unlock(), **options)


@chain.command("cancel-unlock")
@_sending
def cancel_unlock(**options: Any) -> None:
    """Keep the deposit and reserve in place after all."""
    from ce_gateway_tickets.chain.interface import CancelUnlock

    _transact(CancelUnlock(), **options)


@chain.command()
@_sending
def withdraw(**options: Any) -> None:
    """Take back an unlocked deposit and reserve."""
    from ce_gateway_tickets.chain.interface import Withdraw

    _transact(Withdraw(), **options)


@chain.command("withdraw-fees")
@click.option("--amount", metavar="ETH", callback=_wei, help="[default: all]")
@_sending
def withdraw_fees(amount: int | None, **options: Any) -> None:
    """Move redemptions' earnings to the recipient's wallet."""
    from ce_gateway_tickets.chain.interface import WithdrawFees

    if amount == 0:
        raise click.UsageError("--amount must be more than zero")
    _transact(WithdrawFees(amount or 0), **options)
