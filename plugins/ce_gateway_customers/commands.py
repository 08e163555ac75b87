"""`ce-gateway customer`. It changes the store itself, or asks the gateway that holds it."""

import json
import secrets
from collections.abc import Awaitable, Callable
from typing import Any
from urllib.parse import quote

import click

from ce_gateway import ConfigError, Refusal
from ce_gateway.commands import (
    DataDirInUse,
    ask_admin,
    config_flags,
    looking_on,
    print_table,
    read_config,
    run_async,
)
from ce_gateway_customers.management import Json, Management
from ce_gateway_customers.records import Movement
from ce_gateway_customers.settings import CustomerSettings

Work = Callable[[Management], Awaitable[Json]]

_json_option = click.option("--json", "as_json", is_flag=True, help="Print JSON.")
_who = click.argument("who", metavar="CUSTOMER")


@click.group()
@config_flags
def customer() -> None:
    """Customers and their API keys. CUSTOMER is an id or a name."""


@customer.command()
@click.argument("name")
@click.option("--credit", "usd", default="0", metavar="USD", help="The opening balance.")
@_json_option
@config_flags
def add(name: str, usd: str, as_json: bool) -> None:
    """Add a customer, and print its key. The key is shown only now."""
    body = {"name": name, "credit_usd": usd}
    _print_key(_change(lambda management: management.add(body), "POST", "", body), as_json)


@customer.command("list")
@_json_option
@config_flags
def list_customers(as_json: bool) -> None:
    """Every customer, with its balance and limits."""

    async def everyone(management: Management) -> Json:
        page = await management.page()
        found = page["customers"]
        while page["next"]:
            page = await management.page(page["next"])
            found += page["customers"]
        return {"customers": found}

    listed = run_async(_on_store(everyone, to_write=False))
    if as_json:
        _print_json(listed)
    else:
        print_table("Customers", [_row(each) for each in listed["customers"]])


@customer.command()
@_who
@click.argument("usd")
@click.option("--reference", metavar="TEXT", help="Such as an invoice. Each is credited once.")
@_json_option
@config_flags
def credit(who: str, usd: str, reference: str | None, as_json: bool) -> None:
    """Add USD to a customer's balance."""
    _move("credit", who, usd, reference, as_json)


@customer.command()
@_who
@click.argument("usd")
@click.option("--reference", metavar="TEXT", help="Such as a refund. Each is debited once.")
@_json_option
@config_flags
def debit(who: str, usd: str, reference: str | None, as_json: bool) -> None:
    """Take USD back from a customer's balance. It may leave a debt."""
    _move("debit", who, usd, reference, as_json)


@customer.command()
@_who
@click.option("--requests-per-minute", type=int, metavar="COUNT", help="0 is no limit.")
@click.option("--calls-at-once", type=int, metavar="COUNT", help="0 is no limit.")
@click.option("--apps", metavar="A,B", help='Only these apps; "" is any.')
@click.option("--models", metavar="A,B", help='Only these models; "" is any.')
@_json_option
@config_flags
def limit(who: str, as_json: bool, **given: int | str | None) -> None:
    """Set some of a customer's limits."""
    body = {
        name: value if isinstance(value, int) else [*filter(None, map(str.strip, value.split(",")))]
        for name, value in given.items()
        if value is not None
    }
    if not body:
        raise click.UsageError("give a limit, such as --requests-per-minute 60")
    found = _change(
        lambda management: management.limit(who, body), "POST", _path(who, "/limit"), body
    )
    _print("Limited", found, as_json)


@customer.command()
@_who
@_json_option
@config_flags
def revoke(who: str, as_json: bool) -> None:
    """Stop a customer's key. The balance stays."""
    _print(
        "Revoked", _change(lambda management: management.revoke(who), "DELETE", _path(who)), as_json
    )


@customer.command()
@_who
@_json_option
@config_flags
def rekey(who: str, as_json: bool) -> None:
    """Replace a key that was lost or revoked, and print the new one."""
    _print_key(
        _change(lambda management: management.rekey(who), "POST", _path(who, "/rekey")), as_json
    )


def _move(movement: Movement, who: str, usd: str, reference: str | None, as_json: bool) -> None:
    if reference is None:
        reference = secrets.token_hex(6)
        click.echo(f"To repeat this safely, add --reference {reference}", err=True)
    body, done = {"usd": usd, "reference": reference}, f"{movement}ed"
    path = _path(who, f"/{movement}")
    found = _change(lambda management: management.move(movement, who, body), "POST", path, body)
    _print(done.title() if found[done] else f"{done.title()} before; no change", found, as_json)


def _change(work: Work, method: str, path: str, body: object = None) -> Json:
    try:
        return run_async(_on_store(work, to_write=True))
    except DataDirInUse:
        answer: Json = run_async(ask_admin(read_config(), method, f"/api/customers{path}", body))
        return answer


async def _on_store(work: Work, to_write: bool) -> Json:
    config = read_config()
    # Or a key would be stored where no gateway looks.
    if (settings := config.section(CustomerSettings)) is None:
        raise ConfigError("there is no [customers] section; give the gateway's --config or flags")
    async with looking_on(config, to_write) as gateway:
        try:
            return await work(Management(gateway.store, settings))
        except Refusal as refusal:
            raise ConfigError(refusal.message) from None


def _path(who: str, action: str = "") -> str:
    return f"/{quote(who, safe='', errors='replace')}{action}"


def _print_key(found: Json, as_json: bool) -> None:
    """Only the key goes to standard output, so that a script can take it."""
    if as_json:
        return _print_json(found)
    words = f"{found['id']} has {found['balance_usd']} USD. Its key is shown only now:"
    click.echo(words, err=True)
    click.echo(found["key"])


def _print(title: str, found: Json, as_json: bool) -> None:
    if as_json:
        _print_json(found)
    else:
        print_table(title, [_row(found)])


def _print_json(found: Json) -> None:
    click.echo(json.dumps(found, indent=2))


def _row(found: Json) -> dict[str, Any]:
    limits = (
        f"{name.replace('_', ' ')}: {value if isinstance(value, int) else ','.join(value)}"
        for name, value in found["limits"].items()
        if value
    )
    names = ("id", "name", "balance_usd", "held_usd", "spent_usd", "revoked")
    return {name: found[name] for name in names} | {"limits": "; ".join(limits) or None}
