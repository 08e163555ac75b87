"""The flags that choose this wallet."""

import asyncio
from typing import Self

from pydantic import Field, SecretStr, model_validator

from ce_gateway import ConfigError
from ce_gateway.commands import Flag
from ce_gateway.settings import LocalPath, Section
from ce_gateway_payer.wallet import Currency, Money, Wallet, WalletContext, WalletKind
from ce_gateway_tickets.protocol.geth import read_keystore
from ce_gateway_tickets.settings import Account
from ce_gateway_x402.networks import Token, chain_id, usdc
from ce_gateway_x402.protocol import wire
from ce_gateway_x402.settings import RAIL, Network
from ce_gateway_x402.wallet.api_keys import LEAST_TOP_UP
from ce_gateway_x402.wallet.dollars import X402Wallet
from ce_gateway_x402.wallet.transfers import DECIMALS, Purse

PASSWORD_VARIABLE = "CE_WALLET_PASSWORD"
_CURRENCY = Currency("USD", DECIMALS)


class _Settings(Section):
    wallet: LocalPath
    wallet_password: SecretStr | None = None
    network: Network
    asset: Account | None = None
    asset_decimals: int | None = Field(None, ge=0, le=24)
    top_up: Money | None = None

    @property
    def token(self) -> Token:
        known = usdc(chain := chain_id(self.network))
        if known and self.asset in (None, known.address) and self.asset_decimals in (None, 6):
            return known
        is_usdc = known is not None and self.asset == known.address
        if self.asset is None or self.asset_decimals is None or is_usdc:
            raise ValueError("give --asset and --asset-decimals together, for a token but USDC")
        # The seller names the domain. A wrong one only makes the signature worthless.
        return Token(chain, self.asset, "", "", self.asset_decimals)

    @model_validator(mode="after")
    def _names_a_token(self) -> Self:
        assert self.token
        return self


async def _open(settings: _Settings, context: WalletContext) -> Wallet:
    password = settings.wallet_password.get_secret_value() if settings.wallet_password else ""
    try:
        key = await asyncio.to_thread(read_keystore, settings.wallet, password)
    except ValueError as error:
        advice = f"; put it in {PASSWORD_VARIABLE}" if "password" in str(error) else ""
        raise ConfigError(f"--wallet: {error}{advice}") from None
    usual = max(min(context.budget.limit // 4, 10**DECIMALS), LEAST_TOP_UP)
    top_up = _CURRENCY.units(settings.top_up) if settings.top_up else usual
    return X402Wallet(Purse(key, settings.token, context.budget), context, top_up)


X402 = WalletKind(
    RAIL,
    _CURRENCY,
    [
        Flag(
            "--wallet",
            "wallet",
            "KEYSTORE",
            f"Pay in USDC, by x402; the keystore's password is in {PASSWORD_VARIABLE}.",
        ),
        Flag("--network", "network", "NAME", "The only network that --wallet pays on, as base."),
        Flag("--asset", "asset", "ADDRESS", "A dollar token to pay in.  [default: USDC]"),
        Flag("--asset-decimals", "asset_decimals", "COUNT", "The decimals of --asset."),
        Flag(
            "--top-up",
            "top_up",
            "AMOUNT",
            "What one top-up of a key buys.  [default: a quarter of the budget, up to 1]",
        ),
    ],
    _Settings,
    _open,
    (wire.PROOF, wire.V1_PROOF),
    {"wallet_password": PASSWORD_VARIABLE},
)
