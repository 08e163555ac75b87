"""What a rail writes so that `ce-gateway pay` can buy with it, and all that it may import."""

from abc import ABC, abstractmethod
from collections.abc import Awaitable, Callable, Mapping, Sequence
from fractions import Fraction
from typing import Any, NamedTuple, Protocol

import aiohttp
import msgspec
from pydantic import BaseModel

from ce_gateway.commands import Flag
from ce_gateway.gateway import Gateway
from ce_gateway.money import Unit, Units
from ce_gateway_payer.answers import Answer, NoAnswer, call
from ce_gateway_payer.settings import HeaderSecret, Money
from ce_gateway_payer.spending.budget import Budget, Currency, Unsuitable

__all__ = [
    "Answer",
    "Budget",
    "Currency",
    "HeaderSecret",
    "Listed",
    "Money",
    "NoAnswer",
    "Proof",
    "Purchase",
    "Seller",
    "Unsuitable",
    "Wallet",
    "WalletContext",
    "WalletKind",
    "call",
]


class Seller(Protocol):
    """A runner. `app` is empty until a listing has named it."""

    url: str
    origin: str
    app: str

    def own(self, url: object, name: str) -> str:
        """A URL that it gave us. Raises `Unsuitable` unless that stays at its origin."""


class Listed(NamedTuple):
    """A price in a discovery record."""

    price: Units
    unit: Unit


class Proof(msgspec.Struct, frozen=True):
    """A signed payment. It is on disk from before it is sent until it is known to be taken."""

    headers: dict[str, str]
    amount: Fraction
    #: What `Purchase.reuse` needs to know of it, maybe in a later run.
    note: dict[str, str] = {}
    #: False if the money has moved already, and the headers only name the payer, as a key does.
    reusable: bool = True


class Purchase(ABC):
    """One challenge, as a wallet reads it."""

    #: What the challenge asks, for the call or for a second.
    price: Units
    #: None if only a listing can say. It is filled in before anything is signed.
    unit: Unit | None = "fixed"
    #: Whether the seller knew the payer, and so took its balance off a fixed price.
    net = False
    #: These two are empty for a seller that is not a gateway.
    manifest_id = ""
    payment_url = ""
    #: By the second, the next payment is due when this many seconds are left.
    lead = 4.0
    #: Whether `sign` tops a key up and returns that. By the second, it is then called again and
    #: again while the session lasts.
    by_key = False

    async def prepare(self) -> None:  # noqa: B027
        """Slow work that comes before `sign`. It is cancelled if the client leaves."""

    @abstractmethod
    async def sign(self, ceiling: Units) -> Proof | None:
        """The next payment, taken from the budget first. None if a top-up is not owed yet.

        `ceiling` is the most that the call, or one second, may cost.
        """

    def reuse(self, proof: Proof, same_terms: bool) -> "tuple[Purchase, Proof] | None":
        """How a proof that this seller did not take can pay for this challenge, if it can.

        `same_terms` says that it was signed for the same runner, unit and `price_usd`.
        """
        return (self, proof) if same_terms and proof.amount == self.price else None

    def was_taken(self, answer: Answer) -> bool | None:
        """Whether the seller used the proof up. None leaves that to the answer's status."""
        return None

    def too_early(self, refusal: Answer) -> bool:
        """The seller refused the proof. Says whether it will be good in a moment."""
        return False

    def too_late(self, answer: Answer) -> bool:
        """Whether a top-up was refused as out of date, so that only a new one can do."""
        return False


class Wallet(ABC):
    """A way to pay on one rail."""

    @abstractmethod
    async def payer(self) -> str:
        """Who pays. Balance tokens and unspent proofs are kept under this name."""

    @abstractmethod
    def read(
        self, seller: Seller, challenge: Answer, introduced: Mapping[str, str]
    ) -> Purchase | None:
        """Read a 402, and sign nothing. None if it has no offer on this rail."""

    async def introduce(self, seller: Seller) -> dict[str, str]:
        """Headers for a request that carries no proof."""
        return {}

    async def key_at(self, api: str) -> Mapping[str, str]:
        """The headers of a key that it has bought at `{api}/top-up`, to ask for its balance."""
        return {}

    def listed(self, record: Mapping[str, Any]) -> Listed | None:
        """This rail's price in a discovery record."""
        return None

    def discovery(self, url: str) -> tuple[str, Mapping[str, str]]:
        """The route to add to `--discovery`, and the headers to send there."""
        return "/discovery", {}


class WalletContext(NamedTuple):
    """What the proxy gives a wallet when it opens it."""

    #: Its `store` is in the user's state folder.
    gateway: Gateway
    budget: Budget
    #: For URLs that sellers supply.
    sellers: aiohttp.ClientSession
    #: Raises `ConfigError` for plain HTTP to a public address, unless the user allows that.
    require_safe: Callable[[str], Awaitable[None]]
    #: Puts the budget's total on disk. Await it before sending a payment from inside `sign`.
    save_total: Callable[[], Awaitable[None]]


class WalletKind(NamedTuple):
    """A way to pay. Giving the first of its `flags` chooses it."""

    #: The rail's, as gateways know it.
    name: str
    currency: Currency
    #: Each flag's `setting` is a field of `settings`.
    flags: Sequence[Flag]
    settings: type[BaseModel]
    open: Callable[[Any, WalletContext], Awaitable[Wallet]]
    #: The request headers that it sets. A client's own by these names are dropped.
    headers: Sequence[str] = ()
    #: Fields that come from the environment, and their variables.
    variables: Mapping[str, str] = {}
