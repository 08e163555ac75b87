"""The `[kafka]` section."""

from typing import Annotated, Self

from pydantic import AfterValidator, SecretStr, model_validator

from ce_gateway.settings import Interval, LocalPath, Section, Size, written
from ce_gateway_kafka.broker import AuthMethod, Broker, topic_name

Topic = Annotated[str, AfterValidator(topic_name)]


class KafkaSettings(Section):
    """Sends each charge, and each payment that a signer signs, to Kafka."""

    broker: str
    """One broker: `kafkas://HOST:PORT` for TLS 1.2 or later, or `kafka://HOST:PORT` for plain text.
    With no scheme, it is TLS. With no port, it is 9092 for plain text and 9093 for TLS; with a
    login, 9094 for `plain` and 9096 for SCRAM."""
    topic: Topic | None = None
    """The topic for the signer's payments. A signer needs it."""
    charges_topic: Topic | None = None
    """The topic for charges. The default is `topic` with `-charges` added, or
    `ce-gateway-charges`."""
    username: str | None = None
    """The SASL login's name. Give it with a password, or give neither."""
    password: SecretStr | None = None
    """The SASL login's password."""
    auth_method: AuthMethod = "scram-sha-512"
    """The SASL mechanism."""
    ca_file: LocalPath | None = None
    """The certificate authorities to trust, in PEM. The system's by default."""
    outbox_file: LocalPath | None = None
    """Where the signer's payments wait, by default `events.sqlite` in `data_dir`. Each replica
    needs its own."""
    outbox_max_bytes: Size = written("256MiB")
    """How much JSON may wait there before payments get 503. The file itself is somewhat larger."""
    max_charge_wait: Interval = written("24h")
    """How long a charge may wait for Kafka before new work is refused."""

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
