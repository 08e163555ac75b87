"""`ce-gateway customer`. It changes the store itself, or asks the gateway that holds it."""

import json
import secrets
from collections.abc import Awaitable, Callable
from functools import partial
from typing import Any, TypeVar
from urllib.parse import quote

import click
import msgspec

from ce_gateway import ConfigError, Refusal
from ce_gateway.commands import (
    DataDirInUse,
    Table,
    ask_admin,
    config_flags,
    looking_on,
    print_table,
    read_config,
    run_async,
    typed_amount,
)
from ce_gateway_customers import migration
from ce_gateway_customers.keyring import Json
from ce_gateway_customers.operating.management import CustomerRegistry
from ce_gateway_customers.records import Movement
from ce_gateway_customers.settings import CustomerSettings

T = TypeVar("T")
Work = Callable[[CustomerRegistry], Awaitable[T]]
_COLUMNS = (
    *("id", "name", "balance_usd", "held_usd", "spent_usd"),
    *("discount_percent", "credit_limit_usd", "priority", "revoked", "stopped", "blocked"),
)

_json_option = click.option("--json", "as_json", is_flag=True, help="Print JSON.")
_who = click.argument("who", metavar="CUSTOMER")


@click.group()
@config_flags
def customer() -> None:
    """Customers and their API keys. CUSTOMER is an id or a name."""


@customer.command()
@click.argument("name")
@click.option(
    "--credit", "usd", default="0", metavar="USD", type=typed_amount, help="The opening balance."
)
@_json_option
@config_flags
def add(name: str, usd: str, as_json: bool) -> None:
    """Add a customer, and print its key. The key is shown only now."""
    body = {"name": name, "credit_usd": usd}
    _print_key(_change(lambda management: management.add(body), "POST", "", body), as_json)


@customer.command("list")
@click.argument("search", default="")
@_json_option
@config_flags
def list_customers(search: str, as_json: bool) -> None:
    """Customers, with their balances and terms. SEARCH is any part of a name or an id."""
    run_async(_on_store(partial(_list_as_json if as_json else _list, search), to_write=False))


async def _list(search: str, management: CustomerRegistry) -> None:
    table = Table("Customers")
    async for some in management.everyone(search):
        table.add([_row(each) for each in some])
    table.print()


async def _list_as_json(search: str, management: CustomerRegistry) -> None:
    """A customer to a line, printed as it is read."""
    click.echo('{"customers": [', nl=False)
    lead = b"\n"
    async for some in management.everyone(search):
        click.echo(lead + b",\n".join(map(msgspec.json.encode, some)), nl=False)
        lead = b",\n"
    click.echo("\n]}")


def _add_movement(movement: Movement, summary: str, example: str) -> None:
    done = f"{movement}ed"

    @customer.command(movement, help=summary)
    @_who
    @click.argument("usd", type=typed_amount)
    @click.option("--reference", metavar="TEXT", help=f"Such as {example}. Each is {done} once.")
    @_json_option
    @config_flags
    def move(who: str, usd: str, reference: str | None, as_json: bool) -> None:
        if reference is None:
            reference = secrets.token_hex(6)
            click.echo(f"To repeat this safely, add --reference {reference}", err=True)
        body = {"usd": usd, "reference": reference}
        path = _path(who, f"/{movement}")
        found = _change(lambda management: management.move(movement, who, body), "POST", path, body)
        _print(done.title() if found[done] else f"{done.title()} before; no change", found, as_json)


_add_movement("credit", "Add USD to a customer's balance.", "an invoice")
_add_movement("debit", "Take USD back from a customer's balance. It may leave a debt.", "a refund")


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
        name: value if isinstance(value, int) else _split(value)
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
    """Stop all of a customer's keys for good. The balance stays."""
    _print(
        "Revoked", _change(lambda management: management.revoke(who), "DELETE", _path(who)), as_json
    )


@customer.command()
@_who
@_json_option
@config_flags
def rekey(who: str, as_json: bool) -> None:
    """Replace a lost or revoked first key, and print the new one."""
    _print_key(
        _change(lambda management: management.rekey(who), "POST", _path(who, "/rekey")), as_json
    )


@customer.command("set")
@_who
@click.option("--name", metavar="NAME", help="Its new name.")
@click.option("--discount", "discount_percent", metavar="PERCENT", help="Off every price.")
@click.option(
    "--credit-limit",
    "credit_limit_usd",
    metavar="USD",
    type=typed_amount,
    help="The most it may owe.",
)
@click.option("--priority", type=int, metavar="NUMBER", help="In a queue, the highest goes first.")
@_json_option
@config_flags
def set_terms(who: str, as_json: bool, **given: int | str | None) -> None:
    """Rename a customer, or set some of its terms."""
    if not (body := {name: value for name, value in given.items() if value is not None}):
        raise click.UsageError("give a term, such as --discount 10")
    found = _change(lambda management: management.set_terms(who, body), "PATCH", _path(who), body)
    _print("Set", found, as_json)


@customer.command()
@_who
@_json_option
@config_flags
def resume(who: str, as_json: bool) -> None:
    """Lift the stop that a disputed payment put on a customer."""
    found = _change(lambda management: management.resume(who), "POST", _path(who, "/resume"))
    _print("Resumed", found, as_json)


@customer.group()
@config_flags
def key() -> None:
    """A customer's several keys. KEY is an id or a name."""


@key.command("list")
@_who
@_json_option
@config_flags
def list_keys(who: str, as_json: bool) -> None:
    """List them, with what is left of their budgets."""
    found = run_async(_on_store(lambda management: management.keys(who).list(), to_write=False))
    rows = [each | {"models": ",".join(each["models"]) or None} for each in found["keys"]]
    _print_json(found) if as_json else print_table("Keys", rows)


@key.command("add")
@_who
@click.option("--name", metavar="NAME", help="What the key is for.")
@click.option(
    "--budget",
    "budget_usd",
    metavar="USD",
    type=typed_amount,
    help="The most that it may ever spend.",
)
@click.option("--expires", metavar="DATE", help="Its last day, or a time, in UTC.")
@click.option("--models", metavar="A,B", default="", help="Only these models.")
@_json_option
@config_flags
def add_key(who: str, models: str, as_json: bool, **given: str | None) -> None:
    """Add a key, and print it. It is shown only now."""
    body = {**given, "models": _split(models)}
    path = _path(who, "/keys")
    _print_key(_change(lambda manager: manager.keys(who).add(body), "POST", path, body), as_json)


@key.command("rotate")
@_who
@click.argument("which", metavar="KEY")
@_json_option
@config_flags
def rotate_key(who: str, which: str, as_json: bool) -> None:
    """Replace a key, and print the new one. It keeps its id and its budget."""
    path = _path(who, "/keys" + _path(which, "/rotate"))
    _print_key(
        _change(lambda management: management.keys(who).rotate(which), "POST", path), as_json
    )


@key.command("delete")
@_who
@click.argument("which", metavar="KEY")
@_json_option
@config_flags
def delete_key(who: str, which: str, as_json: bool) -> None:
    """Stop a key for good."""
    path = _path(who, "/keys" + _path(which))
    found = _change(lambda management: management.keys(who).delete(which), "DELETE", path)
    _print_json(found) if as_json else click.echo(f"Deleted {found['id']}.")


def _split(names: str) -> list[str]:
    return [*filter(None, map(str.strip, names.split(",")))]


def _change(work: Work[Json], method: str, path: str, body: object = None) -> Json:
    try:
        return run_async(_on_store(work, to_write=True))
    except DataDirInUse:
        answer: Json = run_async(ask_admin(read_config(), method, f"/api/customers{path}", body))
        return answer


async def _on_store(work: Work[T], to_write: bool) -> T:
    config = read_config()
    # Without the gateway's own settings, a key would be stored where no gateway looks.
    if (settings := config.section(CustomerSettings)) is None:
        raise ConfigError("there is no [customers] section; give the gateway's --config or flags")
    async with looking_on(config, to_write) as gateway:
        try:
            await migration.run(gateway.store)
            return await work(CustomerRegistry(gateway, settings))
        except Refusal as refusal:
            raise ConfigError(refusal.message) from None


def _path(who: str, action: str = "") -> str:
    return f"/{quote(who, safe='', errors='replace')}{action}"


def _print_key(found: Json, as_json: bool) -> None:
    """Only the key goes to standard output, so that a script can take it."""
    if as_json:
        return _print_json(found)
    has = f" has {found['balance_usd']} USD. Its key" if "balance_usd" in found else ""
    click.echo(f"{found['id']}{has} is shown only now:", err=True)
    click.echo(found["key"])


def _print(title: str, found: Json, as_json: bool) -> None:
    if as_json:
        _print_json(found)
    else:
        print_table(title, [_row(found)])


def _print_json(found: Json) -> None:
    click.echo(json.dumps(found, indent=2))


def _row(found: Json) -> dict[str, Any]:
    limits = [
        f"{name.replace('_', ' ')}: {value if isinstance(value, int) else ','.join(value)}"
        for name, value in found["limits"].items()
        if value
    ]
    row = {name: found[name] for name in _COLUMNS}
    row["limits"] = "; ".join(limits) or None
    return row
