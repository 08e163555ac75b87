"""Service time, which runs only while some gateway is up and can write to the store.

Meters, heartbeat TTLs and idle timeouts all read it, so an outage is neither billed nor counted
against anyone.
"""

from collections.abc import Callable
from time import monotonic

COAST_MS = 3000


class Clock:
    """Milliseconds of service. It coasts for three seconds after each `confirm`, then stops."""

    def __init__(self, source: Callable[[], float] = monotonic) -> None:
        self._source = source
        self._reading = 0
        self._read_at = source()

    def now(self) -> int:
        coasted = int((self._source() - self._read_at) * 1000)
        return self._reading + (coasted if coasted < COAST_MS else COAST_MS)

    @property
    def unconfirmed_for(self) -> float:
        return self._source() - self._read_at

    def confirm(self, stored: int) -> None:
        now = self.now()
        if stored > now or self.unconfirmed_for * 1000 >= COAST_MS:
            self._reading, self._read_at = max(stored, now), self._source()
        else:
            # Keep the fraction of a millisecond, or the clock would run slow.
            self._read_at += (now - self._reading) / 1000
            self._reading = now

    def stop_at(self, stored: int) -> None:
        """Show `stored` until the next `confirm`."""
        self._reading = stored - COAST_MS
        self._read_at = self._source() - COAST_MS / 1000 - 0.001

    def advance(self, seconds: float) -> None:
        """Skip ahead, for tests."""
        self._reading += round(seconds * 1000)
