"""The meter. No I/O: times are service milliseconds.

Nothing is debited each second. What is owed follows from the start time, so a second cannot be
debited twice, by two replicas or after a restart, and nothing is debited after the end.
"""

from fractions import Fraction

MAX_OVERDRAFT_MS = 60_000
FUNDING_DELAY_MS = 5_000


def runs_out_at(started_at: int, credited: Fraction | int, price: int) -> int:
    """The first moment at which the whole seconds used cost more than was credited."""
    return started_at + (credited // price + 1) * 1000


def charged(started_at: int, now: int, credited: Fraction | int, price: int) -> int:
    """The whole seconds used, as far as the credit covers them."""
    return price * min(max(now - started_at, 0) // 1000, credited // price)


def cut_off_at(runs_out: int, headers_at: int | None) -> int:
    """When a single-shot call ends unless it is paid.

    A streaming client starts to pay only once it has response headers, so until just after them
    the call may overdraw.
    """
    limit = runs_out + MAX_OVERDRAFT_MS
    if headers_at is None:
        return limit
    return max(runs_out, min(headers_at + FUNDING_DELAY_MS, limit))
