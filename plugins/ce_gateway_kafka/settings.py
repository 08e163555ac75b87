"""The `[kafka]` section."""

from typing import Annotated, Self

from pydantic import AfterValidator, SecretStr, model_validator

from ce_gateway.settings import LocalPath, Section, Size, written
from ce_gateway_kafka.broker import AuthMethod, Broker, topic_name


class KafkaSettings(Section):
    broker: str
    topic: Annotated[str, AfterValidator(topic_name)]
    username: str | None = None
    password: SecretStr | None = None
    auth_method: AuthMethod = "scram-sha-512"
    ca_file: LocalPath | None = None
    outbox_file: LocalPath | None = None
    outbox_max_bytes: Size = written("256MiB")

    @property
    def connection(self) -> Broker:
        return Broker.parse(
            self.broker, self.username, self.password, self.auth_method, self.ca_file
        )

    @model_validator(mode="after")
    def _broker_parses(self) -> Self:
        _ = self.connection
        return self
