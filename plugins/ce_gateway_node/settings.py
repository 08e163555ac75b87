"""The [node] section."""

import re
from contextlib import suppress
from typing import Annotated, Self

from pydantic import (
    AfterValidator,
    Field,
    SecretStr,
    TypeAdapter,
    ValidationInfo,
    field_validator,
    model_validator,
)

from ce_gateway.settings import (
    Address,
    AnyCase,
    BaseUrl,
    Grants,
    Interval,
    ListenAddress,
    Listener,
    LocalPath,
    http_url,
    written,
)
from ce_gateway_kafka.broker import AuthMethod, Broker, topic_name


def node_id(text: str) -> str:
    if not re.fullmatch(r"[0-9a-f]{64}", text):
        raise ValueError("a node id is 64 hex digits")
    return text


class TunnelSettings(Listener):
    """Where other nodes open tunnels to this one. `url` is what they are told to dial."""

    listen: ListenAddress = written("127.0.0.1:8845")
    url: Annotated[BaseUrl, Field(max_length=512)] | None = None

    @model_validator(mode="after")
    def _can_be_dialled(self) -> Self:
        if self.url is None and self.listen.host in ("0.0.0.0", "::"):
            raise ValueError(
                'set url to the address that peers dial, such as "http://10.0.0.5:8845"'
            )
        return self


class NodeSettings(Listener):
    api_port: Annotated[int, Field(ge=0, le=65535)] | None = None
    listen: ListenAddress = written("127.0.0.1:8844")
    allowed_hosts: tuple[Annotated[str, AnyCase], ...] = ()
    keep_alive_interval: Interval = written("15s")

    log: str | None = None
    log_username: str | None = None
    log_password: SecretStr | None = None
    log_auth_method: AuthMethod = "scram-sha-512"
    log_ca_file: LocalPath | None = None
    log_timeout: Interval = written("30s")
    block_interval: Interval = written("10s")
    burn_bps: Annotated[int, Field(ge=0, le=10_000)] = 100
    announce_interval: Interval = written("60s")

    host_jobs: bool = False
    engine: str = "unix:///var/run/docker.sock"
    pull_images: bool = True
    cpu_cores: Annotated[int, Field(ge=1, lt=1 << 32)] | None = None
    mem_mb: Annotated[int, Field(ge=1, lt=1 << 32)] | None = None
    heartbeat_interval: Interval = written("30s")

    roots: tuple[Annotated[str, AnyCase, AfterValidator(node_id)], ...] = ()
    max_stall: Interval = written("1m")
    keep_idempotency_keys: Interval = written("7d")
    keep_closed_jobs: Interval = written("30d")
    mesh_timeout: Interval = written("10m")
    tunnel: TunnelSettings | None = None
    tunnel_grants: Grants = ()

    @field_validator("log")
    @classmethod
    def _beside_file(cls, log: str | None, info: ValidationInfo) -> str | None:
        if log is None or "://" in log:
            return log
        if not log.strip():
            raise ValueError('must be a file, or "kafka://HOST:PORT/TOPIC"')
        return str(TypeAdapter(LocalPath).validate_python(log, context=info.context))

    @field_validator("block_interval")
    @classmethod
    def _long_enough(cls, seconds: float) -> float:
        if not 0.01 <= seconds <= 86400:
            raise ValueError('must be from "10ms" to "1d"')
        return seconds

    @field_validator("engine")
    @classmethod
    def _engine_url(cls, url: str) -> str:
        url = url.strip()
        with suppress(ValueError):
            if not re.fullmatch(r"unix://\S+", url):
                http_url(re.sub("^tcp:", "http:", url))
            return url
        raise ValueError('must be a URL, such as "unix:///run/podman/podman.sock"')

    @model_validator(mode="after")
    def _topic_is_named(self) -> Self:
        self.kafka()
        return self

    @model_validator(mode="after")
    def _on_api_port(self) -> Self:
        if self.api_port is not None:
            # The model is frozen, and other sections read `listen`.
            object.__setattr__(self, "listen", Address(self.listen.host, self.api_port))
        return self

    def kafka(self) -> tuple[Broker, str] | None:
        """The broker and topic, unless the log is a file."""
        if self.log is None or "://" not in self.log:
            return None
        found = re.fullmatch(r"(kafkas?://[^/]+)/([^/]+)/?", self.log.strip(), re.IGNORECASE)
        if not found:
            raise ValueError('log must be a file, or "kafka://HOST:PORT/TOPIC" (kafkas:// for TLS)')
        broker = Broker.parse(
            found[1], self.log_username, self.log_password, self.log_auth_method, self.log_ca_file
        )
        return broker, topic_name(found[2])
