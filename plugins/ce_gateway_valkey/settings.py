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
    url: Annotated[str, AfterValidator(_server_url)]
    username: str | None = None
    password: SecretStr | None = None
    ca_file: LocalPath | None = None
    key_prefix: Annotated[str, AfterValidator(_prefix)] = "ce-gateway"
    #: Where the other replicas reach this one's orchestrator listener.
    replica_url: Annotated[BaseUrl, AfterValidator(_origin)] | None = None
    timeout: Interval = written("2s")
    max_entries: int = Field(200_000, ge=1)
    allow_lost_payments: bool = False

    @model_validator(mode="after")
    def _fits_together(self) -> Self:
        if self.username and not self.password:
            raise ValueError("username needs password_file")
        if self.ca_file and not self.tls:
            raise ValueError('ca_file needs a url that starts with "valkeys://"')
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
