"""How the gateway proves itself to a facilitator: static headers, or Coinbase's JWT."""

import base64
import json
import re
import secrets
import time
from collections.abc import Callable

from multidict import CIMultiDict

JWT_SECONDS = 120
_LINE = re.compile(r"([!#$%&'*+.^_`|~0-9A-Za-z-]+):[ \t]*([!-~][ -~]*)")
_OURS = ("host", "content-length", "content-type", "transfer-encoding", "connection")


def parse_headers(text: str) -> CIMultiDict[str]:
    """A file of `Name: value` lines. Raises ValueError."""
    headers = CIMultiDict[str]()
    for number, line in enumerate(map(str.strip, text.splitlines()), 1):
        if line and not line.startswith("#"):
            if not (found := _LINE.fullmatch(line)):
                raise ValueError(f'facilitator_headers: line {number} must be "Name: value"')
            if found[1].lower() in _OURS:
                raise ValueError(f"facilitator_headers: the gateway sets {found[1]} itself")
            headers.add(found[1], found[2])
    return headers


class CoinbaseKey:
    """A secret API key of the Coinbase Developer Platform. Raises ValueError."""

    def __init__(self, key_id: str, secret: str) -> None:
        self._id = key_id
        is_pem = secret.startswith("-----")
        try:
            self._algorithm = "ES256" if is_pem else "EdDSA"
            self._sign = _p256(secret) if is_pem else _ed25519(secret)
        except (ValueError, IndexError, TypeError):
            text = "must be an Ed25519 key in Base64, or a P-256 private key in PEM"
            raise ValueError(f"cdp_key_secret {text}") from None

    def token(self, method: str, host: str, path: str) -> str:
        now = int(time.time())
        header = {"alg": self._algorithm, "typ": "JWT", "kid": self._id}
        header["nonce"] = secrets.token_hex(16)
        claims = {"sub": self._id, "iss": "cdp", "nbf": now, "exp": now + JWT_SECONDS}
        claims["uris"] = [f"{method} {host}{path}"]
        signed = b".".join(_base64url(json.dumps(part).encode()) for part in (header, claims))
        return (signed + b"." + _base64url(self._sign(signed))).decode()


def _ed25519(secret: str) -> Callable[[bytes], bytes]:
    from nacl.signing import SigningKey

    # The seed, and then the public key.
    if len(pair := base64.b64decode(secret, validate=True)) not in (32, 64):
        raise ValueError
    key = SigningKey(pair[:32])
    return lambda message: key.sign(message).signature


def _p256(secret: str) -> Callable[[bytes], bytes]:
    from Crypto.Hash import SHA256
    from Crypto.PublicKey import ECC
    from Crypto.Signature import DSS

    # A key that is copied out of JSON keeps its escapes.
    key = ECC.import_key(secret.replace("\\n", "\n").strip())
    if key.curve != "NIST P-256" or not key.has_private():
        raise ValueError
    return lambda message: DSS.new(key, "fips-186-3").sign(SHA256.new(message))


def _base64url(data: bytes) -> bytes:
    return base64.urlsafe_b64encode(data).rstrip(b"=")
