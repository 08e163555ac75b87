"""Stands in for a secret for some hours, so that a browser's history never holds the secret."""

import hmac
import re
import time

from ce_gateway.runtime.ids import same_secret

LIFETIME = 12 * 3600


def issue(secret: str) -> str:
    return _signed(int(time.time()) + LIFETIME, secret)


def is_valid(given: str, secret: str) -> bool:
    found = re.match(r"([0-9]{10})\.", given)
    if not secret or found is None or int(found[1]) < time.time():
        return False
    return same_secret(given, _signed(int(found[1]), secret))


def _signed(expiry: int, secret: str) -> str:
    return f"{expiry}.{hmac.digest(secret.encode(), b'pass %d' % expiry, 'sha256')[:20].hex()}"
