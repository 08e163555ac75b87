"""The [cluster] section."""

import re
import ssl
from typing import Annotated, Self

from pydantic import AfterValidator, Field, SecretStr, model_validator
from yarl import URL

from ce_gateway.settings import Address, BaseUrl, Interval, LocalPath, Section, written

_USES_TLS = {"valkey": False, "valkeys": True, "redis": False, "rediss": True}


def _server_url(text: str) -> str:
    if "@" in text:
        raise ValueError("must hold no credentials; use username and password_file")
    try:
        url = URL(text.strip())
        valid = url.scheme in _USES_TLS and url.host and url.port != 0 and not url.query_string
    except ValueError:
        valid = False
    if not valid or not re.fullmatch(r"/?|/[0-9]{1,5}/?", url.path):
        raise ValueError('must be "valkey://HOST[:PORT][/DATABASE]", or "valkeys://" for TLS')
    return str(url)


def _prefix(text: str) -> str:
    if not re.fullmatch(r"[A-Za-z0-9_.-]{1,64}", text):
        raise ValueError('must be 1 to 64 letters, digits, ".", "_" and "-"')
    return text


def _origin(text: str) -> str:
    if URL(text).path != "/":
        raise ValueError('must have no path, such as "http://10.0.0.5:8935"')
    return text


class ClusterSettings(Section):
    """Keeps the state in Valkey, so that several replicas act as one gateway."""

    url: Annotated[str, AfterValidator(_server_url)]
    """The primary: `valkey://HOST[:PORT][/DATABASE]`, or `valkeys://` for TLS. `redis://` and
    `rediss://` mean the same. A password in it is refused."""
    username: str | None = None
    """The user, if Valkey has access control lists."""
    password: SecretStr | None = None
    """Valkey's password."""
    ca_file: LocalPath | None = None
    """The certificate authority to trust for TLS, in PEM. The system's by default."""
    cert_file: LocalPath | None = None
    """A client certificate, in PEM, which Valkey's TLS asks for by default."""
    key_file: LocalPath | None = None
    """Its unencrypted key, unless that is in `cert_file`."""
    key_prefix: Annotated[str, AfterValidator(_prefix)] = "ce-gateway"
    """Keeps clusters on one server apart."""
    replica_url: Annotated[BaseUrl, AfterValidator(_origin)] | None = None
    """Where the other replicas reach this one's orchestrator listener, to relay video. By default
    it is the listener's own address, or the one that faces Valkey. Set it behind NAT, or when the
    listener's certificate is for a name. Relayed requests carry a shared secret, so use a private
    network or `https`."""
    timeout: Interval = written("2s")
    """The time for each command. Two failures in a row count as an outage. A replica sends up to
    256 transactions in one round trip, queues 50,000, and answers 503 past that."""
    max_entries: int = Field(200_000, ge=1)
    """How many of the accounts' newest entries are kept in full. Older charges are added up into
    one entry for each day, payer, key, app, model and runner. Money in and out is kept for good."""
    min_standbys: int | None = Field(None, ge=0, le=16)
    """How many of Valkey's own replicas must have a payment, a credit, a debit, a revocation or a
    block before it is acknowledged. By default one, while one is connected. Set it if Valkey hides
    its settings, or to take no payment with none. One that lags past `timeout` is an outage."""
    allow_lost_payments: bool = False
    """Take payments even if Valkey does not sync each write. A crash can then lose credits and
    winning tickets, and let spent proofs be used once more."""

    @model_validator(mode="after")
    def _fits_together(self) -> Self:
        if self.username and not self.password:
            raise ValueError("username needs password_file")
        if (self.ca_file or self.cert_file) and not self.tls:
            raise ValueError('ca_file and cert_file need a url that starts with "valkeys://"')
        if self.key_file and not self.cert_file:
            raise ValueError("key_file needs cert_file")
        if self.cert_file:
            try:
                context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
                context.load_cert_chain(self.cert_file, self.key_file, password="")
            except OSError as error:
                text = "cert_file and key_file must be a PEM certificate and its unencrypted key"
                raise ValueError(f"{text}: {error.strerror}") from None
        if self.ca_file:
            try:
                ssl.create_default_context(cafile=self.ca_file)
            except OSError as error:
                raise ValueError(f"ca_file must be a PEM certificate: {error.strerror}") from None
        return self

    @property
    def address(self) -> Address:
        url = URL(self.url)
        return Address(url.host or "", url.port or 6379)

    @property
    def database(self) -> int:
        return int(URL(self.url).path.strip("/") or 0)

    @property
    def tls(self) -> bool:
        return _USES_TLS[URL(self.url).scheme]
