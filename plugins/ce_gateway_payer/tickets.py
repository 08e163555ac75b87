"""Pays in Livepeer tickets, through a remote signer.

The signer chooses how many tickets to sign, so the most that it can choose is taken from the
budget first, and the difference is given back once its tickets have been counted.
"""

import asyncio
from collections.abc import Mapping
from fractions import Fraction
from math import ceil
from time import monotonic
from typing import Any, NamedTuple

import aiohttp

from ce_gateway import Refusal
from ce_gateway.gateway import Gateway
from ce_gateway.routing import shielded
from ce_gateway_payer.budget import Budget, Unsuitable
from ce_gateway_payer.control import MAX_ANSWER, Answer, NoAnswer, call
from ce_gateway_payer.runners import MAX_LISTING, Runner, listed_unit, records
from ce_gateway_payer.settings import PaySettings
from ce_gateway_payer.wallet import Proof, Purchase, Wallet
from ce_gateway_tickets.protocol import wire
from ce_gateway_tickets.protocol.wire_pb2 import OrchestratorInfo, Payment

#: What a signer bills for a live session's first payment.
OPENING_SECONDS = 10
INTERVAL = 3
SIGNING_SECONDS = 6
MAX_REFRESHES = 3
LISTING_SECONDS = 10
REFRESH, NOTHING_OWED = 480, 482


class _Listing(NamedTuple):
    """What discovery said of a runner while it asked `price`."""

    unit: str
    app: str
    price: Fraction
    until: float


class Tickets(Wallet):
    def __init__(
        self, gateway: Gateway, settings: PaySettings, budget: Budget, peers: aiohttp.ClientSession
    ) -> None:
        self.budget = budget
        self._peers = peers
        self.address = ""
        self._url = settings.signer or ""
        self._http = gateway.client()
        secret = settings.signer_authorization
        self._headers = {"Authorization": secret.get_secret_value()} if secret else {}
        self._listings: dict[str, _Listing] = {}

    async def ask_signer(self, route: str, body: object) -> Answer:
        url, headers = f"{self._url}/{route}", self._headers
        return await call(
            self._http, "POST", url, json=body, headers=headers, seconds=SIGNING_SECONDS
        )

    async def ask_runner(
        self, method: str, url: str, body: object = None, limit: int = MAX_ANSWER
    ) -> Answer:
        try:
            return await call(self._peers, method, url, json=body, limit=limit)
        except NoAnswer as error:
            raise Unsuitable(502, error.message, reason="runner_down") from None

    async def introduce(self, runner: Runner) -> dict[str, str]:
        if not self.address:
            try:
                answer = await self.ask_signer("sign-orchestrator-info", {})
            except NoAnswer as error:
                raise Refusal(502, f"the signer: {error}", reason="signer_failed") from None
            if answer.status != 200:
                raise _refused(answer)
            self.address = _header(answer, "address")
        return {wire.PAYER: self.address}

    async def accept(
        self, runner: Runner, challenge: Mapping[str, Any], introduced: Mapping[str, str]
    ) -> Purchase:
        if "payment_params" not in challenge:
            raise Unsuitable(402, "the runner does not take tickets", reason="wrong_rail")
        payment_url = runner.own(challenge.get("payment_url"), "payment_url")
        offer = _Offer(challenge["payment_params"])
        self.budget.check_price(offer.price)
        unit, app = runner.unit, runner.app
        if unit is None:
            listing = await self._look_up(runner, payment_url, offer.price)
            unit, app = listing.unit, app or listing.app
        return _Tickets(self, app, payment_url, offer, live=unit != "fixed")

    async def _look_up(self, runner: Runner, payment_url: str, price: Fraction) -> _Listing:
        """A challenge does not say what its price is for. The orchestrator's discovery does."""
        known = self._listings.get(runner.url)
        if known and known.price == price and monotonic() < known.until:
            return known
        url, prefix = f"{_base(payment_url)}/discovery", payment_url.rpartition("session/")[0]
        for record in records(await self.ask_runner("GET", url, limit=MAX_LISTING)):
            named = record["url"] in (runner.url, f"{prefix}app", f"{prefix}session")
            if named and (unit := listed_unit(record)):
                now = monotonic()
                found = _Listing(unit, str(record.get("app", "")), price, now + LISTING_SECONDS)
                fresh = {key: kept for key, kept in self._listings.items() if kept.until > now}
                self._listings = fresh | {runner.url: found}
                return found
        text = f"{url} does not say whether the runner's price is fixed or for a second"
        raise Unsuitable(502, text, reason="bad_challenge")


class _Offer:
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
        self.manifest_id = info.auth_token.session_id


class _Tickets(Purchase):
    def __init__(
        self, wallet: Tickets, app: str, payment_url: str, offer: _Offer, live: bool
    ) -> None:
        self.live = live
        self.payment_url = payment_url
        self._wallet = wallet
        self._app = app
        self._offer = offer
        self._state: object = None
        #: No later than the signer's own time for the last payment.
        self._paid_at = 0.0

    async def due(self) -> None:
        await asyncio.sleep(INTERVAL)

    async def sign(self) -> Proof | None:
        for refreshes in range(MAX_REFRESHES + 1):
            answer = await shielded(self._order())
            if answer.status != REFRESH or refreshes == MAX_REFRESHES:
                break
            await self._refresh()
        if answer.status == NOTHING_OWED:
            return None
        if answer.status != 200:
            raise _refused(answer)
        return {
            wire.PAYER: self._wallet.address,
            wire.PAYMENT: _header(answer, "payment"),
            wire.SEGMENT: _header(answer, "segCreds"),
        }

    def _most_it_can_cost(self, now: float) -> Fraction:
        offer, budget, units = self._offer, self._wallet.budget, 1
        if self.live and self._state is None:
            units = OPENING_SECONDS
        elif self.live:
            units = ceil(now - self._paid_at + SIGNING_SECONDS)
        most = ceil(units * offer.price / offer.ev) * offer.ev
        # A low price must not be a cover for tickets that are each worth far more.
        if self.live:
            budget.check_price(offer.ev, "the value of one ticket", times=OPENING_SECONDS)
        else:
            budget.check_price(most, "the value of the tickets")
        return most

    async def _order(self) -> Answer:
        offer, budget, began = self._offer, self._wallet.budget, monotonic()
        most = self._most_it_can_cost(began)
        unit = "seconds" if self.live else "fixed"
        order = {
            "orchestrator": offer.text,
            "type": "live" if self.live else "fixed",
            "ManifestID": offer.manifest_id,
            "app": self._app,
            "maxPrice": {"price": ceil(offer.price), "currency": "wei", "unit": unit},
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
            return answer
        try:
            count = len(wire.decode(Payment, _header(answer, "payment")).ticket_sender_params)
        except wire.Malformed as error:
            raise Refusal(502, f"the signer's payment is {error}", reason="signer_failed") from None
        budget.give_back(most - count * offer.ev)
        if count * offer.ev > most:
            text = "the signer signed more than was owed, so its tickets were not sent"
            raise Refusal(402, text, reason="signer_overpaid")
        self._state, self._paid_at = answer.fields.get("state") or {}, began
        return answer

    async def _refresh(self) -> None:
        old, url = self._offer, f"{_base(self.payment_url)}/refresh-payment"
        asked = {"sender": self._wallet.address, "manifest_id": old.manifest_id}
        answer = await self._wallet.ask_runner("POST", url, asked)
        if answer.status != 200:
            text = f"the runner gave no new ticket parameters: {answer.error}"
            raise Unsuitable(502 if answer.status >= 500 else 402, text, reason="refresh_refused")
        new = _Offer(answer.fields.get("payment_params"))
        if new.manifest_id != old.manifest_id or new.price > old.price:
            raise Unsuitable(402, "the runner changed its terms", reason="bad_challenge")
        self._offer = new


def _base(payment_url: str) -> str:
    return payment_url.rpartition("/apps/")[0] or payment_url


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
