"""How many wei make a US dollar."""

import time
from collections.abc import Awaitable, Callable
from fractions import Fraction
from typing import NamedTuple

from ce_gateway import Refusal
from ce_gateway_tickets.chain.interface import ChainUnavailable

REFRESH_INTERVAL = 3600


class RateUnavailable(Refusal):
    """The feed's rate is too old, or has not been read."""

    def __init__(self) -> None:
        super().__init__(503, "there is no current ETH/USD rate; try again", reason="stale_rate")


class Observation(NamedTuple):
    """A feed's rate, and the Unix time of its update."""

    wei_per_usd: Fraction
    updated_at: int


class Rate:
    """A fixed rate."""

    def __init__(self, wei_per_usd: Fraction) -> None:
        self._wei_per_usd = wei_per_usd

    @property
    def fault(self) -> str | None:
        return None

    def wei_per_usd(self) -> Fraction:
        if self.fault is not None:
            raise RateUnavailable
        return self._wei_per_usd

    async def refresh(self) -> None:
        """Read the rate again, if it is time to."""


class FeedRate(Rate):
    """A feed's rate, which expires `max_age` seconds after the feed's own update."""

    def __init__(
        self,
        observe: Callable[[], Awaitable[Observation]],
        max_age: float,
        clock: Callable[[], float] = time.time,
    ) -> None:
        super().__init__(Fraction(0))
        self._observe = observe
        self._max_age = max_age
        self._clock = clock
        self._expires_at = self._due = 0.0
        self._cause = "the ETH/USD feed has not been read yet"

    @property
    def fault(self) -> str | None:
        return self._cause if self._clock() > self._expires_at else None

    async def refresh(self) -> None:
        if self._clock() < self._due:
            return
        try:
            self._wei_per_usd, updated_at = await self._observe()
        except ChainUnavailable as error:
            self._cause = f"cannot read the ETH/USD feed: {error.cause}"
            return
        now = self._clock()
        self._expires_at = updated_at + self._max_age
        self._cause = "the ETH/USD feed's last update is older than chain.eth_usd_max_age"
        # An observation that was already old is replaced before it expires, not an hour on.
        self._due = now + min(REFRESH_INTERVAL, (self._expires_at - now) / 2)
