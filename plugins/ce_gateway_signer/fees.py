"""What is owed, and the tickets that pay it. No I/O."""

from datetime import timedelta
from fractions import Fraction
from math import lcm

from ce_gateway_signer.errors import invalid, nothing_owed
from ce_gateway_tickets.protocol.ticket import MAX_BATCH

MAX_GAP = timedelta(hours=1)
MICROS = 1_000_000


class TooManyTickets(Exception):
    """A fee needs more tickets than one payment can hold."""


def live_seconds(elapsed: timedelta, prepaid_micros: int) -> tuple[int, int]:
    """The whole seconds to bill, and how far they reach past now.

    That remainder comes off the next fee. Without it, a client that pays every 3.01 s would be
    billed four seconds each time.
    """
    if elapsed > MAX_GAP:
        raise invalid("the last payment was over an hour ago; start a new session", "stale_state")
    owed = elapsed // timedelta.resolution - prepaid_micros
    seconds = max(1, -(-owed // MICROS))
    return seconds, seconds * MICROS - owed


def seconds_in_a_batch(price: Fraction, ev: Fraction, balance: str, max_batch_ev: int) -> int:
    """The most time that one payment can pay for, and at least a second."""
    count = min(MAX_BATCH, max_batch_ev // ev)
    return max((Fraction(balance) + count * ev) // price, 1)


def tickets_for(fee: Fraction, ev: Fraction, balance: str) -> tuple[int, Fraction]:
    """How many tickets to sign, and the balance after them and the fee."""
    # In whole parts of one denominator, as each step on fractions takes a 256-bit gcd.
    top, _, bottom = balance.partition("/")
    divisor = int(bottom or 1)
    parts = lcm(fee.denominator, ev.denominator, divisor)
    owed = fee.numerator * parts // fee.denominator
    each = ev.numerator * parts // ev.denominator
    credit = int(top) * parts // divisor
    count = batch_size(owed, each, credit)
    return count, Fraction(credit + count * each - owed, parts)


def batch_size(fee: int, ev: int, balance: int) -> int:
    shortfall = max(fee, ev) - balance
    if shortfall <= 0:
        raise nothing_owed()
    count = -(-shortfall // ev)
    if count > MAX_BATCH:
        raise TooManyTickets
    return count


def rounded(amount: Fraction, scale: int = 1) -> int:
    """`amount * scale`, with halves rounded up."""
    return _half_up(amount.numerator * scale, amount.denominator)


def usd_text(wei: Fraction, wei_per_usd: Fraction) -> str:
    top = wei.numerator * wei_per_usd.denominator * 10**18
    whole, part = divmod(_half_up(top, wei.denominator * wei_per_usd.numerator), 10**18)
    return f"{whole}.{part:018d}".rstrip("0").rstrip(".")


def _half_up(top: int, bottom: int) -> int:
    return (top * 2 + bottom) // (bottom * 2)
