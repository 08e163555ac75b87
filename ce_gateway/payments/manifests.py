"""Manifest ids that carry their own terms, so that a challenge stores nothing.

Layout: version, nonce (8), expiry (5), unit, runner tag (6), quote tag (8), app tag (4),
USD rank (8), price, MAC (12). Version 1 has no app tag and no rank.
"""

import base64
import hashlib
import hmac
import re
import struct
import time
from collections.abc import Iterable
from functools import lru_cache

from ce_gateway.errors import Refusal
from ce_gateway.flow import RunnerView
from ce_gateway.money import Price, Terms, Unit
from ce_gateway.runtime.ids import ordered_bytes

#: The name of the store's secret that signs them.
MANIFEST_SECRET = "manifests"
LIFETIME = 3600
MAX_PRICE = (1 << 127) - 1
_VERSION = b"\x02"
_LIST_PRICE = bytes(8)
_FORM = re.compile(r"session_([A-Za-z0-9_-]{56,92})")


class Manifests:
    def __init__(self, key: bytes) -> None:
        self._mac = hashlib.blake2b(key=key, digest_size=12)
        self._runner_tag = lru_cache(4096)(lambda runner_id: self._tag(6, "runner", runner_id))

    def issue(self, rail: str, runner: RunnerView, quoted: Price, price: int, holder: str) -> Terms:
        if not 0 < price <= MAX_PRICE:
            raise Refusal(503, "the price is out of this rail's range", reason="unpayable_price")
        expires_at = int(time.time()) + LIFETIME
        body = b"".join(
            (
                _VERSION,
                ordered_bytes(8),
                expires_at.to_bytes(5),
                bytes([quoted.unit == "fixed"]),
                self._runner_tag(runner.id),
                self._quote_tag(runner, quoted),
                self._app_tag(runner),
                _rank(quoted),
                price.to_bytes((price.bit_length() + 7) // 8),
            )
        )
        manifest_id = self._sealed(body, rail, runner.id, holder)
        return Terms(rail, manifest_id, runner.id, holder, price, quoted.unit, expires_at)

    def verify(
        self, rail: str, manifest_id: str, runner: RunnerView, quoted: Price, holder: str
    ) -> Terms:
        body = _body(manifest_id)
        terms = self._terms(body, rail, manifest_id, holder, runner.id)
        if terms is None:
            text = "the manifest was not issued for this runner and payer"
            raise Refusal(403, text, reason="wrong_manifest")
        if time.time() > terms.expires_at:
            raise Refusal(403, "the manifest has expired", reason="manifest_expired")
        app, rank = body[29:33], body[33:41]
        is_stale = body[0] > 1 and (app != self._app_tag(runner) or rank > _rank(quoted))
        if is_stale or terms.unit != quoted.unit:
            text = "the app or its price has changed since the challenge; ask for a new one"
            raise Refusal(409, text, reason="stale_manifest")
        if body[21:29] != self._quote_tag(runner, quoted):
            raise Refusal(403, "the manifest was quoted at another price", reason="wrong_price")
        return terms

    def read(
        self, rail: str, manifest_id: str, holder: str, runners: Iterable[str]
    ) -> Terms | None:
        """The terms, if we issued this id to `holder` for one of `runners`."""
        body = _body(manifest_id)
        found = (self._terms(body, rail, manifest_id, holder, each) for each in runners)
        return next(filter(None, found), None)

    def _terms(
        self, body: bytes, rail: str, manifest_id: str, holder: str, runner_id: str
    ) -> Terms | None:
        if body[15:21] != self._runner_tag(runner_id):
            return None
        # Whole ids are compared: Base64 has several spellings of the same bytes.
        if not hmac.compare_digest(manifest_id, self._sealed(body, rail, runner_id, holder)):
            return None
        price = int.from_bytes(body[41:] if body[0] > 1 else body[29:])
        expires_at = int.from_bytes(body[9:14])
        unit: Unit = "fixed" if body[14] else "seconds"
        return Terms(rail, manifest_id, runner_id, holder, price, unit, expires_at)

    def _sealed(self, body: bytes, rail: str, runner_id: str, holder: str) -> str:
        mac = self._tag(12, "manifest", rail, runner_id, body.hex(), holder)
        return "session_" + base64.urlsafe_b64encode(body + mac).decode().rstrip("=")

    def _quote_tag(self, runner: RunnerView, quoted: Price) -> bytes:
        # A list price may rise under a challenge. A plugin's price holds for like requests only.
        is_listed = quoted is runner.price or quoted == runner.price
        return _LIST_PRICE if is_listed else self._tag(8, "quote", str(quoted.usd))

    def _app_tag(self, runner: RunnerView) -> bytes:
        # The mode is in it because the price of one call must not buy a whole session.
        return self._tag(4, "app", runner.mode, runner.app)

    def _tag(self, size: int, *parts: str) -> bytes:
        mac = self._mac.copy()
        mac.update("\0".join(parts).encode(errors="replace"))
        return mac.digest()[:size]


def _rank(price: Price) -> bytes:
    """Bytes of a fixed width that sort as prices do. No amount is ever taken from them."""
    return struct.pack(">d", min(price.usd, MAX_PRICE))


def _body(manifest_id: str) -> bytes:
    found = _FORM.fullmatch(manifest_id)
    if found is None or len(found[1]) % 4 == 1:
        return b""
    return base64.urlsafe_b64decode(found[1] + "==")[:-12]
