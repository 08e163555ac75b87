"""The shared log as a one-partition Kafka topic, for nodes on different machines."""

import asyncio
from collections.abc import Iterator, Sequence
from contextlib import AsyncExitStack, contextmanager
from typing import Self

from aiokafka import AIOKafkaConsumer, AIOKafkaProducer, TopicPartition
from aiokafka.admin import AIOKafkaAdminClient, NewTopic
from aiokafka.admin.config_resource import ConfigResource, ConfigResourceType
from aiokafka.errors import KafkaError, TopicAlreadyExistsError, for_code

from ce_gateway import ConfigError
from ce_gateway_kafka.broker import Broker
from ce_gateway_node.replication.shared_log import BATCH, Appended, LogUnavailable

#: A log that forgets cannot be replayed, and one with the writers' times cannot judge a seal.
#: One batch in a codec that we cannot read would stop every node at it, for good.
REQUIRED = {
    "cleanup.policy": "delete",
    "retention.ms": "-1",
    "retention.bytes": "-1",
    "message.timestamp.type": "LogAppendTime",
    "compression.type": "uncompressed",
    "unclean.leader.election.enable": "false",
}
TIMEOUT_SECONDS = 15


class KafkaLog:
    """The `SharedLog` in a topic."""

    def __init__(self, broker: Broker, topic: str) -> None:
        self._options = broker.client_options() | {"request_timeout_ms": TIMEOUT_SECONDS * 1000}
        self._partition = TopicPartition(topic, 0)
        self._consumer = AIOKafkaConsumer(
            **self._options,
            enable_auto_commit=False,
            auto_offset_reset="none",
            # `last` waits behind a fetch on the same connection.
            fetch_max_wait_ms=100,
        )
        self._producer: AIOKafkaProducer | None = None
        self._next: int | None = None

    @classmethod
    async def open(cls, broker: Broker, topic: str) -> Self:
        log = cls(broker, topic)
        async with AsyncExitStack() as on_failure:
            on_failure.push_async_callback(log.close)
            try:
                await log._prepare_topic()
                await log._consumer.start()
                log._consumer.assign([log._partition])
                first = await log._consumer.beginning_offsets([log._partition])
            except (KafkaError, OSError) as error:
                raise ConfigError(f"node.log: cannot use {broker.address}: {error}") from None
            if first[log._partition]:
                raise ConfigError(f'node.log: topic "{topic}" has lost its first records')
            on_failure.pop_all()
        return log

    async def append(self, records: Sequence[bytes]) -> None:
        topic = self._partition.topic
        try:
            with _unavailable():
                async with asyncio.timeout(TIMEOUT_SECONDS):
                    if self._producer is None:
                        self._producer = AIOKafkaProducer(**self._options, acks="all")
                        await self._producer.start()
                    sent = [await self._producer.send(topic, r, partition=0) for r in records]
                    await asyncio.gather(*sent)
        except LogUnavailable:
            await self._drop_producer()
            raise

    async def read(self, position: int) -> list[Appended]:
        with _unavailable():
            if position != self._next:
                self._consumer.seek(self._partition, position)
            self._next = position
            found = await self._consumer.getmany(timeout_ms=500, max_records=BATCH)
        records = found.get(self._partition, [])
        if records:
            self._next = records[-1].offset + 1
        return [Appended(each.offset, each.timestamp, each.value or b"") for each in records]

    async def last(self) -> int:
        with _unavailable():
            return int((await self._consumer.end_offsets([self._partition]))[self._partition]) - 1

    async def close(self) -> None:
        await self._drop_producer()
        await self._consumer.stop()

    async def _drop_producer(self) -> None:
        producer = self._producer
        self._producer = None
        if producer is not None:
            await producer.stop()

    async def _prepare_topic(self) -> None:
        topic = self._partition.topic
        admin = AIOKafkaAdminClient(**self._options)
        try:
            await admin.start()
            if topic not in await admin.list_topics():
                replicas = min(3, len((await admin.describe_cluster())["brokers"]))
                configs = REQUIRED | {"min.insync.replicas": str(replicas // 2 + 1)}
                made = await admin.create_topics([NewTopic(topic, 1, replicas, None, configs)])
                _, code, message = made.topic_errors[0][:3]
                if code not in (0, TopicAlreadyExistsError.errno):
                    raise for_code(code)(message)
            # A new topic takes a moment to reach the broker's metadata.
            async with asyncio.timeout(TIMEOUT_SECONDS):
                while not (partitions := (await admin.describe_topics([topic]))[0]["partitions"]):
                    await asyncio.sleep(0.1)
            (answer,) = await admin.describe_configs(
                [ConfigResource(ConfigResourceType.TOPIC, topic)]
            )
        finally:
            await admin.close()
        code, message, _, _, entries = answer.resources[0]
        if code:
            raise for_code(code)(message)
        if len(partitions) != 1:
            raise ConfigError(
                f'node.log: topic "{topic}" has {len(partitions)} partitions, so it has no one '
                "order; name a new topic, and the node will make it"
            )
        actual = {entry[0]: entry[1] for entry in entries}
        if wrong := [f"{k}={v}" for k, v in REQUIRED.items() if actual.get(k, v) != v]:
            raise ConfigError(
                f'node.log: topic "{topic}" could lose, misdate or compress records; '
                f"set {', '.join(wrong)}, or name a new topic, and the node will make it"
            )


@contextmanager
def _unavailable() -> Iterator[None]:
    try:
        yield
    except (KafkaError, OSError) as error:
        raise LogUnavailable(f"the Kafka log cannot be used: {type(error).__name__}") from None
