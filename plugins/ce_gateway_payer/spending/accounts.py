"""What we know of our balance at one seller, and whether that seller gives change."""

import logging
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from math import ceil, inf
from time import monotonic

import aiohttp

from ce_gateway.money import Units, exact
from ce_gateway.store import StoreUnavailable
from ce_gateway_payer.answers import TOKEN, Answer, NoAnswer, call
from ce_gateway_payer.spending.budget import Unsuitable
from ce_gateway_payer.spending.saved_state import SavedProof, SavedState

log = logging.getLogger(__name__)

MAX_UNSPENT = 4096
MAX_TOKEN = 4096
#: A seller has its change in the balance within this long of a call's end.
CHANGE_SECONDS = 0.1
FIRST_PAUSE, LONGEST_PAUSE = 5, 600
#: A seller could redeem a proof that it calls void, so its word is taken once in this long.
WRITE_OFF_SECONDS = 600


class SellerAccount:
    """Our token, unspent proofs and open calls at one seller."""

    def __init__(self, name: str, saved: SavedState, token: str = "") -> None:
        self.name = name
        self.token = token
        self._saved = saved
        #: Proofs that were signed and not taken, oldest first.
        self.unspent: list[SavedProof] = []
        #: Calls that are being paid for or served.
        self.calls = 0
        #: What those may still sign. They share a balance, so one may spend what another signed.
        self.allowance: Units = 0
        self._ceilings: Units = 0
        #: Payments that are being signed. Each has set aside the most that it can come to.
        self.signing = 0
        self.change_due_at = 0.0
        #: False from when we sign until there is a sign of change, so that no draw is wasted.
        self.may_have_change = bool(token)
        #: The least that failed calls should have left in the balance.
        self._refunds: Units = 0
        self._largest: Units = 0
        self._strikes = 0
        self._paused_until = 0.0
        self._written_off_at = -inf

    @contextmanager
    def open_call(self, ceiling: Units) -> Iterator[None]:
        self.calls += 1
        self.allowance += ceiling
        self._ceilings += ceiling
        try:
            yield
        finally:
            self.calls -= 1
            self._ceilings -= ceiling
            self.allowance = min(self.allowance, self._ceilings)

    def keep(self, signed: SavedProof) -> None:
        if signed.proof.reusable:
            self.unspent.append(signed)
            if len(self.unspent) > MAX_UNSPENT:
                self._saved.forget(self.unspent.pop(0))

    def write_off(self, amount: Units, call_began: float) -> None:
        """Let a call sign again for a void proof. One change of offer voids all that are open."""
        if monotonic() - self._written_off_at > WRITE_OFF_SECONDS:
            self._written_off_at = monotonic()
        if call_began <= self._written_off_at:
            self.allowance = min(self.allowance + amount, self._ceilings)

    async def note_token(self, answer: Answer) -> None:
        token = answer.headers.get(TOKEN, self.token)
        if answer.refusal in ("bad_balance_token", "balance_token_expired"):
            token = ""
        if token != self.token and len(token) <= MAX_TOKEN and token.isascii():
            self.token = token
            # The answer is paid for, so a full disk must not keep it from the client.
            with suppress(StoreUnavailable):
                await self._saved.keep_token(self.name, token)

    async def balance(self, http: aiohttp.ClientSession, base: str) -> int:
        """In the rail's unit. Zero if the seller will not say."""
        if self.token:
            with suppress(NoAnswer, ValueError):
                told = await call(http, "GET", f"{base}/balance", headers={TOKEN: self.token})
                return int(exact(told.fields.get("balance")))
        return 0

    def expect_change(self) -> None:
        self.change_due_at = monotonic() + CHANGE_SECONDS
        self.may_have_change = True

    def answered(self, held: Units, signed: Units, failed: bool) -> None:
        """The seller held this much for a call, of which `signed` was new money."""
        self._largest = max(self._largest, held)
        self._refunds = max(self._refunds - max(held - signed, 0), 0) + (held if failed else 0)
        if not failed:
            self._strikes = 0

    def unanswered(self) -> None:
        """A call with no answer may have been charged the largest price."""
        self._refunds = max(self._refunds - self._largest, 0)

    @property
    def surely_left(self) -> Units:
        """What an honest seller's balance holds, even if every other open call has drawn on it."""
        return self._refunds - (self.calls - 1) * self._largest

    def strike(self) -> None:
        """It has kept a fee for a failure. Once can be chance: another program may share it."""
        self._refunds = 0
        self._strikes += 1
        if self._strikes > 1:
            pause = min(FIRST_PAUSE * 2 ** min(self._strikes - 2, 10), LONGEST_PAUSE)
            self._paused_until = monotonic() + pause
            log.warning("%s keeps fees for failed calls; not paying it for %d s", self.name, pause)

    def require_trust(self) -> None:
        if (seconds := ceil(self._paused_until - monotonic())) > 0:
            text = f"the seller has kept fees for failed calls, so it is not paid for {seconds} s"
            raise Unsuitable(503, text, reason="keeps_fees", headers={"Retry-After": str(seconds)})
