"""An EIP-3009 transfer, and its EIP-712 signature."""

from functools import lru_cache
from typing import NamedTuple

from ce_gateway_tickets.protocol.keys import Key, checksummed, keccak, recover_digest
from ce_gateway_x402.networks import Token

_DOMAIN = keccak(
    b"EIP712Domain(string name,string version,uint256 chainId,address verifyingContract)"
)
_TRANSFER = keccak(
    b"TransferWithAuthorization(address from,address to,uint256 value,"
    b"uint256 validAfter,uint256 validBefore,bytes32 nonce)"
)


class Authorization(NamedTuple):
    """A transfer to be signed. It is in bytes and numbers, so that it has only one spelling."""

    payer: bytes
    to: bytes
    value: int
    valid_after: int
    valid_before: int
    nonce: bytes

    def digest(self, token: Token) -> bytes:
        numbers = word(self.value) + word(self.valid_after) + word(self.valid_before)
        fields = word(self.payer) + word(self.to) + numbers + self.nonce
        return keccak(b"\x19\x01" + _domain(token) + keccak(_TRANSFER + fields))

    def sign(self, token: Token, key: Key) -> bytes:
        return key.sign_digest(self.digest(token))

    def is_signed(self, token: Token, signature: bytes) -> bool:
        """By the payer's own key. Only the chain can judge a smart wallet's signature."""
        return recover_digest(self.digest(token), signature) == self.payer

    def payload(self, signature: bytes) -> dict[str, object]:
        """As both versions carry it."""
        fields = {
            "from": checksummed(self.payer),
            "to": checksummed(self.to),
            "value": str(self.value),
            "validAfter": str(self.valid_after),
            "validBefore": str(self.valid_before),
            "nonce": f"0x{self.nonce.hex()}",
        }
        return {"signature": f"0x{signature.hex()}", "authorization": fields}


def word(value: int | bytes) -> bytes:
    """As the ABI encodes a number, an address or 32 bytes."""
    return value.to_bytes(32) if isinstance(value, int) else value.rjust(32, b"\0")


@lru_cache(64)
def _domain(token: Token) -> bytes:
    names = keccak(token.name.encode()) + keccak(token.version.encode())
    return keccak(_DOMAIN + names + word(token.chain_id) + word(token.address))
