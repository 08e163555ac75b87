"""`ce-gateway pay`."""

import os
import tempfile

import click
from pydantic import ValidationError

from ce_gateway import ConfigError
from ce_gateway.commands import serve
from ce_gateway.gateway import Gateway, load_config
from ce_gateway_payer.settings import PaySettings

_VARIABLES = {"node_token": "CE_API_TOKEN", "signer_authorization": "CE_SIGNER_AUTHORIZATION"}


@click.command()
@click.option("--url", metavar="RUNNER_URL", help="One runner, as discovery lists it.")
@click.option("--app", metavar="NAME", help="Any runner of this app that --discovery lists.")
@click.option("--discovery", metavar="URL", help="An orchestrator, signer or discovery service.")
@click.option(
    "--grant", "grants", multiple=True, metavar="CIDR", help="Allow listed private addresses."
)
@click.option("--signer", metavar="URL", help="Pay in tickets, through this remote signer.")
@click.option("--node", metavar="URL", help="Pay in credits; the token is in CE_API_TOKEN.")
@click.option("--budget", required=True, metavar="AMOUNT", help="The most to spend, in all.")
@click.option("--max-price", metavar="AMOUNT", help="The most for one second or one fixed fee.")
@click.option("--channel-capacity", metavar="AMOUNT", help="[default: the budget that is left]")
@click.option("--idle-timeout", metavar="TIME", help="Stop an unused live session.  [default: 1m]")
@click.option("--listen", metavar="ADDR", help="A loopback HOST:PORT.  [default: 127.0.0.1:8940]")
def pay(**flags: object) -> None:
    """Serve a priced app on a local port, and pay for it. Amounts are ETH or credits."""
    from ce_gateway_payer.proxy import PayingProxy

    given = {name: value for name, value in flags.items() if value is not None}
    for name, variable in _VARIABLES.items():
        if secret := os.environ.get(variable, "").strip():
            given[name] = secret
    try:
        settings = PaySettings.model_validate(given)
    except ValidationError as error:
        faults = (_line(fault["loc"], fault["msg"]) for fault in error.errors())
        raise ConfigError("\n".join(faults)) from None
    proxy = PayingProxy(settings)

    def ready(gateway: Gateway) -> None:
        click.echo(f"Serving {settings.app or settings.url} at {gateway.urls['pay']}")

    # It keeps nothing, and must not lock the data of a gateway that runs in this folder.
    with tempfile.TemporaryDirectory(prefix="ce-gateway-") as folder:
        serve(load_config(None, {"data_dir": folder}, [proxy]), ready)
    click.echo(f"In all, {proxy.budget}")


def _line(place: tuple[int | str, ...], message: str) -> str:
    message = message.removeprefix("Value error, ")
    if not place:
        return message
    name = str(place[0])
    flag = "--grant" if name == "grants" else f"--{name.replace('_', '-')}"
    return f"{_VARIABLES.get(name, flag)}: {message}"
