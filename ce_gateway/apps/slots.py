"""Capacity. A call or session takes a slot in its runner's count, and in those of its pools."""

import asyncio
from collections.abc import Iterable, Mapping
from weakref import WeakValueDictionary

import msgspec

from ce_gateway.store import Store, Transaction
from ce_gateway.store.replicas import Replicas

#: On a shared store: the counts, and the calls that have a slot in them, by their replica.
COUNTS, LEASES = "slots", "lease"
#: How long another replica may take to free the slot of a call that it has just answered.
RELEASE_LAG = 0.03


class CapacityExhausted(Exception):
    def __init__(self) -> None:
        super().__init__("the runner is at capacity")


class Count:
    """How many slots of a runner, a pool or the whole gateway are taken."""

    __slots__ = ("__weakref__", "limit", "name", "used")

    def __init__(self, name: str) -> None:
        self.name = name
        self.used = self.limit = 0


def free(counts: tuple[Count, ...]) -> int:
    return max(min([count.limit - count.used for count in counts]), 0)


class Slot(msgspec.Struct, eq=False):
    """A lease on a runner's capacity. On a shared store it is also claimed, in a transaction."""

    counts: tuple[Count, ...]
    is_held: bool = True

    @property
    def names(self) -> tuple[str, ...]:
        return tuple(count.name for count in self.counts if count.name)

    def release(self) -> None:
        if self.is_held:
            self.is_held = False
            for count in self.counts:
                count.used -= 1


class Slots:
    """This process's counts. Those of replicas lag, so a shared store has the last word."""

    def __init__(self, store: Store, replicas: Replicas) -> None:
        self.total = Count("")
        self.in_store = store.shared
        self._store = store
        self._replicas = replicas
        self._counts = WeakValueDictionary[str, Count]()
        self._of_others: dict[str, Slot] = {}

    async def start(self) -> None:
        await self._store.watch(LEASES, self._changed)

    def counts(self, limits: Mapping[str, int]) -> tuple[Count, ...]:
        """Those that a runner's work takes a slot in, its own first."""
        for count in (counts := self._named(limits))[:-1]:
            count.limit = limits[count.name]
        return counts

    def take(self, counts: tuple[Count, ...]) -> Slot | None:
        for count in counts:
            if count.used >= count.limit:
                return None
        for count in counts:
            count.used += 1
        return Slot(counts)

    def adopt(self, names: Iterable[str]) -> Slot:
        """Count a slot that another process has taken."""
        for count in (counts := self._named(names)):
            count.used += 1
        return Slot(counts)

    async def require_room(self, counts: tuple[Count, ...]) -> None:
        """Raise `CapacityExhausted`, unless a release that is under way makes room."""
        if self.in_store:
            await asyncio.sleep(RELEASE_LAG)
            await self._store.sync()
        if not free(counts):
            raise CapacityExhausted

    def require_claimable(self, tx: Transaction, slot: Slot) -> None:
        for count in slot.counts[:-1]:
            if int(tx.get(f"{COUNTS}/{count.name}") or 0) >= count.limit:
                raise CapacityExhausted

    def claim(self, tx: Transaction, names: Iterable[str], step: int = 1) -> None:
        """Count a slot in the store, or with a `step` of -1 give it back."""
        for name in names if self.in_store else ():
            if (used := int(tx.get(key := f"{COUNTS}/{name}") or 0) + step) > 0:
                tx.put(key, b"%d" % used)
            else:
                tx.delete(key)

    def lease(self, tx: Transaction, name: str, slot: Slot) -> None:
        """Claim the slot of a call. `name` starts with its replica's id and a dot."""
        self.claim(tx, slot.names)
        tx.put(f"{LEASES}/{name}", "\n".join(slot.names).encode())

    def end_lease(self, tx: Transaction, name: str) -> None:
        if (names := tx.get(f"{LEASES}/{name}")) is not None:
            self.claim(tx, names.decode().split("\n"), -1)
            tx.delete(f"{LEASES}/{name}")

    async def end_orphans(self) -> None:
        """Free the slots of calls whose replica has died."""

        def end_all(tx: Transaction) -> None:
            for name in names:
                self.end_lease(tx, name)

        if names := [name for name in self._of_others if not self._replicas.owns(name)]:
            await self._store.transact(end_all)

    def _named(self, names: Iterable[str]) -> tuple[Count, ...]:
        return *(self._counts.setdefault(name, Count(name)) for name in names), self.total

    def _changed(self, name: str, names: bytes | None) -> None:
        if (slot := self._of_others.pop(name, None)) is not None:
            slot.release()
        if names is not None and not name.startswith(self._replicas.id):
            self._of_others[name] = self.adopt(names.decode().split("\n"))
