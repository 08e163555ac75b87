"""A CE node: the CE HTTP API over a ledger that every member replays from one ordered log."""

import click

from ce_gateway import hookimpl
from ce_gateway.commands import Flag
from ce_gateway.gateway import Gateway
from ce_gateway.settings import Section
from ce_gateway_node.settings import NodeSettings


@hookimpl
def declare_settings() -> dict[str, type[Section]]:
    return {"node": NodeSettings}


@hookimpl
def declare_commands() -> list[click.Command]:
    from ce_gateway_node.commands import node

    return [node]


@hookimpl
def declare_flags() -> list[Flag]:
    return [Flag("--api-port", "node.api_port", "PORT", "The port of [node].")]


# First, so that its token and key exist when other plugins start.
@hookimpl(tryfirst=True)
async def startup(gateway: Gateway) -> None:
    if settings := gateway.config.section(NodeSettings):
        from ce_gateway_node.service import start

        await start(gateway, settings)
