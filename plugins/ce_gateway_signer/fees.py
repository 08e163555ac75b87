"""What is owed, and the tickets that pay it. No I/O."""

from datetime import timedelta
from fractions import Fraction
from math import lcm

from ce_gateway_signer.errors import invalid, nothing_owed
from ce_gateway_tickets.protocol.ticket import MAX_BATCH

OPENING_SECONDS = 10
MAX_GAP = timedelta(hours=1)
MICROS = 1_000_000


class TooManyTickets(Exception):
    pass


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


def settle(fee: Fraction, ev: Fraction, balance: str) -> tuple[int, Fraction]:
    """How many tickets to sign, and the balance after them and the fee."""
    # In whole parts of one denominator, as each step on fractions takes a 256-bit gcd.
    top, _, bottom = balance.partition("/")
    divisor = int(bottom or 1)
    parts = lcm(fee.denominator, ev.denominator, divisor)
    owed, each = fee.numerator * parts // fee.denominator, ev.numerator * parts // ev.denominator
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
