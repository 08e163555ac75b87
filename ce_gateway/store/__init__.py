"""The store: runners, sessions, balances, replay guards and rails' records.

It holds bytes under keys of the form `space/name`, and changes them only in transactions. The
rules are Python functions over a `Transaction`, so they are written once for every store.
"""

import os
import time
from abc import ABC, abstractmethod
from collections.abc import AsyncGenerator, Awaitable, Callable, Iterable
from typing import NamedTuple, TypeVar

import msgspec

from ce_gateway.errors import ConfigError, Refusal

__all__ = ["Entry", "Row", "Store", "StoreUnavailable", "Transaction", "Watcher"]

T = TypeVar("T")
Watcher = Callable[[str, bytes | None], None]
Change = Callable[["Transaction"], T]
#: An entry's key in UTF-8, its value, and its `keep_until`.
Row = tuple[bytes, bytes, int | None]

#: Present once every entry is in the current format.
MIGRATED = "format/3"
#: The space of `Store.secret`.
SECRETS = "secret"

encode = msgspec.json.Encoder().encode


class StoreUnavailable(Refusal):
    """A passing fault. With a shared store, the transaction may have been applied all the same."""

    def __init__(self) -> None:
        super().__init__(
            503,
            "the gateway's store is unavailable; try again",
            reason="store_unavailable",
            headers={"Retry-After": "1"},
        )


class Entry(NamedTuple):
    value: bytes
    keep_until: int | None


class Transaction:
    """Reads see the transaction's own writes. Nothing is written if its function raises."""

    __slots__ = ("_read", "is_tentative", "writes")

    def __init__(self, read: Callable[[str], bytes | None]) -> None:
        self._read = read
        self.writes: dict[str, Entry | None] = {}
        self.is_tentative = False

    def get(self, key: str) -> bytes | None:
        if key in self.writes:
            entry = self.writes[key]
            return None if entry is None else entry.value
        return self._read(key)

    def put(self, key: str, value: bytes, keep_until: int | None = None) -> None:
        """`keep_until` is Unix time. The store forgets the entry at some moment after it."""
        self.writes[key] = Entry(value, keep_until)

    def delete(self, key: str) -> None:
        self.writes[key] = None

    def load(self, key: str, decode: Callable[[bytes], T]) -> T | None:
        """A frozen struct. A store may keep it in memory, and decode it only once."""
        stored = self.get(key)
        return None if stored is None else decode(stored)

    def save(self, key: str, value: msgspec.Struct) -> None:
        """Put a frozen struct, as JSON. A store may encode only the last of several."""
        self.put(key, encode(value))

    def mark_tentative(self, key: str) -> None:
        """Nothing may rest on this key's value until that is durable, on a standby too."""
        self.is_tentative = True

    def later(self, write: Callable[["Transaction", list[T]], None], item: T) -> None:
        """Have `write` store `item` in the same commit. A store may batch a whole group's."""
        write(self, [item])


class Store(ABC):
    #: Whether other processes change it too.
    shared = False
    #: Where other replicas reach this one's orchestrator listener, if not at its own address.
    replica_url: str | None = None
    #: Why the last write failed, until one succeeds.
    fault: str | None = None
    #: The Unix time up to which `keep_until` has come. The gateway's own waits after a leap.
    horizon: Callable[[], float] = time.time

    @property
    def exists(self) -> bool:
        """False for a store that is made at its first write, until then."""
        return True

    @abstractmethod
    def transact(self, change: Change[T]) -> Awaitable[T]:
        """Run `change` atomically; return its result once it is durable and watchers have run.

        Changes run in the order in which they are given, and maybe several times, on stale values
        too: give one no other effect. Cancelling the caller does not undo it. Raises what `change`
        raises, or `StoreUnavailable`.
        """

    @abstractmethod
    async def scan(self, space: str) -> dict[str, bytes]:
        """Every entry of a space, by name."""

    @abstractmethod
    async def watch(self, space: str, watcher: Watcher) -> None:
        """Call `watcher(name, value)` for each entry now, then for each change, in commit order.

        A deletion has the value None. Forgetting an entry past `keep_until` is not reported.
        """

    @abstractmethod
    async def sync(self) -> None:
        """Return once watchers have seen everything that any process has committed."""

    @abstractmethod
    async def close(self) -> None: ...

    async def page(
        self, space: str, first: str, past: str, limit: int, backwards: bool = False
    ) -> list[tuple[str, bytes]]:
        """Entries from `first` to just before `past`, in the order of their names.

        It is for spaces whose name starts with `sorted_`, which may be far too large to scan.
        """
        within = (each for each in (await self.scan(space)).items() if first <= each[0] < past)
        return sorted(within, reverse=backwards)[:limit]

    async def excess(self, space: str, first: str) -> int:
        """How many more entries a `sorted_` space has, from `first` on, than this store wants."""
        return 0

    def snapshot(self) -> AsyncGenerator[list[Row], None]:
        """Every entry as of one moment, in pages, while others write. One may come twice."""
        raise ConfigError("this store cannot be backed up or restored by ce-gateway")

    async def revision(self) -> bytes:
        """Of a shared store: it changes with every write."""
        raise ConfigError("this store cannot be restored by ce-gateway")

    async def replace(self, pages: Iterable[list[Row]], revision: bytes) -> None:
        """Of a shared store: hold just these entries, or if it has changed, raise `ConfigError`."""
        raise ConfigError("this store cannot be restored by ce-gateway")

    async def get(self, key: str) -> bytes | None:
        return await self.transact(lambda tx: tx.get(key))

    async def secret(self, name: str) -> bytes:
        """32 random bytes that stay the same across restarts and replicas."""
        key = f"{SECRETS}/{name}"
        fresh = os.urandom(32)

        def get_or_make(tx: Transaction) -> bytes:
            if (known := tx.get(key)) is not None:
                return known
            tx.put(key, fresh)
            return fresh

        return await self.transact(get_or_make)
