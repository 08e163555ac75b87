"""Balance tokens: proof of being a payer, for an hour, with nothing stored.

The form is PAYER.EXPIRY.MAC, where the first part is the rail and the payer in Base64.
"""

import base64
import hashlib
import hmac
import re
import time
from functools import lru_cache

from ce_gateway.errors import Refusal

HEADER = "Gateway-Balance-Token"
LIFETIME = 3600
_FORM = re.compile(r"([A-Za-z0-9_-]{1,2000})\.([0-9]{1,12})\.[0-9a-f]{32}")


class Tokens:
    def __init__(self, key: bytes) -> None:
        self._key = key
        # A busy payer sends the same token, and is given the same one, many times a minute.
        self._sealed = lru_cache(4096)(self._seal)
        self._opened = lru_cache(4096)(self._open)

    def issue(self, rail: str, payer: str) -> str:
        return self._sealed(rail, payer, int(time.time()) // 60 * 60 + LIFETIME)

    def read(self, token: str) -> tuple[str, str]:
        """The rail and the payer."""
        rail, payer, expires_at = self._opened(token.strip())
        if time.time() > expires_at:
            text = "the balance token has expired; pay once with a proof to get another"
            raise Refusal(403, text, reason="balance_token_expired")
        return rail, payer

    def _seal(self, rail: str, payer: str, expires_at: int) -> str:
        who = base64.urlsafe_b64encode(f"{rail}\t{payer}".encode(errors="surrogateescape"))
        return self._with_mac(f"{who.decode().rstrip('=')}.{expires_at}")

    def _open(self, token: str) -> tuple[str, str, int]:
        found = _FORM.fullmatch(token)
        if not found or not hmac.compare_digest(token, self._with_mac(f"{found[1]}.{found[2]}")):
            text = "the balance token was not issued by this gateway"
            raise Refusal(403, text, reason="bad_balance_token")
        who = base64.urlsafe_b64decode(found[1] + "==").decode(errors="surrogateescape")
        rail, _, payer = who.partition("\t")
        return rail, payer, int(found[2])

    def _with_mac(self, text: str) -> str:
        return f"{text}.{hashlib.blake2b(text.encode(), key=self._key, digest_size=16).hexdigest()}"
