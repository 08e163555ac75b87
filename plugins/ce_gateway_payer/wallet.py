"""What the proxy needs of a rail, and the loop that keeps a live session paid."""

import asyncio
import logging
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping
from typing import Any

import aiohttp

from ce_gateway import Refusal
from ce_gateway_payer.control import Answer, NoAnswer, call
from ce_gateway_payer.runners import Runner

log = logging.getLogger(__name__)

#: A signed payment, as request headers.
Proof = dict[str, str]
RETRY_SECONDS = 0.5


class Purchase(ABC):
    """The payments for one manifest."""

    live: bool
    payment_url: str

    @abstractmethod
    async def sign(self) -> Proof | None:
        """The next payment, counted against the budget, or None if nothing is owed."""

    @abstractmethod
    async def due(self) -> None:
        """Wait until a live session needs its next payment."""

    def too_early(self, refusal: Answer) -> bool:
        """Whether the same proof will be good in a moment."""
        return False


class Wallet(ABC):
    @abstractmethod
    async def introduce(self, runner: Runner) -> dict[str, str]:
        """Headers for a request that carries no proof."""

    @abstractmethod
    async def accept(
        self, runner: Runner, challenge: Mapping[str, Any], introduced: Mapping[str, str]
    ) -> Purchase:
        """Check a 402's terms, and sign nothing. Raises `Unsuitable` if they will not do."""

    async def pay(
        self, runner: Runner, challenge: Mapping[str, Any], introduced: Mapping[str, str]
    ) -> tuple[Purchase, Proof]:
        purchase = await self.accept(runner, challenge, introduced)
        if (proof := await purchase.sign()) is None:
            raise Refusal(502, "the signer made no first payment", reason="signer_refused")
        return purchase, proof


def is_challenge(fields: Mapping[str, Any]) -> bool:
    """An app may answer 402 for reasons of its own."""
    said = str(fields.get("error"))
    return "credits" in fields or "payment_params" in fields or said.startswith("payment required")


async def keep_funded(
    http: aiohttp.ClientSession, purchase: Purchase, opened: Callable[[], bool]
) -> bool:
    """Pay until cancelled, or until it is no use. Returns whether the session is known to be over.

    A payment is delivered before the next is signed, so an outage wastes none.
    """
    while True:
        await purchase.due()
        try:
            proof = await purchase.sign()
        except Refusal as refusal:
            if refusal.status < 500:
                log.warning("a live session is no longer funded: %r", refusal.message)
                return False
            log.warning("a payment is late: %r", refusal.message)
            await asyncio.sleep(RETRY_SECONDS)
            continue
        answer, repeated = None, False
        while proof is not None:
            # Until its request has arrived, a single-shot call has no session to pay.
            exists = opened()
            try:
                answer = await call(http, "POST", purchase.payment_url, headers=proof)
                passing = answer.status >= 500 or answer.status in (408, 429)
                if not passing and (answer.status != 404 or exists):
                    break
            except NoAnswer:
                pass
            repeated = True
            await asyncio.sleep(RETRY_SECONDS)
        # A repeat is refused if the first try got through, or if its parameters expired meanwhile.
        if answer is None or answer.status < 300 or (repeated and answer.status == 403):
            continue
        if answer.status != 404:
            log.warning("a live session's payment was refused: %r", answer.error)
        return answer.status == 404
