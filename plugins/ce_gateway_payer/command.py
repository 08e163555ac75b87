"""`ce-gateway pay`."""

import os
from collections.abc import Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeVar

import click
from pydantic import BaseModel, ValidationError

from ce_gateway import ConfigError
from ce_gateway.commands import DataDirInUse, forget_environment, serve
from ce_gateway.gateway import Gateway, load_config
from ce_gateway_payer.settings import PaySettings

if TYPE_CHECKING:
    from ce_gateway_payer.proxy import PayingProxy
    from ce_gateway_payer.wallet import WalletKind

M = TypeVar("M", bound=BaseModel)


def wallet_kinds() -> list["WalletKind"]:
    plugins = load_config(onlooker=True).plugins
    return [kind for kinds in plugins.call("declare_wallets") for kind in kinds]


class _WithWallets(click.Command):
    """Wallets' flags are looked for only when this command is used."""

    def get_params(self, ctx: click.Context) -> list[click.Parameter]:
        if __name__ not in ctx.meta:
            forget_environment("log", "plugins", "proxy")
            kinds = wallet_kinds()
            flags = {flag.name: flag for kind in kinds for flag in kind.flags}.values()
            options = [
                click.Option([f.name, f.setting], metavar=f.metavar, help=f.help) for f in flags
            ]
            ctx.meta[__name__] = kinds, options
        return [*ctx.meta[__name__][1], *super().get_params(ctx)]


@click.command(cls=_WithWallets)
@click.option("--url", metavar="RUNNER_URL", help="One runner, as discovery lists it.")
@click.option("--app", metavar="NAME", help="Any runner of this app that --discovery lists.")
@click.option("--discovery", metavar="URL", help="An orchestrator, signer or discovery service.")
@click.option(
    "--grant", "grants", multiple=True, metavar="CIDR", help="Allow listed private addresses."
)
@click.option("--budget", required=True, metavar="AMOUNT", help="The most to spend, in all.")
@click.option(
    "--max-price",
    metavar="AMOUNT",
    help="The most for one call or one second.  [default: the price first listed]",
)
@click.option(
    "--pass-header", multiple=True, metavar="NAME", help="Send the seller this secret header."
)
@click.option("--allow-http", is_flag=True, help="Allow plain HTTP to public addresses.")
@click.option("--idle-timeout", metavar="TIME", help="Stop an unused live session.  [default: 1m]")
@click.option("--listen", metavar="ADDR", help="A loopback HOST:PORT.  [default: 127.0.0.1:8940]")
@click.option(
    "--state-dir",
    type=click.Path(file_okay=False, path_type=Path),
    metavar="FOLDER",
    help="Where channels and balance tokens are kept.  [default: ~/.local/state/ce-gateway]",
)
@click.pass_context
def pay(context: click.Context, /, state_dir: Path | None, **flags: object) -> None:
    """Serve a priced app on a local port, and pay for it. Amounts are in the wallet's money."""
    from ce_gateway_payer.spending.saved_state import MAX_FOLDERS, state_folders

    proxy = paying_proxy(flags, context.meta[__name__][0])
    settings = proxy.settings

    def ready(gateway: Gateway) -> None:
        click.echo(f"Serving {settings.app or settings.url} at {gateway.urls['pay']}")

    for folder in state_folders(state_dir, proxy.kind.name, settings.target):
        with suppress(DataDirInUse):
            serve(load_config(None, {"data_dir": str(folder)}, [proxy]), ready)
            return click.echo(f"In all, {proxy.budget}")
    raise ConfigError(f"{MAX_FOLDERS} runs are using the state folder; give another --state-dir")


def paying_proxy(flags: Mapping[str, object], kinds: Sequence["WalletKind"]) -> "PayingProxy":
    """`flags` are by their settings' names. Raises `ConfigError`."""
    from ce_gateway_payer.proxy import PayingProxy

    given = {name: value for name, value in flags.items() if value is not None}
    kind = _chosen(given, kinds)
    names = {flag.setting: flag.name for flag in kind.flags} | dict(kind.variables)
    own = {name: given.pop(name) for name in names if name in given}
    for name, variable in kind.variables.items():
        if secret := os.environ.get(variable, "").strip():
            own.setdefault(name, secret)
    settings = _validated(PaySettings, given, {"grants": "--grant"})
    for flag, amount in (("--budget", settings.budget), ("--max-price", settings.max_price)):
        if amount and not kind.currency.units(amount):
            raise ConfigError(f"{flag}: must be at least {kind.currency.text(1)}")
    proof_headers = [name for each in kinds for name in each.headers]
    return PayingProxy(settings, kind, _validated(kind.settings, own, names), proof_headers)


def _chosen(given: Mapping[str, object], kinds: Sequence["WalletKind"]) -> "WalletKind":
    chosen = [kind for kind in kinds if kind.flags[0].setting in given]
    if len(chosen) != 1:
        ways = (f"{k.flags[0].name} {k.flags[0].metavar}, for {k.name}" for k in kinds)
        raise ConfigError(
            f"give either {'; or '.join(ways)}" if kinds else "no plugin has a wallet"
        )
    own = {flag.setting for flag in chosen[0].flags}
    for kind in kinds:
        for flag in kind.flags:
            if flag.setting in given and flag.setting not in own:
                raise ConfigError(f"{flag.name} is for {kind.flags[0].name}")
    return chosen[0]


def _validated(model: type[M], values: Mapping[str, Any], names: Mapping[str, str]) -> M:
    def line(place: tuple[int | str, ...], message: str) -> str:
        message = message.removeprefix("Value error, ")
        name = str(place[0]) if place else ""
        return f"{names.get(name, '--' + name.replace('_', '-'))}: {message}" if name else message

    try:
        return model.model_validate(values)
    except ValidationError as error:
        faults = (line(fault["loc"], fault["msg"]) for fault in error.errors())
        raise ConfigError("\n".join(faults)) from None
