"""Commands that see and change a running gateway, through its admin API."""

import json
from collections.abc import Mapping
from contextlib import suppress
from typing import Any
from urllib.parse import quote, urlencode

import aiohttp
import click

from ce_gateway.commands import (
    admin_session,
    ask_admin,
    config_flags,
    print_table,
    read_config,
    run_async,
)
from ce_gateway.errors import ConfigError
from ce_gateway.runtime.logs import printable

_FLOW_COLUMNS = (
    *("id", "time", "client", "method", "path", "status", "reason", "duration_ms"),
    *("wait_ms", "tries", "payer", "charge_usd"),
)
_of_runner = click.option("--runner", metavar="ID", help="Only this runner's.")
_of_payer = click.option("--payer", metavar="WHO", help="Only this payer's: a name, id or address.")
_as_json = click.option("--json", "as_json", is_flag=True, help="Print JSON.")


def _ask(method: str, path: str, body: object = None, **query: str | None) -> Any:
    return run_async(ask_admin(read_config(), method, _target(path, query), body))


def _target(path: str, query: Mapping[str, str | None]) -> str:
    return f"/api/{path}?{urlencode({name: text for name, text in query.items() if text})}"


def _print_all(name: str, as_json: bool, **query: str | None) -> None:
    rows = list[Any]()
    after = "0"
    while after is not None:
        page = _ask("GET", name, limit="1000", next=after, **query)
        rows = rows + page[name]
        after = page["next"]
    if as_json:
        return click.echo(json.dumps(rows, indent=2))
    for row in rows:
        if "prices" in row:  # Its own price may be overruled by a rule or a plugin.
            row["prices"] = "; ".join(row["prices"])
            del row["price_usd"], row["unit"]
    return print_table(name.title(), rows)


@click.command()
@config_flags
def reload() -> None:
    """Apply edited settings and plugins to the running gateway."""
    outcome = _ask("POST", "reload")
    click.echo(f"Reloaded. Changed: {', '.join(outcome['changed']) or 'no setting'}.")
    if outcome["needs_restart"]:
        click.echo(f"These need a restart: {', '.join(outcome['needs_restart'])}.")


@click.command()
@config_flags
@click.argument("request_id", required=False)
@click.option("--follow", is_flag=True, help="Print each flow as it ends.")
@click.option("--cut", is_flag=True, help="End the open flow that REQUEST_ID names.")
@click.option("--state", metavar="open|ended", help="Only those in this state.")
@click.option("--status", metavar="404|5xx|failed", help="Only those with such an answer.")
@_of_runner
@_of_payer
@click.option("--client", metavar="IP", help="Only this client's.")
@click.option("--limit", metavar="COUNT", help="The most to list.  [default: 100]")
@_as_json
def flows(request_id: str | None, follow: bool, cut: bool, as_json: bool, **query: str) -> None:
    """List open and recent requests, or show the one with this id."""
    if request_id is not None:
        flow = _ask("DELETE" if cut else "GET", f"flows/{quote(request_id.strip(), '')}")
        click.echo(json.dumps(flow, indent=2))
    elif cut:
        raise click.UsageError("--cut needs a REQUEST_ID")
    elif follow:
        with suppress(KeyboardInterrupt):
            run_async(_follow(query, as_json))
    elif as_json:
        click.echo(json.dumps(_ask("GET", "flows", **query)["flows"], indent=2))
    else:
        found = _ask("GET", "flows", **query)["flows"]
        print_table("Flows", list(map(_flow_row, found)))


def _flow_row(flow: Mapping[str, object]) -> dict[str, object]:
    payer = flow.get("payer_name") or flow["payer"]
    return {name: flow[name] for name in _FLOW_COLUMNS} | {"payer": payer}


async def _follow(query: Mapping[str, str], as_json: bool) -> None:
    target = _target("flows/stream", query)
    endless = aiohttp.ClientTimeout(sock_read=60)
    async with admin_session(read_config()) as http, http.get(target, timeout=endless) as stream:
        if not stream.ok:
            raise ConfigError((await stream.json())["error"])
        async for line in stream.content:
            if not line.startswith(b"data: "):
                continue
            if isinstance(flow := json.loads(line[6:]), int):
                click.echo(f"({flow} more were missed)", err=True)
            elif as_json:
                click.echo(json.dumps(flow))
            else:
                click.echo(
                    printable("  ".join(str(each or "-") for each in _flow_row(flow).values()))
                )


@click.group()
@config_flags
def session() -> None:
    """List or stop open sessions."""


@session.command("list")
@config_flags
@_of_runner
@_of_payer
@_as_json
def list_sessions(as_json: bool, **query: str) -> None:
    """List them. The ids shown are not the ones that clients hold."""
    _print_all("sessions", as_json, **query)


@session.command()
@config_flags
@click.argument("session_id")
def stop(session_id: str) -> None:
    """Stop one, by the id that `session list` shows."""
    _ask("DELETE", f"sessions/{quote(session_id.strip(), '')}")
    click.echo("Stopped.")


@click.group()
@config_flags
def runner() -> None:
    """List, drain or resume runners."""


@runner.command("list")
@config_flags
@_as_json
def list_runners(as_json: bool) -> None:
    """List them, with their state, load and price."""
    _print_all("runners", as_json)


@runner.command()
@config_flags
@click.argument("runner_id")
def drain(runner_id: str) -> None:
    """Give it no new work. Its sessions go on."""
    _ask("POST", f"runners/{quote(runner_id, '')}/drain")
    click.echo("It takes no new work until it is resumed.")


@runner.command()
@config_flags
@click.argument("runner_id")
def resume(runner_id: str) -> None:
    """Give it work again."""
    _ask("POST", f"runners/{quote(runner_id, '')}/resume")
    click.echo("It takes work again.")


@click.command()
@config_flags
@click.option("--address", metavar="IP|CIDR", help="A client's address, or a range.")
@click.option("--payer", metavar="WHO", help="A payer's name, id or address.")
@click.option("--lift", is_flag=True, help="Lift the block.")
@_as_json
def block(lift: bool, as_json: bool, **whom: str | None) -> None:
    """Block a payer or an address range on every replica. With neither, list the blocks."""
    given = {kind: value for kind, value in whom.items() if value is not None}
    if not given and not lift:
        return _print_all("blocks", as_json)
    done = _ask("DELETE", "blocks", **given) if lift else _ask("POST", "blocks", given)
    who = f"{done['payer_name']} ({done['value']})" if done.get("payer_name") else done["value"]
    return click.echo(printable(f"{'Unblocked' if lift else 'Blocked'} {who}."))


@click.command()
@config_flags
@_as_json
def attention(as_json: bool) -> None:
    """List what needs a person. That may be a runner that is down, or a disputed payment."""
    _print_all("attention", as_json)


COMMANDS = (attention, reload, flows, session, runner, block)
