"""The calls that wait on other replicas.

A replica hears of its own free slots first. Unless it knew of the others' calls, a busy one would
keep every slot for itself.
"""

import asyncio
from collections.abc import Callable
from contextlib import suppress
from typing import NamedTuple

import msgspec

from ce_gateway.apps.slots import Slots
from ce_gateway.store import Store, StoreUnavailable, encode
from ce_gateway.store.replicas import Replicas

#: Each replica's first waiters, by its id.
WAITING = "waiting"
MAX_HEADS = 100


class Head(NamedTuple):
    """The first waiter of a line. `priority` is negated, and `came` is in Unix nanoseconds."""

    app: str
    caller: str
    priority: int
    came: int


_decode = msgspec.json.Decoder(list[Head]).decode


class Rivals:
    #: The queue's own first waiters, and what it does once the others' have changed.
    heads: Callable[[], list[Head]]
    on_change: Callable[[], None]

    def __init__(self, store: Store, replicas: Replicas, slots: Slots) -> None:
        self._store = store
        self._replicas = replicas
        self._held = slots.held
        #: The others' first waiters, by app.
        self.waiting: dict[str, list[Head]] = {}
        self._by_replica: dict[str, list[Head]] = {}
        self._published: list[Head] | None = []
        self._publishing: asyncio.Task[None] | None = None

    async def start(self) -> None:
        if self._store.shared:
            await self._store.watch(WAITING, self._changed)

    def outrank(self, app: str, rank: tuple[int, int, int]) -> bool:
        heads = self.waiting[app]
        held = self._held
        return any((each.priority, held.get(each.caller, 0), each.came) < rank for each in heads)

    def publish(self) -> None:
        """One write is under way at a time, and changes meanwhile share the next."""
        if self._publishing is None:
            self._publishing = asyncio.create_task(self._publish())

    async def review(self) -> None:
        """Repeat a write that has failed, and forget the waiters of dead replicas."""
        self.publish()
        for replica in [each for each in self._by_replica if not self._replicas.alive(each)]:
            await self._write(replica, [])

    async def _publish(self) -> None:
        try:
            with suppress(StoreUnavailable):
                while (heads := self.heads()[:MAX_HEADS]) != self._published:
                    self._published = None
                    await self._write(self._replicas.id, heads)
                    self._published = heads
        finally:
            self._publishing = None

    async def _write(self, replica: str, heads: list[Head]) -> None:
        key = f"{WAITING}/{replica}"
        await self._store.transact(
            lambda tx: tx.put(key, encode(heads)) if heads else tx.delete(key)
        )

    def _changed(self, replica: str, value: bytes | None) -> None:
        if replica == self._replicas.id:
            return
        self._by_replica.pop(replica, None)
        if value is not None:
            self._by_replica[replica] = _decode(value)
        self.waiting = {}
        for heads in self._by_replica.values():
            for head in heads:
                self.waiting.setdefault(head.app, []).append(head)
        self.on_change()
