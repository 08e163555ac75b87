"""Ids, signatures and amounts as CE writes them in text. Each parser raises ValueError."""

import binascii
from typing import Annotated

from msgspec import Meta

#: Base units in one credit.
CREDIT = 10**18
#: Balances are signed 128-bit numbers.
MAX_AMOUNT = (1 << 127) - 1

Id = Annotated[str, Meta(pattern=r"^[0-9a-f]{64}\Z")]
Signature = Annotated[str, Meta(pattern=r"^[0-9a-f]{128}\Z")]
Digits = Annotated[str, Meta(pattern=r"^[0-9]{1,39}\Z")]


def parse_hex(text: str, size: int | None = None) -> bytes:
    """Either case, with no prefix and no spaces. `size` is in bytes."""
    try:
        if size is None or len(text) == 2 * size:
            return binascii.unhexlify(text)
    except ValueError:
        pass
    raise ValueError(f"must be {'pairs of' if size is None else 2 * size} hex digits")


def parse_amount(text: str) -> int:
    digits = text.strip().removeprefix("+")
    if not (digits.isascii() and digits.isdecimal()):
        raise ValueError("must be a whole number of base units, in decimal")
    digits = digits.lstrip("0") or "0"
    if len(digits) > 39 or int(digits) > MAX_AMOUNT:
        raise ValueError("must be less than 2^127")
    return int(digits)
