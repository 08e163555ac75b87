"""Changes that must be stored however long that takes, such as the charge for a served call."""

import asyncio
import logging
from collections.abc import Callable
from functools import partial
from typing import Any

from ce_gateway.runtime.tasks import until
from ce_gateway.store import Change, Store, StoreUnavailable, T
from ce_gateway.store.local import RETRY_SECONDS, LocalStore

log = logging.getLogger(__name__)

#: How long a shutdown waits for a store that is away.
LAST_CHANCE_SECONDS = 2
CATCH_UP_SECONDS = 0.25


class Backlog:
    """Nobody waits for these changes. Each must be harmless to run twice."""

    def __init__(self, store: Store) -> None:
        self.store = store
        #: The store, if it can run a change at once and write it a moment later.
        self.local = store if isinstance(store, LocalStore) else None
        self._unstored: dict[Change[Any], object] = {}

    def add(
        self, change: Change[T], then: Callable[[T], object] | None = None, subject: object = None
    ) -> None:
        """`then` gets the result once it is durable. `subject` is logged if it never is."""
        self._unstored[change] = subject
        if self.local is None:
            attempt = asyncio.ensure_future(self.store.transact(change))
            attempt.add_done_callback(partial(self._tried, change, then))
            return
        try:
            self.local.apply(change, then, subject)
        except StoreUnavailable:
            self._retry(change, then)
        except Exception:
            log.exception("a change could not be stored: %s", subject)
        else:
            del self._unstored[change]

    async def catch_up(self) -> None:
        """Wait a moment for what has been added so far, unless the store is failing."""
        if self.store.fault is None:
            stored = asyncio.Event()
            self.add(lambda tx: None, lambda _: stored.set())
            await until(stored.is_set, CATCH_UP_SECONDS)

    async def close(self) -> int:
        """Log what could not be stored, and return how many changes that is."""
        await until(lambda: not self._unstored, LAST_CHANCE_SECONDS)
        lost = [*filter(None, self._unstored.values())]
        self._unstored.clear()
        if self.local is not None:
            lost += await self.local.flush()
        for subject in lost:
            log.error("the store is failing, so this is given up: %s", subject)
        return len(lost)

    def _tried(
        self, change: Change[T], then: Callable[[T], object] | None, attempt: asyncio.Future[T]
    ) -> None:
        if attempt.cancelled() or isinstance(attempt.exception(), StoreUnavailable):
            return self._retry(change, then)
        if (error := attempt.exception()) is not None:
            log.error("a change could not be stored: %s", self._unstored[change], exc_info=error)
            return
        self._unstored.pop(change, None)
        if then is not None:
            then(attempt.result())

    def _retry(self, change: Change[T], then: Callable[[T], object] | None) -> None:
        def again() -> None:
            if change in self._unstored:
                self.add(change, then, self._unstored[change])

        asyncio.get_running_loop().call_later(RETRY_SECONDS, again)
