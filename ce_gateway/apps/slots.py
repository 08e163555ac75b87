"""Capacity. A call or session takes a slot in its runner's count, and in those of its pools."""

import asyncio
from collections.abc import Callable, Iterable, Mapping
from contextlib import suppress
from functools import lru_cache
from ipaddress import IPv6Network
from typing import Protocol
from weakref import WeakValueDictionary

import msgspec

from ce_gateway.errors import Refusal
from ce_gateway.store import Store, Transaction, encode
from ce_gateway.store.replicas import Replicas

#: On a shared store: the counts, and the calls that have a slot in them, by their replica.
COUNTS, LEASES = "slots", "lease"
#: How long another replica may take to free the slot of a call that it has just answered.
RELEASE_LAG = 0.03
#: Its caller, and then the names of its counts.
_decode_lease = msgspec.json.Decoder(list[str]).decode


class CapacityExhausted(Refusal):
    def __init__(self) -> None:
        super().__init__(503, "the runner is at capacity", reason="capacity_exhausted")


class Count:
    """How many slots of a runner, a pool or the whole gateway are taken."""

    __slots__ = ("__weakref__", "limit", "name", "used", "watchers")

    def __init__(self, name: str) -> None:
        self.name = name
        self.used = self.limit = 0
        #: Told when a runner's own count changes.
        self.watchers: list[Callable[[], None]] = []


class Waiting(Protocol):
    """The queue, as slots tell it of their changes."""

    def serve(self) -> None: ...
    def held_changed(self, caller: str) -> None: ...


@lru_cache(4096)
def caller_at(address: str) -> str:
    """Whom a call with no payer counts for. One IPv6 client has a whole /64 to call from."""
    with suppress(ValueError):
        return str(IPv6Network(f"{address}/64", strict=False))
    return address


def free(counts: tuple[Count, ...]) -> int:
    return max(min([count.limit - count.used for count in counts]), 0)


class Slot(msgspec.Struct, eq=False):
    """A lease on a runner's capacity. On a shared store it is also claimed, in a transaction."""

    slots: "Slots"
    counts: tuple[Count, ...]
    #: The payer or the address that holds it.
    caller: str
    is_held: bool = True

    @property
    def names(self) -> tuple[str, ...]:
        return tuple(count.name for count in self.counts if count.name)

    def release(self) -> None:
        if not self.is_held:
            return
        self.is_held, slots, caller = False, self.slots, self.caller
        for count in self.counts:
            count.used -= 1
        for watcher in self.counts[0].watchers:
            watcher()
        if (queue := slots.queue) is not None:
            # Its caller still counts as holding it, so that a lone slot changes hands too.
            queue.serve()
        if rest := slots.held.pop(caller) - 1:
            slots.held[caller] = rest
        if queue is not None:
            queue.held_changed(caller)


class Slots:
    """This process's counts. Those of replicas lag, so a shared store has the last word."""

    def __init__(self, store: Store, replicas: Replicas) -> None:
        self.total = Count("")
        self.in_store = store.shared
        #: How many each caller has, on all replicas.
        self.held: dict[str, int] = {}
        #: Set while any call waits, on any replica.
        self.queue: Waiting | None = None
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

    def take(self, counts: tuple[Count, ...], caller: str) -> Slot:
        """The caller has seen that there is room."""
        for count in counts:
            count.used += 1
        for watcher in counts[0].watchers:
            watcher()
        self.held[caller] = self.held.get(caller, 0) + 1
        if self.queue is not None:
            self.queue.held_changed(caller)
        return Slot(self, counts, caller)

    def adopt(self, names: Iterable[str], caller: str) -> Slot:
        """Count a slot that another process has taken."""
        return self.take(self._named(names), caller)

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
        tx.put(f"{LEASES}/{name}", encode((slot.caller, *slot.names)))

    def end_lease(self, tx: Transaction, name: str) -> None:
        if (names := tx.get(f"{LEASES}/{name}")) is not None:
            self.claim(tx, _decode_lease(names)[1:], -1)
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
            caller, *counts = _decode_lease(names)
            self._of_others[name] = self.adopt(counts, caller)
