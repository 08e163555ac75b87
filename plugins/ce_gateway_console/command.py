"""`ce-gateway console`."""

import click

from ce_gateway.commands import (
    admin_pass,
    admin_url,
    ask_admin,
    config_flags,
    read_config,
    run_async,
)
from ce_gateway.gateway import Config


def link(config: Config, url: str) -> str:
    """The pass is in the fragment, which a browser sends to no server."""
    return f"{url}/console/#/?pass={admin_pass(config)}"


@click.command()
@config_flags
def console() -> None:
    """Print a link that signs in to the web console. It lasts for twelve hours."""
    config = read_config()
    run_async(ask_admin(config, "GET", "/api/plugins"))
    click.echo(link(config, admin_url(config)))
