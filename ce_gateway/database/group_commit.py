"""Group commit: jobs wait in order, and those that wait together share one write to the disk."""

import asyncio
from collections.abc import Awaitable, Callable, Sequence
from contextvars import Context
from functools import partial
from typing import Any, Generic, TypeVar

Job = TypeVar("Job")
#: A job's result, or what it raised.
Outcome = tuple[Any, Exception | None]
#: An outcome, or a future of one that the next group need not wait for.
Pending = Outcome | asyncio.Future[Outcome]

MAX_WAITING = 50_000
MAX_GROUP = 512
#: After a group of this size, the next may grow for `GATHER_STEPS` pauses.
BUSY_GROUP = 3
GATHER_STEPS = 5
GATHER_PAUSE = 0.003


def deliver(done: asyncio.Future[Any], outcome: Outcome) -> None:
    result, error = outcome
    if done.cancelled():
        return
    if error is None:
        done.set_result(result)
    elif isinstance(error, StopIteration):
        # A future refuses this one, which would strand the rest of the group.
        wrapped = RuntimeError("a job raised StopIteration")
        wrapped.__cause__ = error
        done.set_exception(wrapped)
    else:
        done.set_exception(error)


def _deliver_late(done: asyncio.Future[Any], outcome: asyncio.Future[Outcome]) -> None:
    deliver(done, outcome.result())


class Groups(Generic[Job]):
    """`commit` gets one group at a time, and returns each job's outcome.

    With `gathers`, a busy writer pauses to let its next group grow.
    """

    def __init__(
        self,
        commit: Callable[[list[Job]], Awaitable[Sequence[Pending]]],
        overflow: Callable[[], Exception],
        most: int = MAX_GROUP,
        gathers: bool = True,
    ) -> None:
        self._overflow = overflow
        self._commit = commit
        self._most = most
        self._gathers = gathers
        self._waiting: list[tuple[Job, asyncio.Future[Any]]] = []
        self._last_size = 0
        self._writer: asyncio.Task[None] | None = None

    def join(self, job: Job) -> asyncio.Future[Any]:
        """Cancelling the future does not stop the job."""
        done = asyncio.get_running_loop().create_future()
        if len(self._waiting) >= MAX_WAITING:
            done.set_exception(self._overflow())
            return done
        self._waiting.append((job, done))
        if self._writer is None:
            self._writer = asyncio.create_task(self._write(), context=Context())
        return done

    async def idle(self) -> None:
        while self._writer is not None:
            await asyncio.shield(self._writer)

    async def _write(self) -> None:
        try:
            while self._waiting:
                if self._gathers and self._last_size >= BUSY_GROUP:
                    await gather(lambda: len(self._waiting))
                group = self._waiting[: self._most]
                del self._waiting[: self._most]
                self._last_size = len(group)
                try:
                    outcomes = await self._commit([job for job, _ in group])
                except Exception as fault:
                    outcomes = [(None, fault)] * len(group)
                for (_, done), outcome in zip(group, outcomes, strict=True):
                    if isinstance(outcome, tuple):
                        deliver(done, outcome)
                    else:
                        outcome.add_done_callback(partial(_deliver_late, done))
        finally:
            self._writer = None


async def gather(waiting: Callable[[], int]) -> None:
    """Wait while jobs keep coming: a synced commit costs as much CPU as several requests."""
    size = 0
    for _ in range(GATHER_STEPS):
        if not size < waiting() < MAX_GROUP:
            return
        size = waiting()
        await asyncio.sleep(GATHER_PAUSE)
