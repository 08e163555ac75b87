"""The `[x402]` section."""

from functools import cached_property
from typing import Annotated, Self

from pydantic import AfterValidator, Field, SecretStr, model_validator

from ce_gateway.settings import Amount, AnyCase, BaseUrl, Interval, Section, http_url, written
from ce_gateway_tickets.settings import Account
from ce_gateway_x402.credentials import CoinbaseKey, static_headers
from ce_gateway_x402.networks import DEV, Token, chain_id, usdc

RAIL = "x402"
#: Nobody has its key.
_NOBODY = bytes.fromhex("dead").rjust(20, b"\0")
_OF_A_TOKEN = ("asset_name", "asset_version", "asset_decimals")
_NOT_FOR_DEV = ("facilitator_url", "facilitator_headers", "cdp_key_id", "rpc_url", "asset")


def _known(network: str) -> str:
    chain_id(network)
    return network


Network = Annotated[str, AnyCase, AfterValidator(_known)]


class X402Settings(Section):
    """Takes payment in USDC, by x402."""

    network: Network
    """`base`, `arbitrum`, `base-sepolia`, `arbitrum-sepolia`, `eip155:CHAIN_ID` or `dev`."""
    pay_to: Account | None = None
    """Your address. One in mixed case must match its checksum. Required, except on `dev`."""
    facilitator_url: BaseUrl | None = None
    """Any facilitator of x402 version 2. Required, except on `dev`. You trust its word that you
    were paid. It has 10 s to verify and 90 s to settle, may answer with 256 KiB, and may not
    redirect. 256 settlements run at once, and one waits up to 80 s for its turn."""
    facilitator_headers: SecretStr | None = None
    """Headers to send it, as lines of `Name: value`."""
    cdp_key_id: str | None = None
    """The id of an API key for Coinbase's facilitator."""
    cdp_key_secret: SecretStr | None = None
    """That key's secret, Ed25519 or ECDSA."""
    rpc_url: SecretStr | None = None
    """A node's URL, with which the gateway resolves unknown outcomes. A free plan will do: the
    search asks for 500 blocks at a time, or as few as one, and resumes after a rate limit."""
    asset: Account | None = None
    """The address of another token that is worth a dollar, in place of USDC. It must support
    EIP-3009."""
    asset_name: str | None = Field(None, min_length=1, max_length=100)
    """That token's EIP-712 name."""
    asset_version: str | None = Field(None, min_length=1, max_length=100)
    """That token's EIP-712 version."""
    asset_decimals: int | None = Field(None, ge=0, le=24)
    """That token's decimals. A store that has held one token refuses another with other
    decimals."""
    min_price: Amount = written("0.001")
    """The least that is paid by a transfer, in USD. A lower price is paid with an API key."""
    proof_lifetime: Interval = written("5m")
    """How long clients are asked to make a proof last, from 20 seconds to an hour. If the app has
    not answered 9 s before a proof expires, the proof is settled into the payer's balance, and the
    call is paid from that."""
    max_verifications: int = Field(32, ge=1, le=1024)
    """How many proofs the facilitator is asked to check at once. 1,024 more may wait for 10 s, and
    512 from one IP address."""
    max_calls_per_payer: int = Field(64, ge=1)
    """How many calls one payer may have open. After a spoilt proof, it may have only one."""
    failures_to_bar: int = Field(3, ge=1)
    """How many spoilt proofs bar a payer. One is spoilt if, after the app has worked, the
    facilitator finds the wallet short or the signature bad, or the chain shows the nonce spent
    elsewhere."""
    bar_time: Interval = written("10m")
    """How long a payer's failures are remembered after its last one."""
    allow_public_dev: bool = False
    """Lets `dev` or a test network serve other machines.
    A `service_url` that is not on loopback counts as that."""

    @property
    def is_dev(self) -> bool:
        return self.network == DEV

    @property
    def payee(self) -> bytes:
        return self.pay_to or _NOBODY

    @cached_property
    def token(self) -> Token:
        chain = chain_id(self.network)
        known = usdc(chain)
        given = [getattr(self, name) for name in _OF_A_TOKEN]
        if known and self.asset in (None, known.address):
            if any(each not in (None, own) for each, own in zip(given, known[2:], strict=True)):
                raise ValueError(f"{', '.join(_OF_A_TOKEN)} are for an asset other than USDC")
            return known
        if self.asset is None or None in given:
            raise ValueError(f"a token that is not known needs asset, {', '.join(_OF_A_TOKEN)}")
        return Token(chain, self.asset, *given)

    @model_validator(mode="after")
    def _fits_the_network(self) -> Self:
        if not 20 <= self.proof_lifetime <= 3600:
            raise ValueError('proof_lifetime must be from "20s" to "1h"')
        if self.is_dev:
            for name in _NOT_FOR_DEV:
                if getattr(self, name) is not None:
                    raise ValueError(f'"dev" is built in; remove {name}, or choose another network')
        elif self.pay_to is None:
            raise ValueError("pay_to is required: the address that is to be paid")
        elif self.facilitator_url is None:
            raise ValueError("facilitator_url is required: there is no default facilitator")
        if self.pay_to == self.token.address:
            raise ValueError("pay_to is the token's own address; give your wallet's")
        return self

    @model_validator(mode="after")
    def _secrets_can_be_used(self) -> Self:
        headers = static_headers(self.facilitator_headers)
        if bool(self.cdp_key_id) != bool(self.cdp_key_secret):
            raise ValueError("cdp_key_id and cdp_key_secret_file need each other")
        if self.cdp_key_id and self.cdp_key_secret:
            CoinbaseKey(self.cdp_key_id, self.cdp_key_secret.get_secret_value())
            if "Authorization" in headers:
                raise ValueError("cdp_key_id sets Authorization; take it from facilitator_headers")
        if self.rpc_url is not None:
            try:
                http_url(self.rpc_url.get_secret_value())
            except ValueError as error:
                raise ValueError(f"rpc_url {error}") from None
        return self
