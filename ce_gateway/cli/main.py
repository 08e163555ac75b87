"""The `ce-gateway` command."""

import json
from functools import cached_property, partial
from typing import Any

import click

from ce_gateway.cli import backup, operating
from ce_gateway.cli.check import check
from ce_gateway.commands import config_flags, read_config, run_async, serve
from ce_gateway.errors import ConfigError, Refusal
from ce_gateway.payments.accounts import reports
from ce_gateway.plugins.loader import Plugins


class Commands(click.Group):
    """Ours, then those of installed plugins. A `ConfigError` is one line and exit status 2."""

    @cached_property
    def _from_plugins(self) -> dict[str, click.Command]:
        return {c.name: c for commands in Plugins().call("declare_commands") for c in commands}

    def list_commands(self, ctx: click.Context) -> list[str]:
        return sorted({*self.commands, *self._from_plugins})

    def get_command(self, ctx: click.Context, cmd_name: str) -> click.Command | None:
        return self.commands.get(cmd_name) or self._from_plugins.get(cmd_name)

    def main(self, *args: Any, **kwargs: Any) -> Any:
        try:
            return super().main(*args, **kwargs)
        except ConfigError as error:
            for line in str(error).splitlines():
                click.echo(f"error: {line}", err=True)
            raise SystemExit(2) from None


@click.group("ce-gateway", cls=Commands, context_settings={"help_option_names": ["-h", "--help"]})
@click.version_option(package_name="ce-gateway", prog_name="ce-gateway")
def main() -> None:
    """Put an HTTP, SSE, WebSocket or video app on the network, and be paid for it."""


for command in (check, *backup.COMMANDS, *operating.COMMANDS):
    main.add_command(command)


@main.command()
@partial(config_flags, lists_all=True)
@click.option("--watch", is_flag=True, help="Reload when a plugin or the configuration is saved.")
def run(watch: bool) -> None:
    """Run the gateway. Give it --config FILE, or --app URL for one app."""
    serve(read_config(to_run=True), watching=watch)


@main.command("plugins")
@config_flags
def list_plugins() -> None:
    """List the loaded plugins and their hooks, in calling order."""
    loaded = read_config(to_run=True).plugins
    for name, origin in loaded.origins.items():
        hooks = dict.fromkeys(found.hook for found in loaded.found_in(name))
        click.echo(f"{name} ({origin}): {', '.join(hooks)}")


@main.command()
@config_flags
@click.option(
    "--url", metavar="URL", help="The admin listener.  [default: from --config, or :8936]"
)
@click.option("--json", "as_json", is_flag=True, help="Print JSON instead of tables.")
def status(url: str | None, as_json: bool) -> None:
    """Show a running gateway's runners, sessions and earnings."""
    from ce_gateway.cli.status import fetch, show

    report = run_async(fetch(read_config(), url))
    if as_json:
        click.echo(json.dumps(report, indent=2))
    else:
        show(report)


@main.command()
@config_flags
@click.option("--by", metavar="|".join(reports.HEADINGS), help="Totals, by one or several.")
@click.option("--since", metavar="DATE", default="", help="The first day or month, in UTC.")
@click.option("--until", metavar="DATE", default="", help="The last one.")
@click.option("--payer", metavar="WHO", default="", help="Only this payer: a name, id or address.")
@click.option("--rail", metavar="NAME", default="", help="Only this rail.")
@click.option("--model", metavar="NAME", default="", help="Only this model.")
@click.option("--key", metavar="ID", default="", help="Only this API key.")
@click.option("--runner", metavar="ID", default="", help="Only this runner.")
@click.option("--csv", "form", flag_value="csv", help="Print CSV.")
@click.option("--json", "form", flag_value="json", help="Print JSON.")
def earnings(by: str | None, form: str | None, **selectors: str) -> None:
    """Show what was charged, and how much of it has arrived. Without --by, each charge."""
    from ce_gateway.cli.earnings import report

    try:
        headings = reports.headings(by) if by else ()
        selection = reports.Selection.parse(**selectors)
    except ValueError as error:
        raise click.UsageError(f"--{error}") from None
    try:
        run_async(report(read_config(), headings, selection, form or "table"))
    except Refusal as refusal:
        raise ConfigError(refusal.message) from None


@main.command()
@click.option(
    "--serve", "stay", is_flag=True, help="Stay up afterwards, with a console and sample traffic."
)
def demo(stay: bool) -> None:
    """Take a self-contained tour that checks what it shows."""
    from ce_gateway.demo.tour import take_tour

    raise SystemExit(0 if run_async(take_tour(stay)) else 1)
