"""The outbox's and the relay's metrics, under the Livepeer node's names."""

from ce_gateway.metrics import Metrics, Series


class KafkaMetrics:
    def __init__(self, metrics: Metrics) -> None:
        def gauge(name: str, text: str) -> Series:
            return metrics.gauge(f"signer_kafka_{name}", text).labels()

        def counter(name: str, text: str) -> Series:
            return metrics.counter(f"signer_kafka_{name}_total", text).labels()

        self.pending_events = gauge("pending_events", "Events that Kafka has not acknowledged.")
        self.pending_bytes = gauge("pending_bytes", "Size of the pending events.")
        self.max_bytes = gauge("outbox_max_bytes", "Pending size past which payments are refused.")
        self.oldest_age = gauge("oldest_event_age_seconds", "The longest wait of a pending event.")
        self.healthy = gauge("outbox_healthy", "1 while the outbox can take events.")
        self.last_delivery = gauge("last_delivery_timestamp_seconds", "The last acknowledgement.")
        self.delivered = counter("delivered_events", "Events that Kafka acknowledged.")
        self.publish_errors = counter("publish_errors", "Batches that will be sent again.")
        self.enqueue_errors = counter("enqueue_errors", "Events that the outbox refused.")
        self.storage_errors = counter("storage_errors", "Failed reads and writes of the outbox.")
