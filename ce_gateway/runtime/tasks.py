"""Background work that runs from the end of start-up until shutdown, and outlives its failures."""

import asyncio
import logging
from collections.abc import Awaitable, Callable, Generator, Iterable
from contextvars import Context
from time import monotonic
from types import coroutine
from typing import Any, TypeVar

from ce_gateway.errors import Refusal

log = logging.getLogger(__name__)

T = TypeVar("T")
Work = Callable[[], Awaitable[object]]


class Tasks:
    """`prepare` runs in each task's context, before the task does."""

    def __init__(self, prepare: Callable[[], object]) -> None:
        self._prepare = prepare
        self._waiting: list[Work] | None = []
        self._tasks: set[asyncio.Task[None]] = set()

    def spawn(self, work: Work) -> None:
        if self._waiting is not None:
            self._waiting.append(work)
            return
        # A context of its own, or its log lines would carry some request's id.
        (context := Context()).run(self._prepare)
        task = asyncio.create_task(_until_done(work), context=context)
        self._tasks.add(task)
        task.add_done_callback(self._tasks.discard)

    def every(self, seconds: float, work: Work, delay: bool) -> None:
        async def repeat() -> None:
            await asyncio.sleep(seconds * delay)
            while True:
                await _succeeds(work)
                await asyncio.sleep(seconds)

        self.spawn(repeat)

    def start(self) -> None:
        waiting = self._waiting or []
        self._waiting = None
        for work in waiting:
            self.spawn(work)

    def cancel(self) -> None:
        for task in self._tasks:
            task.cancel()

    async def stop(self) -> None:
        self.cancel()
        await asyncio.gather(*self._tasks, return_exceptions=True)


async def _until_done(work: Work) -> None:
    while not await _succeeds(work):
        await asyncio.sleep(1)


async def _succeeds(work: Work) -> bool:
    try:
        await work()
    except Refusal as refusal:
        log.debug("a background task will try again: %s", refusal.message)
    except Exception:
        log.exception("a background task failed, and will run again")
    else:
        return True
    return False


async def shielded(work: Awaitable[T]) -> T:
    """Finish `work` even if the client leaves, which cancels its handler."""
    return await asyncio.shield(detached(work))


def detached(work: Awaitable[T]) -> asyncio.Future[T]:
    task = asyncio.ensure_future(work)
    _shielded.add(task)
    task.add_done_callback(_finished)
    return task


async def all_of(work: Iterable[Awaitable[object]]) -> None:
    """Do it all at once. What is refused, as when the store is away, waits for the next round."""
    for outcome in await asyncio.gather(*work, return_exceptions=True):
        if isinstance(outcome, BaseException) and not isinstance(outcome, Refusal):
            raise outcome


async def to_the_end(work: Awaitable[T]) -> T:
    """Wait for `work` even if the caller is cancelled meanwhile, and raise that only afterwards."""
    task = asyncio.ensure_future(work)
    cancellation = None
    while not task.done():
        try:
            await asyncio.wait([task])
        except asyncio.CancelledError as error:
            cancellation = error
    if cancellation is not None:
        _finished(task)
        raise cancellation
    return task.result()


_shielded: set[asyncio.Future[Any]] = set()


def _finished(task: asyncio.Future[Any]) -> None:
    _shielded.discard(task)
    if not task.cancelled():
        task.exception()


async def until(condition: Callable[[], object], seconds: float) -> None:
    """Wait for `condition`, but no longer than this."""
    deadline = monotonic() + seconds
    while not condition() and monotonic() < deadline:
        await asyncio.sleep(0.003)


@coroutine
def next_stage() -> Generator[None, None, None]:
    """Let the other requests that are ready reach this point too.

    The processor runs a short stretch of code for many requests far faster than a long one for
    each. Four of these take a seventh off a metered call's CPU, and cost nothing under light load.
    """
    yield
