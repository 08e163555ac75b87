"""Runner records, and how those of many sources merge. No I/O."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from decimal import Decimal
from typing import Any, Self

import msgspec

SECOND = 10**9


class Number(Decimal):
    """A JSON fraction that is written back as it was read."""

    __slots__ = ("text",)
    text: str

    def __new__(cls, text: str) -> Self:
        number = super().__new__(cls, text)
        number.text = text
        return number


def _as_read(value: object) -> msgspec.Raw:
    if isinstance(value, Number):
        return msgspec.Raw(value.text.encode())
    raise TypeError(f"a {type(value).__name__} is not JSON")


encode = msgspec.json.Encoder(enc_hook=_as_read, decimal_format="number").encode
decode = msgspec.json.Decoder(float_hook=Number).decode


@dataclass(frozen=True, slots=True, eq=False)
class Record:
    """One runner. It is encoded once, when it arrives. `observed` is Unix nanoseconds."""

    url: str
    app: str
    gpu: str
    observed: int
    json: bytes

    @classmethod
    def of(cls, fields: Mapping[str, Any], observed: int) -> Self:
        gpu = (fields.get("gpu") or {}).get("name") or ""
        return cls(fields["url"], fields["app"], gpu.strip(), observed, encode(fields))


@dataclass(frozen=True, slots=True)
class Inventory:
    """What one poll found: each entry's address and records, in the source's order."""

    entries: tuple[tuple[str, tuple[Record, ...]], ...]
    queried_at: str

    @property
    def size(self) -> int:
        return sum(len(records) for _, records in self.entries)


def merge(inventories: Iterable[Inventory], oldest: int) -> dict[str, list[Record]]:
    """Records by address. Of those with one URL the newest stays, and on a tie the first."""
    entries = [entry for inventory in inventories for entry in inventory.entries]
    newest: dict[str, Record] = {}
    for _, records in entries:
        for record in records:
            rival = newest.get(record.url)
            if record.observed > (oldest if rival is None else rival.observed):
                newest[record.url] = record
    merged: dict[str, list[Record]] = {}
    for address, records in entries:
        merged.setdefault(address, []).extend(r for r in records if newest.get(r.url) is r)
    return merged


def entry_json(address: str, records: Iterable[Record], **more: str) -> bytes:
    """One orchestrator's entry, joined from records that are already encoded."""
    runners = msgspec.Raw(b"[%b]" % b",".join([record.json for record in records]))
    return encode({"address": address, "runners": runners, **more})
