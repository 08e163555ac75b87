"""A meter reports what one call has used, and rates price that."""

from collections.abc import Callable, Mapping
from fractions import Fraction
from math import lcm
from typing import NamedTuple, Protocol

from ce_gateway.flow import Response
from ce_gateway.money import Exact, fraction


class Cost(NamedTuple):
    """What a call has used, as `{"input_tokens": 12}`, and what that comes to."""

    usd: Exact
    usage: Mapping[str, int]
    estimated: bool = False


class Usage(Protocol):
    """What every meter has. docs/payments.md lists the members that one may have besides."""

    @property
    def ceiling(self) -> Exact:
        """The most that the call can cost, in USD."""

    def read(self, response: Response) -> Callable[[bytes], bytes] | None:
        """The app has answered well. The function maps each chunk, and gets b"" at the end."""

    def cost(self) -> Cost:
        """So far. It is asked each second while the answer streams, and at the end."""


class Rates:
    """USD for one of each count. A count that has no rate is recorded, and costs nothing."""

    def __init__(self, usd: Mapping[str, Exact]) -> None:
        exact = {name: fraction(each) for name, each in usd.items()}
        # Over one denominator, so that pricing a call is a sum of integers.
        self._per_usd = lcm(*(each.denominator for each in exact.values()))
        self._parts = {name: int(each * self._per_usd) for name, each in exact.items()}

    def of(self, counts: Mapping[str, int]) -> Fraction:
        parts = 0
        for name, rate in self._parts.items():
            parts += rate * counts.get(name, 0)
        return Fraction(parts, self._per_usd)


class Meter:
    """A `Usage` that only has to count. `most` are the counts that the call cannot pass."""

    estimated = False

    def __init__(self, rates: Rates, most: Mapping[str, int]) -> None:
        self.rates = rates
        self.ceiling = rates.of(most)
        self.counts: dict[str, int] = dict.fromkeys(most, 0)

    def read(self, response: Response) -> Callable[[bytes], bytes] | None:
        return None

    def cost(self) -> Cost:
        return Cost(self.rates.of(self.counts), self.counts, self.estimated)
