"""How the gateway proves itself to a facilitator: static headers, or Coinbase's JWT."""

import base64
import secrets
import time
from typing import TYPE_CHECKING

from multidict import CIMultiDict
from pydantic import SecretStr

from ce_gateway.settings import parse_header_lines

if TYPE_CHECKING:
    from cryptography.hazmat.primitives.asymmetric.ec import EllipticCurvePrivateKey
    from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PrivateKey

JWT_SECONDS = 120
_OURS = ("Host", "Content-Type", "Connection")


def static_headers(lines: SecretStr | None) -> CIMultiDict[str]:
    """Those of `facilitator_headers_file`. Raises ValueError."""
    try:
        headers = CIMultiDict(parse_header_lines(lines.get_secret_value()) if lines else ())
    except ValueError as error:
        raise ValueError(f"facilitator_headers_file: {error}") from None
    for name in _OURS:
        if name in headers:
            raise ValueError(f"facilitator_headers_file: the gateway sets {name} itself")
    return headers


class CoinbaseKey:
    """A secret API key of the Coinbase Developer Platform. Raises ValueError.

    Its libraries are imported at first use, since every command reads the x402 settings.
    """

    def __init__(self, key_id: str, secret: str) -> None:
        from cryptography.exceptions import UnsupportedAlgorithm

        self._id = key_id
        is_pem = secret.startswith("-----")
        self._algorithm = "ES256" if is_pem else "EdDSA"
        try:
            self._key = _p256(secret) if is_pem else _ed25519(secret)
        except (ValueError, TypeError, UnsupportedAlgorithm):
            text = "must be an Ed25519 key in Base64, or a P-256 private key in PEM"
            raise ValueError(f"cdp_key_secret {text}") from None

    def token(self, method: str, host: str, path: str) -> str:
        import jwt

        now = int(time.time())
        claims = {"sub": self._id, "iss": "cdp", "nbf": now, "exp": now + JWT_SECONDS}
        claims["uris"] = [f"{method} {host}{path}"]
        header = {"kid": self._id, "nonce": secrets.token_hex(16)}
        return jwt.encode(claims, self._key, self._algorithm, header)


def _ed25519(secret: str) -> "Ed25519PrivateKey":
    from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PrivateKey

    # The seed, and then the public key.
    if len(pair := base64.b64decode(secret, validate=True)) not in (32, 64):
        raise ValueError
    return Ed25519PrivateKey.from_private_bytes(pair[:32])


def _p256(secret: str) -> "EllipticCurvePrivateKey":
    from cryptography.hazmat.primitives.asymmetric import ec
    from cryptography.hazmat.primitives.serialization import load_pem_private_key

    # A key that is copied out of JSON keeps its escapes.
    key = load_pem_private_key(secret.replace("\\n", "\n").encode(), None)
    if not isinstance(key, ec.EllipticCurvePrivateKey) or not isinstance(key.curve, ec.SECP256R1):
        raise ValueError
    return key
