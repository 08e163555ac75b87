"""Verifies a proof before the app has the request, and settles it at the app's headers."""

import logging
import secrets
import time
from collections.abc import Awaitable
from functools import partial

from ce_gateway import Flow, Price, Refusal, hookimpl
from ce_gateway.gateway import Warnings
from ce_gateway.money import decimal_text
from ce_gateway.payments import (
    CLOCK_MARGIN,
    Challenge,
    Collected,
    NotCollected,
    Payment,
    Quote,
    Terms,
    balance_of,
)
from ce_gateway.store import Store, Transaction
from ce_gateway_x402.facilitators.interface import Declined, Facilitator, NoVerdict, ProofRequest
from ce_gateway_x402.protocol import wire
from ce_gateway_x402.protocol.wire import PresentedProof
from ce_gateway_x402.selling.defaulters import Defaulters
from ce_gateway_x402.selling.metrics import RailMetrics
from ce_gateway_x402.selling.offers import Offers
from ce_gateway_x402.selling.outage import Outage
from ce_gateway_x402.selling.pause import Pause
from ce_gateway_x402.selling.unknowns import Note, UnknownOutcomes
from ce_gateway_x402.selling.verifications import VerificationQueue
from ce_gateway_x402.settings import RAIL, X402Settings

log = logging.getLogger(__name__)

_EXPIRED = "invalid_exact_evm_payload_authorization_valid_before"


class X402Rail:
    """The rail that takes x402 proofs. `sells_keys` says whether there is a `/top-up`."""

    def __init__(
        self,
        settings: X402Settings,
        offers: Offers,
        store: Store,
        facilitator: Facilitator,
        unknowns: UnknownOutcomes,
        defaulters: Defaulters,
        pause: Pause,
        metrics: RailMetrics,
        sells_keys: bool,
    ) -> None:
        self._token, self._store = settings.token, store
        self._facilitator, self._unknowns = facilitator, unknowns
        self._metrics, self._sells_keys = metrics, sells_keys
        self._offers, self._network = offers, settings.network
        self._verifications = VerificationQueue(settings.max_verifications)
        self._defaulters, self._pause = defaulters, pause
        self._claims = f"x402_claim/{self._token.chain_id}:{self._token.address.hex()}"
        self._exact_only = (
            f"x402 pays only a fixed price of {decimal_text(settings.min_price, 18)} USD or more"
        )
        self._warnings = Warnings(log)
        self.outage = Outage()

    @hookimpl
    def rail_rate(self, rail: str) -> int | None:
        return self._token.per_usd if rail == RAIL else None

    @hookimpl
    def ways_to_pay(self) -> dict[str, dict[str, str]]:
        return {RAIL: {**self._offers.money, "network_name": self._network}}

    @hookimpl
    def advertise_price(self, price: Price) -> dict[str, object] | None:
        is_payable = self._sells_keys or self._offers.amount(price)
        return {RAIL: self._offers.listing(price)} if is_payable else None

    @hookimpl
    def check_price(self, runner_id: str, price: Price) -> None:
        if not (self._sells_keys or self._offers.amount(price)):
            text = 'runner "%s": %s; add [customers], so that a wallet can buy a key for it'
            log.warning(text, runner_id, self._exact_only)

    @hookimpl
    def responseheaders(self, flow: Flow) -> None:
        # Clients take these for the gateway's word, and would pay the app's own challenge.
        if flow.kind == "call" and flow.response is not None:
            for name in (wire.CHALLENGE, wire.RECEIPT, wire.V1_RECEIPT):
                flow.response.headers.popall(name, None)

    @hookimpl
    def payment_challenge(self, flow: Flow, quote: Quote) -> Challenge:
        terms = quote.issue(RAIL, quote.price.convert(self._token.per_usd))
        ours = {"manifest_id": terms.manifest_id, "payment_url": quote.payment_url(terms)}
        if amount := self._offers.amount(quote.price, quote.by_usage):
            fields, headers = self._offers.challenge(flow, quote, amount)
            return Challenge({**fields, RAIL: ours}, headers)
        if flow.kind == "payment":
            raise Refusal(400, self._exact_only, reason="bad_amount")
        if not self._sells_keys:
            text = f"{self._exact_only}, and the operator has not turned [customers] on"
            raise Refusal(503, text, reason="unpayable_price")
        url = f"{quote.service_url}/top-up"
        text = f"payment required: pay POST {url}?usd=1 by x402, and send the API key that it gives"
        ours |= {**self._offers.money, "top_up_url": url}
        return Challenge({"error": text, "top_up_url": url, RAIL: ours}, {})

    @hookimpl
    def accept_payment(self, flow: Flow, quote: Quote) -> Awaitable[Payment] | None:
        headers = flow.request.headers
        sent = {*headers.getall(wire.PROOF, ()), *headers.getall(wire.V1_PROOF, ())}
        if not sent or quote.session is not None:
            return None
        if len(sent) > 1:
            raise wire.malformed("the request has two different ones")
        proof = wire.read_proof(sent.pop())
        if not (amount := self._offers.amount(quote.price, quote.by_usage)):
            return None
        now = int(time.time())
        if fault := self._offers.fault(proof, amount, now):
            raise self._pay_again(Refusal, flow, quote, *fault)
        return self._accept(flow, quote, proof, now)

    async def _accept(self, flow: Flow, quote: Quote, proof: PresentedProof, now: int) -> Payment:
        signed, token = proof.authorization, self._token
        payer = f"0x{signed.payer.hex()}"
        nonce = signed.nonce.hex()
        claim = f"{self._claims}:{payer}:{nonce}"
        request = self._offers.request(flow, quote, proof)
        if (obstacle := await self._obstacle(flow, quote, request, claim)) is not None:
            balance = await self._store.transact(lambda tx: balance_of(tx, RAIL, payer))
            if balance.available < signed.value:
                raise obstacle
        # No client ever names these terms, so they are spared a manifest's three MACs.
        name = f"session_{secrets.token_hex(16)}"
        until = signed.valid_before
        note = Note(token.chain_id, token.address.hex(), signed.to.hex(), nonce, until).text()
        signing_claim = f"{claim}:{signed.valid_after}:{until}"

        def admit(tx: Transaction) -> None:
            balance = balance_of(tx, RAIL, payer)
            self._defaulters.admit(tx, payer, balance.holds)
            # The core lets a nonce in again after a failed call. That is for its newest signing.
            drew = f"{signing_claim}:drew"
            newest = f"{claim}:newest"
            this = signing_claim.encode()
            if tx.get(drew) is not None and tx.get(newest) != this:
                raise _replay()
            if balance.available < signed.value:
                if obstacle is not None:
                    raise obstacle
                tx.delete(newest)
                return
            # If the balance pays, the proof is never settled. Its nonce is then left free to be
            # signed again, so that a wallet need not put new money at stake for its next call.
            tx.delete(claim)
            tx.put(drew, b"", until + CLOCK_MARGIN)
            tx.put(newest, this, until + CLOCK_MARGIN)

        return Payment(
            Terms(RAIL, name, quote.runner.id, "", signed.value, "fixed", until),
            payer,
            signed.value,
            nonce,
            {claim: until, signing_claim: until},
            update=admit,
            collect=partial(self._collect, flow, quote, request, note, now),
            note=note,
        )

    async def _obstacle(
        self, flow: Flow, quote: Quote, request: ProofRequest, claim: str
    ) -> Refusal | None:
        """Why a genuine proof cannot be settled. It can still spend its payer's balance."""
        try:
            await self._verify(flow.client_ip, request)
        except Declined as declined:
            is_empty = declined.cause == "insufficient_funds"
            proof = request.proof
            # A 402 would have its sender pay again for what may be paid already.
            if not is_empty and await self._store.get(claim) is not None:
                raise _replay() from None
            text = f"the facilitator refused the proof: {declined.said}"
            refusal = self._pay_again(Refusal, flow, quote, declined.cause, text)
            # Some facilitators look at the wallet before the signature.
            if is_empty and proof.authorization.is_signed(self._token, proof.signature):
                return refusal
            raise refusal from None
        return self._unknowns.refusal() or self._pause.refusal()

    async def _verify(self, client: str, request: ProofRequest) -> None:
        await self._verifications.enter(client)
        began = time.perf_counter()
        counts = self._metrics.verifications
        try:
            await self._facilitator.verify(request)
        except Declined:
            counts.labels("invalid").value += 1
            self.outage.note_verdict()
            raise
        except NoVerdict as error:
            counts.labels("unavailable").value += 1
            self.outage.note_failure(error)
            raise self._facilitator_down(Refusal, error) from None
        finally:
            self._verifications.leave(client)
            self._metrics.verify_seconds.observe(time.perf_counter() - began)
        counts.labels("valid").value += 1
        self.outage.note_verdict()

    async def _collect(
        self, flow: Flow, quote: Quote, request: ProofRequest, note: str, arrived: int
    ) -> Collected:
        proof = request.proof
        began = time.perf_counter()
        outcome = "unknown"
        payer = f"0x{proof.authorization.payer.hex()}"
        until = proof.authorization.valid_before
        try:
            if time.time() >= until:
                raise Declined(_EXPIRED, "proof_expired")
            transaction = await self._facilitator.settle(request)
            outcome = "settled"
        except Declined as declined:
            # A slow app is not the fault of a payer who gave it the time that was asked for.
            is_late = declined.cause == "proof_expired"
            outcome = "expired" if is_late else "refused"
            if not (is_late and until - arrived > self._offers.lifetime / 2):
                await self._defaulters.note_failure(payer, declined.said)
            text = f"the payment could not be settled: {declined.said}"
            refusal = self._pay_again(NotCollected, flow, quote, "settlement_refused", text)
            receipt = self._offers.receipt(proof, "", declined.said)
            refusal.headers = {**(refusal.headers or {}), **receipt}
            raise refusal from None
        except NoVerdict as error:
            if error.sent:
                self._unknowns.add(note)
                await self._find_fault(request, payer, error)
                raise
            outcome = "unavailable"
            self._pause.note_failure(error)
            raise self._facilitator_down(NotCollected, error) from None
        finally:
            self._metrics.settlements.labels(outcome).value += 1
            self._metrics.settle_seconds.observe(time.perf_counter() - began)
        self._pause.note_success()
        return Collected(transaction, self._offers.receipt(proof, transaction))

    async def _find_fault(self, request: ProofRequest, payer: str, error: NoVerdict) -> None:
        """An emptied wallet and a broken facilitator can get the same words from /settle.

        Only the first spoils the proof. Neither shows where the money is, so that stays unknown.
        """
        try:
            await self._facilitator.verify(request)
        except Declined as declined:
            if declined.cause in ("insufficient_funds", "bad_signature"):
                await self._defaulters.note_failure(payer, declined.said)
        except NoVerdict:
            pass  # While verifying fails too, no call reaches the app.
        else:
            self._pause.note_failure(error)

    def _pay_again(
        self, kind: type[Refusal], flow: Flow, quote: Quote, reason: str, text: str
    ) -> Refusal:
        amount = quote.price.convert(self._token.per_usd)
        fields, headers = self._offers.challenge(flow, quote, amount, text)
        headers = {**headers, "Cache-Control": "no-store"}
        return kind(402, text, reason=reason, headers=headers, fields={"error": text, **fields})

    def _facilitator_down(self, kind: type[Refusal], error: NoVerdict) -> Refusal:
        self._warnings.warn("x402: the facilitator is unavailable: ", str(error))
        text = f"the x402 facilitator is unavailable, and nothing was charged; try again ({error})"
        return kind(503, text, reason="facilitator_down", headers={"Retry-After": "1"})


def _replay() -> Refusal:
    return Refusal(409, "this payment has already been used", reason="replay")
