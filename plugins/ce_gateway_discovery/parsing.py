"""Reads a source's answer into an inventory, and skips what is invalid. No I/O."""

import re
from collections.abc import Iterator, Mapping
from contextlib import suppress
from datetime import UTC, datetime
from typing import Any

import msgspec

from ce_gateway.settings import base_url, http_url
from ce_gateway_discovery.records import SECOND, Inventory, Number, Record, decode

MAX_ITEMS = 20_000
MAX_DEPTH = 32
MAX_CLOCK_SKEW = 30

#: What bad JSON can raise.
MALFORMED = (ValueError, ArithmeticError, RecursionError, msgspec.MsgspecError)

_TIMESTAMP = re.compile(r"(\d{4}-\d\d-\d\dT\d\d:\d\d:\d\d)(?:\.(\d+))?(Z|[+-]\d\d:\d\d)", re.ASCII)

_TEXT, _WHOLE, _AMOUNT = (str,), (int,), (int, Number)
_Shape = Mapping[str, "tuple[type, ...] | _Shape"]
_KNOWN: _Shape = {
    **dict.fromkeys(("url", "app", "observed_at", "mode", "version", "metadata"), _TEXT),
    **dict.fromkeys(("capacity", "capacity_used", "capacity_available"), _WHOLE),
    "gpu": {"id": _TEXT, "name": _TEXT, "vram_mb": _WHOLE},
    "price_info": {"price": _AMOUNT, "price_usd": _AMOUNT, "currency": _TEXT, "unit": _TEXT},
    "credits": (dict,),
}
_NO_PRICE = {"price": 0, "currency": "", "unit": ""}


class _Entry(msgspec.Struct):
    address: Any = None
    nodes: Any = None
    runners: list[msgspec.Raw] | None = None


def read_inventory(body: bytes, now: float, verbatim: bool, accept_undated: bool) -> Inventory:
    """Skips what is invalid. Raises one of `MALFORMED` if that leaves nothing of something."""
    polled_at = datetime.fromtimestamp(now, UTC).isoformat().replace("+00:00", "Z")
    listed = msgspec.json.decode(body, type=list[msgspec.Raw])
    entries = []
    usable = not listed
    advertised = 0
    fault = ""
    for entry in _entries(listed):
        usable |= isinstance(entry.nodes, list)
        try:
            address = base_url(entry.address if isinstance(entry.address, str) else "")
        except ValueError:
            continue
        usable = True
        advertised += len(entry.runners or ())
        if advertised > MAX_ITEMS:
            raise ValueError(f"it lists more than {MAX_ITEMS} runners")
        records = []
        for raw in entry.runners or ():
            try:
                records.append(_record(raw, now, verbatim, polled_at if accept_undated else None))
            except MALFORMED as error:
                fault = fault or str(error)
        entries.append((address, tuple(records)))
    inventory = Inventory(tuple(entries), polled_at)
    if not usable:
        raise ValueError("no entry has a valid address or a nodes list")
    if advertised and not inventory.size:
        raise ValueError(f"none of its runners is valid: {fault}")
    return inventory


def _entries(listed: list[msgspec.Raw]) -> Iterator[_Entry]:
    if len(listed) > MAX_ITEMS:
        raise ValueError(f"it lists more than {MAX_ITEMS} entries")
    for raw in listed:
        with suppress(*MALFORMED):
            yield msgspec.json.decode(raw, type=_Entry)


def _record(raw: msgspec.Raw, now: float, verbatim: bool, polled_at: str | None) -> Record:
    # Passing the bytes on unread would let one source break every client's JSON parser.
    fields = decode(raw)
    known = _only(_KNOWN, fields, "a runner")
    _check_depth(fields, MAX_DEPTH)
    url = known.get("url", "")
    try:
        http_url(url)
    except ValueError as error:
        raise ValueError(f"url {error}") from None
    if url != url.strip() or not known.get("app", "").strip():
        raise ValueError("a runner needs a url and an app")
    if "observed_at" not in known:
        if polled_at is None:
            raise ValueError("observed_at is missing; for go-livepeer, accept undated records")
        fields["observed_at"] = known["observed_at"] = polled_at
    observed = _instant(known["observed_at"])
    if observed > (now + MAX_CLOCK_SKEW) * SECOND:
        raise ValueError("observed_at is in the future; check both machines' clocks")
    if not verbatim:
        fields = known | {"price_info": _NO_PRICE | known.get("price_info", {})}
    return Record.of(fields, observed)


def _only(shape: _Shape, fields: object, name: str) -> dict[str, Any]:
    """The fields that `shape` names, each checked against its type. Null counts as absent."""
    if not isinstance(fields, dict):
        raise ValueError(f"{name} is not an object")
    known = {}
    for key, value in fields.items():
        if value is None or (wanted := shape.get(key)) is None:
            continue
        if not isinstance(wanted, tuple):
            value = _only(wanted, value, key)
        elif type(value) not in wanted:
            raise ValueError(f"{key} has the wrong type")
        known[key] = value
    return known


def _check_depth(container: dict[str, Any] | list[Any], room: int) -> None:
    if not room:
        raise ValueError(f"a runner is nested more than {MAX_DEPTH} deep")
    for value in container.values() if isinstance(container, dict) else container:
        if isinstance(value, dict | list):
            _check_depth(value, room - 1)


def _instant(text: str) -> int:
    # datetime alone would drop the nanoseconds that Go writes, and take looser forms.
    if not (found := _TIMESTAMP.fullmatch(text.upper())):
        raise ValueError("observed_at is not an RFC 3339 time")
    seconds = int(datetime.fromisoformat(found[1] + found[3]).timestamp())
    return seconds * SECOND + int((found[2] or "")[:9].ljust(9, "0"))
