"""Capacity. A session takes a slot in its runner's count, and in those of the runner's pools."""

from collections.abc import Iterable

from ce_gateway.runners.runner import Runner
from ce_gateway.store import Transaction


class CapacityExhausted(Exception):
    def __init__(self) -> None:
        super().__init__("the runner is at capacity")


class Slots:
    """This process's counts, which include sessions that are still being opened."""

    def __init__(self, max_sessions: int) -> None:
        self._max_sessions = max_sessions
        self._sessions = 0
        self._used: dict[str, int] = {}

    def used(self, runner: Runner) -> int:
        return self._used.get(f"runner:{runner.id}", 0)

    def free(self, runner: Runner) -> int:
        free = self._max_sessions - self._sessions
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


def take_shared(tx: Transaction, limits: dict[str, int]) -> None:
    """Replicas' own counts lag, so the store has the last word."""
    for name, limit in limits.items():
        used = int(tx.get(f"slots/{name}") or 0)
        if used >= limit:
            raise CapacityExhausted
        tx.put(f"slots/{name}", b"%d" % (used + 1))


def give_back_shared(tx: Transaction, names: Iterable[str]) -> None:
    for name in names:
        left = int(tx.get(f"slots/{name}") or 1) - 1
        if left:
            tx.put(f"slots/{name}", b"%d" % left)
        else:
            tx.delete(f"slots/{name}")
