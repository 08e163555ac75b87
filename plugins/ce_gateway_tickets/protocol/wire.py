"""Payment messages as they travel: Base64 of protobuf."""

import binascii
from collections.abc import Iterable
from typing import TypeVar

from google.protobuf.message import DecodeError, Message

from ce_gateway_tickets.protocol import wire_pb2 as pb
from ce_gateway_tickets.protocol.ticket import EMPTY_HASH, M, Params, minimal

PAYMENT = "Livepeer-Payment"
SEGMENT = "Livepeer-Segment"
PAYER = "Livepeer-Payer-Address"
_FIELD_SIZES = frozenset(range(1, 33))

T = TypeVar("T", bound=Message)


class Malformed(ValueError):
    """A message that is not valid. The text says why."""


def decode(shape: type[T], text: str) -> T:
    try:
        return shape.FromString(binascii.a2b_base64(text, strict_mode=True))
    except (ValueError, DecodeError):
        raise Malformed(f"not Base64 of a protobuf {shape.__name__}") from None


def encode(message: Message) -> str:
    return binascii.b2a_base64(message.SerializeToString(), newline=False).decode()


def read_params(message: pb.TicketParams, copy: pb.TicketExpirationParams | None = None) -> Params:
    """`copy` is a payment's own copy of the creation round, if it has one."""
    creation_round, round_hash = _round(message.expiration_params if copy is None else copy)
    if (
        copy is not None
        and message.HasField("expiration_params")
        and _round(message.expiration_params) != (creation_round, round_hash)
    ):
        raise Malformed("the two copies of the expiration parameters differ")
    recipient, rand_hash, seed = message.recipient, message.recipient_rand_hash, message.seed
    numbers = (message.face_value, message.win_prob, message.expiration_block)
    if not _FIELD_SIZES.issuperset(map(len, (*numbers, seed))):
        raise Malformed("face_value, win_prob, seed and expiration_block must be 1 to 32 bytes")
    face_value, win_prob, expiration_block = map(int.from_bytes, numbers)
    if not (face_value and expiration_block and 0 < win_prob < M):
        raise Malformed("face_value, win_prob or expiration_block is out of range")
    if len(recipient) != 20 or not any(recipient):
        raise Malformed("the ticket recipient must be 20 bytes, and not zero")
    if len(rand_hash) != 32:
        raise Malformed("recipient_rand_hash must be 32 bytes")
    if creation_round <= 0 or len(round_hash) != 32 or not any(round_hash):
        raise Malformed("the creation round must be positive, with a 32-byte hash that is not zero")
    return Params(
        recipient,
        face_value,
        win_prob,
        rand_hash,
        seed,
        expiration_block,
        creation_round,
        round_hash,
    )


def write_params(params: Params) -> pb.TicketParams:
    return pb.TicketParams(
        recipient=params.recipient,
        face_value=minimal(params.face_value),
        win_prob=minimal(params.win_prob),
        recipient_rand_hash=params.rand_hash,
        seed=params.seed,
        expiration_block=minimal(params.expiration_block),
        expiration_params=pb.TicketExpirationParams(
            creation_round=params.creation_round, creation_round_block_hash=params.round_hash
        ),
    )


def payment_header(
    info: pb.OrchestratorInfo, sender: bytes, tickets: Iterable[tuple[int, bytes]]
) -> str:
    """`tickets` are pairs of nonce and signature. The caller has agreed to any `full_price`."""
    payment = pb.Payment(
        ticket_params=info.ticket_params,
        sender=sender,
        expiration_params=info.ticket_params.expiration_params,
        expected_price=info.price_info,
        checked_full_price=bool(info.full_price),
    )
    for nonce, signature in tickets:
        payment.ticket_sender_params.add(sender_nonce=nonce, sig=signature)
    return encode(payment)


def segment_header(info: pb.OrchestratorInfo, signature: bytes) -> str:
    token = info.auth_token
    manifest = token.session_id.encode()
    return encode(pb.SegData(manifestId=manifest, hash=EMPTY_HASH, sig=signature, auth_token=token))


def _round(message: pb.TicketExpirationParams) -> tuple[int, bytes]:
    return message.creation_round, message.creation_round_block_hash
