"""The `[signer]` section."""

from typing import Self

from pydantic import Field, SecretStr, model_validator

from ce_gateway.settings import ListenAddress, Listener, written
from ce_gateway_discovery.settings import SignerListingSettings, check_webhook
from ce_gateway_signer.header_file import parse_headers
from ce_gateway_tickets.protocol.signer_api import DEFAULT_MAX_BATCH_EV, DEFAULT_MAX_TICKET_EV
from ce_gateway_tickets.settings import Account, KeySettings, PositiveAmount, Wei


class SignerSettings(Listener, KeySettings, SignerListingSettings):
    listen: ListenAddress = written("127.0.0.1:8937")
    account: Account | None = None
    max_hourly_price: PositiveAmount | None = None
    max_fixed_price: PositiveAmount | None = None
    max_ticket_ev: Wei = written(DEFAULT_MAX_TICKET_EV)
    max_batch_ev: Wei = written(DEFAULT_MAX_BATCH_EV)
    deposit_multiplier: int = Field(1, ge=1)
    auth_webhook: SecretStr | None = None
    auth_webhook_headers: SecretStr | None = None
    allow_unauthorized: bool = False

    @model_validator(mode="after")
    def _webhook_is_usable(self) -> Self:
        check_webhook("auth_webhook", self.auth_webhook, self.auth_webhook_headers)
        return self

    @model_validator(mode="after")
    def _header_files_parse(self) -> Self:
        for name in ("auth_webhook_headers", "orchestrator_webhook_headers"):
            try:
                parse_headers(getattr(self, name))
            except ValueError as error:
                raise ValueError(f"{name}_file: {error}") from None
        return self
