"""The `[certificates]` section."""

import re
import ssl
from contextlib import suppress
from ipaddress import ip_address
from typing import Annotated, Self

from pydantic import AfterValidator, Field, model_validator

from ce_gateway.settings import AnyCase, ListenAddress, Listener, LocalPath, http_url, written

ROLE = "certificates"
#: In `data_dir`: the key and the chain, which the listeners follow.
FILE = "certificate.pem"
LETS_ENCRYPT = "https://acme-v02.api.letsencrypt.org/directory"
#: What every one of Let's Encrypt's profiles allows.
MAX_NAMES = 25

_LABEL = r"(?!-)[a-z0-9-]{1,63}(?<!-)"


def is_address(name: str) -> bool:
    with suppress(ValueError):
        return bool(ip_address(name))
    return False


def _name(text: str) -> str:
    if is_address(text) and "%" not in text:
        return str(ip_address(text))
    name = text.removesuffix(".")
    if "*" in name:
        raise ValueError("a wildcard cannot be proved over HTTP; list each name, or use certbot")
    if not name.isascii():
        raise ValueError('must be in ASCII; write the form that starts with "xn--"')
    if len(name) > 253 or not re.fullmatch(rf"(?:{_LABEL}\.)+(?!\d+$){_LABEL}", name):
        raise ValueError(
            'must be a whole name or an IP address, with no scheme or port, such as "gpu.example"'
        )
    return name


def _directory(text: str) -> str:
    url = http_url(text)
    if url.scheme != "https" or url.raw_user or url.raw_password:
        raise ValueError("must start with https://, and have no user name")
    return text.strip()


class CertificateSettings(Listener):
    """Gets and renews HTTPS certificates by ACME. Its own listener refuses the two `tls_` keys."""

    names: tuple[Annotated[str, AnyCase, AfterValidator(_name)], ...] = Field(
        min_length=1, max_length=MAX_NAMES
    )
    """The names or public IP addresses, all on one certificate. With an address, Let's Encrypt's
    lasts 160 hours."""
    agree_to_terms: bool = False
    """Must be `true`, which accepts the authority's terms."""
    directory_url: Annotated[str, AfterValidator(_directory)] = LETS_ENCRYPT
    """The authority. To rehearse, use `https://acme-staging-v02.api.letsencrypt.org/directory`. It
    has 30 s for each request, 1 MiB for each answer, and two minutes to check and sign."""
    ca_file: LocalPath | None = None
    """Roots to trust for a private authority's own HTTPS, in place of the public ones."""
    listen: ListenAddress = written("0.0.0.0:80")
    """Where the authority asks for proof, in plain HTTP. It always comes to port 80. Use
    `"[::]:80"` if a name has an IPv6 address. It serves 1,024 requests at once."""
    listeners: tuple[str, ...] = Field((), max_length=100)
    """The sections that serve the certificate, such as `["edge", "admin"]`. By default all do,
    except those on loopback, those with a `tls_cert_file`, `[admin]` and `[node]`."""

    @model_validator(mode="after")
    def _is_usable(self) -> Self:
        if not self.agree_to_terms:
            where = " at https://letsencrypt.org/repository/" * (self.directory_url == LETS_ENCRYPT)
            raise ValueError(f"read the authority's terms{where}, and set agree_to_terms = true")
        if self.tls_cert_file:
            raise ValueError("the authority asks for proof without TLS; remove tls_cert_file")
        if twice := [name for name in self.names if self.names.count(name) > 1]:
            raise ValueError(f'names: "{twice[0]}" is there twice')
        if self.ca_file:
            try:
                ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT).load_verify_locations(self.ca_file)
            except OSError as error:
                raise ValueError(f"ca_file must hold PEM certificates: {error.strerror}") from None
        return self
