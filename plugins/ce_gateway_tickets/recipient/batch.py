"""A payment's two headers, and every check on them that needs no chain and no store."""

import asyncio
from typing import NamedTuple

from ce_gateway import Refusal
from ce_gateway.payments import Quote, Terms
from ce_gateway_tickets.protocol import wire
from ce_gateway_tickets.protocol import wire_pb2 as pb
from ce_gateway_tickets.protocol.keys import checksummed, recover
from ce_gateway_tickets.protocol.ticket import MAX_BATCH, MAX_NONCE, Params, Ticket, segment_message
from ce_gateway_tickets.recipient.issuer import Issuer

RAIL = "tickets"
#: Under a millisecond of signatures, after which other requests get their turn.
TICKETS_PER_TURN = 8


class Batch(NamedTuple):
    """Tickets on parameters that we issued, from the payer that we issued them to."""

    terms: Terms
    params: Params
    rand: bytes
    token: pb.AuthToken
    payment: pb.Payment

    @property
    def is_long(self) -> bool:
        return len(self.payment.ticket_sender_params) > TICKETS_PER_TURN

    def nonces(self) -> int:
        """A bit for each nonce."""
        nonces = 0
        for each in self.payment.ticket_sender_params:
            nonce = each.sender_nonce
            _require(1 <= nonce <= MAX_NONCE, "bad_nonce", f"nonces run from 1 to {MAX_NONCE}")
            _require(not nonces >> nonce & 1, "replay", "a nonce is in the payment twice")
            nonces |= 1 << nonce
        return nonces

    def draw(self, start: int = 0) -> list[Ticket]:
        """Verify one turn's worth of tickets, and return the winners."""
        params, sender, winners = self.params, self.payment.sender, []
        some = self.payment.ticket_sender_params[start : start + TICKETS_PER_TURN]
        hashes = params.ticket_hashes(sender, [each.sender_nonce for each in some])
        for each, ticket_hash in zip(some, hashes, strict=True):
            signer = recover(ticket_hash, signature := each.sig)
            _require(signer == sender, "bad_signature", "a ticket is not signed by the payer")
            if params.wins(signature, self.rand):
                winners.append(Ticket(params, sender, each.sender_nonce, signature, self.rand))
        return winners

    async def draw_in_turns(self, long_batches: asyncio.Lock) -> list[Ticket]:
        if not self.is_long:
            return self.draw()
        # One at a time, or every turn of the loop would run a slice of each.
        async with long_batches:
            winners = self.draw()
            count = len(self.payment.ticket_sender_params)
            for start in range(TICKETS_PER_TURN, count, TICKETS_PER_TURN):
                await asyncio.sleep(0)
                winners += self.draw(start)
        return winners


def read_batch(
    payment_header: str, segment_header: str, quote: Quote, issuer: Issuer, now: float
) -> Batch:
    try:
        segment = wire.decode(pb.SegData, segment_header)
        token = segment.auth_token
        if not segment.manifestId or segment.manifestId != token.session_id.encode():
            raise wire.Malformed("its manifest id is not its auth token's")
    except wire.Malformed as error:
        status = 403 if quote.session is None else 402
        raise Refusal(status, f"{wire.SEGMENT}: {error}", reason="malformed_payment") from None
    try:
        payment = wire.decode(pb.Payment, payment_header)
        copy = payment.expiration_params if payment.HasField("expiration_params") else None
        params = wire.read_params(payment.ticket_params, copy)
        if len(payment.sender) != 20:
            raise wire.Malformed("the sender must be 20 bytes")
        if not 1 <= len(payment.ticket_sender_params) <= MAX_BATCH:
            raise wire.Malformed(f"it must hold 1 to {MAX_BATCH} tickets")
    except wire.Malformed as error:
        raise Refusal(403, f"{wire.PAYMENT}: {error}", reason="malformed_payment") from None

    terms = quote.terms(RAIL, token.session_id, checksummed(payment.sender))
    ours = params.recipient == issuer.recipient
    _require(ours, "wrong_recipient", "the tickets are for another recipient")
    _require(issuer.issued(token), "bad_token", "the auth token is not ours")
    _require(now <= token.expiration, "token_expired", "the auth token has expired")
    rand = issuer.rand(params, token)
    if rand is None:
        text = "the ticket parameters were not issued for this manifest"
        raise Refusal(403, text, reason="wrong_params")
    price = payment.expected_price
    # A challenge asks for less than a fixed price when the payer has some of it in its balance.
    least = 1 if terms.unit == "fixed" else terms.price
    quoted = price.pixelsPerUnit == 1 and least <= price.pricePerUnit <= terms.price
    _require(quoted, "wrong_price", "expected_price is not the quoted price")
    message = segment_message(terms.manifest_id, segment.hash)
    signed = len(segment.hash) == 32 and recover(message, segment.sig) == payment.sender
    _require(signed, "bad_signature", "the segment is not signed by the payer")
    return Batch(terms, params, rand, token, payment)


def _require(holds: bool, reason: str, message: str) -> None:
    if not holds:
        raise Refusal(403, message, reason=reason)
