"""What to hold for a call or session, and what to charge for it. No I/O: times are milliseconds.

Nothing is debited each second. What is owed follows from the start time, so a second cannot be
debited twice, by two replicas or after a restart, and nothing is debited after the end.
"""

import logging
from collections.abc import Callable, Mapping
from enum import Enum
from fractions import Fraction
from math import ceil

import msgspec

from ce_gateway.flow import Response
from ce_gateway.money import Terms, Units, usd_parts
from ce_gateway.payments.types import Usage

log = logging.getLogger(__name__)

#: How far ahead a balance funds a session.
SECONDS_AHEAD = 10
MAX_OVERDRAFT_MS = 60_000
FUNDING_DELAY_MS = 5_000


class Served(Enum):
    #: All that the client stayed for.
    ALL = "all"
    #: Some of an answer, which then broke off through no fault of the client's.
    PART = "part"
    NOTHING = "nothing"


class Charge(msgspec.Struct, frozen=True, omit_defaults=True):
    """`amount` is in the rail's unit, and `usd` in parts of a dollar."""

    amount: int = 0
    usd: int = 0
    usage: Mapping[str, int] | None = None
    estimated: bool = False


NO_CHARGE = Charge()


class Fixed:
    """`price` is in the rail's unit, and `usd` is the same as it was quoted."""

    #: Whether time uses up its hold, so that it needs funding as it goes.
    is_timed = False
    #: Whether a part of an answer costs anything.
    accrues = False

    def __init__(self, price: int, usd: Units) -> None:
        self.price = price
        self.usd = usd

    def opening_hold(self, available: Units, meant: Units) -> Units | None:
        """None if the balance is too low. `meant` is what the payer has just paid for this."""
        return self.price if available >= self.price else None

    def charge(self, served: Served, elapsed: int, held: Units) -> Charge:
        if served is not Served.ALL or held < self.price:
            return NO_CHARGE
        return Charge(self.price, usd_parts(self.usd))

    def runs_out_at(self, started_at: int, held: Units) -> int | None:
        return None

    def reader(self, response: Response) -> Callable[[bytes], bytes] | None:
        """What must see the answer as it passes."""
        return None

    def client_left(self) -> None:
        """Told before the last `charge`, if the client ended the call while the app was at work."""


class ByUsage(Fixed):
    """The price is the ceiling."""

    accrues = True

    def __init__(self, price: int, usage: Usage) -> None:
        super().__init__(price, usage.ceiling)
        self.usage = usage

    def reader(self, response: Response) -> Callable[[bytes], bytes] | None:
        return self.usage.read(response)

    def client_left(self) -> None:
        if (tell := getattr(self.usage, "client_left", None)) is not None:
            try:
                tell()
            except Exception:
                log.exception("a usage plugin failed")  # The hold must still be closed.

    def charge(self, served: Served, elapsed: int, held: Units) -> Charge:
        if served is Served.NOTHING or held < self.price:
            return NO_CHARGE
        usd, used, estimated = self.usage.cost()
        usd = max(min(usd, self.usage.ceiling), Fraction(0))
        return Charge(ceil(usd * self.price / self.usage.ceiling), usd_parts(usd), used, estimated)


class BySecond(Fixed):
    is_timed = accrues = True

    def opening_hold(self, available: Units, meant: Units) -> Units | None:
        if available < self.price:
            return None
        return min(available, max(meant, self.price) if meant else self.price * SECONDS_AHEAD)

    def charge(self, served: Served, elapsed: int, held: Units) -> Charge:
        """Each second that has begun, as far as the hold covers them."""
        if served is Served.NOTHING:
            return NO_CHARGE
        seconds = min(max(-(-elapsed // 1000), 1), held // self.price)
        return Charge(seconds * self.price, usd_parts(seconds * self.usd), {"seconds": seconds})

    def runs_out_at(self, started_at: int, held: Units) -> int | None:
        """One second after the last that is paid for, since a payment may be on its way."""
        return started_at + (held // self.price + 1) * 1000

    def lacks(self, elapsed: int, held: Units) -> Units:
        """What must be added to the hold, for it to reach `SECONDS_AHEAD` from now."""
        return max((elapsed // 1000 + SECONDS_AHEAD) * self.price - held, 0)


Tariff = Fixed


def tariff_of(terms: Terms, usd: Units = 0, usage: Usage | None = None) -> Tariff:
    if usage is not None:
        return ByUsage(terms.price, usage)
    return (Fixed if terms.unit == "fixed" else BySecond)(terms.price, usd)


def cut_off_at(runs_out: int, headers_at: int | None) -> int:
    """When a single-shot call ends unless it is paid.

    A streaming client starts to pay only once it has response headers, so until just after them
    the call may overdraw.
    """
    limit = runs_out + MAX_OVERDRAFT_MS
    if headers_at is None:
        return limit
    return max(runs_out, min(headers_at + FUNDING_DELAY_MS, limit))
