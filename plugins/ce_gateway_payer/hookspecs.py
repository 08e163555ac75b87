"""The hooks that this plugin declares."""

from collections.abc import Sequence
from typing import TYPE_CHECKING

from ce_gateway import hookspec

if TYPE_CHECKING:
    from ce_gateway_payer.wallet import WalletKind


@hookspec
def declare_wallets() -> "Sequence[WalletKind] | None":
    """Return ways for `ce-gateway pay` to pay. It runs before the event loop, so it is `def`."""
