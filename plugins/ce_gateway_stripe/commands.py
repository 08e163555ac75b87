"""`ce-gateway card`. It asks the running gateway, which holds the connection to Stripe."""

import json
import secrets
from typing import Any
from urllib.parse import quote

import click

from ce_gateway.commands import (
    ask_admin,
    config_flags,
    print_table,
    read_config,
    run_async,
    typed_amount,
)

_COLUMNS = ("id", "created", "customer", "usd", "taken_back_usd", "credited", "review")
_json_option = click.option("--json", "as_json", is_flag=True, help="Print JSON.")
_payment = click.argument("payment")


@click.group()
@config_flags
def card() -> None:
    """Card payments. PAYMENT is an id from the list, or Stripe's cs_... or pi_..."""


@card.command("list")
@click.option("--review", is_flag=True, help="Only those that need a person.")
@click.option("--next", "cursor", default="", metavar="PAYMENT", help="Those before this one.")
@_json_option
@config_flags
def list_payments(review: bool, cursor: str, as_json: bool) -> None:
    """The newest 100 payments."""
    _ask("GET", f"?review={str(review).lower()}&next={quote(cursor)}", as_json)


@card.command()
@_payment
@click.argument("usd", required=False, type=typed_amount)
@click.option("--reference", metavar="TEXT", help="A repeat with the same one refunds nothing.")
@_json_option
@config_flags
def refund(payment: str, usd: str | None, reference: str | None, as_json: bool) -> None:
    """Pay USD back to the card, or all that is left. The balance loses it too."""
    if reference is None:
        reference = secrets.token_hex(6)
        click.echo(f"To repeat this safely, add --reference {reference}", err=True)
    body = {"usd": usd, "reference": reference}
    _ask("POST", f"/{quote(payment, '')}/refund", as_json, body)


@card.command()
@_payment
@_json_option
@config_flags
def check(payment: str, as_json: bool) -> None:
    """Read a payment from Stripe now, and bring the balance into line."""
    _ask("POST", f"/{quote(payment, '')}/check", as_json)


@card.command()
@_payment
@_json_option
@config_flags
def reviewed(payment: str, as_json: bool) -> None:
    """Take a payment off the list of those that need a person."""
    _ask("POST", f"/{quote(payment, '')}/reviewed", as_json)


def _ask(method: str, path: str, as_json: bool, body: object = None) -> None:
    answer: Any = run_async(ask_admin(read_config(), method, f"/api/stripe/payments{path}", body))
    if as_json:
        click.echo(json.dumps(answer, indent=2))
    else:
        payments = answer.get("payments", [answer])
        print_table("Card payments", [{name: each[name] for name in _COLUMNS} for each in payments])
