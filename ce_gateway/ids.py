"""Random identifiers and secrets."""

import hmac
import os
import re

ID = re.compile(r"[A-Za-z0-9_-]{1,128}")
_BASE32 = b"abcdefghijklmnopqrstuvwxyz234567" * 8


def base32(entropy: bytes) -> str:
    """One lowercase base32 character, so five bits, for each byte."""
    return entropy.translate(_BASE32).decode()


def random_id(length: int) -> str:
    return os.urandom(length).translate(_BASE32).decode()


def same_secret(given: str, expected: str) -> bool:
    """Compare in constant time. An empty secret matches nothing."""
    return bool(expected) and hmac.compare_digest(
        given.encode(errors="surrogateescape"), expected.encode()
    )


def abridged(session_id: str) -> str:
    """A session id is a credential, so logs carry only its start."""
    return session_id[:14]
