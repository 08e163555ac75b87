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
    """What callers are told to dial. It is required if `listen` is on every address."""

    @model_validator(mode="after")
    def _can_be_dialled(self) -> Self:
        if self.url is None and self.listen.host in ("0.0.0.0", "::"):
            raise ValueError(
                'set url to the address that peers dial, such as "http://10.0.0.5:8845"'
            )
        return self


class NodeSettings(Listener):
    """Runs a node of a private CE network."""

    api_port: Annotated[int, Field(ge=0, le=65535)] | None = None
    """Replaces the port of `listen`. `ce-gateway run --api-port N` starts a node with no file."""
    listen: ListenAddress = written("127.0.0.1:8844")
    allowed_hosts: tuple[Annotated[str, AnyCase], ...] = ()
    """Names besides `localhost` that a read may have in `Host`, if the API is on loopback. A
    reverse proxy may need one."""
    keep_alive_interval: Interval = written("15s")
    """How often an idle event stream gets a comment."""

    log: str | None = None
    """The network's log: a file, or `kafka://HOST:PORT/TOPIC`, with `kafkas://` for TLS. The
    default is `network.sqlite` in `data_dir`."""
    log_username: str | None = None
    """The name of the SASL login for Kafka."""
    log_password: SecretStr | None = None
    """That login's password."""
    log_auth_method: AuthMethod = "scram-sha-512"
    """The SASL mechanism."""
    log_ca_file: LocalPath | None = None
    """The certificate authorities to trust for Kafka, in PEM. The system's by default."""
    log_timeout: Interval = written("30s")
    """How long a write waits for the log before it gets 503."""
    block_interval: Interval = written("10s")
    """The time between blocks, from 10 ms to a day. The network's first node fixes it for good.
    Later nodes adopt it, and do not start if their own file says otherwise."""
    burn_bps: Annotated[int, Field(ge=0, le=10_000)] = 100
    """The part of each payment that is burned, in hundredths of a percent. It is fixed as
    `block_interval` is."""
    announce_interval: Interval = written("60s")
    """How often the node tells the others of its capacity."""

    host_jobs: bool = False
    """Run other nodes' containers."""
    engine: str = "unix:///var/run/docker.sock"
    """The socket of Docker, or of `podman system service`. While it is down, the node serves
    everything else, and tries it again every five seconds."""
    pull_images: bool = True
    """Pull a job's image from whichever registry it names. With `false`, only images that are
    present can run."""
    cpu_cores: Annotated[int, Field(ge=1, lt=1 << 32)] | None = None
    """The cores that all jobs share, as announced to other nodes. The machine's by default."""
    mem_mb: Annotated[int, Field(ge=1, lt=1 << 32)] | None = None
    """The memory that all jobs share, in megabytes. The machine's by default."""
    heartbeat_interval: Interval = written("30s")
    """How often a deployment is billed."""

    roots: tuple[Annotated[str, AnyCase, AfterValidator(node_id)], ...] = ()
    """The ids of nodes that may deploy and kill jobs here with no grant."""
    max_stall: Interval = written("1m")
    """The node is not ready if there has been no block for this long, and three are overdue."""
    keep_idempotency_keys: Interval = written("7d")
    """How long an `Idempotency-Key` is remembered. The time is counted in blocks."""
    keep_closed_jobs: Interval = written("30d")
    """How long a closed job can be looked up, also counted in blocks. Its transactions stay."""
    mesh_timeout: Interval = written("10m")
    """How long a deployment or a kill waits for its host before it gets 504."""
    tunnel: TunnelSettings | None = None
    """Accepts tunnels from other nodes."""
    tunnel_grants: Grants = ()
    """The private addresses that this node's tunnels may dial."""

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
