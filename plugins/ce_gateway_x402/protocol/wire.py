"""The headers of both versions, and the reading of a proof."""

import binascii
from typing import NamedTuple

import msgspec

from ce_gateway import Refusal
from ce_gateway.routing import encode_json, parse_json
from ce_gateway_x402.protocol.authorization import Authorization

CHALLENGE = "PAYMENT-REQUIRED"
PROOF, V1_PROOF = "PAYMENT-SIGNATURE", "X-PAYMENT"
RECEIPT, V1_RECEIPT = "PAYMENT-RESPONSE", "X-PAYMENT-RESPONSE"
SCHEME = "exact"
#: A key's proof is about 1 KB. A smart wallet's that is not deployed yet takes a few.
MAX_PROOF = 7168
_URL_SAFE = bytes.maketrans(b"-_", b"+/")


class _Authorization(msgspec.Struct, rename="camel"):
    payer: str = msgspec.field(name="from")
    to: str
    value: str | int
    valid_after: str | int
    valid_before: str | int
    nonce: str


class _Payload(msgspec.Struct):
    signature: str
    authorization: _Authorization


class _Accepted(msgspec.Struct):
    scheme: str
    network: str
    asset: str | None = None


class _Envelope(msgspec.Struct):
    version: int = msgspec.field(name="x402Version")
    payload: _Payload
    accepted: _Accepted | None = None
    scheme: str | None = None
    network: str | None = None


class PresentedProof(NamedTuple):
    """A proof that is well formed. Only `authorization` is signed. Version 1 names no asset."""

    version: int
    scheme: str
    network: str
    asset: bytes | None
    authorization: Authorization
    signature: bytes


def encode_header(value: object) -> str:
    return binascii.b2a_base64(encode_json(value), newline=False).decode()


def decode_header(text: str) -> bytes:
    """Either alphabet, padded or not. Raises ValueError."""
    bare = text.encode("ascii").translate(_URL_SAFE).rstrip(b"=")
    return binascii.a2b_base64(bare + b"=" * (-len(bare) % 4), strict_mode=True)


def read_proof(text: str) -> PresentedProof:
    """Raises a 400 that names the fault."""
    if len(text) > MAX_PROOF:
        raise Refusal(400, f"the x402 proof is over {MAX_PROOF} bytes", reason="proof_too_large")
    try:
        decoded = decode_header(text)
    except ValueError:
        raise malformed("it is not Base64") from None
    try:
        return _presented(parse_json(decoded, _Envelope))
    except (Refusal, ValueError) as error:
        raise malformed(str(error).removeprefix("invalid JSON body: ")[:200]) from None


def malformed(why: str) -> Refusal:
    return Refusal(400, f"the x402 proof is malformed: {why}", reason="malformed_proof")


def read_hex(text: object, name: str, size: int | None = None) -> bytes:
    """Raises ValueError."""
    if isinstance(text, str) and text[:2] in ("0x", "0X"):
        try:
            if (value := binascii.a2b_hex(text[2:])) and size in (None, len(value)):
                return value
        except ValueError:
            pass
    raise ValueError(f"{name} must be 0x and {f'{size * 2} ' if size else ''}hex digits")


def read_number(given: object, name: str) -> int:
    """Raises ValueError."""
    text = str(given)
    if len(text) <= 78 and text.isascii() and text.isdecimal() and (number := int(text)) < 1 << 256:
        return number
    raise ValueError(f"{name} must be a whole decimal number that fits 256 bits")


def _presented(envelope: _Envelope) -> PresentedProof:
    accepted = envelope.accepted
    if envelope.version == 1 and envelope.scheme and envelope.network:
        accepted = _Accepted(envelope.scheme, envelope.network)
    elif envelope.version != 2 or accepted is None:
        raise ValueError("x402Version must be 2, with accepted, or 1, with scheme and network")
    given = envelope.payload.authorization
    authorization = Authorization(
        read_hex(given.payer, "from", 20),
        read_hex(given.to, "to", 20),
        read_number(given.value, "value"),
        read_number(given.valid_after, "validAfter"),
        read_number(given.valid_before, "validBefore"),
        read_hex(given.nonce, "nonce", 32),
    )
    asset = None if accepted.asset is None else read_hex(accepted.asset, "asset", 20)
    signature = read_hex(envelope.payload.signature, "signature")
    return PresentedProof(
        envelope.version, accepted.scheme, accepted.network, asset, authorization, signature
    )
