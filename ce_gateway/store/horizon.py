"""The time up to which stored things may expire, which a wrong clock cannot hurry."""

import logging
import time

from ce_gateway.store import Store, Transaction

log = logging.getLogger(__name__)

KEY = "clock/horizon"
#: A wall clock that is further ahead than this has leapt, or the gateway was down that long.
LEAP_SECONDS = 600
#: How long the gateway must run after a leap before it believes the clock.
WAIT_SECONDS = 7 * 86400
SAVE_SECONDS, WARN_SECONDS = 300, 3600


class Horizon:
    """It follows the wall clock. After a leap it goes on from where it was, at the true rate."""

    def __init__(self, store: Store) -> None:
        self._store = store
        self._reading = 0.0
        self._read_at = time.monotonic()
        #: Its reading when the wall clock leapt, or 0 if the two agree.
        self._leapt_at = 0.0
        self._saved = self._warned_at = 0.0
        store.horizon = self.now

    async def start(self, last_known: float) -> None:
        """`last_known` is the Unix time at which a store with no horizon was last written."""
        stored = await self._store.get(KEY)
        self._reading, self._leapt_at = map(float, stored.split()) if stored else (last_known, 0)
        self._read_at, self._saved = time.monotonic(), self._reading if stored else 0

    def now(self) -> float:
        wall = time.time()
        elapsed = time.monotonic() - self._read_at
        self._read_at += elapsed
        self._reading += elapsed
        has_waited = self._leapt_at and self._reading - self._leapt_at > WAIT_SECONDS
        if wall - self._reading <= LEAP_SECONDS or has_waited:
            self._reading, self._leapt_at = wall, 0
        elif not self._leapt_at:
            self._leapt_at = self._reading
        return self._reading

    async def save(self) -> None:
        now = self.now()
        if self._leapt_at and now - self._warned_at > WARN_SECONDS:
            self._warned_at, days = now, (time.time() - now) / 86400
            log.log(
                logging.WARNING if days > 1 else logging.INFO,
                "the clock is %.2f days ahead of when the store was last used; if it is wrong, set "
                "it: nothing expires by it for another %.1f days",
                *(days, (self._leapt_at + WAIT_SECONDS - now) / 86400),
            )

        def write(tx: Transaction) -> None:
            tx.put(KEY, b"%d %d" % (now, self._leapt_at))

        if self._store.exists and abs(now - self._saved) > SAVE_SECONDS:
            await self._store.transact(write)
            self._saved = now
