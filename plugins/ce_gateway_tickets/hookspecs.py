"""The hooks that this plugin declares."""

from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

from ce_gateway import hookspec

if TYPE_CHECKING:
    from ce_gateway_tickets.chain.network import Network


@hookspec
def ticket_network() -> "Network | None":
    """Return the process's chain and rate. Ask through `network.network_of`."""


@hookspec
def settle_winner(ticket: Mapping[str, Any]) -> None:
    """Take over a winner that is safe to redeem. With such a plugin, our redeemer does not run.

    It is offered again until the call returns, and may be offered twice after a crash.
    """


@hookspec
def sign_redemption(transaction: Mapping[str, Any]) -> bytes | None:
    """Return the raw EIP-1559 transaction, signed by the key of `tickets.redeemer`."""
