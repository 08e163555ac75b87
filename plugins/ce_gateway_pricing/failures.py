"""Expressions that have failed on real answers: logged, counted, and kept for the operator."""

import logging
from dataclasses import dataclass
from datetime import UTC, datetime
from time import monotonic

from ce_gateway import Flow, hookimpl
from ce_gateway.metrics import Metrics

log = logging.getLogger(__name__)

#: One rule's failures are logged this far apart at most, since a buyer may be able to cause them.
LOG_SECONDS = 10
#: For how long after its last failure a rule needs a person.
CONCERNS_SECONDS = 86_400


@dataclass
class _Record:
    count: int = 0
    last: dict[str, str] | None = None
    quiet_until: float = 0.0


class Failures:
    """Each rule's count of failures, and its last one."""

    def __init__(self, metrics: Metrics) -> None:
        text = "Answers on which an expression of a price or a job has failed."
        self._total = metrics.counter("expression_failures_total", text, ("rule",))
        self._records: dict[str, _Record] = {}

    def note(self, rule: str, flow: Flow, error: str) -> None:
        record = self._records.setdefault(rule, _Record())
        record.count += 1
        when = datetime.now(UTC).strftime("%Y-%m-%dT%H:%M:%SZ")
        record.last = {"time": when, "request_id": flow.id, "error": error}
        self._total.labels(rule).value += 1
        if monotonic() >= record.quiet_until:
            record.quiet_until = monotonic() + LOG_SECONDS
            log.warning("%s: %s (request %s, failure %d)", rule, error, flow.id, record.count)

    @hookimpl
    def needs_attention(self) -> list[dict[str, str]]:
        return [
            {
                "kind": "rule",
                "subject": rule,
                "what": f"It has failed on {record.count} answers, last on request "
                f"{record.last['request_id']}: {record.last['error']}",
                "advice": "Compare its expression with the app's answer, and reload.",
            }
            for rule, record in self._records.items()
            if record.last and monotonic() < record.quiet_until + CONCERNS_SECONDS
        ]

    def of(self, rule: str) -> dict[str, object]:
        record = self._records.get(rule, _Record())
        return {"failures": record.count, "last_failure": record.last}
