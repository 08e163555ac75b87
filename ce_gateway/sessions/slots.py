"""Capacity. A session takes a slot in its runner's count, and in those of the runner's pools."""

import asyncio
from collections.abc import Iterable

from ce_gateway.runners.runner import Runner
from ce_gateway.store import Store, Transaction

#: How long another replica may take to free the slot of a call that it has just answered.
RELEASE_LAG = 0.03


class CapacityExhausted(Exception):
    def __init__(self) -> None:
        super().__init__("the runner is at capacity")


class Slots:
    """This process's counts, which include sessions that are still being opened."""

    #: Whether every session must be stored, for its slot to count.
    in_store = False

    def __init__(self, max_sessions: int) -> None:
        self.max_sessions = max_sessions
        self._sessions = 0
        self._used: dict[str, int] = {}

    def used(self, runner: Runner) -> int:
        return self._used.get(f"runner:{runner.id}", 0)

    def free(self, runner: Runner) -> int:
        free = self.max_sessions - self._sessions
        for name, limit in runner.limits.items():
            if (left := limit - self._used.get(name, 0)) < free:
                free = left
        return free if free > 0 else 0

    def take(self, names: Iterable[str]) -> None:
        self._sessions += 1
        for name in names:
            self._used[name] = self._used.get(name, 0) + 1

    def give_back(self, names: Iterable[str]) -> None:
        self._sessions -= 1
        for name in names:
            if left := self._used.pop(name) - 1:
                self._used[name] = left

    def claim(self, tx: Transaction, limits: dict[str, int]) -> None:
        """Take the slots in the transaction that opens a session."""

    def unclaim(self, tx: Transaction, names: Iterable[str]) -> None:
        """Give them back in the one that ends it."""

    async def catch_up(self) -> None:
        """Learn of slots that have just been freed elsewhere."""


class SharedSlots(Slots):
    """Replicas' own counts lag, so the store has the last word."""

    in_store = True

    def __init__(self, max_sessions: int, store: Store) -> None:
        super().__init__(max_sessions)
        self._store = store

    def claim(self, tx: Transaction, limits: dict[str, int]) -> None:
        for name, limit in limits.items():
            used = int(tx.get(f"slots/{name}") or 0)
            if used >= limit:
                raise CapacityExhausted
            tx.put(f"slots/{name}", b"%d" % (used + 1))

    def unclaim(self, tx: Transaction, names: Iterable[str]) -> None:
        for name in names:
            left = int(tx.get(f"slots/{name}") or 1) - 1
            if left:
                tx.put(f"slots/{name}", b"%d" % left)
            else:
                tx.delete(f"slots/{name}")

    async def catch_up(self) -> None:
        await asyncio.sleep(RELEASE_LAG)
        await self._store.sync()
