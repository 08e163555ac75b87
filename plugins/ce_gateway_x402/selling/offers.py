"""What the seller asks for, in both versions, and whether a proof is for that."""

import time
from collections.abc import Mapping
from math import ceil
from urllib.parse import quote as escape

from ce_gateway import Flow, Price
from ce_gateway.payments import Challenge, Quote
from ce_gateway.routing import encode_json
from ce_gateway.store import Transaction
from ce_gateway_tickets.protocol.keys import checksummed
from ce_gateway_x402.facilitators.interface import ProofRequest
from ce_gateway_x402.protocol import wire
from ce_gateway_x402.protocol.wire import PresentedProof
from ce_gateway_x402.settings import X402Settings

#: Facilitators want 6 seconds left when they settle, and the app needs some before that.
MIN_SECONDS_LEFT = 10
#: How far a payer's clock may be ahead.
CLOCK_SKEW = 120
MAX_RESOURCE = 500
#: The latest `validBefore` that a proof can have had which was spent before the last restore.
VOID_UP_TO = "x402/void_up_to"


def void_proofs(settings: X402Settings, tx: Transaction) -> None:
    """A proof does not say when it was signed, but it must expire soon after."""
    latest = ceil(time.time() + settings.proof_lifetime) + CLOCK_SKEW
    tx.put(VOID_UP_TO, b"%d" % latest)


class Offers:
    """The seller's terms, as challenges, receipts and requests to the facilitator."""

    def __init__(self, settings: X402Settings, void_up_to: int = 0) -> None:
        self._void_up_to = void_up_to
        self._token = token = settings.token
        self._payee = settings.payee
        self.lifetime = int(settings.proof_lifetime)
        self._least = ceil(settings.min_price * token.per_usd)
        self.money = {"network": token.network, "asset": checksummed(token.address)}
        self._shared: dict[str, object] = {
            "scheme": wire.SCHEME,
            **self.money,
            "payTo": checksummed(self._payee),
            "maxTimeoutSeconds": self.lifetime,
            "extra": {"name": token.name, "version": token.version},
        }

    def amount(self, price: Price, by_usage: bool = False) -> int | None:
        """None unless one payment can be exactly the cost: a stock client takes no change."""
        amount = price.convert(self._token.per_usd)
        return amount if price.unit == "fixed" and not by_usage and amount >= self._least else None

    def listing(self, price: Price) -> dict[str, object]:
        amount = str(price.convert(self._token.per_usd))
        return {**self.money, "price": amount, "unit": price.unit}

    def challenge(self, flow: Flow, quote: Quote, amount: int, error: str = "") -> Challenge:
        """Version 2 in a header, and version 1 in the body."""
        url = _resource(flow, quote)
        about = quote.runner.app[:MAX_RESOURCE]
        shared = {**self._shared, "maxTimeoutSeconds": self._asked_lifetime(int(time.time()))}
        required = {
            "x402Version": 2,
            "error": error or "payment required",
            "resource": {"url": url, "description": about, "mimeType": ""},
            "accepts": [{**shared, "amount": str(amount)}],
        }
        older: list[dict[str, object]] = []
        if network := self._token.v1_network:
            own = {"network": network, "maxAmountRequired": str(amount), "resource": url}
            older.append({**shared, **own, "description": about, "mimeType": ""})
        fields = {"x402Version": 1, "accepts": older}
        return Challenge(fields, {wire.CHALLENGE: wire.encode_header(required)})

    def fault(self, proof: PresentedProof, amount: int, now: int) -> tuple[str, str] | None:
        """The reason and the text of a refusal that needs no facilitator."""
        token, signed = self._token, proof.authorization
        if proof.scheme != wire.SCHEME:
            return "wrong_scheme", f'the only scheme is "{wire.SCHEME}"'
        if proof.network not in (token.network, token.v1_network):
            return "wrong_network", f"the proof is for another network than {token.network}"
        if proof.asset not in (None, token.address):
            return "wrong_asset", f"the proof is for another asset than {self._shared['asset']}"
        if signed.to != self._payee:
            return "wrong_recipient", f"the proof's recipient is not {self._shared['payTo']}"
        if signed.value != amount:
            reason = "amount_too_low" if signed.value < amount else "amount_too_high"
            return reason, f"the proof's amount is {signed.value}, and the price is {amount}"
        if signed.valid_before < now + MIN_SECONDS_LEFT:
            return "proof_expired", f"the proof has expired, or will within {MIN_SECONDS_LEFT} s"
        if signed.valid_before <= self._void_up_to:
            return "proof_void", "the gateway's store has been restored; sign a new proof"
        if signed.valid_before > now + self._asked_lifetime(now) + CLOCK_SKEW:
            return "proof_too_long", f"the proof's validBefore is over {self.lifetime} s away"
        if signed.valid_after > now:
            return "proof_too_early", "the proof is not valid yet: its validAfter is in the future"
        return None

    def request(self, flow: Flow, quote: Quote, proof: PresentedProof) -> ProofRequest:
        """Always version 2, and our own offer: the client's copy of it is not signed."""
        offer = {**self._shared, "amount": str(proof.authorization.value)}
        payload = {
            "x402Version": 2,
            "accepted": offer,
            "payload": proof.authorization.payload(proof.signature),
            "resource": {"url": _resource(flow, quote)},
        }
        body = {"x402Version": 2, "paymentPayload": payload, "paymentRequirements": offer}
        return ProofRequest(proof, encode_json(body))

    def receipt(
        self, proof: PresentedProof, transaction: str, error: str = ""
    ) -> Mapping[str, str]:
        """In the version that the client spoke."""
        receipt = {
            "success": not error,
            "transaction": transaction,
            "network": proof.network,
            "payer": checksummed(proof.authorization.payer),
        }
        if error:
            receipt["errorReason"] = error
        name = wire.RECEIPT if proof.version == 2 else wire.V1_RECEIPT
        return {name: wire.encode_header(receipt)}

    def _asked_lifetime(self, now: int) -> int:
        """Longer just after a restore, so that a new proof can be told from a spent one."""
        return max(self.lifetime, self._void_up_to + CLOCK_SKEW - now)


def _resource(flow: Flow, quote: Quote) -> str:
    """Without the query, which is not the facilitator's business."""
    if flow.kind == "payment":
        return f"{quote.service_url}/{quote.runner.id}"
    if flow.kind == "reservation":
        return f"{quote.service_url}/apps/{quote.runner.id}/session"
    origin = "/".join(quote.service_url.split("/", 3)[:3])
    path = (flow.prefix + flow.request.path.partition("?")[0])[:MAX_RESOURCE]
    return origin + escape(path, safe="/%:@", errors="replace")
