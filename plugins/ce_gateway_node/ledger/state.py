"""The live state of a network: what the rules need in memory to judge the next record."""

from collections.abc import Iterator
from enum import StrEnum
from typing import Any, Generic, TypeVar

from msgspec import Struct, field

from ce_gateway_node.ledger.records import Workload

V = TypeVar("V")


class TrackedRows(dict[str, V], Generic[V]):
    """A dict that remembers which rows were given out for change, so that only those are saved."""

    def __init__(self, row: type[V]) -> None:
        self.row = row
        self.changed: dict[str, V] = {}

    def put(self, key: str, value: V) -> V:
        self[key] = self.changed[key] = value
        return value

    def edit(self, key: str) -> V:
        return self.put(key, self.view(key))

    def view(self, key: str) -> V:
        """The row, or a blank one that is not kept."""
        return self[key] if key in self else self.row()

    def retire(self, key: str) -> V:
        value = self.changed[key] = self.pop(key)
        return value


class ChainState(Struct):
    """The network's fixed rules, its tip and its open block."""

    network: str
    block_ms: int
    burn_bps: int
    hash: str
    slot: int
    height: int = 0
    emitted: int = 0
    burned: int = 0
    #: The open block: how many transactions it has, and a running digest of their ids.
    pending: int = 0
    digest: str = ""


class Account(Struct, omit_defaults=True):
    """A node's balance, and what is locked of it."""

    balance: int = 0
    locked_bids: int = 0
    locked_channels: int = 0
    bond: int = 0
    open_locks: int = 0
    nonce: int = 0

    @property
    def free(self) -> int:
        return self.balance - self.locked_bids - self.locked_channels - self.bond


class Standing(Struct):
    """A node's all-time record of work."""

    jobs_hosted: int = 0
    jobs_paid: int = 0
    heartbeats_hosted: int = 0
    heartbeats_paid: int = 0
    expiries: int = 0
    earned: int = 0
    spent: int = 0
    first_height: int = 0
    last_height: int = 0


class Stage(StrEnum):
    """How far a job has come."""

    PENDING = "pending"
    CLAIMED = "claimed"
    RUNNING = "running"
    EXITED = "awaiting_settlement"
    SETTLED = "settled"
    FAILED = "failed"


class Job(Struct, kw_only=True):
    """A bid or a deployment, from its offer to its end."""

    id: str
    position: int
    payer: str
    bid: int
    workload: Workload
    deployed: bool
    grant: str | None
    host: str | None
    #: The height from which expiry is counted: the bid's, or the last heartbeat's.
    height: int
    created_ms: int
    started_ms: int = 0
    stage: Stage = Stage.PENDING
    container: str | None = None
    failure: str | None = None
    withdrawn: bool = False
    paid: int = 0

    @property
    def waiting(self) -> bool:
        return self.stage in (Stage.PENDING, Stage.CLAIMED)

    @property
    def under_way(self) -> bool:
        return self.stage in (Stage.CLAIMED, Stage.RUNNING)


class Channel(Struct):
    """Credits that a payer has locked for one host."""

    payer: str
    host: str
    capacity: int
    expiry_height: int


class Peer(Struct):
    """What a node's signals have said."""

    next_signal: int = 0
    #: When its capacity was last announced, and 0 if never.
    seen_ms: int = 0
    cpu_cores: int = 0
    mem_mb: int = 0
    running_jobs: int = 0
    tags: list[str] = field(default_factory=list)
    tunnel_url: str | None = None


class NetworkState:
    """Every table of the ledger."""

    def __init__(self, chain: ChainState) -> None:
        self.chain = chain
        self.accounts = TrackedRows(Account)
        self.standings = TrackedRows(Standing)
        self.jobs = TrackedRows(Job)
        self.channels = TrackedRows(Channel)
        #: Channels that end in the open block.
        self.ending = TrackedRows(Channel)
        #: The height at which each unbonding node's bond is freed.
        self.unbonding = TrackedRows(int)
        #: By "issuer:nonce".
        self.revoked = TrackedRows(bool)
        self.peers = TrackedRows(Peer)

    def tables(self) -> Iterator[tuple[str, TrackedRows[Any]]]:
        return ((name, each) for name, each in vars(self).items() if isinstance(each, TrackedRows))
