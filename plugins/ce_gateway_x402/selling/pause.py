"""Stops sales while the facilitator approves proofs and does not settle them."""

import logging
from math import ceil
from time import monotonic

from ce_gateway import Refusal, hookimpl
from ce_gateway.metrics import Series
from ce_gateway_x402.facilitators.interface import NoVerdict

log = logging.getLogger(__name__)

FAILURES_TO_PAUSE = 3
FIRST_SECONDS, LONGEST_SECONDS = 5, 300
#: After a pause, one call in this long is let in, since only a settlement shows that they work.
TRIAL_SECONDS = 5


class Pause:
    """One process's count of failed settlements, for each of which the app has worked unpaid."""

    def __init__(self, gauge: Series) -> None:
        self._gauge = gauge
        self._failures = 0
        #: Empty unless sales are paused.
        self._why = ""
        self._seconds = self._ends_at = self._next_trial_at = 0.0

    @hookimpl
    def status_fields(self) -> dict[str, object]:
        return {"x402_paused": self._why or None}

    @hookimpl
    def needs_attention(self) -> list[dict[str, str]]:
        what = f"Sales are paused, since the facilitator is not settling payments: {self._why}"
        advice = "Check the facilitator, and your account with it."
        concern = {"kind": "rail", "subject": "x402", "what": what, "advice": advice}
        return [concern] if self._why else []

    def refusal(self) -> Refusal | None:
        """None if the call may go on, be it as a trial."""
        if not self._why:
            return None
        if (wait := self._next_trial_at - monotonic()) <= 0:
            self._next_trial_at = monotonic() + TRIAL_SECONDS
            return None
        text = f"x402 is paused, since the facilitator is not settling payments: {self._why}"
        return Refusal(503, text, reason="x402_paused", headers={"Retry-After": str(ceil(wait))})

    def note_failure(self, error: NoVerdict) -> None:
        self._failures += 1
        is_due = self._why or error.lasts or self._failures >= FAILURES_TO_PAUSE
        # Calls that were already open when a pause began do not lengthen it.
        if is_due and monotonic() >= self._ends_at:
            self._seconds = min(2 * self._seconds or FIRST_SECONDS, LONGEST_SECONDS)
            self._ends_at = self._next_trial_at = monotonic() + self._seconds
            self._why = str(error)
            self._gauge.value = 1
            text = "x402 is paused for %d s, since the facilitator is not settling payments: %s"
            log.error(text, self._seconds, error)

    def note_success(self) -> None:
        if self._why:
            log.info("x402 sells again, since the facilitator has settled a payment")
        self._why = ""
        self._failures = self._gauge.value = 0
        self._seconds = self._ends_at = 0.0
