"""The wallet: a transfer for a fixed price, and a key where a gateway points to its `/top-up`."""

import re
from collections.abc import Mapping
from contextlib import suppress
from typing import Any

from ce_gateway.money import Unit, exact
from ce_gateway_payer.wallet import (
    Answer,
    Listed,
    Purchase,
    Seller,
    Unsuitable,
    Wallet,
    WalletContext,
)
from ce_gateway_x402.protocol.wire import read_number
from ce_gateway_x402.settings import RAIL
from ce_gateway_x402.wallet.api_keys import KeyedCall, SellersKey
from ce_gateway_x402.wallet.transfers import Purse, Transfer

MAX_KEYS = 1024
_MANIFEST_ID = re.compile(r"[!-~]{1,256}")


class X402Wallet(Wallet):
    """The wallet that pays in a dollar token."""

    def __init__(self, purse: Purse, context: WalletContext, top_up: int) -> None:
        self._purse, self._context, self._top_up = purse, context, top_up
        self._keys: dict[str, SellersKey] = {}

    async def payer(self) -> str:
        return f"0x{self._purse.address.hex()}"

    def read(
        self, seller: Seller, challenge: Answer, introduced: Mapping[str, str]
    ) -> Purchase | None:
        fields = challenge.fields
        own = own if isinstance(own := fields.get(RAIL), dict) else {}
        payment_url = ""
        # It only leads to a gateway's listing, so a transfer can do without it.
        with suppress(Unsuitable):
            payment_url = seller.own(own.get("payment_url"), "payment_url")
        if (offer := self._purse.offer_in(challenge)) is not None:
            named = _MANIFEST_ID.fullmatch(str(own.get("manifest_id", "")))
            return Transfer(self._purse, offer, payment_url, named[0] if named else "")
        if "top_up_url" not in own:
            return None
        if not self._purse.is_ours(own.get("network"), own.get("asset")):
            raise self._purse.not_taken()
        key = self._key_at(seller.own(own["top_up_url"], "top_up_url"))
        unit: Unit = "seconds" if fields.get("unit") == "seconds" else "fixed"
        with suppress(ValueError):
            if usd := exact(fields.get("price_usd")):
                return KeyedCall(key, usd, unit, payment_url)
        raise Unsuitable(502, "the seller's challenge has no price_usd", reason="bad_challenge")

    async def key_at(self, api: str) -> Mapping[str, str]:
        return await self._key_at(f"{api}/top-up").saved()

    def listed(self, record: Mapping[str, Any]) -> Listed | None:
        own = record.get(RAIL)
        if isinstance(own, dict) and self._purse.is_ours(own.get("network"), own.get("asset")):
            unit: Unit = "seconds" if own.get("unit") == "seconds" else "fixed"
            with suppress(ValueError):
                return Listed(self._purse.cost(read_number(own.get("price"), "price")), unit)
        return None

    def _key_at(self, url: str) -> SellersKey:
        if url not in self._keys:
            if len(self._keys) >= MAX_KEYS:
                text = f"{MAX_KEYS} sellers have asked for a top-up in this run; restart it"
                raise Unsuitable(503, text, reason="too_many_runners")
            self._keys[url] = SellersKey(self._purse, self._context, url, self._top_up)
        return self._keys[url]
