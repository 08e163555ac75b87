"""One level of a JSON object. Its values stay bytes, so a large request is cheap to pass on."""

import asyncio
from collections.abc import Callable
from typing import Any, TypeVar

import msgspec
from msgspec import Raw

from ce_gateway import Refusal

T = TypeVar("T")

#: What decoding may raise at JSON that is not ours.
UNREADABLE = (msgspec.DecodeError, UnicodeError, RecursionError)
MAX_KEYS = 256
MAX_SCALAR = 1024
#: A body up to this size is parsed in one go, whatever it has.
MAX_SMALL_BODY = 256 << 10
#: Of a larger one. Attachments have none, and a million tokens of text have far fewer.
MAX_COMMAS, MAX_BRACKETS, MAX_STRINGS = 1_000_000, 200_000, 100_000
_SLICE = 1 << 20
_WORDS = {int: "a whole number", bool: "true or false", str: "a short string"}
_SCALARS = {kind: msgspec.json.Decoder(kind | None).decode for kind in _WORDS}
_EMPTY = frozenset({b"null", b"false", b'""', b"[]", b"{}"})


def bad_field(name: str, fault: str) -> Refusal:
    return Refusal(400, f"{name}: {fault}", reason="bad_field")


def said_by(refusal: Refusal) -> str:
    """A 402 has its rails' own words. A message may quote bytes that are not UTF-8."""
    said = (refusal.fields or {}).get("error")
    return (said if isinstance(said, str) else refusal.message).encode(errors="replace").decode()


def decoded(raw: Raw, name: str) -> Any:
    try:
        return msgspec.json.decode(raw)
    except UNREADABLE as error:
        raise bad_field(name, f"is not valid JSON ({error})") from None


def is_empty(value: object) -> bool:
    """Clients send such values for the fields that they do not use."""
    return isinstance(value, Raw) and len(value) <= 5 and bytes(value) in _EMPTY


async def require_few_values(body: bytes) -> None:
    """Parsing holds up every other request, for a time that grows with the count of values."""
    commas = brackets = quotes = 0
    for start in range(0, len(body), _SLICE):
        commas += _count(body, b",", start)
        brackets += _count(body, b"[", start) + _count(body, b"{", start)
        if found := _count(body, b'"', start):
            quotes += found - body.count(b'\\"', start, start + _SLICE)
        if commas > MAX_COMMAS or brackets > MAX_BRACKETS or quotes > 2 * MAX_STRINGS:
            limits = f"{MAX_COMMAS} commas, {MAX_BRACKETS} brackets and {MAX_STRINGS} strings"
            raise bad_field("body", f"may have {limits} at most")
        await asyncio.sleep(0)


def _count(body: bytes, sign: bytes, start: int) -> int:
    first = body.find(sign, start, start + _SLICE)  # Many times quicker, through an attachment.
    return 0 if first < 0 else body.count(sign, first, start + _SLICE)


class _Key(str):
    """Has msgspec show us each key as it comes, so that it can be stopped."""


_BY_KEY = dict[_Key, Raw]


def split_keys(
    text: bytes | Raw, check: Callable[[list[str]], None] | None = None
) -> dict[str, Raw]:
    """It stops at a key too many. `check` gets every key, repeated ones too."""
    keys: list[str] = []

    def counted(kind: type, key: str) -> _Key:
        keys.append(key)
        if len(keys) > MAX_KEYS:
            raise _too_many_keys()
        return _Key(key)

    values = msgspec.json.decode(text, type=_BY_KEY, dec_hook=counted)
    if check is not None:
        check(keys)
    return {str(key): value for key, value in values.items()}


def _too_many_keys() -> Refusal:
    return bad_field("body", f"an object may have {MAX_KEYS} keys at most")


_split = msgspec.json.Decoder(dict[str, Raw]).decode


class Fields:
    """An object's values, by key. Of two equal keys the last stands, and the app gets only that."""

    __slots__ = ("_place", "values")

    def __init__(
        self,
        text: bytes | Raw,
        place: str = "",
        split: Callable[[bytes | Raw], dict[str, Raw]] = _split,
    ) -> None:
        self._place = place and f"{place}."
        try:
            is_small = len(text) <= MAX_SMALL_BODY
            values = split(text) if is_small or split is not _split else split_keys(text)
        except msgspec.ValidationError:
            raise bad_field(place or "body", "must be a JSON object") from None
        except (msgspec.DecodeError, UnicodeError) as error:
            raise bad_field("body", f"is not valid JSON ({error})") from None
        except RecursionError:
            raise bad_field("body", "is nested too deeply") from None
        if len(values) > MAX_KEYS:
            raise _too_many_keys()
        if not "".join(values).islower():
            for key in values:
                if key != "model" and key.casefold() == "model":  # Go would take it for the model.
                    raise bad_field(key, 'must be written "model"')
        self.values: dict[str, Any] = values

    def get(self, name: str, kind: type[T]) -> T | None:
        if (raw := self.values.get(name)) is None:
            return None
        if len(raw) <= MAX_SCALAR:
            try:
                value: T | None = _SCALARS[kind](raw)
                return value
            except (msgspec.DecodeError, UnicodeError):
                number = decoded(raw, self._place + name)
                if kind is int and type(number) is float and number.is_integer():
                    return kind(number)  # type: ignore[call-arg]
        raise self.bad(name, f"must be {_WORDS[kind]}")

    def inner(self, name: str) -> "Fields":
        raw = self.values.get(name)
        return Fields(b"{}" if raw is None or raw == Raw(b"null") else raw, name)

    def bad(self, name: str, fault: str) -> Refusal:
        return bad_field(self._place + name, fault)

    def encoded(self) -> bytes:
        return msgspec.json.encode(self.values)
