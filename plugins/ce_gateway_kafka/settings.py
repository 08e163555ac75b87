"""The `[kafka]` section."""

from typing import Annotated, Self

from pydantic import AfterValidator, SecretStr, model_validator

from ce_gateway.settings import Interval, LocalPath, Section, Size, written
from ce_gateway_kafka.broker import AuthMethod, Broker, topic_name

Topic = Annotated[str, AfterValidator(topic_name)]


class KafkaSettings(Section):
    broker: str
    topic: Topic | None = None
    charges_topic: Topic | None = None
    username: str | None = None
    password: SecretStr | None = None
    auth_method: AuthMethod = "scram-sha-512"
    ca_file: LocalPath | None = None
    outbox_file: LocalPath | None = None
    outbox_max_bytes: Size = written("256MiB")
    max_charge_wait: Interval = written("24h")

    @property
    def connection(self) -> Broker:
        return Broker.parse(
            self.broker, self.username, self.password, self.auth_method, self.ca_file
        )

    @property
    def topic_of_charges(self) -> str:
        return self.charges_topic or f"{(self.topic or 'ce-gateway')[:241]}-charges"

    @model_validator(mode="after")
    def _topics_differ(self) -> Self:
        if self.topic == self.topic_of_charges:
            raise ValueError("charges_topic must differ from topic, which is the signer's")
        return self

    @model_validator(mode="after")
    def _broker_parses(self) -> Self:
        _ = self.connection
        return self
