"""Accounting: the signer's payments and the orchestrator's charges go to Kafka, at least once."""

from typing import TYPE_CHECKING

from ce_gateway import ConfigError, hookimpl
from ce_gateway.settings import Section
from ce_gateway_kafka.settings import KafkaSettings

if TYPE_CHECKING:
    from ce_gateway.gateway import Config, Gateway


@hookimpl
def declare_settings() -> dict[str, type[Section]]:
    return {"kafka": KafkaSettings}


@hookimpl
def check_settings(config: "Config") -> None:
    if (settings := config.section(KafkaSettings)) is None:
        return
    if _has_signer(config) and settings.topic is None:
        raise ConfigError("kafka.topic: is required, for the signer's payments")
    if not _has_signer(config) and config.core.orchestrator is None:
        raise ConfigError(
            "kafka: it records a signer's payments and an orchestrator's charges; "
            "add [signer] or [orchestrator], or remove [kafka]"
        )


@hookimpl
async def startup(gateway: "Gateway") -> None:
    if (settings := gateway.config.section(KafkaSettings)) is None:
        return
    from ce_gateway_kafka.charges import PendingCharges
    from ce_gateway_kafka.metrics import OutboxMetrics, RelayMetrics
    from ce_gateway_kafka.outbox import Outbox
    from ce_gateway_kafka.relay import Relay

    relays = []
    if settings.topic and _has_signer(gateway.config):
        metrics = OutboxMetrics(gateway.metrics)
        gateway.register(outbox := await Outbox.open(gateway, settings, metrics))
        relays.append(Relay(gateway, outbox, settings.connection, settings.topic, metrics))
    if gateway.orchestrator is not None:
        counts = RelayMetrics(gateway.metrics, "charges")
        gateway.register(charges := PendingCharges(gateway, settings, counts))
        topic = settings.topic_of_charges
        relays.append(Relay(gateway, charges, settings.connection, topic, counts))
    for relay in relays:
        gateway.spawn(relay.run)
        gateway.on_close(relay.close)


def _has_signer(config: "Config") -> bool:
    return getattr(config.core, "signer", None) is not None
