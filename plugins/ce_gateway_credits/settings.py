"""The [credits] section."""

import os
from pathlib import Path
from typing import Self

from pydantic import Field, model_validator

from ce_gateway.settings import Amount, BaseUrl, Interval, LocalPath, Section, read_text, written

TOKEN_VARIABLE = "CE_API_TOKEN"
TOKEN_FILE = "api.token"


class CreditSettings(Section):
    """Takes payment in CE credits."""

    node_url: BaseUrl = "http://127.0.0.1:8844"
    """The node whose account is paid. A `[node]` in this process takes the default's place."""
    node_token_file: LocalPath | None = None
    """That node's `api.token`. Without it, the token is `CE_API_TOKEN`, or that of the `[node]` in
    this process."""
    credits_per_usd: Amount
    """How many credits you ask for a dollar. Allow for the ledger's burn. Prices are rounded up to
    a base unit, 10^-18 credit."""
    burn_bps: int | None = Field(None, ge=0, le=10_000)
    """The burn to put in the accounts, in hundredths of a percent. By default it is what the node
    reports, or else the public ledger's 8000."""
    idle_timeout: Interval = written("10m")
    """A channel is closed when it has been unused for this long, and no session that it paid for is
    running. Time when the gateway was down does not count."""
    expiry_margin: int = Field(60, ge=3)
    """A channel is closed this many blocks before it expires, after which the buyer could take
    everything back."""
    confirmations: int = Field(6, ge=1)
    """How many blocks must follow a close before it counts. Keep it well below `expiry_margin`. A
    channel past its expiry counts as lost after twice as many blocks off the list without paying. A
    restart begins these counts again."""
    poll_interval: Interval = written("2s")
    """How often the node is asked for its height and the open channels."""
    max_stall: Interval = written("5m")
    """No receipts are taken if there has been no new block for this long, and three are overdue."""

    @model_validator(mode="after")
    def _rate_is_positive(self) -> Self:
        if not self.credits_per_usd:
            raise ValueError("credits_per_usd must be more than zero")
        return self

    def token(self, default_file: Path | None = None) -> str:
        """Read when needed, because the node may make or replace it. Raises ValueError."""
        token = os.environ.get(TOKEN_VARIABLE, "").strip()
        if file := self.node_token_file or (None if token else default_file):
            try:
                token = read_text(file).strip()
            except ValueError as error:
                raise ValueError(f"credits.node_token_file: {error}") from None
        if not (token and token.isascii() and token.isprintable()):
            raise ValueError(
                f"credits.node_token_file: name the node's api.token, or set {TOKEN_VARIABLE}; "
                "a token is one line of ASCII"
            )
        return token
