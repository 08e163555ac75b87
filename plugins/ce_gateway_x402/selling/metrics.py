"""The rail's metrics."""

from ce_gateway.metrics import Metrics


class RailMetrics:
    """The series of verifications, settlements and pauses."""

    def __init__(self, metrics: Metrics) -> None:
        self.verifications = metrics.counter(
            "x402_verifications_total", "Proofs that the facilitator was asked about.", ("outcome",)
        )
        self.settlements = metrics.counter(
            "x402_settlements_total", "Proofs that were due to be settled.", ("outcome",)
        )
        seconds = metrics.histogram(
            "x402_facilitator_seconds", "The time that the facilitator took.", ("operation",)
        )
        self.verify_seconds, self.settle_seconds = map(seconds.labels, ("verify", "settle"))
        self.bars = metrics.counter(
            "x402_bars_total", "Payers barred for settlements that failed."
        ).labels()
        self.unknown = metrics.gauge(
            "x402_unknown_settlements", "Settlements whose outcome is not known."
        ).labels()
        self.paused = metrics.gauge(
            "x402_paused", "1 while sales are paused, since settlements are failing."
        ).labels()
        # They start at zero, so that a rate over them sees the first.
        for outcome in ("valid", "invalid", "unavailable"):
            self.verifications.labels(outcome)
        for outcome in ("settled", "refused", "expired", "unavailable", "unknown"):
            self.settlements.labels(outcome)
