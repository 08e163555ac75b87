"""Moving money, and the trail of blocks and transactions that it leaves."""

from collections.abc import Callable
from hashlib import sha256
from typing import NamedTuple

from msgspec import Struct
from msgspec.structs import replace

from ce_gateway_node.records import Entry, InsufficientFunds, Invalid, kind_of
from ce_gateway_node.state import Standing, State

MAX_OPEN_LOCKS = 10_000

#: A rule checks a record and changes nothing. It returns the change, which cannot fail.
Effect = Callable[[], None]


class Leg(NamedTuple):
    """A transaction as one node sees it."""

    node: str
    direction: str
    counterparty: str | None = None


class Transaction(Struct):
    position: int
    id: str
    height: int
    origin: str
    kind: str
    amount: int
    legs: tuple[Leg, ...]


class Block(Struct):
    position: int
    index: int
    hash: str
    prev_hash: str
    timestamp: int
    miner: str
    tx_count: int


class Milestone(Struct):
    """A node's standing after a transaction."""

    node: str
    standing: Standing


Fact = Transaction | Block | Milestone


def between(payer: str, payee: str) -> tuple[Leg, ...]:
    if payer == payee:
        return (Leg(payer, "self", payer),)
    return Leg(payer, "out", payee), Leg(payee, "in", payer)


class Books:
    def __init__(self, state: State) -> None:
        self.state = state
        #: What has happened since the owner last emptied this list.
        self.facts: list[Fact] = []

    @property
    def height(self) -> int:
        """Of the open block, in which the next transaction will confirm."""
        return self.state.chain.height + 1

    def require_free(self, node: str, field: str, amount: int) -> None:
        free = self.state.accounts.view(node).free
        if amount > free:
            raise InsufficientFunds(f"{field} is {amount}, and the free balance is {free}")

    def require_room_to_lock(self, node: str) -> None:
        if self.state.accounts.view(node).open_locks >= MAX_OPEN_LOCKS:
            raise Invalid(f"a node has at most {MAX_OPEN_LOCKS} open bids and channels")

    def pay(self, payer: str, host: str, gross: int, *, heartbeat: bool = False) -> None:
        state = self.state
        burn = gross * state.chain.burn_bps // 10_000
        state.accounts.edit(payer).balance -= gross
        state.accounts.edit(host).balance += gross - burn
        state.chain.burned += burn
        paying, hosting = state.standings.edit(payer), state.standings.edit(host)
        paying.spent += gross
        hosting.earned += gross - burn
        if heartbeat:
            paying.heartbeats_paid += 1
            hosting.heartbeats_hosted += 1
        else:
            paying.jobs_paid += 1
            hosting.jobs_hosted += 1
        self.mark(payer)
        self.mark(host)

    def mark(self, node: str) -> None:
        """Note that a node's standing has changed in this block."""
        standing = self.state.standings.edit(node)
        standing.first_height = standing.first_height or self.height
        standing.last_height = self.height
        self.facts.append(Milestone(node, replace(standing)))

    def post(self, entry: Entry, amount: int = 0, *legs: Leg, kind: str = "") -> None:
        """Put a transaction in the open block. With no legs, it concerns its signer alone."""
        chain, origin = self.state.chain, entry.record.signer
        chain.pending += 1
        chain.digest = sha256((chain.digest + entry.id).encode()).hexdigest()
        kind = kind or kind_of(entry.record.body)
        legs = legs or (Leg(origin, "self"),)
        self.facts.append(
            Transaction(entry.position, entry.id, self.height, origin, kind, amount, legs)
        )
