"""One level of a JSON object. Its values stay bytes, so a large request is cheap to pass on."""

import asyncio
from typing import Any, TypeVar

import msgspec
from msgspec import Raw

from ce_gateway import Refusal

T = TypeVar("T")

MAX_KEYS = 256
MAX_SCALAR = 1024
#: Of a large body. Attachments have none, and a million tokens of text have far fewer.
MAX_SEPARATORS = 1_000_000
_SLICE = 1 << 20
#: The keys that decide what a call costs. Go's servers would read them in any case.
_GUARDED = frozenset(
    {
        *("model", "prompt", "input", "content", "stream", "stream_options", "include_usage"),
        *("max_tokens", "max_completion_tokens", "max_output_tokens", "n_predict"),
        *("options", "num_predict", "n", "n_cmpl", "best_of", "background", "response_fields"),
        *("messages", "continuous_usage_stats"),
    }
)
_WORDS = {int: "a whole number", bool: "true or false", str: "a short string"}
_SCALARS = {kind: msgspec.json.Decoder(kind | None).decode for kind in _WORDS}


def bad_field(name: str, fault: str) -> Refusal:
    return Refusal(400, f"{name}: {fault}", reason="bad_field")


async def require_few_values(body: bytes) -> None:
    """Parsing holds up every other request, for a time that grows with the count of values."""
    count = 0
    for start in range(0, len(body), _SLICE):
        count += sum(body.count(sign, start, start + _SLICE) for sign in b",[{")
        if count > MAX_SEPARATORS:
            raise bad_field("body", f"may have {MAX_SEPARATORS} commas and brackets at most")
        await asyncio.sleep(0)


class _Key(str):
    """Has msgspec show us each key. Left alone, it keeps the last of two without a word."""


class _Splitter:
    def __init__(self) -> None:
        self._seen: set[str] = set()
        self._decode = msgspec.json.Decoder(dict[_Key, Raw], dec_hook=self._key).decode

    def split(self, text: bytes | Raw) -> dict[str, Raw]:
        try:
            return {str(key): value for key, value in self._decode(text).items()}
        finally:
            self._seen.clear()

    def _key(self, kind: type, key: str) -> _Key:
        folded = key.casefold()
        if folded in self._seen:
            raise bad_field(key[:100], "is there twice")
        if folded != key and folded in _GUARDED:
            raise bad_field(key, f'must be written "{folded}"')
        if len(self._seen) >= MAX_KEYS:
            raise bad_field(key[:100], f"an object may have {MAX_KEYS} keys at most")
        self._seen.add(folded)
        return _Key(key)


_split = _Splitter().split


class Fields:
    def __init__(self, text: bytes | Raw, place: str = "") -> None:
        self._place = place and f"{place}."
        try:
            self.values: dict[str, Any] = _split(text)
        except msgspec.ValidationError:
            raise bad_field(place or "body", "must be a JSON object") from None
        except (msgspec.DecodeError, UnicodeError) as error:
            raise bad_field("body", f"is not valid JSON ({error})") from None
        except RecursionError:
            raise bad_field("body", "is nested too deeply") from None

    def raw(self, name: str) -> Raw | None:
        """None for a null too."""
        value: Raw | None = self.values.get(name)
        return None if value is None or (len(value) == 4 and bytes(value) == b"null") else value

    def get(self, name: str, kind: type[T]) -> T | None:
        if (raw := self.values.get(name)) is None:
            return None
        try:
            if len(raw) <= MAX_SCALAR:
                value: T | None = _SCALARS[kind](raw)
                return value
        except (msgspec.DecodeError, UnicodeError):
            pass
        raise self.bad(name, f"must be {_WORDS[kind]}")

    def inner(self, name: str) -> "Fields":
        """Changes to it are changes to this one."""
        inner = Fields(self.raw(name) or b"{}", name)
        self.values[name] = inner.values
        return inner

    def bad(self, name: str, fault: str) -> Refusal:
        return bad_field(self._place + name, fault)

    def encoded(self) -> bytes:
        return msgspec.json.encode(self.values)
