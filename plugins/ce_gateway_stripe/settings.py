"""The `[stripe]` section."""

import re
from fractions import Fraction
from typing import Annotated, Literal, Self

from pydantic import Field, SecretStr, model_validator

from ce_gateway.settings import (
    Address,
    Amount,
    AnyCase,
    BaseUrl,
    Interval,
    Section,
    http_url,
    written,
)

#: The range of one charge at Stripe, in USD.
_LEAST, _MOST = Fraction("0.50"), Fraction("999999.99")


class StripeSettings(Section):
    mode: Annotated[Literal["stripe", "dev"], AnyCase] = "stripe"
    secret_key: SecretStr | None = None
    webhook_secret: SecretStr | None = None
    api_url: BaseUrl = "https://api.stripe.com"
    min_usd: Amount = written("5")
    max_first_usd: Amount = written("100")
    max_usd: Amount = written("1000")
    max_checkouts: int = Field(200, ge=1, le=10_000)
    max_checkouts_per_address: int = Field(10, ge=1)
    poll_interval: Interval = written("15m")
    allow_public_dev: bool = False

    @property
    def is_dev(self) -> bool:
        return self.mode == "dev"

    @property
    def is_play(self) -> bool:
        return self.secret_key is None or self.secret_key.get_secret_value()[3:8] == "test_"

    @model_validator(mode="after")
    def _fits_the_mode(self) -> Self:
        if self.is_dev:
            for name in self.model_fields_set & {"secret_key", "webhook_secret", "api_url"}:
                raise ValueError(f'"dev" is built in; remove {name}, or remove mode')
        elif self.secret_key is None:
            raise ValueError('give secret_key_file, or mode = "dev" for play money')
        elif not re.fullmatch(r"[sr]k_(test|live)_[!-~]+", self.secret_key.get_secret_value()):
            raise ValueError("secret_key must start with sk_live_, sk_test_, rk_live_ or rk_test_")
        if self.webhook_secret and not re.fullmatch(
            r"whsec_[!-~]+", self.webhook_secret.get_secret_value()
        ):
            raise ValueError("webhook_secret must be the endpoint's signing secret, whsec_...")
        url = http_url(self.api_url)
        if url.scheme == "http" and not Address(url.raw_host or "", 0).is_loopback:
            raise ValueError("api_url must be https, since it is sent your secret key")
        return self

    @model_validator(mode="after")
    def _stripe_takes_the_amounts(self) -> Self:
        amounts = self.min_usd, self.max_first_usd, self.max_usd
        if any((usd * 100).denominator != 1 or not _LEAST <= usd <= _MOST for usd in amounts):
            raise ValueError("each amount must be whole cents, from 0.50 to 999999.99")
        if self.min_usd > min(amounts):
            raise ValueError("min_usd must be at most max_first_usd and max_usd")
        return self
