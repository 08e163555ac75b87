"""The flags that choose this wallet."""

from typing import Self

from pydantic import model_validator

from ce_gateway.commands import Flag
from ce_gateway.settings import BaseUrl, Section
from ce_gateway_credits.client import NodeClient
from ce_gateway_credits.settings import TOKEN_VARIABLE
from ce_gateway_credits.wallet.channels import Channels
from ce_gateway_credits.wallet.receipts import CreditWallet
from ce_gateway_credits.wire import HEADERS
from ce_gateway_payer.wallet import Currency, HeaderSecret, Money, Wallet, WalletContext, WalletKind

_CURRENCY = Currency("credits", 18)


class _Settings(Section):
    node: BaseUrl
    node_token: HeaderSecret | None = None
    channel_capacity: Money | None = None

    @model_validator(mode="after")
    def _has_a_token(self) -> Self:
        if not self.node_token:
            raise ValueError(f"--node needs the node's api.token in {TOKEN_VARIABLE}")
        return self


async def _open(settings: _Settings, context: WalletContext) -> Wallet:
    assert settings.node_token is not None
    await context.require_safe(settings.node)
    token = settings.node_token.get_secret_value()
    capacity = settings.channel_capacity
    node = NodeClient(context.gateway.client(), settings.node, token)
    channels = Channels(context, node, _CURRENCY.units(capacity) if capacity else None)
    await channels.load()
    return CreditWallet(channels)


CREDITS = WalletKind(
    "credits",
    _CURRENCY,
    [
        Flag("--node", "node", "URL", f"Pay in credits; the node's token is in {TOKEN_VARIABLE}."),
        Flag(
            "--channel-capacity",
            "channel_capacity",
            "AMOUNT",
            "The credits that one channel locks.  [default: a quarter of the budget]",
        ),
    ],
    _Settings,
    _open,
    HEADERS,
    {"node_token": TOKEN_VARIABLE},
)
