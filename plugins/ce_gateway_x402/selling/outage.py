"""Tells the seller when the facilitator verifies nothing, so that no buyer can pay."""

from ce_gateway import hookimpl
from ce_gateway_x402.facilitators.interface import NoVerdict
from ce_gateway_x402.settings import RAIL

#: One odd proof is no outage.
FAILURES_TO_TELL = 3


class Outage:
    """One process's run of verifications that had no verdict. Sales go on being tried."""

    def __init__(self) -> None:
        self._failures = 0
        self._why = ""

    @hookimpl
    def needs_attention(self) -> list[dict[str, str]]:
        if self._failures < FAILURES_TO_TELL:
            return []
        what = f"Nothing is sold, since the facilitator is not verifying payments: {self._why}"
        advice = "Check the facilitator, and your key for it. Its next verdict clears this."
        return [{"kind": "rail", "subject": RAIL, "what": what, "advice": advice}]

    def note_failure(self, error: NoVerdict) -> None:
        self._failures += 1
        self._why = str(error)

    def note_verdict(self) -> None:
        self._failures = 0
