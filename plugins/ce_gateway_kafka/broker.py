"""How to reach a Kafka broker: its address, TLS and SASL."""

import re
import ssl
from dataclasses import dataclass, field
from pathlib import Path
from typing import Annotated, Any, Literal, Self

from pydantic import SecretStr

from ce_gateway.settings import Address, AnyCase, read_text

AuthMethod = Annotated[Literal["scram-sha-512", "scram-sha-256", "plain"], AnyCase]
_URL = re.compile(
    r"(?:(?P<scheme>kafkas?)://)?(?P<host>[a-z0-9._-]{1,253}|\[[0-9a-f:.]{2,45}\])"
    r"(?::(?P<port>[0-9]{1,5}))?/?"
)


def topic_name(text: str) -> str:
    """Raises ValueError unless Kafka allows the name."""
    name = text.strip()
    if not re.fullmatch(r"[A-Za-z0-9._-]{1,249}", name) or name in (".", ".."):
        raise ValueError("a topic is 1 to 249 of A-Z a-z 0-9 . _ -, and not . or ..")
    return name


@dataclass(frozen=True)
class Broker:
    """A broker's address, with the TLS and the login that it wants."""

    address: Address
    tls: ssl.SSLContext | None
    sasl: dict[str, str] = field(repr=False)

    @classmethod
    def parse(
        cls,
        url: str,
        username: str | None = None,
        password: SecretStr | None = None,
        auth_method: str = "scram-sha-512",
        ca_file: Path | None = None,
    ) -> Self:
        """Check the settings without dialling. Raises ValueError."""
        found = _URL.fullmatch(url.strip().lower())
        if not found or not 0 < int(found["port"] or 1) < 65536:
            raise ValueError(
                'the broker must be one "kafkas://HOST:PORT" (TLS) or "kafka://HOST:PORT" '
                "(plaintext), with no user name or password in it"
            )
        secure = found["scheme"] != "kafka"
        if ca_file and not secure:
            raise ValueError('a CA file needs TLS; write the broker as "kafkas://HOST:PORT"')
        if bool(username) != bool(password):
            raise ValueError("give a user name and a password together, or neither")
        sasl: dict[str, str] = {}
        usual_port = 9093 if secure else 9092
        if username and password:
            usual_port = 9094 if auth_method == "plain" else 9096
            sasl = {
                "sasl_mechanism": auth_method.upper(),
                "sasl_plain_username": username,
                "sasl_plain_password": password.get_secret_value(),
            }
        address = Address(found["host"].strip("[]"), int(found["port"] or usual_port))
        return cls(address, _tls(ca_file) if secure else None, sasl)

    def client_options(self) -> dict[str, Any]:
        """Keywords for any aiokafka producer, consumer or admin client."""
        protocol = ("SASL_" if self.sasl else "") + ("SSL" if self.tls else "PLAINTEXT")
        return {
            "bootstrap_servers": str(self.address),
            "client_id": "ce-gateway",
            "security_protocol": protocol,
            "ssl_context": self.tls,
            **self.sasl,
        }


def _tls(ca_file: Path | None) -> ssl.SSLContext:
    if ca_file is None:
        return ssl.create_default_context()
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
    try:
        context.load_verify_locations(cadata=read_text(ca_file).encode("ascii", "ignore").decode())
    except ssl.SSLError:
        raise ValueError(f"{ca_file} holds no PEM certificate") from None
    return context
