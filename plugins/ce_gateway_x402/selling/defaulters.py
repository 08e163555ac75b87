"""Limits, and then bars, a payer who empties its wallet while the app works."""

import logging
import time

from ce_gateway import Refusal
from ce_gateway.metrics import Series
from ce_gateway.store import Store, Transaction
from ce_gateway_x402.settings import X402Settings

log = logging.getLogger(__name__)

#: Each record is the count of failures, and the Unix time at which they are forgotten.
_SPACE = "x402_defaulter"


class Defaulters:
    """The payers whose settlements have lately failed, in the store."""

    def __init__(self, settings: X402Settings, store: Store, bars: Series) -> None:
        self._settings, self._store, self._bars = settings, store, bars

    def admit(self, tx: Transaction, payer: str, open_calls: int) -> None:
        failures, seconds = _standing(tx, payer)
        if failures >= self._settings.failures_to_bar:
            text = f"this payer's settlements have failed, so it is barred for {seconds} s"
            raise Refusal(403, text, reason="payer_barred", headers={"Retry-After": str(seconds)})
        most = 1 if failures else self._settings.max_calls_per_payer
        if open_calls >= most:
            text = f"this payer may have {most} paid at once{', since one failed' * bool(failures)}"
            raise Refusal(429, text, reason="payer_limited", headers={"Retry-After": "1"})

    async def note_failure(self, payer: str, why: str) -> None:
        if await self._store.transact(lambda tx: self._count_failure(tx, payer)):
            self._bars.value += 1
            log.warning("x402: %s is barred; its last settlement failed with %s", payer, why)

    def _count_failure(self, tx: Transaction, payer: str) -> bool:
        """Whether this is the one that bars it."""
        failures = _standing(tx, payer)[0] + 1
        until = int(time.time() + self._settings.bar_time) + 1
        tx.put(f"{_SPACE}/{payer}", b"%d %d" % (failures, until), until)
        return failures == self._settings.failures_to_bar


def _standing(tx: Transaction, payer: str) -> tuple[int, int]:
    """Its failures, and the seconds until they are forgotten."""
    if (stored := tx.get(f"{_SPACE}/{payer}")) is None:
        return 0, 0
    failures, until = map(int, stored.split())
    seconds = until - int(time.time())
    return (failures, seconds) if seconds > 0 else (0, 0)
