"""Ethereum keys, addresses and personal signatures (EIP-191). An address is 20 bytes."""

import os
import re
from functools import lru_cache
from typing import Any, Protocol

from coincurve import PrivateKey
from eth_keys.backends.coincurve import CoinCurveECCBackend
from eth_keys.datatypes import PublicKey, Signature
from eth_keys.exceptions import BadSignature
from sha3 import keccak_256

#: The contract refuses the upper half, where each signature has a twin with another draw.
MAX_S = 0x7FFFFFFFFFFFFFFFFFFFFFFFFFFFFFFF5D576E7357A4501DDFE92F46681B20A0
_BACKEND = CoinCurveECCBackend()
_ADDRESS = re.compile(r"0[xX]([0-9a-fA-F]{40})")


def keccak(data: bytes) -> bytes:
    digest: bytes = keccak_256(data).digest()
    return digest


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
    return PublicKey(public_key, _BACKEND).to_canonical_address()


def recover(message: bytes, signature: bytes) -> bytes | None:
    """Who signed `message`, or None if the contract would refuse the signature's form."""
    if len(signature) != 65 or signature[64] not in (27, 28):
        return None
    if int.from_bytes(signature[32:64]) > MAX_S:
        return None
    compact = signature[:64] + bytes([signature[64] - 27])
    try:
        public_key = _BACKEND.ecdsa_recover(_digest(message), Signature(compact, backend=_BACKEND))
    except BadSignature:
        return None
    return _address(public_key.to_bytes())


class Sender(Protocol):
    """An account that transactions can be sent from."""

    address: bytes

    async def sign_transaction(self, fields: dict[str, Any]) -> bytes: ...


class Key:
    def __init__(self, secret: bytes) -> None:
        if len(secret) != 32:
            raise ValueError("a private key is 32 bytes")
        # Not eth-keys, which derives the public key again for every signature.
        self._key = PrivateKey(secret)
        self.secret = secret
        self.address = _address(self._key.public_key.format(compressed=False)[1:])

    @classmethod
    def generate(cls) -> "Key":
        return cls(os.urandom(32))

    def sign(self, message: bytes) -> bytes:
        signature = self._key.sign_recoverable(_digest(message), hasher=None)
        return signature[:64] + bytes([signature[64] + 27])

    async def sign_transaction(self, fields: dict[str, Any]) -> bytes:
        from ce_gateway_tickets.protocol.accounts import Account

        return bytes(Account.sign_transaction(fields, self.secret).raw_transaction)
