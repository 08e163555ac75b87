"""Exact amounts and USD prices."""

from dataclasses import dataclass
from decimal import Decimal, InvalidOperation
from fractions import Fraction
from typing import Literal

import msgspec

__all__ = [
    "MAX_DIGITS",
    "PARTS_PER_USD",
    "Price",
    "Unit",
    "Units",
    "decimal_text",
    "exact",
    "usd_text",
]

Unit = Literal["seconds", "fixed"]
MAX_DIGITS = 100
_USD_PLACES = 18
#: Accounts count in these parts, which are so fine that a token's price is a whole number of them.
PARTS_PER_USD: int = 10**_USD_PLACES
#: An exact amount. Whole ones stay `int`, whose arithmetic is far cheaper.
Units = Fraction | int
#: What a plugin may give as an amount.
Exact = Units | Decimal


def fraction(amount: Exact) -> Units:
    """A plugin's number, as it would be printed. Raises ValueError for one that is not finite."""
    return amount if type(amount) is int or type(amount) is Fraction else Fraction(str(amount))


def exact(value: object) -> Fraction:
    """Read a non-negative integer, decimal or numeric string. Raises ValueError."""
    if isinstance(value, bool) or not isinstance(value, int | str | Decimal):
        raise ValueError('must be an exact number, such as "0.25"')
    try:
        number = Decimal(value)
    except InvalidOperation:
        hint = ", with a point and no comma" * ("," in str(value))
        raise ValueError(f'must be a decimal number{hint}, such as "0.25"') from None
    _, digits, exponent = number.as_tuple()
    # Checked before conversion: 1e999999 would take seconds to expand.
    if not isinstance(exponent, int) or len(digits) > MAX_DIGITS or abs(exponent) > MAX_DIGITS:
        raise ValueError(f"must be finite, with at most {MAX_DIGITS} digits either side of 1")
    if number < 0:
        raise ValueError("must not be negative")
    return Fraction(number)


def decimal_text(amount: Fraction | int, places: int) -> str:
    """Round half away from zero, and drop trailing zeros."""
    digits = (abs(amount) * 10**places * 2 + 1) // 2
    return _with_point(-digits if amount < 0 else digits, places)


def _with_point(digits: int, places: int) -> str:
    whole, part = divmod(abs(digits), 10**places)
    return f"{'-' * (digits < 0)}{whole}.{part:0{places}d}".rstrip("0").rstrip(".")


@dataclass(frozen=True, slots=True)
class Price:
    """USD for each second of a session, or for one session or call. Zero is free."""

    usd: Units
    unit: Unit

    def __post_init__(self) -> None:
        if type(self.usd) is not Fraction and isinstance(self.usd, Decimal | int):
            object.__setattr__(self, "usd", Fraction(self.usd))
        if type(self.usd) is not Fraction or self.usd.numerator < 0:
            raise ValueError("a price is an exact, non-negative amount; use Price.of")

    @classmethod
    def of(cls, usd: str | int | Decimal, unit: str = "hour") -> "Price":
        """Make a price from an amount for one `hour`, or a `fixed` one."""
        match unit.strip().lower():
            case "hour" | "":
                return cls(exact(usd) / 3600, "seconds")
            case "fixed":
                return cls(exact(usd), "fixed")
        raise ValueError('unit must be "hour" or "fixed"')

    def convert(self, units_per_usd: Exact) -> int:
        """This price in a rail's smallest unit, rounded up."""
        (top, bottom), rate = self.usd.as_integer_ratio(), fraction(units_per_usd)
        return -(-top * rate.numerator // (bottom * rate.denominator))


class Terms(msgspec.Struct, frozen=True):
    """What a manifest was issued for. `price` is in the rail's smallest unit.

    The manifest can open one session, with its own id, until the Unix time `expires_at`.
    `holder` is the only payer that may use it, or empty for whoever pays it first.
    """

    rail: str
    manifest_id: str
    runner_id: str
    holder: str
    price: int
    unit: Unit
    expires_at: int


def usd_parts(usd: Units, times: int = 1, over: int = 1) -> int:
    """Accounts keep dollars as whole parts, so that entries add up to their totals exactly."""
    return (usd.numerator * times * PARTS_PER_USD * 2 // (usd.denominator * over) + 1) // 2


def usd_text(parts: int) -> str:
    return _with_point(parts, _USD_PLACES) if parts else "0"
