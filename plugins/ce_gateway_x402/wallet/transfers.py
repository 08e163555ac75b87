"""Reads any seller's x402 challenge, and signs the transfer that it asks for."""

import secrets
import time
from collections.abc import Iterator
from contextlib import suppress
from fractions import Fraction
from itertools import count
from typing import Any, NamedTuple

from ce_gateway import Refusal
from ce_gateway.money import Units
from ce_gateway.routing import parse_json
from ce_gateway_payer.wallet import Answer, Budget, Proof, Purchase, Unsuitable
from ce_gateway_tickets.protocol.keys import Key
from ce_gateway_x402.networks import Token
from ce_gateway_x402.protocol import wire
from ce_gateway_x402.protocol.authorization import Authorization

#: The budget is in millionths of a dollar, whatever the token.
DECIMALS = 6
#: However long a seller asks for, no authorization is good for longer.
MAX_LIFETIME = 3600
#: For a chain whose clock is behind ours.
BACKDATING = 600
MAX_ECHO = 4096


class Offer(NamedTuple):
    """One way to pay that a challenge accepts. `envelope` is all of the proof but its payload."""

    header: str
    envelope: dict[str, object]
    token: Token
    to: bytes
    value: int
    lifetime: int


class Purse:
    """A key, and the one token that it may spend."""

    def __init__(self, key: Key, token: Token, budget: Budget) -> None:
        self._key = key
        self.address, self.token, self.budget = key.address, token, budget
        self._signings = count()

    def cost(self, value: int) -> int:
        """In the budget's unit, rounded up."""
        return -(-value * int(10**DECIMALS) // self.token.per_usd)

    def is_ours(self, network: object, asset: object) -> bool:
        token = self.token
        on_chain = network is not None and network in (token.network, token.v1_network)
        return on_chain and str(asset).lower() == f"0x{token.address.hex()}"

    def offer_in(self, challenge: Answer) -> Offer | None:
        """The cheapest that it can pay. None if the challenge is not x402's."""
        offers, is_x402 = [], False
        for required in _versions(challenge):
            is_x402 = True
            for given in required["accepts"]:
                with suppress(ValueError, LookupError, TypeError, AttributeError):
                    offers.append(self._offer(required, given))
        if is_x402 and not offers:
            raise self.not_taken()
        return min(offers, key=lambda offer: offer.value, default=None)

    def not_taken(self) -> Unsuitable:
        ours = f"0x{self.token.address.hex()} on {self.token.network}"
        text = f'the seller has no offer for "exact" transfers of {ours}'
        return Unsuitable(402, text, reason="wrong_rail")

    def sign(self, offer: Offer, nonce: bytes) -> dict[str, str]:
        """The token takes a nonce once, so signing one again puts no more money at stake."""
        now = int(time.time())
        # Signed twice in one second, a nonce would look like a copy, which a gateway refuses.
        since = now - BACKDATING - next(self._signings) % MAX_LIFETIME
        signed = Authorization(
            self.address, offer.to, offer.value, since, now + offer.lifetime, nonce
        )
        payload = signed.payload(signed.sign(offer.token, self._key))
        return {offer.header: wire.encode_header({**offer.envelope, "payload": payload})}

    def _offer(self, required: dict[str, Any], given: Any) -> Offer:
        extra = given.get("extra") or {}
        is_transfer = extra.get("assetTransferMethod", "eip3009") == "eip3009"
        if given["scheme"] != wire.SCHEME or not is_transfer:
            raise ValueError
        if not self.is_ours(given["network"], given["asset"]):
            raise ValueError
        token = self.token
        if not token.name:
            token = token._replace(name=str(extra["name"]), version=str(extra["version"]))
        envelope: dict[str, object]
        if required["x402Version"] == 2:
            header = wire.PROOF
            amount = given["amount"]
            envelope = {"x402Version": 2, "accepted": given}
            echoed: dict[str, object] = {
                name: required[name] for name in ("resource", "extensions") if name in required
            }
            if len(wire.encode_header(envelope | echoed)) <= MAX_ECHO:
                envelope |= echoed
        else:
            header = wire.V1_PROOF
            amount = given["maxAmountRequired"]
            envelope = {"x402Version": 1, "scheme": wire.SCHEME, "network": given["network"]}
        if not (value := wire.read_number(amount, "amount")):
            raise ValueError
        lifetime = min(wire.read_number(given["maxTimeoutSeconds"], "timeout"), MAX_LIFETIME)
        to = wire.read_hex(given["payTo"], "payTo", 20)
        return Offer(header, envelope, token, to, value, lifetime)


class Transfer(Purchase):
    """A call that one authorization pays for."""

    def __init__(self, purse: Purse, offer: Offer, payment_url: str, manifest_id: str) -> None:
        self._purse, self._offer, self.manifest_id = purse, offer, manifest_id
        self.price = purse.cost(offer.value)
        self.payment_url = payment_url
        #: A nonce is only one on its own chain and token.
        self._money = f"{offer.token.network} {offer.token.address.hex()} {offer.value}"

    async def sign(self, ceiling: Units) -> Proof:
        self._purse.budget.take(self.price)
        return self._proof(secrets.token_bytes(32))

    def reuse(self, proof: Proof, same_terms: bool) -> tuple[Purchase, Proof] | None:
        if proof.note.get("money") != self._money:
            return None
        return self, self._proof(bytes.fromhex(proof.note["nonce"]))

    def was_taken(self, answer: Answer) -> bool | None:
        if _is_settled(answer):
            return True
        if is_left_unsettled(answer):
            return False
        reasons = (str(each.get("error")) for each in _versions(answer))
        is_short = answer.status == 402 and any("insufficient" in each for each in reasons)
        return False if is_short else None

    def _proof(self, nonce: bytes) -> Proof:
        note = {"money": self._money, "nonce": nonce.hex()}
        return Proof(self._purse.sign(self._offer, nonce), Fraction(self.price), note)


def is_left_unsettled(answer: Answer) -> bool:
    """A gateway has read the proof and not settled it, so it will take the nonce again."""
    return "Gateway-Hold" in answer.headers and not _is_settled(answer)


def _is_settled(answer: Answer) -> bool:
    receipt = _decoded(answer.headers.get(wire.RECEIPT) or answer.headers.get(wire.V1_RECEIPT))
    return receipt.get("success") is True


def _versions(challenge: Answer) -> Iterator[dict[str, Any]]:
    """The header first, so that version 2 is taken where both are offered."""
    for required in (_decoded(challenge.headers.get(wire.CHALLENGE)), challenge.fields):
        if required.get("x402Version") in (1, 2) and isinstance(required.get("accepts"), list):
            yield required


def _decoded(header: str | None) -> dict[str, Any]:
    with suppress(ValueError, Refusal):
        if header and isinstance(value := parse_json(wire.decode_header(header)), dict):
            return value
    return {}
