"""The types of settings' values."""

import re
from decimal import Decimal
from fractions import Fraction
from pathlib import Path
from typing import Annotated, Any, NamedTuple

from pydantic import (
    AfterValidator,
    BeforeValidator,
    PlainSerializer,
    PlainValidator,
    ValidationInfo,
)

from ce_gateway.addresses.destination import Grant, join_address, parse_ip
from ce_gateway.addresses.urls import base_url
from ce_gateway.money import MAX_DIGITS, decimal_text, exact

_SECONDS = {"ms": 0.001, "s": 1, "m": 60, "h": 3600, "d": 86400}
_SPAN = r"(\d+(?:\.\d+)?)\s*(ms|s|m|h|d)\s*"
_BYTES = {"": 1, "b": 1, "kb": 10**3, "mb": 10**6, "gb": 10**9}
_BYTES |= {"kib": 1 << 10, "mib": 1 << 20, "gib": 1 << 30}


class Address(NamedTuple):
    host: str
    port: int

    @classmethod
    def parse(cls, value: object) -> "Address":
        host, colon, port = str(value).strip().rpartition(":")
        is_host = re.fullmatch(r"[\w.-]*|\[?[0-9A-Fa-f:.]*:[0-9A-Fa-f:.]*:[\w:.%]*\]?", host)
        if not colon or not is_host or not port.isdecimal() or int(port) > 65535:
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


def unambiguous(value: object) -> str:
    text = str(value).strip().lower()
    if found := re.match(r"([1-9]\d{0,2})[.,](\d{3})(?!\d)", text):
        whole = f"{found[1]}{found[2]}"
        part = f"{Decimal(f'{found[1]}.{found[2]}').normalize():f}"
        raise ValueError(f'"{found[0]}" may mean {whole} or {part}; write it with no separator')
    return text


def _duration(value: object) -> float:
    text = unambiguous(value)
    if text != "0" and not re.fullmatch(f"(?:{_SPAN}){{1,5}}", text):
        raise ValueError('must be a duration with a unit, such as "500ms", "30s" or "10m"')
    return sum((float(count) * _SECONDS[unit] for count, unit in re.findall(_SPAN, text)), 0.0)


def _positive(value: float) -> float:
    if value <= 0:
        raise ValueError("must be more than zero")
    return value


def _size(value: object) -> int:
    found = re.fullmatch(r"(\d+(?:\.\d+)?)\s*([a-z]*)", unambiguous(value))
    if not found or found[2] not in _BYTES or ("." in found[1] and _BYTES[found[2]] == 1):
        raise ValueError('must be a size, such as 1048576 or "16MiB"')
    return int(Decimal(found[1]) * _BYTES[found[2]])


def beside_file(path: Path, info: ValidationInfo) -> Path:
    base: Path = (info.context or {}).get("base", Path.cwd())
    if variable := re.search(r"\$[A-Z_]\w*|%[A-Z_]{3,}%", str(path)):
        raise ValueError(unexpanded(variable[0]))
    try:
        return base / path.expanduser()
    except RuntimeError:
        raise ValueError(f'there is no user "{path.parts[0][1:]}" on this machine') from None


def unexpanded(variable: str) -> str:
    return f"{variable} looks like a variable, and none is expanded here; write its value"


def _not_blank(value: object) -> object:
    """An empty path would be the configuration's own folder."""
    if isinstance(value, str) and not value.strip():
        raise ValueError("must be a path, and is empty")
    return value


def _lowercase(value: object) -> object:
    return value.strip().lower() if isinstance(value, str) else value


_AS_TEXT = PlainSerializer(str)
Duration = Annotated[float, PlainValidator(_duration), PlainSerializer(lambda s: f"{s:g}s")]
Interval = Annotated[Duration, AfterValidator(_positive)]
Size = Annotated[int, BeforeValidator(_size), AfterValidator(_positive)]
Amount = Annotated[
    Fraction, PlainValidator(exact), PlainSerializer(lambda a: decimal_text(a, MAX_DIGITS))
]
LocalPath = Annotated[Path, BeforeValidator(_not_blank), AfterValidator(beside_file)]
BaseUrl = Annotated[str, AfterValidator(base_url)]
ListenAddress = Annotated[Address, PlainValidator(Address.parse), _AS_TEXT]
Grants = tuple[Annotated[Grant, PlainValidator(lambda text: Grant.parse(str(text))), _AS_TEXT], ...]
AnyCase = BeforeValidator(_lowercase)


def written(default: object) -> Any:
    """A default as an operator would write it: `timeout: Interval = written("30s")`."""
    return default
