"""Ed25519 identities, and the two messages that a payer signs."""

import hashlib

from nacl.bindings import crypto_sign, crypto_sign_open, crypto_sign_seed_keypair
from nacl.exceptions import BadSignatureError

from ce_gateway_credits.bincode import uint


class Identity:
    """A node's key. `id` is its public half."""

    def __init__(self, seed: bytes) -> None:
        self.seed = seed
        self.id, self._secret = crypto_sign_seed_keypair(seed)

    def sign(self, message: bytes) -> bytes:
        return crypto_sign(message, self._secret)[:64]

    def api_token(self) -> str:
        """The token that a node uses when it is given none."""
        return hashlib.sha256(b"ce-api-token-v1" + self.seed).hexdigest()


def verify(signer: bytes, message: bytes, signature: bytes) -> bool:
    # The binding checks neither length.
    if len(signer) != 32 or len(signature) != 64:
        return False
    try:
        crypto_sign_open(signature + message, signer)
    except BadSignatureError:
        return False
    return True


def receipt_message(channel: bytes, host: bytes, cumulative: int) -> bytes:
    return b"ce-channel-receipt-v1" + channel + host + uint(cumulative, 128)


def settlement_message(job: bytes, host: bytes, cost: int) -> bytes:
    return b"ce-job-settle-v2" + job + host + uint(cost, 128)
