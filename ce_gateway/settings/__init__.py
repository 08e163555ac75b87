"""Building blocks for configuration sections."""

import difflib
import os
import re
import ssl
import tempfile
from collections.abc import Iterable
from decimal import Decimal
from fractions import Fraction
from pathlib import Path
from typing import Annotated, Any, NamedTuple, Self, get_args

from pydantic import (
    AfterValidator,
    BaseModel,
    BeforeValidator,
    ConfigDict,
    PlainSerializer,
    PlainValidator,
    SecretStr,
    ValidationInfo,
    model_validator,
)
from yarl import URL

from ce_gateway.addresses.destination import Grant, join_address, parse_ip
from ce_gateway.errors import ConfigError
from ce_gateway.money import MAX_DIGITS, decimal_text, exact

MAX_FILE_BYTES = 4 << 20
_SECONDS = {"ms": 0.001, "s": 1, "m": 60, "h": 3600, "d": 86400}
_SPAN = r"(\d+(?:\.\d+)?)\s*(ms|s|m|h|d)\s*"
_BYTES = {"": 1, "b": 1, "kb": 10**3, "mb": 10**6, "gb": 10**9}
_BYTES |= {"kib": 1 << 10, "mib": 1 << 20, "gib": 1 << 30}


def suggestion(name: str, known: Iterable[str]) -> str:
    """The end of an error message that offers the nearest known name, if one is near."""
    nearest = difflib.get_close_matches(name.lower(), list(known), n=1, cutoff=0.5)
    return f'; did you mean "{nearest[0]}"?' if nearest else ""


def read_text(path: Path) -> str:
    """Read an operator's file. Raises ValueError with a message that names it."""
    try:
        with path.open(encoding="utf-8-sig") as file:
            text = file.read(MAX_FILE_BYTES + 1)
    except OSError as error:
        raise ValueError(f"cannot read {path}: {error.strerror}") from None
    except UnicodeDecodeError:
        raise ValueError(f"{path} is not UTF-8 text; save it as UTF-8") from None
    if len(text) > MAX_FILE_BYTES:
        raise ValueError(f"{path} is larger than 4 MiB")
    return text


def write_secret(path: Path, content: bytes, replace: bool = True) -> None:
    """Write an owner-only file that is whole or absent after a crash. Raises `ConfigError`."""
    try:
        path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=path.parent) as scratch:
            with tempfile.NamedTemporaryFile(dir=scratch, delete=False) as draft:
                draft.write(content)
                draft.flush()
                os.fsync(draft.fileno())
            (os.replace if replace else os.link)(draft.name, path)
        folder = os.open(path.parent, os.O_RDONLY)
        try:
            os.fsync(folder)
        finally:
            os.close(folder)
    except OSError as error:
        raise ConfigError(f"cannot write {path}: {error.strerror}") from None


def http_url(text: str) -> URL:
    """Parse an absolute http(s) URL, keeping its encoding. Raises ValueError."""
    try:
        url = URL(text.strip(), encoded=True)
        valid = url.scheme in ("http", "https") and url.raw_host and url.port
    except (ValueError, IndexError):  # yarl raises the second for "http://[]@/".
        valid = False
    if not valid or not re.fullmatch(r"[!-~]{1,4096}", text.strip()):
        raise ValueError("must be an absolute http(s) URL in ASCII, such as http://127.0.0.1:9000")
    return url


def base_url(text: str) -> str:
    """An http(s) URL that paths can be added to, without its trailing slashes."""
    http_url(text)
    if re.search(r"[?#]|://[^/]*@", text):
        raise ValueError("must have no user name, query or fragment")
    return text.strip().rstrip("/")


class Address(NamedTuple):
    host: str
    port: int

    @classmethod
    def parse(cls, value: object) -> "Address":
        host, colon, port = str(value).strip().rpartition(":")
        if not colon or "/" in host or not port.isdecimal() or int(port) > 65535:
            raise ValueError('must be HOST:PORT, such as "127.0.0.1:8935"')
        return cls(host.strip("[]") or "0.0.0.0", int(port))

    @property
    def is_loopback(self) -> bool:
        try:
            return parse_ip(self.host).is_loopback
        except ValueError:
            return self.host.lower() == "localhost"

    def __str__(self) -> str:
        return join_address(self.host, self.port)


def _duration(value: object) -> float:
    text = str(value).strip().lower()
    if text != "0" and not re.fullmatch(f"(?:{_SPAN}){{1,5}}", text):
        raise ValueError('must be a duration with a unit, such as "500ms", "30s" or "10m"')
    return sum((float(count) * _SECONDS[unit] for count, unit in re.findall(_SPAN, text)), 0.0)


def _positive(value: float) -> float:
    if value <= 0:
        raise ValueError("must be more than zero")
    return value


def _size(value: object) -> int:
    found = re.fullmatch(r"(\d+(?:\.\d+)?)\s*([a-z]*)", str(value).strip().lower())
    if not found or found[2] not in _BYTES:
        raise ValueError('must be a size, such as 1048576 or "16MiB"')
    return int(Decimal(found[1]) * _BYTES[found[2]])


def _beside_file(path: Path, info: ValidationInfo) -> Path:
    base: Path = (info.context or {}).get("base", Path.cwd())
    return base / path.expanduser()


def _lowercase(value: object) -> object:
    return value.strip().lower() if isinstance(value, str) else value


_AS_TEXT = PlainSerializer(str)
Duration = Annotated[float, PlainValidator(_duration), PlainSerializer(lambda s: f"{s:g}s")]
Interval = Annotated[Duration, AfterValidator(_positive)]
Size = Annotated[int, BeforeValidator(_size), AfterValidator(_positive)]
Amount = Annotated[
    Fraction, PlainValidator(exact), PlainSerializer(lambda a: decimal_text(a, MAX_DIGITS))
]
LocalPath = Annotated[Path, AfterValidator(_beside_file)]
BaseUrl = Annotated[str, AfterValidator(base_url)]
ListenAddress = Annotated[Address, PlainValidator(Address.parse), _AS_TEXT]
Grants = tuple[Annotated[Grant, PlainValidator(lambda text: Grant.parse(str(text))), _AS_TEXT], ...]
AnyCase = BeforeValidator(_lowercase)


def written(default: object) -> Any:
    """A default as an operator would write it: `timeout: Interval = written("30s")`."""
    return default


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
        for name in cls.secret_names():
            file = values.pop(f"{name}_file", None)
            if file is not None and name not in values:
                try:
                    values[name] = read_text(_beside_file(Path(str(file)), info))
                except ValueError as error:
                    raise ValueError(f"{name}_file: {error}") from None
            if isinstance(values.get(name), str):
                values[name] = values[name].strip()
                if not values[name]:
                    raise ValueError(f"{name}_file: the secret is empty")
        return values


class Listener(Section):
    """A section whose role listens. Give `listen` a loopback default in the subclass."""

    listen: ListenAddress
    tls_cert_file: LocalPath | None = None
    tls_key_file: LocalPath | None = None

    @model_validator(mode="after")
    def _certificate_loads(self) -> Self:
        self.tls()
        return self

    @property
    def scheme(self) -> str:
        return "https" if self.tls_cert_file else "http"

    def tls(self) -> ssl.SSLContext | None:
        if self.tls_cert_file is None:
            if self.tls_key_file:
                raise ValueError("tls_key_file needs tls_cert_file")
            return None
        context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
        try:
            context.load_cert_chain(self.tls_cert_file, self.tls_key_file, password="")
        except OSError as error:
            raise ValueError(
                "tls_cert_file and tls_key_file must be a PEM certificate and its unencrypted key: "
                f"{error.strerror}"
            ) from None
        return context
