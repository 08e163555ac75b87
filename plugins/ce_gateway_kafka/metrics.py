"""The relays' and the outbox's metrics. The signer's have the Livepeer node's names."""

from ce_gateway.metrics import Metrics, Series


class RelayMetrics:
    """The series of one relay."""

    def __init__(self, metrics: Metrics, source: str) -> None:
        self._metrics = metrics
        self._prefix = f"{source}_kafka"
        gauge, counter = self._gauge, self._counter
        self.oldest_age = gauge("oldest_event_age_seconds", "The longest wait of a pending event.")
        self.last_delivery = gauge("last_delivery_timestamp_seconds", "The last acknowledgement.")
        self.delivered = counter("delivered_events", "Events that Kafka acknowledged.")
        self.publish_errors = counter("publish_errors", "Batches that will be sent again.")

    def _gauge(self, name: str, text: str) -> Series:
        return self._metrics.gauge(f"{self._prefix}_{name}", text).labels()

    def _counter(self, name: str, text: str) -> Series:
        return self._metrics.counter(f"{self._prefix}_{name}_total", text).labels()


class OutboxMetrics(RelayMetrics):
    """The series of the signer's relay, and of its outbox."""

    def __init__(self, metrics: Metrics) -> None:
        super().__init__(metrics, "signer")
        gauge, counter = self._gauge, self._counter
        self.pending_events = gauge("pending_events", "Events that Kafka has not acknowledged.")
        self.pending_bytes = gauge("pending_bytes", "Size of the pending events.")
        self.max_bytes = gauge("outbox_max_bytes", "Pending size past which payments are refused.")
        self.healthy = gauge("outbox_healthy", "1 while the outbox can take events.")
        self.enqueue_errors = counter("enqueue_errors", "Events that the outbox refused.")
        self.storage_errors = counter("storage_errors", "Failed reads and writes of the outbox.")
