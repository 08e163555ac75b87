"""Accounting: each of the signer's payments goes to a SQLite outbox, and from there to Kafka."""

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
    if config.section(KafkaSettings) and getattr(config.core, "signer", None) is None:
        raise ConfigError("kafka: it records a signer's payments; add [signer], or remove [kafka]")


@hookimpl
async def startup(gateway: "Gateway") -> None:
    if settings := gateway.config.section(KafkaSettings):
        from ce_gateway_kafka.metrics import KafkaMetrics
        from ce_gateway_kafka.outbox import Outbox
        from ce_gateway_kafka.relay import Relay

        metrics = KafkaMetrics(gateway.metrics)
        outbox = await Outbox.open(gateway, settings, metrics)
        gateway.register(outbox)
        relay = Relay(gateway, outbox, settings, metrics)
        gateway.spawn(relay.run)
        gateway.on_close(relay.close)
