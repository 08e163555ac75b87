"""What to hold for a call or session, and what to charge for it. No I/O: times are milliseconds.

Nothing is debited each second. What is owed follows from the start time, so a second cannot be
debited twice, by two replicas or after a restart, and nothing is debited after the end.
"""

from enum import Enum
from math import ceil

from ce_gateway.money import Exact, Terms, Units, fraction, usd_parts
from ce_gateway.payments.ledger import NO_CHARGE, Charge
from ce_gateway.payments.meters import Usage

#: How far ahead a balance funds a session, and how near its end that is renewed.
SECONDS_AHEAD = 10
DRAW_AHEAD_MS = 5_000
MAX_OVERDRAFT_MS = 60_000
FUNDING_DELAY_MS = 5_000
#: A balance of so many ceilings will not miss one. A whole hold spares the check of each chunk.
AMPLE_CEILINGS = 20


class Served(Enum):
    #: All that the client stayed for.
    ALL = "all"
    #: Some of an answer, which then broke off through no fault of the client's.
    PART = "part"
    NOTHING = "nothing"


class Tariff:
    """A fixed price. `price` is in the rail's unit, and `usd` is the same as it was quoted."""

    __slots__ = ("price", "step", "usd")
    #: Whether time uses up its hold, so that it needs funding as it goes.
    is_timed = False
    #: Whether a part of an answer costs anything.
    accrues = False
    #: Whether its first hold is less than it may come to cost.
    grows = False

    def __init__(self, price: int, usd: Units) -> None:
        self.price = price
        #: The least balance that it can begin with.
        self.step = price
        self.usd = usd

    def opening_hold(self, available: int, earmarked: int) -> int | None:
        """None if the balance is too low. `earmarked` is what the payer has just paid for this."""
        return self.price if available >= self.price else None

    def charge(self, served: Served, elapsed: int, held: int) -> Charge:
        return Charge(self.price, usd_parts(self.usd)) if served is Served.ALL else NO_CHARGE

    def in_usd(self, amount: Units) -> int:
        """In parts of a dollar, at the rate of its quote."""
        return usd_parts(self.usd, amount.numerator, amount.denominator * self.price)


class ByUsage(Tariff):
    """The price is the ceiling. The hold starts at `step`, and grows if that is less."""

    __slots__ = ("_discount", "grows", "meter")
    accrues = True

    def __init__(
        self, price: int, usd: Units, meter: Usage, may_grow: bool, discount: Units = 0
    ) -> None:
        """The `discount` comes off what the meter says. `price` and `usd` are net of it."""
        self._discount = discount
        self.price = self.step = price
        self.usd = usd
        self.meter = meter
        if may_grow and (first := getattr(meter, "first_hold", None)) is not None:
            self.step = max(self._in_units(*self._discounted(first)), 1)
        self.grows = self.step < price

    def opening_hold(self, available: int, earmarked: int) -> int | None:
        if available >= self.price * AMPLE_CEILINGS:
            return self.price
        return self.step if available >= self.step else None

    def charge(self, served: Served, elapsed: int, held: int) -> Charge:
        """Raises whatever the meter does."""
        if served is Served.NOTHING:
            return NO_CHARGE
        cost, used, estimated = self.meter.cost()
        top, bottom = self._discounted(cost)
        amount = self._in_units(top, bottom)
        parts = usd_parts(top, 1, bottom)
        if not 0 < amount < held:
            amount = min(amount, held)
            parts = max(min(parts, self.in_usd(amount)), 0)
        counts = dict(zip(map(str, used), map(ceil, used.values()), strict=True))
        return Charge(amount, parts, counts, bool(estimated))

    def lacks(self, held: int) -> int:
        """What must be added to the hold, for it to stay ahead of what has been used."""
        used = self._in_units(*self._discounted(self.meter.cost()[0]))
        return min(used + self.step, self.price) - held if 2 * (held - used) < self.step else 0

    def _discounted(self, usd: Exact) -> tuple[int, int]:
        exact = fraction(usd) * (1 - self._discount) if self._discount else fraction(usd)
        return exact.as_integer_ratio()

    def _in_units(self, top: int, bottom: int) -> int:
        """Of `top / bottom` dollars: rounded up, and within the ceiling."""
        ceiling, per = self.usd.as_integer_ratio()
        return max(min(-(-top * per * self.price // (bottom * ceiling)), self.price), 0)


class AllOrNothing(ByUsage):
    """A fixed price, whose meter names what it bought, and may find that the work has failed."""

    __slots__ = ()
    accrues = False

    def charge(self, served: Served, elapsed: int, held: int) -> Charge:
        return super().charge(served, elapsed, held) if served is Served.ALL else NO_CHARGE


class BySecond(Tariff):
    __slots__ = ()
    is_timed = accrues = grows = True

    def opening_hold(self, available: int, earmarked: int) -> int | None:
        if available < self.price:
            return None
        wanted = max(earmarked, self.price) if earmarked else self.price * SECONDS_AHEAD
        return min(available, wanted)

    def charge(self, served: Served, elapsed: int, held: int) -> Charge:
        """Each second that has begun, as far as the hold covers them."""
        if served is Served.NOTHING:
            return NO_CHARGE
        seconds = min(max(-(-elapsed // 1000), 1), held // self.price)
        return Charge(seconds * self.price, usd_parts(self.usd, seconds), {"seconds": seconds})

    def lasts(self, held: int) -> int:
        """Until one second after the last that is paid for, since a payment may be on its way."""
        return (held // self.price + 1) * 1000

    def lacks(self, elapsed: int, held: int) -> int:
        """What must be added to the hold, for it to reach `SECONDS_AHEAD` from now."""
        return max((elapsed // 1000 + SECONDS_AHEAD) * self.price - held, 0)


def tariff_of(
    terms: Terms,
    usd: Units,
    meter: Usage | None = None,
    may_grow: bool = False,
    discount: Units = 0,
) -> Tariff:
    """`usd` is the price before the `discount`."""
    if discount:
        usd *= 1 - discount
    if meter is not None:
        kind = AllOrNothing if getattr(meter, "is_exact", False) else ByUsage
        return kind(terms.price, usd, meter, may_grow, discount)
    return (Tariff if terms.unit == "fixed" else BySecond)(terms.price, usd)


def cut_off_at(runs_out: int, answered_at: int | None) -> int:
    """When a call by the second ends unless it is paid.

    A streaming client starts to pay only once it has response headers, so until just after them
    the call may overdraw.
    """
    limit = runs_out + MAX_OVERDRAFT_MS
    if answered_at is None:
        return limit
    return max(runs_out, min(answered_at + FUNDING_DELAY_MS, limit))
