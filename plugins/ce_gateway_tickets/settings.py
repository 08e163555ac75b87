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
    address = parse_address(value)
    digits = value.strip()[2:]
    if digits not in (digits.lower(), digits.upper(), checksummed(address)[2:]):
        raise ValueError("does not match its own checksum; look for a mistyped digit")
    if not any(address):
        raise ValueError("must not be the zero address")
    return address


PositiveAmount = Annotated[Amount, AfterValidator(_positive)]
Wei = Annotated[int, PlainValidator(_wei), PlainSerializer(str)]
Account = Annotated[bytes, PlainValidator(_address), PlainSerializer(lambda a: f"0x{a.hex()}")]


class ChainSettings(Section):
    """The blockchain behind Livepeer tickets, which `[tickets]` and `[signer]` share."""

    network: Annotated[Literal["dev", "arbitrum", "custom"], AnyCase]
    """`dev` is play money, built into the gateway. `arbitrum` is Arbitrum One, where Livepeer's
    contracts are. `custom` is another Ethereum chain that has them."""
    rpc_url: SecretStr | None = None
    """An Ethereum node's http(s) URL. Required, except on `dev`. A call has 10 s and its answer 16
    MiB. In that time it is tried up to five times, unless the contract reverts or the node is down.
    A `Retry-After` of up to a minute is obeyed."""
    chain_id: int | None = Field(None, ge=1)
    """The chain's id. `custom` needs it."""
    controller: Account | None = None
    """The Livepeer contract that lists the others. `custom` needs it."""
    wei_per_usd: PositiveAmount | None = None
    """A fixed rate, in place of the feed. On `dev` the default is 5 * 10^14."""
    eth_usd_feed: Account | None = None
    """The contract that gives the rate: Chainlink's on `arbitrum`. `custom` needs this or
    `wei_per_usd`."""
    eth_usd_max_age: Interval = written("2h")
    """How long the feed's last update is good for. The feed is read every hour, and sooner if its
    update is about to pass this age."""
    poll_interval: Interval = written("5s")
    """How often the newest block, and each payer's funds, are read. A poll that finds a new block
    takes 6 RPC calls, or 10 with `[tickets]`; one that finds none takes 1, or 3. The first of a
    round, and each in a round with no hash, takes 3 more. Each payer that pays takes 3, and so does
    a 402 while gas is dear. At most 256 payers are read at once; beyond that a first payment gets
    503, but never a top-up."""
    max_head_age: Interval = written("60s")
    """If the node has not answered for this long, paid work gets 503. On `arbitrum`, a node whose
    newest block is over ten minutes old counts as down."""
    max_stall: Interval = written("5m")
    """If there has been no new block for this long, no tickets are taken."""
    max_fee_per_gas: Wei | None = None
    """The most to pay for gas, in wei. While the base fee is higher, winners wait. A transaction
    offers twice the base fee plus the tip that `eth_gasPrice` implies, with a gas limit of one and
    a half times the estimate."""
    allow_public_dev: bool = False
    """Lets other machines reach an orchestrator or signer that uses play money.
    A `service_url` that is not on loopback counts as that."""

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
    """The key, as geth's encrypted JSON of version 3. You need none on `dev`, or if a plugin holds
    the key. One from elsewhere may have the short key that old geth wrote, and take up to four
    times geth's standard work to open."""
    keystore_password: SecretStr | None = None
    """The keystore's password, which may be empty."""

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
    """Takes payment in Livepeer tickets. Its key signs redemptions and pays their gas."""

    face_value: Wei = written(10**15)
    """What a winner pays, in wei. If a redemption costs more than a twentieth of it, it is doubled
    until that is no longer so, up to a quarter of the payer's deposit or your share of its reserve.
    If gas would still take over a third, the payer gets 503."""
    ticket_ev: Wei = written(10**12)
    """The most expected value that one ticket may have, in wei. A larger amount is split into the
    fewest equal tickets that fit, and a payment holds at most 100."""
    recipient: Account | None = None
    """The account that is paid, which is the key's by default. It must be in Livepeer's active
    set."""
    redeemer: Account | None = None
    """The address of a key that a `sign_redemption` plugin holds, in place of `keystore_file`."""
    params_lifetime_blocks: int = Field(40, ge=3, le=3000)
    """For how many of Ethereum's blocks a 402 can be paid, and an hour at most."""
    max_winners: int = Field(100_000, ge=1)
    """How many winners may await redemption. At the limit, payments get 503."""
    fee_bump_after: Interval = written("60s")
    """How long a redemption may be stuck, or a winner wait, before the next try. A stuck one is
    signed again at the going fee, or an eighth more than before if that is higher. The fee stops at
    the lowest of four times the going fee, `chain.max_fee_per_gas`, what the wallet holds and what
    the winner pays. If the key is changed, the old key's unmined transactions are given up after
    ten times this."""
    redeem_at_a_loss: bool = False
    """Redeem every winner whatever gas costs, and never raise the face value."""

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
