"""The web console: pages over the admin API, served by the admin listener."""

from typing import TYPE_CHECKING

import click

from ce_gateway import hookimpl
from ce_gateway.gateway import Gateway
from ce_gateway_console.pages import ConsolePages

if TYPE_CHECKING:
    from ce_gateway.demo import Scene


@hookimpl
def declare_commands() -> list[click.Command]:
    from ce_gateway_console.command import console

    return [console]


@hookimpl
def declare_demo() -> "list[Scene]":
    from ce_gateway_console.demo import watched_live

    return [watched_live]


@hookimpl
def startup(gateway: Gateway) -> None:
    if gateway.admin_pages is not None:
        ConsolePages(gateway.admin_pages)
