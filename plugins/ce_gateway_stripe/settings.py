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
    """Sells credit for API keys by card, through Stripe Checkout."""

    mode: Annotated[Literal["stripe", "dev"], AnyCase] = "stripe"
    """`dev` is play money on a built-in page. It has refunds, up to 100 for a payment, but no
    disputes."""
    secret_key: SecretStr | None = None
    """Required, except in `dev`: a key that starts with `sk_` or `rk_`. A restricted key must be
    able to write Checkout Sessions and Refunds, and to read PaymentIntents, Disputes and Events."""
    webhook_secret: SecretStr | None = None
    """The endpoint's `whsec_...`. Without it there is no webhook route."""
    api_url: BaseUrl = "https://api.stripe.com"
    """Stripe's API. It may be plain HTTP only on loopback. A lost connection, a 409, a 429 and a
    5xx are retried twice, unless Stripe says not to. A try has 10 s and a call has 30. Sixteen
    calls run at once, and an answer may have 8 MiB."""
    min_usd: Amount = written("5")
    """The smallest payment. Stripe's fixed fee takes much of a smaller one."""
    max_first_usd: Amount = written("100")
    """The largest payment, until a customer has paid by card once. It limits what a stolen card
    costs you."""
    max_usd: Amount = written("1000")
    """The largest payment after that."""
    max_checkouts: int = Field(200, ge=1, le=10_000)
    """How many checkouts may be unpaid at once, over all replicas. Stripe rations reads, and an
    open checkout is read after 5 s and then ever less often, about 15 times if nobody pays. Its
    return page may read it 20 times on each replica."""
    max_checkouts_per_address: int = Field(10, ge=1)
    """The same for one IP address, or one IPv6 /64. Behind a proxy, set `proxy.trusted_proxies`."""
    poll_interval: Interval = written("15m")
    """How often one replica reads Stripe's events. Stripe keeps them for 30 days. After a longer
    outage the gateway reads the lists of refunds and disputes instead, and misses only fraud
    warnings."""
    allow_public_dev: bool = False
    """Lets play money serve other machines.
    A `service_url` that is not on loopback counts as that."""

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
