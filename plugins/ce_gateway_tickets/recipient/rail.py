"""The payment rail: prices in wei, challenges, and the verdict on a batch of tickets."""

import asyncio
import logging
import time
from decimal import Decimal
from fractions import Fraction

import msgspec
from aiohttp import web

from ce_gateway import Flow, Price, Refusal, hookimpl
from ce_gateway.gateway import Gateway
from ce_gateway.money import decimal_text
from ce_gateway.payments import Payment, Quote, Terms, missing, payment_url
from ce_gateway.routing import json_response, read_json
from ce_gateway.store import Transaction
from ce_gateway_tickets.chain.interface import ChainUnavailable, Funds, Head
from ce_gateway_tickets.chain.network import Network
from ce_gateway_tickets.chain.rate import RateUnavailable
from ce_gateway_tickets.protocol import wire
from ce_gateway_tickets.protocol import wire_pb2 as pb
from ce_gateway_tickets.protocol.keys import checksummed, parse_address
from ce_gateway_tickets.protocol.ticket import M, Params, Ticket, worth
from ce_gateway_tickets.recipient.affordability import advice_for
from ce_gateway_tickets.recipient.batch import RAIL, Batch, read_batch
from ce_gateway_tickets.recipient.consent import Consents
from ce_gateway_tickets.recipient.issuer import Issuer
from ce_gateway_tickets.recipient.offer import TicketOffer
from ce_gateway_tickets.recipient.winners import Winners, is_revealed, spend_nonces
from ce_gateway_tickets.settings import TicketSettings

log = logging.getLogger(__name__)

#: PriceInfo holds an int64.
MAX_PRICE = 2**63 - 1
#: A payer's node may be this many L1 blocks behind ours.
JUST_EXPIRED_BLOCKS = 25


class _Refresh(msgspec.Struct):
    sender: str
    manifest_id: str


class TicketRail:
    """The rail that takes Livepeer tickets."""

    def __init__(
        self,
        gateway: Gateway,
        settings: TicketSettings,
        network: Network,
        issuer: Issuer,
        winners: Winners,
        offer: TicketOffer,
    ) -> None:
        assert gateway.orchestrator is not None
        self._orchestrator = gateway.orchestrator
        self._store = gateway.store
        self._settings = settings
        self._chain, self._rate = network
        self._issuer = issuer
        self._winners = winners
        self._offer = offer
        self._consents = Consents(gateway.store, self._chain.name)
        self._long_batches = asyncio.Lock()
        self._orchestrator.withhold(wire.PAYMENT, wire.SEGMENT, wire.PAYER)
        self._orchestrator.routes.add("POST", "/refresh-payment", self.refresh_payment)
        counter = gateway.metrics.counter
        self._accepted = counter("tickets_accepted_total", "Tickets credited.").labels()
        self._won = counter("ticket_winners_total", "Credited tickets that won.").labels()

    @hookimpl
    def check_price(self, runner_id: str, price: Price) -> None:
        try:
            wei = self._wei(price, too_dear=400)
        except RateUnavailable:
            return
        if advice := advice_for(self._settings, wei, price.unit):
            log.warning('runner "%s": %s', runner_id, advice)

    @hookimpl
    def rail_rate(self, rail: str) -> Fraction | None:
        return self._rate.wei_per_usd() if rail == RAIL else None

    @hookimpl
    def advertise_price(self, price: Price) -> dict[str, object]:
        self._offer.expiration_block(self._offer.require_collectable())
        usd = Decimal(decimal_text(price.usd, 36))
        info = {"price": self._wei(price), "currency": "wei", "unit": price.unit, "price_usd": usd}
        return {"price_info": info}

    @hookimpl
    async def payment_challenge(self, flow: Flow, quote: Quote) -> dict[str, object]:
        wei = self._wei(quote.price)
        self._offer.require_collectable(unpaid=502)
        try:
            payer = parse_address(flow.request.headers.get(wire.PAYER, ""))
        except ValueError:
            return {"error": f"payment required; for tickets, send your address in {wire.PAYER}"}
        terms = quote.issue(RAIL, wei, checksummed(payer))
        if await self._consents.allow_change(terms):
            wei = await quote.missing(terms, terms.holder)
        return await self._challenge(terms, wei) | {"error": None}

    async def refresh_payment(self, request: web.BaseRequest) -> web.Response:
        asked = await read_json(request, _Refresh)
        try:
            payer = checksummed(parse_address(asked.sender))
        except ValueError as error:
            raise Refusal(400, f"sender {error}", reason="bad_json") from None
        if not asked.manifest_id:
            raise Refusal(400, "manifest_id must not be empty", reason="bad_json")
        terms = await self._orchestrator.terms(RAIL, asked.manifest_id, payer)
        if terms is None:
            raise Refusal(404, "this payer has no such manifest", reason="unknown_manifest")
        self._offer.require_collectable(unpaid=502)
        wei = terms.price
        if await self._consents.allow_change(terms):
            wei = await missing(self._store, terms, payer)
        return json_response(await self._challenge(terms, wei))

    @hookimpl
    async def accept_payment(self, flow: Flow, quote: Quote) -> Payment | None:
        headers = flow.request.headers
        payment, segment = headers.get(wire.PAYMENT), headers.get(wire.SEGMENT)
        if not payment or not segment:
            return None
        if quote.session is None and self._rate.fault:
            raise RateUnavailable
        batch = read_batch(payment, segment, quote, self._issuer, time.time())
        admitted = quote.session is not None
        funds = await self._chain.funds(batch.payment.sender, batch.params.recipient, admitted)
        head = self._offer.require_collectable(unpaid=403)
        _check_against_chain(batch.params, head, funds)
        if (late := head.block - batch.params.expiration_block) >= 0:
            raise params_expired(retry=admitted and late < JUST_EXPIRED_BLOCKS)
        if not await self._consents.confirm(batch.terms, batch.payment):
            return None
        nonces = batch.nonces()
        won = await batch.draw_in_turns(self._long_batches)
        return self._payment(batch, quote, head, funds, nonces, won)

    def _payment(
        self, batch: Batch, quote: Quote, head: Head, funds: Funds, nonces: int, won: list[Ticket]
    ) -> Payment:
        terms, params, sender = batch.terms, batch.params, batch.payment.sender
        count = nonces.bit_count()
        # Room for the winners to be expected, not for those drawn. A refusal that depended on the
        # draw would let a payer try tickets for nothing, and then pay with the losers.
        at_stake = -(-count * params.win_prob // M) * params.face_value

        def update(tx: Transaction) -> None:
            # Another replica may have seen them expire, and revealed their secret.
            if is_revealed(tx, params):
                raise params_expired(retry=quote.session is not None and self._store.shared)
            spend_nonces(tx, params, nonces, batch.token.expiration)
            if len(self._winners.open) >= self._settings.max_winners:
                raise Refusal(503, "too many tickets await redemption", reason="winners_full")
            if self._winners.owed(tx, sender, head) + at_stake > funds.deposit + funds.claimable:
                text = "the payer's deposit and reserve do not cover its tickets"
                raise Refusal(400, text, reason="payer_overdrawn")
            self._winners.add(tx, won)
            if terms.unit == "fixed":
                self._consents.note(tx, terms, batch.payment)

        def on_credit() -> None:
            self._accepted.value += count
            self._won.value += len(won)

        # Only a top-up has a reply: the challenge that it pays.
        reply: dict[str, object] = {}
        if quote.session is not None:
            reply = self._body(terms, terms.price, wire.write_params(params), batch.token)
        proof = f"{params.rand_hash.hex()} {nonces:x}"
        amount = worth(params.face_value, params.win_prob, count)
        # Once the parameters expire, redeeming any of their winners makes the rest worthless.
        expires_at = min(self._chain.earliest_time(params.expiration_block), batch.token.expiration)
        return Payment(
            terms,
            checksummed(sender),
            amount,
            proof,
            update=update,
            reply=reply,
            on_credit=on_credit,
            expires_at=max(expires_at, time.time()),
        )

    def _wei(self, price: Price, too_dear: int = 503) -> int:
        wei = price.convert(self._rate.wei_per_usd())
        if wei > MAX_PRICE:
            text = f"the price is more than the {MAX_PRICE} wei that tickets can carry"
            raise Refusal(too_dear, text, reason="unpayable_price")
        return wei

    async def _challenge(self, terms: Terms, asked: int) -> dict[str, object]:
        face_value = await self._offer.face_value(parse_address(terms.holder))
        head = self._offer.require_collectable(unpaid=502)
        part = msgspec.structs.replace(terms, price=asked)
        expiration_block = self._offer.expiration_block(head)
        issued = self._issuer.issue(part, head, int(time.time()), face_value, expiration_block)
        return self._body(terms, asked, *issued)

    def _body(
        self, terms: Terms, asked: int, params: pb.TicketParams, token: pb.AuthToken
    ) -> dict[str, object]:
        url = self._orchestrator.service_url
        info = pb.OrchestratorInfo(
            transcoder=url,
            ticket_params=params,
            price_info=pb.PriceInfo(pricePerUnit=asked, pixelsPerUnit=1),
            address=params.recipient,
            auth_token=token,
            full_price=terms.price if terms.unit == "fixed" else 0,
        )
        return {
            "payment_params": wire.encode(info),
            "orchestrator": url,
            "manifest_id": terms.manifest_id,
            "payment_url": payment_url(url, terms),
        }


def params_expired(retry: bool) -> Refusal:
    """The SDK stops paying for good after a 403. After a 503 it refreshes, and goes on."""
    text = "the ticket parameters have expired; refresh them"
    return Refusal(503 if retry else 403, text, reason="params_expired")


def _check_against_chain(params: Params, head: Head, funds: Funds) -> None:
    if head.expired(params.creation_round):
        raise Refusal(403, "the tickets' round has expired", reason="round_expired")
    if params.creation_round > head.round:
        # We issued these parameters, so another replica has seen that round.
        raise ChainUnavailable("this replica's node is a round behind")
    if min(funds.deposit, funds.claimable) < params.face_value:
        text = "the payer's deposit and claimable reserve must each cover the face value"
        raise Refusal(400, text, reason="payer_unfunded")
    if funds.unlocking(head):
        raise Refusal(400, "the payer is withdrawing its funds", reason="payer_unlocking")
