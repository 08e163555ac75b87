"""The flags of `ce-gateway pay` that every wallet shares, checked."""

import re
from typing import Annotated, Self

from pydantic import AfterValidator, SecretStr, field_validator, model_validator

from ce_gateway.money import PARTS_PER_USD
from ce_gateway.settings import (
    Address,
    Amount,
    BaseUrl,
    Duration,
    Grants,
    ListenAddress,
    Listener,
    written,
)


def _payable(amount: Amount) -> Amount:
    if amount * PARTS_PER_USD < 1:
        raise ValueError("must be at least 0.000000000000000001")
    return amount


def _fits_a_header(secret: SecretStr) -> SecretStr:
    text = secret.get_secret_value()
    if not (text.isascii() and text.isprintable()):
        raise ValueError("must be one line of ASCII")
    return secret


def _header_name(name: str) -> str:
    if not re.fullmatch(r"[!#$%&'*+.^_`|~0-9A-Za-z-]+", name := name.strip()):
        raise ValueError('must be the name of one header, such as "Authorization"')
    return name.lower()


Money = Annotated[Amount, AfterValidator(_payable)]
HeaderSecret = Annotated[SecretStr, AfterValidator(_fits_a_header)]


class PaySettings(Listener):
    listen: ListenAddress = written("127.0.0.1:8940")
    url: BaseUrl | None = None
    app: str | None = None
    discovery: BaseUrl | None = None
    grants: Grants = ()
    budget: Money
    max_price: Money | None = None
    idle_timeout: Duration = written("1m")
    pass_header: tuple[Annotated[str, AfterValidator(_header_name)], ...] = ()
    allow_http: bool = False

    @field_validator("listen")
    @classmethod
    def _is_loopback(cls, listen: Address) -> Address:
        if not listen.is_loopback:
            raise ValueError('whoever reaches it can spend, so use loopback: "127.0.0.1:8940"')
        return listen

    @model_validator(mode="after")
    def _is_complete(self) -> Self:
        if bool(self.url) == bool(self.app) or bool(self.app) != bool(self.discovery):
            raise ValueError("give either --url RUNNER_URL, or --app NAME with --discovery URL")
        return self

    @property
    def target(self) -> str:
        """What is being bought. A run that crashed is known again by it."""
        return self.url or f"{self.app} at {self.discovery}"
