"""A network's state, with the checks and moves of money that the rules share."""

from collections import Counter
from collections.abc import Callable
from hashlib import sha256

from msgspec.structs import replace

from ce_gateway_node.ledger.facts import Fact, Leg, StandingChange, Transaction
from ce_gateway_node.ledger.records import Entry, InsufficientFunds, Invalid, NetworkFull, Workload
from ce_gateway_node.ledger.state import Job, NetworkState

MAX_OPEN_LOCKS = 10_000
#: Every node holds every open bid in memory. Keys cost nothing, so the network has a limit too.
MAX_OWN_BID_BYTES, MAX_BID_BYTES = 32 << 20, 256 << 20

#: A rule checks a record and changes nothing. It returns the change, which cannot fail.
Effect = Callable[[], None]


def footprint(workload: Workload, grant: str | None) -> int:
    """About what a bid takes in memory, in a measure that is the same on every node."""
    variables = (text for pair in workload.env or () for text in pair)
    texts = (workload.image, grant or "", *(workload.cmd or ()), *variables)
    return 1024 + sum(64 + len(text) * (1 if text.isascii() else 4) for text in texts)


class Ledger:
    """A network's state, and the facts that changing it has left."""

    def __init__(self, state: NetworkState) -> None:
        self.state = state
        #: What has happened since the owner last emptied this list.
        self.facts: list[Fact] = []
        self._bid_bytes = 0
        self._own_bid_bytes = Counter[str]()
        for job in state.jobs.values():
            self.count_bid(job, +1)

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

    def require_room_to_bid(self, node: str, size: int) -> None:
        if self._own_bid_bytes[node] + size > MAX_OWN_BID_BYTES:
            raise Invalid(
                f"a node's open bids take at most {MAX_OWN_BID_BYTES >> 20} MiB; "
                "shorten cmd or env, or settle or expire some"
            )
        if self._bid_bytes + size > MAX_BID_BYTES:
            raise NetworkFull(
                f"the network's open bids take at most {MAX_BID_BYTES >> 20} MiB; try again later"
            )

    def count_bid(self, job: Job, sign: int) -> None:
        size = sign * footprint(job.workload, job.grant)
        self._bid_bytes += size
        self._own_bid_bytes[job.payer] += size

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
        self.record_standing(payer)
        self.record_standing(host)

    def record_standing(self, node: str) -> None:
        """Note that a node's standing has changed in this block."""
        standing = self.state.standings.edit(node)
        standing.first_height = standing.first_height or self.height
        standing.last_height = self.height
        self.facts.append(StandingChange(node, replace(standing)))

    def add_transaction(self, entry: Entry, amount: int = 0, *legs: Leg, kind: str = "") -> None:
        """Put a transaction in the open block. With no legs, it concerns its signer alone."""
        chain, origin = self.state.chain, entry.record.signer
        chain.pending += 1
        chain.digest = sha256((chain.digest + entry.id).encode()).hexdigest()
        kind = kind or type(entry.record.body).__name__
        legs = legs or (Leg(origin, "self"),)
        self.facts.append(
            Transaction(entry.position, entry.id, self.height, origin, kind, amount, legs)
        )
