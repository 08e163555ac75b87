"""The flags that choose this wallet."""

from ce_gateway.commands import Flag
from ce_gateway.settings import BaseUrl, Section
from ce_gateway_payer.wallet import Currency, HeaderSecret, Wallet, WalletContext, WalletKind


class _Settings(Section):
    signer: BaseUrl
    signer_authorization: HeaderSecret | None = None


async def _open(settings: _Settings, context: WalletContext) -> Wallet:
    from ce_gateway_tickets.wallet.tickets import TicketWallet

    await context.require_safe(settings.signer)
    secret = settings.signer_authorization
    return TicketWallet(context, settings.signer, secret.get_secret_value() if secret else "")


TICKETS = WalletKind(
    "tickets",
    Currency("ETH", 18),
    [Flag("--signer", "signer", "URL", "Pay in tickets, through this signer. Amounts are ETH.")],
    _Settings,
    _open,
    # Spelt out, since `protocol.wire` would load protobuf for every other wallet's user.
    ("Livepeer-Payment", "Livepeer-Segment", "Livepeer-Payer-Address"),
    {"signer_authorization": "CE_SIGNER_AUTHORIZATION"},
)
