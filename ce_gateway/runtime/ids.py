"""Random identifiers and secrets."""

import hmac
import io
import itertools
import os
import re
import time

ID = re.compile(r"[A-Za-z0-9_-]{1,128}")
_BASE32 = b"abcdefghijklmnopqrstuvwxyz234567" * 8
_entropy = io.BytesIO()
os.register_at_fork(after_in_child=lambda: _entropy.read())


def base32(entropy: bytes) -> str:
    """One lowercase base32 character, so five bits, for each byte."""
    return entropy.translate(_BASE32).decode()


def random_bytes(size: int) -> bytes:
    """From the system's generator, which is asked for a page at a time: each call needs some."""
    global _entropy
    while len(taken := _entropy.read(size)) < size:
        _entropy = io.BytesIO(os.urandom(max(size, 4096)))
    return taken


def ordered_bytes(size: int) -> bytes:
    """Random but for the first three, which tell the time within about four seconds.

    Store keys that are made of them lie together, so a group of commits touches few pages.
    """
    return (time.time_ns() >> 8 & 0xFFFFFF).to_bytes(3) + random_bytes(size - 3)


def random_id(length: int) -> str:
    return base32(random_bytes(length))


#: A request's id is this and its serial number.
ID_PREFIX = f"{random_id(6)}-"
next_serial = itertools.count(1).__next__


def request_id(serial: int) -> str:
    return f"{ID_PREFIX}{serial}"


def same_secret(given: str, expected: str) -> bool:
    """Compare in constant time. An empty secret matches nothing."""
    return bool(expected) and hmac.compare_digest(
        given.encode(errors="surrogateescape"), expected.encode()
    )


def abridged(session_id: str) -> str:
    """A session id is a credential, so logs carry only its start."""
    return session_id[:14]
