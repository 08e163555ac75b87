"""Keeps a key in credit while a session by the second draws on it."""

import asyncio
import logging
from collections.abc import Awaitable, Callable

from ce_gateway import Refusal

log = logging.getLogger(__name__)

REFILL_SECONDS = 2


class KeyRefiller:
    """The task that tops a key up. The seller funds the session, so its end is not seen here."""

    opened = session_over = False

    def __init__(self, refill: Callable[[], Awaitable[object]]) -> None:
        self._task = asyncio.create_task(self._run(refill))

    def stop(self) -> None:
        self._task.cancel()

    async def _run(self, refill: Callable[[], Awaitable[object]]) -> None:
        while True:
            await asyncio.sleep(REFILL_SECONDS)
            try:
                await refill()
            except Refusal as refusal:
                if refusal.status < 500:
                    return log.warning("a live session is no longer funded: %r", refusal.message)
                log.warning("a top-up is late: %r", refusal.message)
