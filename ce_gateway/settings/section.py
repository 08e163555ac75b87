"""The base of every configuration section."""

import difflib
import re
import ssl
from collections.abc import Iterable
from decimal import Decimal
from pathlib import Path
from typing import Any, NamedTuple, Self, get_args

from pydantic import (
    BaseModel,
    ConfigDict,
    SecretStr,
    ValidationInfo,
    model_validator,
)

from ce_gateway.settings.fields import ListenAddress, LocalPath, beside_file, unexpanded
from ce_gateway.settings.files import read_text

#: As a shell, Kubernetes or a template would have filled it in.
_VARIABLE = re.compile(r"\$\{\w[^}]{0,99}\}|\$\([A-Z_]\w*\)|\{\{ *[\w.]+ *\}\}")


def suggestion(name: str, known: Iterable[str]) -> str:
    """The end of an error message that offers the nearest known name, if one is near."""
    nearest = difflib.get_close_matches(name.lower(), list(known), n=1, cutoff=0.5)
    return f'; did you mean "{nearest[0]}"?' if nearest else ""


def _is_whole(kind: object) -> bool:
    """Also if it is optional, or has bounds."""
    return kind is int or any(map(_is_whole, get_args(kind)[:1]))


def _require_whole(key: str, value: object) -> None:
    """pydantic would read 1.000, which is a thousand in much of the world, as 1."""
    if isinstance(value, bool):
        raise ValueError(f"{key} must be a number, not true or false")
    if isinstance(value, str | Decimal) and re.fullmatch(r"\s*\d+([.,' ]\d{3})+\s*", str(value)):
        raise ValueError(f"{key} must be a whole number, with no point or separator")


def _refuse_variables(key: str, value: object) -> None:
    for each in value if isinstance(value, list) else [value]:
        if isinstance(each, str) and (variable := _VARIABLE.search(each)):
            raise ValueError(f"{key}: {unexpanded(variable[0])}")


class Section(BaseModel):
    """A table of the configuration.

    A `SecretStr` field `name` is read from the file in `name_file`, or from the environment.
    """

    model_config = ConfigDict(extra="forbid", frozen=True, validate_default=True, defer_build=True)

    @classmethod
    def secret_names(cls) -> list[str]:
        return [
            name
            for name, field in cls.model_fields.items()
            if SecretStr in (field.annotation, *get_args(field.annotation))
        ]

    @classmethod
    def key_names(cls) -> list[str]:
        return [*cls.model_fields, *(f"{name}_file" for name in cls.secret_names())]

    @model_validator(mode="before")
    @classmethod
    def _read_keys(cls, given: Any, info: ValidationInfo) -> Any:
        if not isinstance(given, dict):
            return given
        values = dict(given)
        known = cls.key_names()
        for key in values:
            if key not in known:
                raise ValueError(f'unknown key "{key}"{suggestion(key, known)}')
            field = cls.model_fields.get(key)
            if field and _is_whole(field.annotation):
                _require_whole(key, values[key])
            if key not in cls.secret_names():
                _refuse_variables(key, values[key])
        for name in cls.secret_names():
            file = values.pop(f"{name}_file", None)
            if file is not None and name not in values:
                try:
                    values[name] = read_text(beside_file(Path(str(file)), info))
                except ValueError as error:
                    raise ValueError(f"{name}_file: {error}") from None
            if isinstance(values.get(name), str):
                values[name] = values[name].strip()
                if not values[name]:
                    raise ValueError(f"{name}_file: the secret is empty")
        return values


class SuppliedCertificate(NamedTuple):
    """A certificate that a plugin keeps in `file`, with its key. It need not be there yet."""

    file: Path
    #: A name that it bears. Commands and replicas dial an address, and check this in its place.
    name: str
    #: The sections that serve it.
    listeners: tuple[str, ...]
    #: The other names that it bears.
    aliases: tuple[str, ...] = ()


def server_tls() -> ssl.SSLContext:
    """With no certificate yet."""
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    context.set_alpn_protocols(["h2", "http/1.1"])
    return context


class Listener(Section):
    """A section whose role listens. Give `listen` a loopback default in the subclass."""

    listen: ListenAddress
    """The address to listen on."""
    tls_cert_file: LocalPath | None = None
    """A certificate and its chain, in PEM. With it the listener serves HTTPS, and takes up a
    renewed pair within a second of its being written."""
    tls_key_file: LocalPath | None = None
    """The certificate's key, in unencrypted PEM."""
    _supplied_names: tuple[str, ...] = ()

    @model_validator(mode="after")
    def _certificate_loads(self) -> Self:
        self.tls()
        return self

    @property
    def scheme(self) -> str:
        return "https" if self.tls_cert_file else "http"

    @property
    def supplied_name(self) -> str | None:
        """The name on its certificate, if a plugin supplies that."""
        return next(iter(self._supplied_names), None)

    @property
    def supplied_names(self) -> tuple[str, ...]:
        return self._supplied_names

    def serving(self, certificate: SuppliedCertificate) -> Self:
        copy = self.model_copy(update={"tls_cert_file": certificate.file, "tls_key_file": None})
        copy._supplied_names = certificate.name, *certificate.aliases
        return copy

    def tls(self) -> ssl.SSLContext | None:
        if self.tls_cert_file is None:
            if self.tls_key_file:
                raise ValueError("tls_key_file needs tls_cert_file")
            return None
        context = server_tls()
        try:
            context.load_cert_chain(self.tls_cert_file, self.tls_key_file, password="")
        except OSError as error:
            raise ValueError(
                "tls_cert_file and tls_key_file must be a PEM certificate and its unencrypted key: "
                f"{error.strerror}"
            ) from None
        return context
