"""Ticket arithmetic. No I/O."""

from collections.abc import Iterable
from fractions import Fraction
from functools import lru_cache

import msgspec

from ce_gateway.money import Unit
from ce_gateway_tickets.protocol.keys import checksummed, keccak

#: A ticket wins with probability `win_prob / M`.
M = 2**256 - 1
MAX_BATCH = 100
MAX_NONCE = 599
SECONDS_PER_TICKET = 2
EMPTY_HASH = keccak(b"")


def minimal(number: int) -> bytes:
    """Big-endian, with no leading zero bytes."""
    return number.to_bytes((number.bit_length() + 7) // 8)


@lru_cache(1024)
def worth(face_value: int, win_prob: int, count: int = 1) -> Fraction:
    """The expected value of `count` tickets. Cached, as reducing it takes a 256-bit gcd."""
    return Fraction(count * face_value * win_prob, M)


class Params(msgspec.Struct, frozen=True):
    """What a recipient asks tickets to be made of."""

    recipient: bytes
    face_value: int
    win_prob: int
    rand_hash: bytes
    seed: bytes
    expiration_block: int
    creation_round: int
    round_hash: bytes

    @property
    def ev(self) -> Fraction:
        return worth(self.face_value, self.win_prob)

    @property
    def aux_data(self) -> bytes:
        return self.creation_round.to_bytes(32) + self.round_hash

    def ticket_hash(self, sender: bytes, nonce: int) -> bytes:
        return self.ticket_hashes(sender, [nonce])[0]

    def ticket_hashes(self, sender: bytes, nonces: Iterable[int]) -> list[bytes]:
        before = self.recipient + sender + self.face_value.to_bytes(32) + self.win_prob.to_bytes(32)
        after = self.rand_hash + self.aux_data
        return [keccak(before + nonce.to_bytes(32) + after) for nonce in nonces]

    def wins(self, signature: bytes, rand: bytes) -> bool:
        return int.from_bytes(keccak(signature + rand)) < self.win_prob


class Ticket(msgspec.Struct, frozen=True):
    """A signed ticket, with the recipient's secret `rand` that decides and redeems it."""

    params: Params
    sender: bytes
    nonce: int
    signature: bytes
    rand: bytes

    @property
    def hash(self) -> bytes:
        return self.params.ticket_hash(self.sender, self.nonce)


def win_prob_for(face_value: int, ev_ceiling: int, price: int, unit: Unit) -> int:
    """The odds that size a ticket to a price, and never above `ev_ceiling`."""
    most = min(ev_ceiling * M // face_value, M - 1)
    if unit == "seconds":
        # With larger tickets, payments are so far apart that losing one ends the session.
        price *= SECONDS_PER_TICKET
    # Whole tickets add up to that and a sliver of a wei. A sliver short would cost another.
    needed = -(-price * M // face_value)
    if needed == M and unit == "seconds":
        needed -= 1  # No ticket is certain to win.
    count = -(-needed // most)
    return -(-needed // count)


def segment_message(manifest_id: str, segment_hash: bytes = EMPTY_HASH) -> bytes:
    return keccak(manifest_id.encode() + bytes(32) + segment_hash)


def identity_message(address: bytes) -> bytes:
    """What a signer signs to name itself, in the form that go-livepeer accepts."""
    return keccak(checksummed(address).encode())
