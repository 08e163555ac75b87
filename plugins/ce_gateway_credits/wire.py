"""A receipt as it travels in request headers."""

from collections.abc import Callable, Mapping
from typing import NamedTuple, TypeVar

from ce_gateway import Refusal
from ce_gateway_credits.values import parse_amount, parse_hex

T = TypeVar("T")

RAIL = "credits"
CHANNEL = "CE-Channel"
CUMULATIVE = "CE-Cumulative"
SIGNATURE = "CE-Payer-Sig"
MANIFEST = "CE-Manifest"
AMOUNT = "CE-Amount"
HEADERS = (CHANNEL, CUMULATIVE, SIGNATURE, MANIFEST, AMOUNT)


class Receipt(NamedTuple):
    """A payer's signed total for one channel.

    `amount` is how much of the channel the payer means a live session to take.
    """

    channel: bytes
    cumulative: int
    signature: bytes
    amount: int | None


def refused(status: int, reason: str, text: str) -> Refusal:
    return Refusal(status, text, reason=reason, fields={"error": text, "reason": reason})


def read_receipt(headers: Mapping[str, str]) -> Receipt | None:
    if CUMULATIVE not in headers and SIGNATURE not in headers:
        return None
    return Receipt(
        read_channel(headers),
        _read(headers, CUMULATIVE, parse_amount),
        _read(headers, SIGNATURE, lambda text: parse_hex(text, 64)),
        _read(headers, AMOUNT, parse_amount) if AMOUNT in headers else None,
    )


def read_channel(headers: Mapping[str, str]) -> bytes:
    return _read(headers, CHANNEL, lambda text: parse_hex(text, 32))


def _read(headers: Mapping[str, str], name: str, parse: Callable[[str], T]) -> T:
    try:
        return parse(headers.get(name, "").strip())
    except ValueError as error:
        raise refused(400, "bad_receipt", f"{name} {error}") from None
