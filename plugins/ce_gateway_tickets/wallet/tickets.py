"""Pays in Livepeer tickets, through a remote signer.

The signer chooses how many tickets to sign, so the most that it can choose is taken from the
budget first, and the difference is given back once its tickets have been counted.
"""

from collections.abc import Mapping
from contextlib import suppress
from fractions import Fraction
from math import ceil, inf
from time import monotonic
from typing import Any

from yarl import URL

from ce_gateway import Refusal
from ce_gateway.money import Unit, Units, exact
from ce_gateway_payer.wallet import (
    Answer,
    Listed,
    NoAnswer,
    Proof,
    Purchase,
    Seller,
    Unsuitable,
    Wallet,
    WalletContext,
    call,
)
from ce_gateway_tickets.protocol import wire
from ce_gateway_tickets.protocol.signer_api import NOTHING_OWED, OPENING_SECONDS, REFRESH
from ce_gateway_tickets.protocol.wire_pb2 import OrchestratorInfo, Payment

#: A signer bills the time since the last payment. Outside this range that is not what is owed:
#: the balance has paid for some of it, or the session has fallen behind.
SHORTEST_GAP, LONGEST_GAP = 2, 8
SIGNING_SECONDS = 6
MAX_REFRESHES = 3
_UNITS: dict[str, Unit] = {
    "seconds": "seconds",
    "hour": "seconds",
    "fixed": "fixed",
    "usage": "fixed",
}


class TicketWallet(Wallet):
    """The wallet that pays through a remote signer."""

    def __init__(self, context: WalletContext, signer: str, authorization: str) -> None:
        self.budget = context.budget
        self.sellers = context.sellers
        self.address = ""
        self._url = signer
        self._http = context.gateway.client()
        self._headers = {"Authorization": authorization} if authorization else {}

    async def ask_signer(self, route: str, body: object) -> Answer:
        url = f"{self._url}/{route}"
        headers = self._headers
        return await call(
            self._http, "POST", url, json=body, headers=headers, seconds=SIGNING_SECONDS
        )

    async def payer(self) -> str:
        if not self.address:
            try:
                answer = await self.ask_signer("sign-orchestrator-info", {})
            except NoAnswer as error:
                raise Refusal(502, f"the signer: {error}", reason="signer_failed") from None
            if answer.status != 200:
                raise _refused(answer)
            self.address = _header(answer, "address")
        return self.address

    async def introduce(self, seller: Seller) -> dict[str, str]:
        return {wire.PAYER: await self.payer()}

    def read(
        self, seller: Seller, challenge: Answer, introduced: Mapping[str, str]
    ) -> Purchase | None:
        if "payment_params" not in (fields := challenge.fields):
            return None
        payment_url = seller.own(fields.get("payment_url"), "payment_url")
        unit = _UNITS.get(str(fields.get("unit")))
        if unit is None and "unit" in fields:
            raise Unsuitable(502, "the challenge's unit is unknown", reason="bad_challenge")
        return _TicketPurchase(self, seller, payment_url, _Offer(fields["payment_params"]), unit)

    def listed(self, record: Mapping[str, Any]) -> Listed | None:
        if isinstance(info := record.get("price_info"), dict):
            with suppress(KeyError, ValueError):
                unit = _UNITS[str(info.get("unit")).strip().lower()]
                return Listed(price, unit) if (price := exact(str(info["price"]))) else None
        return None

    def discovery(self, url: str) -> tuple[str, Mapping[str, str]]:
        at_signer = URL(url).origin() == URL(self._url).origin()
        route = "/discover-orchestrators" if url == self._url else "/discovery"
        return route, self._headers if at_signer else {}


class _Offer:
    """A challenge's `payment_params`, decoded."""

    def __init__(self, text: object) -> None:
        self.text = text if isinstance(text, str) else ""
        try:
            info = wire.decode(OrchestratorInfo, self.text)
            self.ev = wire.read_params(info.ticket_params).ev
            if min(info.price_info.pricePerUnit, info.price_info.pixelsPerUnit) <= 0:
                raise wire.Malformed("the price is not positive")
        except wire.Malformed as error:
            text = f"the runner's challenge is malformed: {error}"
            raise Unsuitable(502, text, reason="bad_challenge") from None
        self.price = Fraction(info.price_info.pricePerUnit, info.price_info.pixelsPerUnit)
        self.full_price = info.full_price
        self.manifest_id = info.auth_token.session_id


class _TicketPurchase(Purchase):
    """One challenge, and the signer's state for the payments on it."""

    net = True
    lead = 6.0

    def __init__(
        self,
        wallet: TicketWallet,
        seller: Seller,
        payment_url: str,
        offer: _Offer,
        unit: Unit | None,
    ) -> None:
        self.price, self.unit = offer.price, unit
        self.manifest_id, self.payment_url = offer.manifest_id, payment_url
        self._wallet = wallet
        self._seller = seller
        self._offer = offer
        #: Whether tickets have been signed on these parameters. A new state would repeat them.
        self._is_used = False
        self._state: object = None
        #: No later than the signer's own time for the last payment.
        self._paid_at = -inf

    def reuse(self, proof: Proof, same_terms: bool) -> tuple[Purchase, Proof] | None:
        """Tickets are good only for the manifest that they were signed for."""
        if not same_terms:
            return None
        offer = _Offer(proof.note["offer"])
        url = proof.note["payment_url"]
        earlier = _TicketPurchase(self._wallet, self._seller, url, offer, self.unit)
        earlier._is_used = True
        return earlier, proof

    def was_taken(self, answer: Answer) -> bool | None:
        """Tickets for a manifest that is void must not be kept, or each later call would fail."""
        return True if answer.is_stale else None

    def too_late(self, answer: Answer) -> bool:
        if expired := answer.refusal == "params_expired":
            self._paid_at = -inf  # The signer may not know yet, so refresh without being told.
        return expired

    async def sign(self, ceiling: Units) -> Proof | None:
        if self._is_used and not SHORTEST_GAP <= monotonic() - self._paid_at <= LONGEST_GAP:
            await self._refresh()
            self._state = None
        for refreshes in range(MAX_REFRESHES + 1):
            answer, value = await self._order(ceiling)
            if answer.status != REFRESH or refreshes == MAX_REFRESHES:
                break
            await self._refresh()
        if answer.status == NOTHING_OWED:
            return None
        if answer.status != 200:
            raise _refused(answer)
        headers = {
            wire.PAYER: self._wallet.address,
            wire.PAYMENT: self._vouched_for(_header(answer, "payment")),
            wire.SEGMENT: _header(answer, "segCreds"),
        }
        return Proof(headers, value, {"offer": self._offer.text, "payment_url": self.payment_url})

    def _vouched_for(self, header: str) -> str:
        """The proxy holds the whole price to its own ceiling, whatever the signer does."""
        payment = wire.decode(Payment, header)
        payment.checked_full_price = bool(self._offer.full_price)
        return wire.encode(payment)

    def _most_it_can_cost(self, now: float, ceiling: Units) -> Fraction:
        offer, budget, units = self._offer, self._wallet.budget, 1
        if self.unit == "seconds":
            is_first = self._state is None
            units = OPENING_SECONDS if is_first else ceil(now - self._paid_at + SIGNING_SECONDS)
        most = ceil(units * offer.price / offer.ev) * offer.ev
        # A low price must not be a cover for tickets that are each worth far more.
        if self.unit == "seconds":
            budget.check_price(offer.ev, ceiling * OPENING_SECONDS, "the value of one ticket")
        else:
            budget.check_price(most, ceiling, "the value of the tickets")
        return most

    async def _order(self, ceiling: Units) -> tuple[Answer, Fraction]:
        offer = self._offer
        budget = self._wallet.budget
        began = monotonic()
        most = self._most_it_can_cost(began, ceiling)
        price = max(ceil(offer.price), offer.full_price)
        order = {
            "orchestrator": offer.text,
            "type": "live" if self.unit == "seconds" else "fixed",
            "ManifestID": offer.manifest_id,
            "app": self._seller.app,
            "maxPrice": {"price": price, "currency": "wei", "unit": self.unit},
            **({} if self._state is None else {"state": self._state}),
        }
        budget.take(most)
        try:
            answer = await self._wallet.ask_signer("generate-live-payment", order)
        except NoAnswer as error:
            # If the order arrived, it may have been signed.
            budget.give_back(0 if error.sent else most)
            raise Refusal(502, f"the signer: {error}", reason="signer_failed") from None
        if answer.status != 200:
            budget.give_back(most)
            return answer, Fraction(0)
        try:
            count = len(wire.decode(Payment, _header(answer, "payment")).ticket_sender_params)
        except wire.Malformed as error:
            raise Refusal(502, f"the signer's payment is {error}", reason="signer_failed") from None
        budget.give_back(most - count * offer.ev)
        if count * offer.ev > most:
            text = "the signer signed more than was owed, so its tickets were not sent"
            raise Refusal(402, text, reason="signer_overpaid")
        self._state = answer.fields.get("state") or {}
        self._paid_at = began
        self._is_used = True
        return answer, count * offer.ev

    async def _refresh(self) -> None:
        old = self._offer
        base = self.payment_url.rpartition("/apps/")[0] or self.payment_url
        asked = {"sender": self._wallet.address, "manifest_id": old.manifest_id}
        try:
            answer = await call(self._wallet.sellers, "POST", f"{base}/refresh-payment", json=asked)
        except NoAnswer as error:
            raise Unsuitable(502, error.message, reason="runner_down") from None
        if answer.status != 200:
            text = f"the runner gave no new ticket parameters: {answer.error}"
            raise Unsuitable(502 if answer.status >= 500 else 402, text, reason="refresh_refused")
        new = _Offer(answer.fields.get("payment_params"))
        # More of a fixed price may be missing by now, and the ceiling still holds for that.
        if new.manifest_id != old.manifest_id or (self.unit != "fixed" and new.price > old.price):
            raise Unsuitable(402, "the runner changed its terms", reason="bad_challenge")
        self._offer = new


def _header(answer: Answer, name: str) -> str:
    value = answer.fields.get(name)
    if not (isinstance(value, str) and value and value.isascii() and value.isprintable()):
        raise Refusal(502, f"the signer's answer has no {name}", reason="signer_failed")
    return value


def _refused(answer: Answer) -> Refusal:
    text = f"the signer refused: {answer.error}"
    if answer.status == REFRESH:
        return Unsuitable(502, text, reason="refresh_refused")
    if answer.status >= 500 or answer.status in (408, 429):
        return Refusal(502, text, reason="signer_failed")
    # These two are about the runner's terms; the rest are about us.
    kind = Unsuitable if answer.status in (400, 481) else Refusal
    return kind(402, text, reason="signer_refused")
