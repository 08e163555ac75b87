"""JSON that every server reads alike. Some take the first of two keys, and Go's ignore case."""

import json
from collections.abc import Iterable, Mapping
from typing import Any, NoReturn

from msgspec import Raw
from multidict import MultiMapping

from ce_gateway import Refusal
from ce_gateway_pricing.reading.fields import Fields, bad_field, decoded, split_keys

JSON = "application/json"
_OPENERS = b"[{"


class GuardedKeys:
    """The keys that decide a price. Each may come once in an object, and only as it is named."""

    def __init__(self, names: Iterable[str]) -> None:
        self._names = frozenset(names)
        self._folded = {_folded(name): name for name in self._names}
        self._decode = json.JSONDecoder(
            object_pairs_hook=self._object, parse_constant=_no_constant
        ).decode

    def __contains__(self, key: str) -> bool:
        return _folded(key) in self._folded

    def check(self, keys: Iterable[str]) -> None:
        seen = set()
        for key in keys:
            if key in self._names:
                if key in seen:
                    raise bad_field(key, "is there twice")
                seen.add(key)
            elif (name := self._folded.get(_folded(key))) is not None:
                raise bad_field(key[:100], f'must be written "{name}"')

    def fields(self, text: bytes | Raw, place: str = "") -> Fields:
        return Fields(text, place, lambda text: split_keys(text, self.check))

    def value(self, raw: Raw, name: str) -> Any:
        """All of a field, with the same care for each object in it."""
        if memoryview(raw)[0] not in _OPENERS:
            return decoded(raw, name)
        try:
            return self._decode(str(raw, "utf-8"))
        except (ValueError, RecursionError):
            raise bad_field(name, "is not valid JSON, or is nested too deeply") from None

    def _object(self, pairs: list[tuple[str, Any]]) -> Mapping[str, Any]:
        self.check([key for key, _ in pairs])
        return dict(pairs)


def media_type(headers: MultiMapping[str]) -> str:
    """Refuses a body that the app might decode in another way than we do."""
    kinds = headers.getall("Content-Type", ("",))
    if "Content-Encoding" in headers and {*headers.getall("Content-Encoding")} != {"identity"}:
        raise wrong_type("the body must not be compressed")
    if len(kinds) > 1:
        raise wrong_type("there are two")
    if kinds[0] == JSON:
        return JSON
    kind, *parameters = (each.strip() for each in kinds[0].lower().split(";"))
    for name, _, value in (each.partition("=") for each in parameters):
        if name.startswith("charset") and value.strip('" ') not in ("utf-8", "utf8", "us-ascii"):
            raise wrong_type("the charset must be UTF-8")
    return JSON if kind.endswith("+json") else kind


def wrong_type(fault: str) -> Refusal:
    return Refusal(415, f"Content-Type: {fault}", reason="bad_content_type")


def _folded(key: str) -> str:
    """PHP reads `a[]` as `a`, and protobuf's JSON reads `numImages` as `num_images`."""
    if key.isalpha():
        return key.casefold()
    return "".join(filter(str.isalnum, key.partition("[")[0].partition("\0")[0])).casefold()


def _no_constant(name: str) -> NoReturn:
    raise ValueError(name)
