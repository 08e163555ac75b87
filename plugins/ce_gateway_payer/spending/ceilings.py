"""The most that a runner may ask: `--max-price`, or else what it listed when first used."""

import asyncio
from collections.abc import Mapping
from dataclasses import dataclass, field
from time import monotonic
from typing import Any

import aiohttp

from ce_gateway.money import Unit, Units
from ce_gateway_payer.answers import NoAnswer, base_of, call
from ce_gateway_payer.runners import FRESH_SECONDS, MAX_LISTING, RemoteRunner, TopUpTarget, records
from ce_gateway_payer.spending.budget import Unsuitable
from ce_gateway_payer.wallet import Listed, Purchase, Wallet

MAX_RUNNERS = 10_000
#: What a fee may be at a runner listed by the hour, and a second at one listed at a fee.
SECONDS_IN_A_FEE, SECONDS_AT_THE_START = 3600, 10


@dataclass
class _FirstUse:
    listed: Listed | None
    #: For a runner that lists no price: what its first call cost, by unit.
    paid: dict[Unit, Units] = field(default_factory=dict)


class Ceilings:
    """The highest price of each runner that has been used."""

    def __init__(self, wallet: Wallet, http: aiohttp.ClientSession, max_price: int | None) -> None:
        self._wallet = wallet
        self._http = http
        self._max_price = max_price
        self._first: dict[str, _FirstUse] = {}
        self._looking = asyncio.Lock()
        self._looked_at = 0.0

    async def of(self, runner: RemoteRunner, purchase: Purchase) -> Units | None:
        """Also fills in the purchase's unit. None if nothing is known of this runner's prices."""
        if isinstance(runner, TopUpTarget):
            limits = (self._max_price, runner.worth)
            return min((each for each in limits if each is not None), default=None)
        if runner.url not in self._first or purchase.unit is None:
            await self._read_listing(runner, purchase)
        first = self._first[runner.url]
        listed, unit = first.listed, purchase.unit
        assert unit is not None
        if listed is None:
            return self._max_price or first.paid.get(unit)
        if (listed.unit, unit) == ("fixed", "seconds"):
            return (self._max_price or listed.price) // SECONDS_AT_THE_START
        return self._max_price or listed.price * (1 if listed.unit == unit else SECONDS_IN_A_FEE)

    def note_paid(self, runner: RemoteRunner, unit: Unit, price: Units) -> None:
        if not isinstance(runner, TopUpTarget):
            self._first[runner.url].paid.setdefault(unit, price)

    async def _read_listing(self, runner: RemoteRunner, purchase: Purchase) -> None:
        if purchase.payment_url and (self._looked_at or not runner.record):
            async with self._looking:
                if not self._looked_at or monotonic() > self._looked_at + FRESH_SECONDS:
                    runner.record = await self._look_up(runner, purchase)
                    runner.app = str(runner.record.get("app", ""))
                    self._looked_at = monotonic()
        listed = self._wallet.listed(runner.record)
        if purchase.unit is None:
            # Older sellers' challenges have no unit.
            if listed is None:
                text = "neither the challenge nor discovery says what the runner's price is for"
                raise Unsuitable(502, text, reason="bad_challenge")
            purchase.unit = listed.unit
        if runner.url not in self._first and len(self._first) >= MAX_RUNNERS:
            text = f"{MAX_RUNNERS} runners have been used in this run; restart it"
            raise Unsuitable(503, text, reason="too_many_runners")
        self._first.setdefault(runner.url, _FirstUse(listed))

    async def _look_up(self, runner: RemoteRunner, purchase: Purchase) -> Mapping[str, Any]:
        """The record of the runner that `--url` names."""
        url = f"{base_of(purchase.payment_url)}/discovery"
        prefix = purchase.payment_url.rpartition("session/")[0]
        try:
            listing = await call(self._http, "GET", url, limit=MAX_LISTING)
            if listing.status >= 500 or listing.status == 429:
                raise NoAnswer(listing.error, sent=True)
        except NoAnswer as error:
            if self._max_price and purchase.unit:
                return {}
            text = f"cannot read the runner's price at {url}: {error.message}"
            raise Unsuitable(502, text, reason="runner_down") from None
        names = (runner.url, f"{prefix}app", f"{prefix}session")
        return next((record for record in records(listing) if record["url"] in names), {})
