"""Makes one payment: limits, then authorization, signatures and the record."""

import os
from datetime import UTC, datetime, timedelta
from fractions import Fraction
from math import ceil
from typing import NamedTuple

import msgspec
from multidict import CIMultiDictProxy

from ce_gateway import Refusal
from ce_gateway.gateway import Gateway
from ce_gateway_signer import fees
from ce_gateway_signer.approval import AUTH_ID, Approval
from ce_gateway_signer.errors import invalid, refresh_required, too_dear
from ce_gateway_signer.event import payment_event
from ce_gateway_signer.funds import OwnFunds
from ce_gateway_signer.order import PaymentOrder, read_ceiling
from ce_gateway_signer.settings import SignerSettings
from ce_gateway_signer.signatures import Signatures
from ce_gateway_signer.state import PaymentState, open_state
from ce_gateway_tickets.chain.interface import ChainUnavailable
from ce_gateway_tickets.chain.network import Network
from ce_gateway_tickets.protocol import wire
from ce_gateway_tickets.protocol.signer_api import OPENING_SECONDS
from ce_gateway_tickets.protocol.ticket import MAX_BATCH, MAX_NONCE, Params, segment_message, worth

REFRESH_NONCE = 500
#: The L1 number moves in steps, and the orchestrator's node may see a step before ours.
REFRESH_BLOCKS = 10
AUTH_MARGIN_SECONDS = 180
#: The balance is exact, so each new divisor of the price can lengthen it.
MAX_BALANCE_BITS = 4096


class SignedPayment(NamedTuple):
    """A payment that is on record. `reply` is for the client."""

    reply: dict[str, object]
    tickets: int
    fee: Fraction
    value: Fraction


def utc_now() -> datetime:
    return datetime.now(UTC)


class Signer:
    """The maker of payments. It keeps no state, since each client carries its own."""

    def __init__(
        self,
        gateway: Gateway,
        settings: SignerSettings,
        network: Network,
        signatures: Signatures,
        funds: OwnFunds,
    ) -> None:
        self._hooks = gateway.hooks
        self._settings = settings
        self._chain, self._rate = network
        self._signatures = signatures
        self._funds = funds
        hourly = settings.max_hourly_price
        self._usd_ceilings = {"live": hourly and hourly / 3600, "fixed": settings.max_fixed_price}

    async def pay(self, order: PaymentOrder, headers: CIMultiDictProxy[str]) -> SignedPayment:
        now = utc_now()
        params = order.params
        ev = order.params.ev
        wei_per_usd = self._check_offer(order, now)
        state = self._continued(order) if order.state or order.state_signature else None
        previous = state.last_update if state else now
        # New parameters are taken to their last block, or short-lived ones could never be paid.
        in_use = state is not None and state.pm_session_id == f"0x{params.rand_hash.hex()}"
        state, units = _advanced(state, order, now)
        if units > OPENING_SECONDS:
            most = fees.seconds_in_a_batch(
                order.price, ev, state.balance, self._settings.max_batch_ev
            )
            if units > most:
                # A gap this long is an outage, which the seller does not bill. A refusal would
                # end the session, since each later try would owe still more.
                units = most
                state.prepaid_micros = 0
                previous = state.last_update - timedelta(seconds=most)
        fee = order.price if units == 1 else order.price * units
        try:
            await self._precheck(params, ev, REFRESH_BLOCKS if in_use else 1)
        except ChainUnavailable:
            # Livepeer's signer answers 400, after which the SDK never pays for its session again.
            status = 503 if state.sequence_number else 400
            text = "the signer cannot read its chain"
            raise Refusal(status, text, reason="chain_unavailable") from None

        nonces, value, balance = self._batch_for(fee, params, state)
        count = len(nonces)
        state.sender_nonce, state.balance = nonces[-1], str(balance)
        state.fee_wei, state.fee_usd = str(fees.rounded(fee)), fees.usd_text(fee, wei_per_usd)

        await self._authorize(order, state, headers)
        reply = await self._sign(order, state, nonces)
        if self._hooks.record_payment.implementations:
            event = payment_event(order, state, self._signatures.address, previous, count, balance)
            await self._hooks.record_payment.each(event=event)
        return SignedPayment(reply, count, fee, value)

    def _batch_for(
        self, fee: Fraction, params: Params, state: PaymentState
    ) -> tuple[range, Fraction, Fraction]:
        """The nonces of the tickets that pay a fee, their value, and the balance after it."""
        try:
            count, balance = fees.tickets_for(fee, params.ev, state.balance)
        except fees.TooManyTickets:
            raise self._too_many_tickets(fee) from None
        value = worth(params.face_value, params.win_prob, count)
        if _above(value, self._settings.max_batch_ev):
            text = f"the tickets are worth {ceil(value)} wei, more than the signer's max_batch_ev"
            raise invalid(text, "exposure")
        nonces = range(state.sender_nonce + 1, state.sender_nonce + count + 1)
        if nonces[-1] > MAX_NONCE:
            raise refresh_required("the ticket nonces are used up")
        if balance.denominator.bit_length() > MAX_BALANCE_BITS:
            raise invalid("the price's divisor has changed too often; start a new session")
        return nonces, value, balance

    def _too_many_tickets(self, fee: Fraction) -> Refusal:
        least = ceil(fee / MAX_BATCH) + 1
        text = (
            f"the fee needs more than {MAX_BATCH} tickets; "
            f"the orchestrator must raise tickets.ticket_ev to {least}"
        )
        for name, needed in (("max_ticket_ev", least), ("max_batch_ev", ceil(fee) + 1)):
            if needed > getattr(self._settings, name):
                text += f", and the signer must raise signer.{name} to {needed}"
        return invalid(text, "batch_too_large")

    def _check_offer(self, order: PaymentOrder, now: datetime) -> Fraction:
        """Returns the rate that the price was held to."""
        token = order.info.auth_token
        if token.expiration - now.timestamp() <= AUTH_MARGIN_SECONDS:
            raise refresh_required("the auth token is about to expire")
        if order.manifest_id != token.session_id:
            raise invalid("ManifestID is not the challenge's manifest")
        if order.max_price is not None:
            try:
                ceiling = read_ceiling(order.max_price, order.kind)
            except ValueError as error:
                raise invalid(str(error)) from None
            if order.full_price > ceiling:
                raise too_dear("the request's maxPrice")
        wei_per_usd = self._rate.wei_per_usd()
        usd = self._usd_ceilings[order.kind]
        if usd is not None and order.full_price > usd * wei_per_usd:
            raise too_dear("the signer's ceiling in USD")
        return wei_per_usd

    def _continued(self, order: PaymentOrder) -> PaymentState:
        state = open_state(order.state, order.state_signature, self._signatures.address)
        for name, signed, given in (
            ("orchestrator", state.orchestrator_address, f"0x{order.params.recipient.hex()}"),
            ("app", state.app, order.app),
            ("type", state.type, order.kind),
            ("manifest", state.manifest_id, order.manifest_id),
        ):
            if signed != given:
                raise invalid(f"the state is for another {name}", "bad_state")
        if order.price * state.initial_pixels_per_unit > state.initial_price_per_unit:
            raise too_dear("the session's first price")
        return state

    async def _precheck(self, params: Params, ev: Fraction, margin: int) -> None:
        if self._chain.is_foreign(params):
            raise invalid("this signer has play money, and the seller is on a real chain")
        if params.expiration_block - self._chain.head().block <= margin:
            raise refresh_required("the ticket parameters are about to expire")
        if fault := await self._funds.fault_with(params):
            raise invalid(fault, "insufficient_funds")
        if _above(ev, self._settings.max_ticket_ev):
            text = f"a ticket is worth {ceil(ev)} wei, more than the signer's max_ticket_ev"
            raise invalid(text, "exposure")

    async def _authorize(
        self, order: PaymentOrder, state: PaymentState, headers: CIMultiDictProxy[str]
    ) -> None:
        established, granted = state.auth_id, ""
        authorizers = self._hooks.authorize_signing.implementations
        for plugin in authorizers:
            answer = await plugin.call(headers, state)
            if answer is False:
                raise Refusal(403, "the payment was not authorized", reason="not_authorized")
            if isinstance(answer, Approval):
                if answer.max_price is not None and order.full_price > answer.max_price:
                    raise too_dear("the authorized ceiling")
                granted = granted or answer.auth_id
            elif answer is not None and answer is not True:
                raise plugin.failure(TypeError("return an Approval, True, False or None"))
        claim = headers.get(AUTH_ID, "")
        if not granted and not claim.isprintable():
            raise invalid(f"{AUTH_ID} must be printable UTF-8")
        state.auth_id = granted or claim or established
        if established not in ("", state.auth_id):
            raise Refusal(403, "the session has another auth ID", reason="auth_id_changed")
        if authorizers:
            await self._recheck(order.params)

    async def _recheck(self, params: Params) -> None:
        """Authorization can take seconds, in which the funds may have gone."""
        try:
            fault = await self._funds.fault_with(params)
        except ChainUnavailable as error:
            fault = error.cause
        if fault:
            raise Refusal(500, fault, reason="funds_changed")

    async def _sign(
        self, order: PaymentOrder, state: PaymentState, nonces: range
    ) -> dict[str, object]:
        payer = self._signatures.address
        encoded = msgspec.json.encode(state)
        hashes = order.params.ticket_hashes(payer, nonces)
        *tickets, segment, seal = await self._signatures.sign(
            [*hashes, segment_message(order.manifest_id), encoded]
        )
        return {
            "payment": wire.payment_header(order.info, payer, zip(nonces, tickets, strict=True)),
            "segCreds": wire.segment_header(order.info, segment),
            "state": {"state": encoded, "sig": seal},
        }


def _above(amount: Fraction, limit: int) -> bool:
    """`>`, without its slow check of the operands' types."""
    return amount.numerator > limit * amount.denominator


def _advanced(
    state: PaymentState | None, order: PaymentOrder, now: datetime
) -> tuple[PaymentState, int]:
    """The session's state as of now, and the units to bill."""
    randomness = f"0x{order.params.rand_hash.hex()}"
    if state is None:
        state = PaymentState(
            state_id=os.urandom(16).hex(),
            pm_session_id=randomness,
            last_update=now,
            orchestrator_address=f"0x{order.params.recipient.hex()}",
            app=order.app,
            type=order.kind,
            manifest_id=order.manifest_id,
            initial_price_per_unit=order.info.price_info.pricePerUnit,
            initial_pixels_per_unit=order.info.price_info.pixelsPerUnit,
        )
        return state, OPENING_SECONDS if order.kind == "live" else 1
    # This replica's clock may be behind that of the last one.
    now = max(now, state.last_update)
    units = 1
    if order.kind == "live":
        elapsed = now - state.last_update
        units, state.prepaid_micros = fees.live_seconds(elapsed, state.prepaid_micros)
    state.last_update = now
    state.sequence_number += 1
    if state.pm_session_id != randomness:
        state.pm_session_id, state.sender_nonce = randomness, 0
    if state.sender_nonce >= REFRESH_NONCE:
        raise refresh_required("the ticket nonces are nearly used up")
    return state, units
