"""Ethereum keys, addresses, personal signatures (EIP-191) and transactions (EIP-1559).

An address is 20 bytes.
"""

import os
import re
from functools import lru_cache
from typing import Any, Protocol

import rlp
from Crypto.Hash.keccak import new as new_keccak

from ce_gateway_tickets.protocol import curve

_EIP_1559 = b"\x02"
_TRANSACTION_FIELDS = (
    "chainId",
    "nonce",
    "maxPriorityFeePerGas",
    "maxFeePerGas",
    "gas",
    "to",
    "value",
    "data",
)
_ADDRESS = re.compile(r"0[xX]([0-9a-fA-F]{40})")


def keccak(data: bytes) -> bytes:
    return new_keccak(data=data, digest_bytes=32).digest()


def parse_address(text: str) -> bytes:
    if not (found := _ADDRESS.fullmatch(text.strip())):
        raise ValueError("must be an address: 0x and 40 hex digits")
    return bytes.fromhex(found[1])


@lru_cache(4096)
def checksummed(address: bytes) -> str:
    """The EIP-55 spelling."""
    digits = address.hex()
    marks = zip(digits, keccak(digits.encode()).hex(), strict=False)
    return "0x" + "".join(digit.upper() if mark >= "8" else digit for digit, mark in marks)


def _digest(message: bytes) -> bytes:
    return keccak(b"\x19Ethereum Signed Message:\n%d%b" % (len(message), message))


@lru_cache(4096)
def _address(public_key: bytes) -> bytes:
    return keccak(curve.coordinates(public_key))[12:]


def recover_digest(digest: bytes, signature: bytes) -> bytes | None:
    """Who signed `digest`, or None if a contract would refuse the signature's form."""
    public_key = curve.recover(digest, signature)
    return public_key and _address(public_key)


def recover(message: bytes, signature: bytes) -> bytes | None:
    """As `recover_digest`, for a personal signature."""
    return recover_digest(_digest(message), signature)


def _transaction(items: list[Any]) -> bytes:
    return _EIP_1559 + bytes(rlp.encode(items))


def recover_transaction(raw: bytes) -> bytes:
    """Who signed a raw transaction. Raises ValueError."""
    if not isinstance(raw, bytes | bytearray) or not raw.startswith(_EIP_1559):
        raise ValueError("it must be the bytes of an EIP-1559 transaction")
    try:
        *unsigned, parity, r, s = rlp.decode(bytes(raw[1:]))
        signature = r.rjust(32, b"\0") + s.rjust(32, b"\0") + bytes([27 + int.from_bytes(parity)])
    except (rlp.DecodingError, AttributeError, TypeError, ValueError):
        raise ValueError("it is not a whole, signed transaction") from None
    if not (sender := recover_digest(keccak(_transaction(unsigned)), signature)):
        raise ValueError("its signature is not valid")
    return sender


class Sender(Protocol):
    """An account that transactions can be sent from."""

    address: bytes

    async def sign_transaction(self, fields: dict[str, Any]) -> bytes: ...


class Key:
    """A private key, and its address."""

    def __init__(self, secret: bytes) -> None:
        self.secret = secret
        self.address = _address(curve.public_key(secret))

    @classmethod
    def generate(cls) -> "Key":
        return cls(os.urandom(32))

    def sign(self, message: bytes) -> bytes:
        return curve.sign(self.secret, _digest(message))

    def sign_digest(self, digest: bytes) -> bytes:
        return curve.sign(self.secret, digest)

    async def sign_transaction(self, fields: dict[str, Any]) -> bytes:
        """`to` and `data` are bytes, and the other fields numbers."""
        access_list: list[bytes] = []
        unsigned = [*(fields[name] for name in _TRANSACTION_FIELDS), access_list]
        signature = self.sign_digest(keccak(_transaction(unsigned)))
        r, s = int.from_bytes(signature[:32]), int.from_bytes(signature[32:64])
        return _transaction([*unsigned, signature[64] - 27, r, s])
