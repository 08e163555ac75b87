"""Buys an API key at a gateway whose price one transfer cannot pay, and keeps it in credit."""

import asyncio
import secrets
from fractions import Fraction
from math import ceil
from time import monotonic

from ce_gateway import Refusal
from ce_gateway.money import Unit, Units, decimal_text, exact
from ce_gateway_payer.wallet import Answer, Proof, Purchase, Unsuitable, WalletContext, call
from ce_gateway_x402.wallet.transfers import DECIMALS, Purse, is_left_unsettled

#: The least that a gateway takes by default: a cent.
LEAST_TOP_UP = 10_000
#: A gateway holds this many seconds ahead, and the balance is kept as far ahead again.
SECONDS_AHEAD = 10
TOP_UP_SECONDS = 110


class _Outdated(Refusal):
    """A top-up met a nonce or a key that is of no more use. The next has a new one."""


class SellersKey:
    """Our key at the gateway whose `/top-up` is at `url`."""

    def __init__(self, purse: Purse, context: WalletContext, url: str, top_up: int) -> None:
        self._purse = purse
        self._context = context
        self._url = url
        self._top_up = top_up
        self._name = f"x402_key/{purse.token.network} {purse.address.hex()} {url}"
        self._lock = asyncio.Lock()
        self._key = ""
        #: The least that an honest seller has left of our top-ups.
        self._surely_left = 0
        #: The amount and nonce of a top-up that was signed, and is not known to be taken.
        self._pending: tuple[int, bytes] | None = None

    async def cover(self, least: int, wanted: int, spent: int) -> dict[str, str]:
        """Have `wanted` in the balance, or `least` if the budget ends. `spent` may now go."""
        async with self._lock:
            if not await self.saved():
                await self._make_key()
            try:
                await self._reach(least, wanted)
            except _Outdated:
                await self._reach(least, wanted)
            self._surely_left -= spent
            return self._headers

    async def saved(self) -> dict[str, str]:
        """Its headers, or none if no run has made a key yet."""
        if not self._key and (stored := await self._context.gateway.store.get(self._name)):
            self._key = stored.decode()
        return self._headers if self._key else {}

    def count(self, spent: int) -> None:
        """The seller may have taken this much more, or less if it is negative."""
        self._surely_left -= spent

    @property
    def _headers(self) -> dict[str, str]:
        return {"X-Api-Key": self._key}

    async def _make_key(self) -> None:
        """The key is on disk before it is paid for, so an answer that is lost loses nothing."""
        key = f"sk-ce-{secrets.token_hex(24)}"
        await self._context.gateway.store.transact(lambda tx: tx.put(self._name, key.encode()))
        self._key = key

    async def _reach(self, least: int, wanted: int) -> None:
        if (balance := await self._balance()) < wanted:
            if self._surely_left >= wanted:
                text = "the seller's balance is less than we have paid and not used"
                raise Unsuitable(502, text, reason="keeps_fees")
            await self._buy(least - balance, wanted - balance)

    async def _balance(self) -> int:
        url = f"{self._url.removesuffix('/top-up')}/balance"
        answer = await call(self._context.sellers, "GET", url, headers=self._headers)
        if answer.refusal == "wrong_key":
            return 0
        try:
            balance = int(exact(answer.fields.get("balance_usd")) * 10**DECIMALS)
        except ValueError:
            text = f"the seller does not tell our balance: {answer.error}"
            raise Unsuitable(502, text, reason="runner_down") from None
        self._surely_left = max(self._surely_left, 0)
        return balance

    async def _buy(self, least: int, wanted: int) -> None:
        purse, budget = self._purse, self._purse.budget
        if self._pending is None:
            if least <= 0 and budget.left < max(wanted, LEAST_TOP_UP):
                return
            amount = max(min(max(wanted, self._top_up), budget.left), least)
            budget.check_room(max(amount, min(self._top_up, LEAST_TOP_UP)))
        else:
            amount = self._pending[0]
        url = f"{self._url}?usd={decimal_text(Fraction(amount, 10**DECIMALS), DECIMALS)}&new=true"
        challenge = await call(self._context.sellers, "POST", url, headers=self._headers)
        if challenge.refusal == "wrong_key":
            await self._make_key()
            raise _Outdated(502, "the seller has revoked our key", reason="top_up_refused")
        offer = purse.offer_in(challenge) if challenge.status == 402 else None
        if offer is None or purse.cost(offer.value) != amount:
            text = f"the seller takes no top-up of {budget.text(amount)}: {challenge.error}"
            raise Unsuitable(502, f"{text}; see --top-up", reason="top_up_refused")
        if self._pending is None:
            budget.take(amount)
            self._pending = amount, secrets.token_bytes(32)
        await self._context.save_total()
        headers = self._headers | purse.sign(offer, self._pending[1])
        answer = await call(
            self._context.sellers, "POST", url, headers=headers, seconds=TOP_UP_SECONDS
        )
        self._note(answer, amount)

    def _note(self, answer: Answer, amount: int) -> None:
        if answer.status == 200:
            self._surely_left += amount
            if not is_left_unsettled(answer):
                self._pending = None
            return
        text = f"the top-up failed: {answer.error}"
        if answer.refusal in ("replay", "authorization_used"):
            self._pending = None
            raise _Outdated(502, text, reason="top_up_refused")
        status = answer.status if answer.status in (402, 429, 503) else 502
        raise Refusal(status, text, reason="top_up_refused")


class KeyedCall(Purchase):
    """A call that a key pays for."""

    by_key = True

    def __init__(self, key: SellersKey, usd: Fraction, unit: Unit, payment_url: str) -> None:
        self._key, self.unit, self.payment_url = key, unit, payment_url
        self.price = self._price = ceil(usd * 10**DECIMALS)
        self._counted_at: float | None = None
        #: The most that the seller takes before we look again.
        self._hold = self._price * (SECONDS_AHEAD + 2 if unit == "seconds" else 1)

    async def sign(self, ceiling: Units) -> Proof:
        price = self._price
        counted_at = self._counted_at
        self._counted_at = monotonic()
        ahead = price * SECONDS_AHEAD
        if self.unit == "fixed":
            headers = await self._key.cover(price, price, self._hold)
        elif counted_at is None:
            headers = await self._key.cover(price, 2 * ahead, self._hold)
        else:
            self._key.count(ceil(price * (self._counted_at - counted_at)))
            headers = await self._key.cover(price, ahead, 0)
        return Proof(headers, Fraction(0), reusable=False)

    def too_early(self, refusal: Answer) -> bool:
        if is_short := refusal.refusal == "underpaid":
            self._key.count(-self._hold)
        return is_short
