"""Keeps a session that is charged by the second paid: from the balance first, then by signing."""

import asyncio
import logging
from collections.abc import Awaitable, Callable, Mapping
from time import monotonic

import aiohttp

from ce_gateway import Refusal
from ce_gateway.money import Units
from ce_gateway_payer.answers import RETRY_SECONDS, SECONDS_LEFT, TOKEN, Answer, NoAnswer, call
from ce_gateway_payer.spending.accounts import SellerAccount
from ce_gateway_payer.spending.saved_state import SavedProof, SavedState
from ce_gateway_payer.wallet import Purchase

log = logging.getLogger(__name__)

#: A session that opened from the balance has at least this long.
SHORTEST = 1.0


class SessionFunder:
    """The task that pays one session. It starts at once, since a waiting call is charged too."""

    def __init__(
        self,
        http: aiohttp.ClientSession,
        saved: SavedState,
        account: SellerAccount,
        purchase: Purchase,
        sign: Callable[[], Awaitable[SavedProof | None]],
        opening: Units,
    ) -> None:
        self._http = http
        self._saved = saved
        self._account = account
        self._purchase = purchase
        self._sign = sign
        #: Until its request has arrived, a single-shot call has no session to pay.
        self.opened = False
        #: How far our own signatures reach. Whatever the seller says, no more is signed sooner.
        self._signed_until = monotonic() + float(opening / purchase.price)
        self._told_until = 0.0
        self._task = asyncio.create_task(self._run())

    @property
    def session_over(self) -> bool:
        return self._task.done() and not self._task.cancelled() and self._task.result()

    def stop(self) -> None:
        self._task.cancel()

    @property
    def _due_in(self) -> float:
        return max(self._signed_until, self._told_until) - self._purchase.lead - monotonic()

    async def _run(self) -> bool:
        """Until it is no use. Returns whether the session is known to be over."""
        can_sign = True
        while can_sign or self._account.token:
            await asyncio.sleep(max(self._due_in, SHORTEST))
            if self._account.token:
                drawn, _ = await self._post({TOKEN: self._account.token})
                if drawn.status == 404:
                    return True
            if self._due_in > 0 or not can_sign or await self._is_queued():
                continue
            try:
                signed = await self._sign()
            except Refusal as refusal:
                can_sign = refusal.status >= 500
                what = "a payment is late" if can_sign else "a live session is no longer funded"
                log.warning("%s: %r", what, refusal.message)
                continue
            if signed and (status := await self._deliver(signed)) >= 300:
                return status == 404
        return False

    async def _is_queued(self) -> bool:
        """A call that waits in a seller's queue is not charged, and may never be served."""
        if self.opened:
            return False
        try:
            answer = await call(self._http, "POST", self._purchase.payment_url)
        except NoAnswer:
            return False
        return answer.session_over

    async def _deliver(self, signed: SavedProof) -> int:
        """A payment is delivered before the next is signed, so an outage wastes none."""
        seconds = float(signed.proof.amount / self._purchase.price)
        self._signed_until = max(self._signed_until, monotonic()) + seconds
        taken = False
        try:
            answer, repeated = await self._post(signed.proof.headers)
            # A repeat is refused if the first try got through, or if it expired meanwhile.
            taken = answer.status < 300 or (repeated and answer.status == 403)
            # One that is out of date is lost, and the next may still come in time.
            taken |= self._purchase.too_late(answer)
        finally:
            if taken:
                self._saved.forget(signed)
            else:
                self._account.keep(signed)
        if not taken and answer.status != 404:
            log.warning("a live session's payment was refused: %r", answer.error)
        return 200 if taken else answer.status

    async def _post(self, headers: Mapping[str, str]) -> tuple[Answer, bool]:
        """Until there is a final answer. Also says whether that took more than one try."""
        repeated = False
        while True:
            exists = self.opened
            try:
                answer = await call(self._http, "POST", self._purchase.payment_url, headers=headers)
            except NoAnswer:
                pass
            else:
                passing = answer.status >= 500 or answer.status in (408, 429)
                if self._purchase.too_late(answer):
                    return answer, repeated
                if not passing and (answer.status != 404 or exists):
                    if (left := answer.number(SECONDS_LEFT)) is not None:
                        self._told_until = monotonic() + min(left, 60)
                    await self._account.note_token(answer)
                    return answer, repeated
            repeated = True
            await asyncio.sleep(RETRY_SECONDS)
