"""The `[signer]` section."""

from fractions import Fraction
from typing import Annotated, Self

from pydantic import AfterValidator, Field, SecretStr, model_validator

from ce_gateway.settings import Amount, ListenAddress, Listener, http_url, written
from ce_gateway_discovery.settings import FinderSettings
from ce_gateway_signer.header_file import parse_headers
from ce_gateway_tickets.settings import Account, KeySettings, Wei


def _positive(amount: Fraction) -> Fraction:
    if not amount:
        raise ValueError("must be more than zero")
    return amount


Usd = Annotated[Amount, AfterValidator(_positive)]


class SignerSettings(Listener, KeySettings, FinderSettings):
    listen: ListenAddress = written("127.0.0.1:8937")
    account: Account | None = None
    max_hourly_price: Usd | None = None
    max_fixed_price: Usd | None = None
    max_ticket_ev: Wei = written(3_000_000_000_000)
    max_batch_ev: Wei = written(20_000_000_000_000)
    deposit_multiplier: int = Field(1, ge=1)
    auth_webhook: SecretStr | None = None
    auth_webhook_headers: SecretStr | None = None
    allow_unauthorized: bool = False

    @model_validator(mode="after")
    def _webhook_is_usable(self) -> Self:
        if self.auth_webhook is None:
            if self.auth_webhook_headers:
                raise ValueError("auth_webhook_headers_file needs auth_webhook_file")
            return self
        try:
            if http_url(self.auth_webhook.get_secret_value()).user is not None:
                raise ValueError("must have no user name; put credentials in the headers file")
        except ValueError as error:
            raise ValueError(f"the URL in auth_webhook_file {error}") from None
        return self

    @model_validator(mode="after")
    def _header_files_parse(self) -> Self:
        for name in ("auth_webhook_headers", "orchestrator_webhook_headers"):
            try:
                parse_headers(getattr(self, name))
            except ValueError as error:
                raise ValueError(f"{name}_file: {error}") from None
        return self
