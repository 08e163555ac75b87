"""The [credits] section."""

import os
from pathlib import Path
from typing import Self

from pydantic import Field, model_validator

from ce_gateway.settings import Amount, BaseUrl, Interval, LocalPath, Section, read_text, written

TOKEN_VARIABLE = "CE_API_TOKEN"
TOKEN_FILE = "api.token"


class CreditSettings(Section):
    node_url: BaseUrl = "http://127.0.0.1:8844"
    node_token_file: LocalPath | None = None
    credits_per_usd: Amount
    burn_bps: int | None = Field(None, ge=0, le=10_000)
    idle_timeout: Interval = written("10m")
    expiry_margin: int = Field(60, ge=3)
    confirmations: int = Field(6, ge=1)
    poll_interval: Interval = written("2s")
    max_stall: Interval = written("5m")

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
