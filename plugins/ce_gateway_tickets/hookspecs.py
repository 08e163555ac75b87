"""The hook that this plugin declares."""

from typing import TYPE_CHECKING

from ce_gateway import hookspec

if TYPE_CHECKING:
    from ce_gateway_tickets.chain.network import Network


@hookspec
def ticket_network() -> "Network | None":
    """Return the process's chain and rate. Ask through `network.network_of`."""
