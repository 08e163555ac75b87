"""Capacity. A call or session takes a slot in its runner's count, and in those of its pools."""

import asyncio
from collections.abc import Iterable, Mapping

from ce_gateway.apps.runner import Runner
from ce_gateway.store import Store, Transaction
from ce_gateway.store.replicas import Replicas

#: On a shared store: the counts, and the calls that have a slot in them, by their replica.
COUNTS, LEASES = "slots", "lease"
#: How long another replica may take to free the slot of a call that it has just answered.
RELEASE_LAG = 0.03


class CapacityExhausted(Exception):
    def __init__(self) -> None:
        super().__init__("the runner is at capacity")


class Slot:
    """A lease on a runner's capacity. On a shared store it is also claimed, in a transaction."""

    __slots__ = ("_slots", "names")

    def __init__(self, slots: "Slots", names: Iterable[str]) -> None:
        self._slots: Slots | None = slots
        self.names = names
        slots.taken += 1
        for name in names:
            slots.counts[name] = slots.counts.get(name, 0) + 1

    def release(self) -> None:
        slots, self._slots = self._slots, None
        if slots is not None:
            slots.taken -= 1
            for name in self.names:
                if left := slots.counts.pop(name) - 1:
                    slots.counts[name] = left


class Slots:
    """This process's counts. Those of replicas lag, so a shared store has the last word."""

    def __init__(self, limit: int, store: Store, replicas: Replicas) -> None:
        self.limit = limit
        self.taken = 0
        self.counts: dict[str, int] = {}
        self.in_store = store.shared
        self._store = store
        self._replicas = replicas
        self._of_others: dict[str, Slot] = {}

    async def start(self) -> None:
        await self._store.watch(LEASES, self._changed)

    def used(self, runner: Runner) -> int:
        return self.counts.get(f"runner:{runner.id}", 0)

    def free(self, runner: Runner) -> int:
        free = self.limit - self.taken
        for name, limit in runner.limits.items():
            if (left := limit - self.counts.get(name, 0)) < free:
                free = left
        return free if free > 0 else 0

    async def require_room(self, runner: Runner) -> None:
        """Raise `CapacityExhausted`, unless a release that is under way makes room."""
        if self.in_store:
            await asyncio.sleep(RELEASE_LAG)
            await self._store.sync()
        if not self.free(runner):
            raise CapacityExhausted

    def require_claimable(self, tx: Transaction, limits: Mapping[str, int]) -> None:
        for name, limit in limits.items() if self.in_store else ():
            if int(tx.get(f"{COUNTS}/{name}") or 0) >= limit:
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

    def _changed(self, name: str, names: bytes | None) -> None:
        if (slot := self._of_others.pop(name, None)) is not None:
            slot.release()
        if names is not None and not name.startswith(self._replicas.id):
            self._of_others[name] = Slot(self, names.decode().split("\n"))
