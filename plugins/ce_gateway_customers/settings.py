"""The `[customers]` section."""

from typing import Self

from pydantic import Field, model_validator

from ce_gateway.settings import Amount, Section, written


class CustomerSettings(Section):
    """Lets buyers pay with API keys, from a balance in USD."""

    min_top_up: Amount = written("0.01")
    """The smallest top-up that a buyer can pay for on another rail, in USD."""
    max_top_up: Amount = written("1000")
    """The largest such top-up, in USD."""
    max_customers: int = Field(100_000, ge=1)
    """How many there may be, revoked ones included. Each replica keeps them all in memory."""
    allow_plain_http: bool = False
    """Lets API keys come from other machines with no TLS, as on a private network. Without it, a
    public listener needs a certificate or `proxy.trusted_proxies`, and a public URL needs https."""

    @model_validator(mode="after")
    def _top_ups_are_possible(self) -> Self:
        if not 0 < self.min_top_up <= self.max_top_up:
            raise ValueError("min_top_up must be more than zero, and at most max_top_up")
        return self
