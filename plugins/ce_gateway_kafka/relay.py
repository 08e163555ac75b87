"""Moves events from where they wait to Kafka, at least once."""

import asyncio
import logging
import sqlite3
import time
import zlib
from collections.abc import Sequence
from contextlib import suppress
from functools import partial
from typing import NamedTuple, Protocol

from aiokafka import AIOKafkaProducer

from ce_gateway.gateway import Gateway
from ce_gateway.store import StoreUnavailable
from ce_gateway_kafka.broker import Broker
from ce_gateway_kafka.metrics import RelayMetrics

log = logging.getLogger(__name__)

POLL_INTERVAL = 1.0
WRITE_TIMEOUT = 5.0
MAX_RETRY_DELAY = 30.0


class Event(NamedTuple):
    """A message for Kafka, with its place in its backlog."""

    position: int
    id: str
    payload: bytes


class Backlog(Protocol):
    """Where events wait until Kafka has acknowledged them."""

    async def oldest(self) -> list[Event]: ...
    async def remove(self, batch: Sequence[Event]) -> None: ...


def _partition(key: bytes, partitions: Sequence[int], available: Sequence[int]) -> int:
    return sorted(partitions)[zlib.crc32(key) % len(partitions)]


class Relay:
    """The producer that empties one backlog into one topic."""

    def __init__(
        self, gateway: Gateway, backlog: Backlog, broker: Broker, topic: str, metrics: RelayMetrics
    ) -> None:
        self._protect = partial(gateway.protect, *broker.address)
        self._backlog = backlog
        self._broker = broker
        self._topic = topic
        self._producer: AIOKafkaProducer | None = None
        self._started = self._failing = False
        self._metrics = metrics

    async def run(self) -> None:
        self._started = True
        # A name that does not resolve yet is an outage like any other; connecting tries again.
        with suppress(OSError):
            await self._protect()
        delay = POLL_INTERVAL
        while True:
            # Each backlog reports its own faults, and is tried again at the usual pace.
            with suppress(sqlite3.Error, StoreUnavailable):
                await self._drain()
            await asyncio.sleep(delay if self._failing else POLL_INTERVAL)
            delay = min(delay * 2, MAX_RETRY_DELAY) if self._failing else POLL_INTERVAL

    async def close(self) -> None:
        """Send what is left if Kafka is well: a container's disk may not outlive it."""
        # Start-up may have failed because the events are for another signer, broker or topic.
        if self._started and not self._failing:
            with suppress(TimeoutError, sqlite3.Error, StoreUnavailable):
                async with asyncio.timeout(WRITE_TIMEOUT):
                    await self._drain()
        await self._disconnect()

    async def _drain(self) -> None:
        while batch := await self._backlog.oldest():
            try:
                async with asyncio.timeout(WRITE_TIMEOUT):
                    await self._publish(batch)
            # aiokafka lets socket, TLS and SASL errors through beside its own.
            except Exception as error:
                self._failing = True
                self._metrics.publish_errors.value += 1
                log.warning(
                    'Kafka at %s took no events for topic "%s" (%s); they are kept and sent again',
                    self._broker.address,
                    self._topic,
                    str(error) or "no answer in time; check that the topic exists",
                )
                await self._disconnect()
                return
            if self._failing:
                log.info("Kafka takes events again")
                self._failing = False
            await self._backlog.remove(batch)
            self._metrics.delivered.value += len(batch)
            self._metrics.last_delivery.value = time.time()

    async def _publish(self, batch: Sequence[Event]) -> None:
        if self._producer is None:
            await self._protect()
            self._producer = AIOKafkaProducer(
                **self._broker.client_options(),
                acks="all",
                partitioner=_partition,
                max_batch_size=128 << 10,
                request_timeout_ms=int(WRITE_TIMEOUT * 1000),
                retry_backoff_ms=1000,
            )
            await self._producer.start()
        sent = [
            await self._producer.send(self._topic, event.payload, event.id.encode())
            for event in batch
        ]
        await asyncio.gather(*sent)

    async def _disconnect(self) -> None:
        # The next attempt starts from the configured address, in case the cluster has moved.
        if self._producer is not None:
            await self._producer.stop()
            self._producer = None
