"""The [chain] and [tickets] sections."""

from contextlib import suppress
from fractions import Fraction
from typing import TYPE_CHECKING, Annotated, Literal, Self

from pydantic import (
    AfterValidator,
    Field,
    PlainSerializer,
    PlainValidator,
    SecretStr,
    TypeAdapter,
    ValidationInfo,
    model_validator,
)

from ce_gateway import ConfigError
from ce_gateway.gateway import Config
from ce_gateway.money import exact
from ce_gateway.settings import (
    Amount,
    AnyCase,
    Interval,
    LocalPath,
    Section,
    http_url,
    read_text,
    written,
)

if TYPE_CHECKING:
    from ce_gateway_tickets.protocol.keys import Key

ARBITRUM = {
    "chain_id": 42161,
    "controller": "0xD8E8328501E9645d16Cf49539efC04f734606ee4",
    "eth_usd_feed": "0x639Fe6ab55C921f74e7fac1ee960C0B6293ba612",
}
DEV_WEI_PER_USD = 5 * 10**14


def _wei(value: object) -> int:
    amount = exact(value)
    if amount.denominator != 1 or not 0 < amount < 2**128:
        raise ValueError('must be a positive whole number of wei, such as "1000000000000"')
    return int(amount)


def _positive(value: Fraction) -> Fraction:
    if not value:
        raise ValueError("must be more than zero")
    return value


def _address(value: object) -> bytes:
    from ce_gateway_tickets.protocol.keys import checksummed, parse_address

    if not isinstance(value, str):
        raise ValueError('must be an address in quotes, such as "0x12...ef"')
    address, digits = parse_address(value), value.strip()[2:]
    if digits not in (digits.lower(), digits.upper(), checksummed(address)[2:]):
        raise ValueError("does not match its own checksum; look for a mistyped digit")
    if not any(address):
        raise ValueError("must not be the zero address")
    return address


PositiveAmount = Annotated[Amount, AfterValidator(_positive)]
Wei = Annotated[int, PlainValidator(_wei), PlainSerializer(str)]
Account = Annotated[bytes, PlainValidator(_address), PlainSerializer(lambda a: f"0x{a.hex()}")]


class ChainSettings(Section):
    network: Annotated[Literal["dev", "arbitrum", "custom"], AnyCase]
    rpc_url: SecretStr | None = None
    chain_id: int | None = Field(None, ge=1)
    controller: Account | None = None
    wei_per_usd: PositiveAmount | None = None
    eth_usd_feed: Account | None = None
    eth_usd_max_age: Interval = written("2h")
    poll_interval: Interval = written("5s")
    max_head_age: Interval = written("60s")
    max_stall: Interval = written("5m")
    max_fee_per_gas: Wei | None = None
    allow_public_dev: bool = False

    @property
    def is_dev(self) -> bool:
        return self.network == "dev"

    @model_validator(mode="before")
    @classmethod
    def _network_defaults(cls, given: object) -> object:
        if not isinstance(given, dict):
            return given
        network = str(given.get("network")).strip().lower()
        if network == "dev":
            return {"wei_per_usd": DEV_WEI_PER_USD} | given
        return ARBITRUM | given if network == "arbitrum" else given

    @model_validator(mode="after")
    def _fits_the_network(self) -> Self:
        if self.max_head_age <= self.poll_interval:
            raise ValueError("max_head_age must be longer than poll_interval")
        if self.is_dev:
            for name in ("rpc_url", "chain_id", "controller", "eth_usd_feed"):
                if getattr(self, name) is not None:
                    raise ValueError(f'"dev" is embedded; remove {name}, or choose another network')
            return self
        if self.rpc_url is None:
            raise ValueError(f'"{self.network}" needs rpc_url_file, a file with your node\'s URL')
        try:
            http_url(self.rpc_url.get_secret_value())
        except ValueError as error:
            raise ValueError(f"rpc_url {error}") from None
        if self.chain_id is None or self.controller is None:
            raise ValueError('"custom" needs chain_id and controller')
        if self.wei_per_usd is None and self.eth_usd_feed is None:
            raise ValueError('"custom" needs wei_per_usd or eth_usd_feed')
        return self


class KeySettings(Section):
    """The part of a section that names its key."""

    keystore_file: LocalPath | None = None
    keystore_password: SecretStr | None = None

    @model_validator(mode="before")
    @classmethod
    def _password_may_be_empty(cls, given: object, info: ValidationInfo) -> object:
        """geth allows that, though no other secret may be."""
        if not isinstance(given, dict):
            return given
        password, file = given.get("keystore_password"), given.get("keystore_password_file")
        if password is None and file is not None:
            with suppress(ValueError):
                path = TypeAdapter(LocalPath).validate_python(file, context=info.context)
                password = read_text(path)
        is_empty = isinstance(password, str) and not password.strip()
        return given | {"keystore_password": SecretStr("")} if is_empty else given

    def check_key(self, chain: ChainSettings, section: str) -> None:
        if self.keystore_file and self.keystore_file.is_file():
            self.unlock(section)
        elif not chain.is_dev:
            fault = f"{self.keystore_file} is not a file" if self.keystore_file else "is required"
            raise ConfigError(f"{section}.keystore_file: {fault}; make one with ce-gateway key new")

    @property
    def password(self) -> str:
        return self.keystore_password.get_secret_value() if self.keystore_password else ""

    def unlock(self, section: str) -> "Key":
        """The key in `keystore_file`."""
        from ce_gateway_tickets.protocol.geth import read_keystore

        assert self.keystore_file is not None
        try:
            return read_keystore(self.keystore_file, self.password)
        except ValueError as error:
            advice = f"; {section}.keystore_password_file is not set"
            forgotten = self.keystore_password is None and "password" in str(error)
            raise ConfigError(f"{section}.keystore_file: {error}{advice * forgotten}") from None


class TicketSettings(KeySettings):
    face_value: Wei = written(10**15)
    ticket_ev: Wei = written(10**12)
    recipient: Account | None = None
    redeemer: Account | None = None
    params_lifetime_blocks: int = Field(40, ge=3, le=3000)
    max_winners: int = Field(100_000, ge=1)
    fee_bump_after: Interval = written("60s")
    redeem_at_a_loss: bool = False

    @model_validator(mode="after")
    def _ev_is_within_face_value(self) -> Self:
        if self.ticket_ev > self.face_value:
            raise ValueError("ticket_ev must not be more than face_value")
        return self

    def check_settlement(self, config: Config) -> None:
        """Winners need exactly one way to become money."""
        chain = require_chain(config, "tickets")
        if config.has_hook("settle_winner"):
            if self.recipient is None:
                raise ConfigError("tickets.recipient: is required with a settle_winner plugin")
        elif bool(self.redeemer) != config.has_hook("sign_redemption"):
            raise ConfigError("tickets.redeemer and a sign_redemption plugin need each other")
        elif self.redeemer is None:
            self.check_key(chain, "tickets")


def require_chain(config: Config, section: str) -> ChainSettings:
    if (chain := config.section(ChainSettings)) is None:
        raise ConfigError(f'{section}: add a [chain] section; network = "dev" gives play money')
    return chain
