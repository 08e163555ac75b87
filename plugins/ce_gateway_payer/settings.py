"""The flags of `ce-gateway pay`, checked."""

from typing import Annotated, Self

from pydantic import AfterValidator, SecretStr, field_validator, model_validator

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

#: Wei in one ETH, and base units in one credit.
WHOLE = 10**18


def _payable(amount: Amount) -> Amount:
    if amount * WHOLE < 1:
        raise ValueError("must be at least 0.000000000000000001")
    return amount


Money = Annotated[Amount, AfterValidator(_payable)]


class PaySettings(Listener):
    listen: ListenAddress = written("127.0.0.1:8940")
    url: BaseUrl | None = None
    app: str | None = None
    discovery: BaseUrl | None = None
    grants: Grants = ()
    signer: BaseUrl | None = None
    signer_authorization: SecretStr | None = None
    node: BaseUrl | None = None
    node_token: SecretStr | None = None
    budget: Money
    max_price: Money | None = None
    channel_capacity: Money | None = None
    idle_timeout: Duration = written("1m")

    @field_validator("listen")
    @classmethod
    def _is_loopback(cls, listen: Address) -> Address:
        if not listen.is_loopback:
            raise ValueError('whoever reaches it can spend, so use loopback: "127.0.0.1:8940"')
        return listen

    @field_validator("signer_authorization", "node_token")
    @classmethod
    def _fits_a_header(cls, secret: SecretStr | None) -> SecretStr | None:
        text = secret.get_secret_value() if secret else ""
        if not (text.isascii() and text.isprintable()):
            raise ValueError("must be one line of ASCII")
        return secret

    @model_validator(mode="after")
    def _is_complete(self) -> Self:
        if bool(self.url) == bool(self.app) or bool(self.app) != bool(self.discovery):
            raise ValueError("give either --url RUNNER_URL, or --app NAME with --discovery URL")
        if bool(self.signer) == bool(self.node):
            raise ValueError("give either --signer URL, for tickets, or --node URL, for credits")
        if self.node and not self.node_token:
            raise ValueError("--node needs the node's api.token in CE_API_TOKEN")
        if self.signer and self.channel_capacity:
            raise ValueError("--channel-capacity is for --node; tickets use no channel")
        return self
