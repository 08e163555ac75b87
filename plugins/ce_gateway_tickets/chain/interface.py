"""What the gateway needs of a chain. Amounts are wei."""

import asyncio
from abc import ABC, abstractmethod
from time import monotonic
from typing import NamedTuple

import msgspec

from ce_gateway import Refusal
from ce_gateway_tickets.protocol.keys import Sender
from ce_gateway_tickets.protocol.ticket import Params, Ticket

MAX_CACHED_FUNDS = 10_000
MAX_FUNDS_READS = 256
#: About what a redemption uses, with its L1 data. For planning: each one is estimated when due.
REDEMPTION_GAS = 300_000


class ChainUnavailable(Refusal):
    """A passing fault. `cause` is for the operator alone."""

    def __init__(self, cause: str) -> None:
        super().__init__(
            503,
            "the chain cannot be read; try again",
            reason="chain_unavailable",
            headers={"Retry-After": "1"},
        )
        self.cause = cause


class WrongChain(ChainUnavailable):
    """The node does not serve the chain that the settings describe."""


class Reverted(Exception):
    """A call would fail, for this reason."""


class Head(NamedTuple):
    """The state of the protocol at the newest block."""

    #: The L1 block, which ticket parameters and rounds are timed by.
    block: int
    #: The round for new tickets: the last that has a hash. It may lag behind `current_round`.
    round: int
    round_hash: bytes
    current_round: int
    #: For how many rounds, its own included, a ticket can be redeemed.
    validity: int
    paused: bool
    #: Those of `Chain.watched` that are in the active set.
    active: frozenset[bytes]
    #: Those that have no stake bonded to themselves. The contract pays them nothing.
    unregistered: frozenset[bytes] = frozenset()
    #: Whether `current_round` is. Until then nothing can be redeemed.
    initialized: bool = True
    #: The L1 block at which the tickets of `round` expire.
    deadline: int = 0

    def expired(self, creation_round: int) -> bool:
        return creation_round + self.validity <= self.current_round


class Funds(NamedTuple):
    """What backs a payer's tickets."""

    deposit: int
    reserve: int
    #: The part of the reserve that one recipient can still claim in this round.
    claimable: int
    withdraw_round: int

    def unlocking(self, head: Head) -> bool:
        """Whether the payer could withdraw before a new ticket is redeemed."""
        return 0 < self.withdraw_round <= head.current_round + 1


class Redeem(msgspec.Struct, tag=True):
    ticket: Ticket


class Fund(msgspec.Struct, tag=True):
    deposit: int
    reserve: int


class Unlock(msgspec.Struct, tag=True):
    pass


class CancelUnlock(msgspec.Struct, tag=True):
    pass


class Withdraw(msgspec.Struct, tag=True):
    pass


class WithdrawFees(msgspec.Struct, tag=True):
    amount: int


Call = Redeem | Fund | Unlock | CancelUnlock | Withdraw | WithdrawFees


class SignedTransaction(msgspec.Struct, frozen=True):
    """A transaction that can be sent any number of times, and runs at most once."""

    raw: bytes
    hash: bytes
    nonce: int
    gas: int = 0
    max_fee: int = 0
    tip: int = 0


class Receipt(NamedTuple):
    """The result of a mined transaction."""

    transaction: bytes
    succeeded: bool
    #: Whether no reorganisation can undo it.
    final: bool
    #: What a redemption really paid, which can be less than the face value.
    paid: int
    gas_cost: int = 0


class Chain(ABC):
    """A chain with Livepeer's contracts.

    Every read and write raises `ChainUnavailable` for a passing fault.
    """

    #: Tells this chain's stored winners and secrets from another's.
    name: str

    def __init__(self, poll_interval: float) -> None:
        self.watched: set[bytes] = set()
        #: The key that pays for redemptions, if this process sends them.
        self.redeemer: bytes | None = None
        #: As of the last poll: its wallet, and the base fee plus the going tip.
        self.gas_money = self.gas_price = 0
        #: Set while the node answers, but its clock stands still.
        self.stall: str | None = None
        self._poll_interval = poll_interval
        self._funds: dict[tuple[bytes, bytes], tuple[float, Funds]] = {}
        self._reads: dict[tuple[bytes, bytes], asyncio.Task[Funds]] = {}

    @abstractmethod
    def head(self) -> Head:
        """From memory."""

    @abstractmethod
    def earliest_time(self, block: int) -> float:
        """A Unix time before which `head` will not reach this L1 block."""

    @abstractmethod
    async def refresh(self) -> None:
        """Bring `head` up to date."""

    @abstractmethod
    async def read_funds(self, sender: bytes, recipient: bytes) -> Funds: ...

    @abstractmethod
    async def balance(self, address: bytes) -> int:
        """What is in its wallet."""

    @abstractmethod
    async def earned_fees(self, address: bytes) -> int:
        """What redemptions have paid it, less what it has withdrawn."""

    @abstractmethod
    async def is_used(self, ticket_hash: bytes) -> bool: ...

    @abstractmethod
    async def redemption(self, ticket: Ticket) -> Receipt | None:
        """A used ticket's part of the transaction that redeemed it. None if not found yet."""

    @abstractmethod
    async def nonce(self, address: bytes, at: str = "latest") -> int:
        """Its count of transactions as of the `latest` block, or with those `pending`."""

    @abstractmethod
    async def prepare(
        self, key: Sender, call: Call, nonce: int, budget: int | None = None
    ) -> SignedTransaction:
        """Try the call and sign it, but send nothing. Raises `Reverted`.

        Its gas can never cost more than `budget`.
        """

    @abstractmethod
    async def outbid(
        self, key: Sender, call: Call, stuck: SignedTransaction, budget: int | None = None
    ) -> SignedTransaction | None:
        """The same call and nonce with higher fees, or None if they can go no higher."""

    @abstractmethod
    async def send(self, signed: SignedTransaction) -> None:
        """If this raises, the transaction may have been sent all the same."""

    @abstractmethod
    async def holds(self, signed: SignedTransaction) -> bool:
        """Whether the node has it, mined or not."""

    @abstractmethod
    async def receipt(self, transaction_hash: bytes) -> Receipt | None:
        """None unless it is in a canonical block."""

    @abstractmethod
    async def close(self) -> None: ...

    def is_foreign(self, params: Params) -> bool:
        """Whether tickets on these parameters are known to be another chain's."""
        return False

    @property
    def fault(self) -> str | None:
        try:
            self.head()
        except ChainUnavailable as error:
            return error.cause
        return self.stall

    @property
    def redemption_cost(self) -> int:
        return REDEMPTION_GAS * self.gas_price

    async def funds(self, sender: bytes, recipient: bytes, admitted: bool = False) -> Funds:
        """As of one poll interval ago at most. Callers who ask at once share one read.

        Keys cost nothing, so strangers can fill the limit on reads. An `admitted` payer is exempt.
        """
        pair = sender, recipient
        if (known := self.known_funds(*pair)) is not None:
            return known
        if pair not in self._reads:
            if len(self._reads) >= MAX_FUNDS_READS and not admitted:
                raise ChainUnavailable("too many payers' funds are being read at once")
            self._reads[pair] = read = asyncio.create_task(self._remember_funds(pair))
            # Its callers may all have left by the time it fails.
            read.add_done_callback(lambda _: read.cancelled() or read.exception())
        return await asyncio.shield(self._reads[pair])

    def known_funds(self, sender: bytes, recipient: bytes) -> Funds | None:
        """What `funds` would return without asking the chain."""
        known = self._funds.get((sender, recipient))
        return known[1] if known is not None and monotonic() < known[0] else None

    def forget_funds(self) -> None:
        self._funds.clear()

    async def _remember_funds(self, pair: tuple[bytes, bytes]) -> Funds:
        try:
            funds = await self.read_funds(*pair)
        finally:
            del self._reads[pair]
        if len(self._funds) >= MAX_CACHED_FUNDS:
            self._funds.clear()
        self._funds[pair] = monotonic() + self._poll_interval, funds
        return funds
