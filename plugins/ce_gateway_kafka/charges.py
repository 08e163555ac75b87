"""Charges that Kafka has not yet acknowledged. They wait in the store, beside the accounts."""

import time
from collections.abc import Sequence
from datetime import datetime

from ce_gateway import Flow, Refusal, hookimpl
from ce_gateway.gateway import Gateway
from ce_gateway.payments import shown_entry
from ce_gateway.routing import encode_json
from ce_gateway.store import Transaction
from ce_gateway_kafka.metrics import RelayMetrics
from ce_gateway_kafka.relay import Event
from ce_gateway_kafka.settings import KafkaSettings

SPACE = "sorted_kafka_charge"
BATCH_EVENTS = 500


class PendingCharges:
    """The `Backlog` of an orchestrator's charges."""

    def __init__(self, gateway: Gateway, settings: KafkaSettings, metrics: RelayMetrics) -> None:
        assert gateway.orchestrator is not None
        self._store, self._leads = gateway.store, gateway.leads
        self._max_wait = settings.max_charge_wait
        self._age = metrics.oldest_age
        gateway.orchestrator.copy_charges(SPACE)
        gateway.readiness("kafka_charges", self._fault)
        gateway.every(1, self._measure)

    @hookimpl
    def requestheaders(self, flow: Flow) -> None:
        if self._fault() and flow.session is None and flow.kind in ("call", "reservation"):
            raise Refusal(503, "the accounts cannot be delivered", reason="charges_overdue")

    async def oldest(self) -> list[Event]:
        """One replica sends for all."""
        if not await self._leads("kafka_charges"):
            return []
        found = await self._store.page(SPACE, "", "~", BATCH_EVENTS)
        return [Event(place, each[0], _payload(*each)) for place, each in enumerate(found)]

    async def remove(self, batch: Sequence[Event]) -> None:
        def delete(tx: Transaction) -> None:
            for event in batch:
                tx.delete(f"{SPACE}/{event.id}")

        await self._store.transact(delete)

    async def _measure(self) -> None:
        first = await self._store.page(SPACE, "", "~", 1)
        self._age.value = (
            max(time.time() - _seconds(shown_entry(*first[0])["time"]), 0) if first else 0
        )

    def _fault(self) -> str | None:
        if self._age.value > self._max_wait:
            return "a charge has waited too long; restore Kafka, or raise kafka.max_charge_wait"
        return None


def _payload(name: str, stored: bytes) -> bytes:
    entry = shown_entry(name, stored)
    timestamp = str(round(_seconds(entry["time"]) * 1000))
    head = {"id": name, "type": entry["kind"], "version": 1, "timestamp": timestamp, "gateway": ""}
    return encode_json(head | {"data": entry})


def _seconds(text: str) -> float:
    return datetime.fromisoformat(text).timestamp()
