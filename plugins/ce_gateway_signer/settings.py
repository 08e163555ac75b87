"""The `[signer]` section."""

from typing import Self

from pydantic import Field, SecretStr, model_validator

from ce_gateway.settings import ListenAddress, Listener, written
from ce_gateway_discovery.settings import SignerListingSettings, check_webhook
from ce_gateway_signer.header_file import parse_headers
from ce_gateway_tickets.protocol.signer_api import DEFAULT_MAX_BATCH_EV, DEFAULT_MAX_TICKET_EV
from ce_gateway_tickets.settings import Account, KeySettings, PositiveAmount, Wei


class SignerSettings(Listener, KeySettings, SignerListingSettings):
    """Holds a buyer's key, and signs Livepeer tickets for its clients."""

    listen: ListenAddress = written("127.0.0.1:8937")
    account: Account | None = None
    """If you set it, the signer does not start unless its key has this address."""
    max_hourly_price: PositiveAmount | None = None
    """The highest price by the hour that it pays, in USD. Required, except on `dev`."""
    max_fixed_price: PositiveAmount | None = None
    """The highest fixed price that it pays, in USD. Required, except on `dev`."""
    max_ticket_ev: Wei = written(DEFAULT_MAX_TICKET_EV)
    """The most expected value in one ticket, in wei."""
    max_batch_ev: Wei = written(DEFAULT_MAX_BATCH_EV)
    """The most expected value in one payment, in wei. At 2,000 USD to the ETH, the default is
    $0.04."""
    deposit_multiplier: int = Field(1, ge=1)
    """The deposit must be at least this many times a ticket's face value. Above 4, a face value
    that a seller has raised for dear gas may be refused."""
    auth_webhook: SecretStr | None = None
    """The URL of a webhook that approves each payment. It has 5 s and 1 MiB, and may not
    redirect."""
    auth_webhook_headers: SecretStr | None = None
    """Headers to send to that webhook, on one line with commas between them. Put quotes around one
    that has a comma in it: `Authorization: Bearer credential,"X-List: a,b"`."""
    allow_unauthorized: bool = False
    """Lets other machines use a signer that has no authorization, and so spend its deposit."""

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
