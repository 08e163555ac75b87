"""Pays in CE credits: has the user's node sign receipts on a channel to the seller."""

import asyncio
import time
from collections.abc import Mapping
from contextlib import suppress
from fractions import Fraction
from typing import Annotated, Any

import msgspec

from ce_gateway.money import Unit, Units
from ce_gateway_credits import wire
from ce_gateway_credits.values import Digits, Id
from ce_gateway_credits.wallet.channels import Channels, OwnChannel, asking_node
from ce_gateway_payer.wallet import Answer, Listed, Proof, Purchase, Seller, Unsuitable, Wallet

#: A live session is paid `OPENING` seconds ahead, and `STEP` more whenever that many have gone.
OPENING, STEP = 6, 2
#: A live session's next channel is opened when this many seconds are left in the last.
AHEAD_SECONDS = 60
#: How long the host's node may take to see a channel that ours has confirmed.
SPREAD_SECONDS = 30


class _Price(msgspec.Struct):
    price: Digits
    unit: Unit


class _Offer(_Price):
    host: Id
    manifest_id: Annotated[str, msgspec.Meta(pattern=r"^[!-~]{1,256}\Z")]
    payment_url: str
    channel_closed: bool = False


class CreditWallet(Wallet):
    """The wallet that pays with receipts."""

    def __init__(self, channels: Channels) -> None:
        self._channels = channels
        self._signing = asyncio.Lock()

    async def payer(self) -> str:
        return await self._channels.payer()

    async def introduce(self, seller: Seller) -> dict[str, str]:
        """A channel that the seller knows, even a closed one, lets it count our balance."""
        if not self._channels.is_empty:
            await self.payer()
        known = [c for c in self._channels.usable(seller.origin) if c.confirmed_at]
        known += [c for c in reversed(self._channels.at(seller.origin)) if c.cumulative]
        return {wire.CHANNEL: known[0].id} if known else {}

    def read(
        self, seller: Seller, challenge: Answer, introduced: Mapping[str, str]
    ) -> Purchase | None:
        if wire.RAIL not in (fields := challenge.fields):
            return None
        try:
            offer = msgspec.convert(fields[wire.RAIL], _Offer)
            if not int(offer.price):
                raise ValueError("its price is zero")
        except (msgspec.ValidationError, ValueError) as error:
            text = f"the runner's challenge is malformed: {error}"
            raise Unsuitable(502, text, reason="bad_challenge") from None
        offer.payment_url = seller.own(offer.payment_url, "payment_url")
        for channel in self._channels.at(seller.origin):
            channel.retired |= offer.channel_closed and channel.id == introduced.get(wire.CHANNEL)
        return _CreditPurchase(
            self._channels, self._signing, seller.origin, offer, bool(introduced)
        )

    def listed(self, record: Mapping[str, Any]) -> Listed | None:
        with suppress(msgspec.ValidationError):
            listed = msgspec.convert(record.get(wire.RAIL), _Price)
            return Listed(int(listed.price), listed.unit) if int(listed.price) else None
        return None


class _CreditPurchase(Purchase):
    """One challenge, and the receipts that pay it."""

    lead = OPENING - STEP

    def __init__(
        self, channels: Channels, signing: asyncio.Lock, origin: str, offer: _Offer, net: bool
    ) -> None:
        self.price = int(offer.price)
        self.unit = offer.unit
        self.net = net
        self.manifest_id, self.payment_url = offer.manifest_id, offer.payment_url
        self._channels = channels
        self._signing = signing
        self._origin = origin
        self._host = offer.host
        self._wanted_room = 0 if offer.unit == "fixed" else int(offer.price) * AHEAD_SECONDS
        #: The channel of the last receipt.
        self._channel: OwnChannel | None = None

    @property
    def _amount(self) -> int:
        seconds = OPENING if self._channel is None else STEP
        return int(self.price) * (1 if self.unit == "fixed" else seconds)

    async def prepare(self) -> None:
        await self._channels.fitting(self._origin, self._host, self._amount, self._wanted_room)

    async def sign(self, ceiling: Units) -> Proof:
        channels, amount = self._channels, self._amount
        while True:
            channel = await channels.fitting(self._origin, self._host, amount, self._wanted_room)
            # One at a time: a receipt includes all before it, so none may follow one that fails.
            async with self._signing:
                if amount <= channel.room:
                    cumulative = channel.cumulative + amount
                    signature = await self._signature(channel, cumulative, amount)
                    channel.cumulative = cumulative
                    break
        await channels.save(channel)
        if self._channel is not None:
            channels.open_ahead(self._origin, self._host, amount, self._wanted_room)
        self._channel = channel
        headers = {
            wire.CHANNEL: channel.id,
            wire.CUMULATIVE: str(cumulative),
            wire.SIGNATURE: signature,
            wire.MANIFEST: self.manifest_id,
            wire.AMOUNT: str(amount),
        }
        return Proof(headers, Fraction(amount))

    async def _signature(self, channel: OwnChannel, cumulative: int, amount: int) -> str:
        budget = self._channels.budget
        budget.take(amount)
        try:
            with asking_node():
                return await self._channels.node.sign_receipt(channel.id, channel.host, cumulative)
        except BaseException:
            # Only we could have sent the receipt on, so it has cost nothing.
            budget.give_back(amount)
            raise

    def reuse(self, proof: Proof, same_terms: bool) -> tuple[Purchase, Proof] | None:
        """A receipt's signature names no manifest, so it can pay for any call."""
        for channel in self._channels.at(self._origin):
            if (channel.id, channel.host) == (proof.headers[wire.CHANNEL], self._host):
                self._channel = channel
                return self, Proof(proof.headers | {wire.MANIFEST: self.manifest_id}, proof.amount)
        return None

    def too_early(self, refusal: Answer) -> bool:
        reason = refusal.refusal or refusal.fields.get("reason")
        channel = self._channel
        assert channel is not None
        channel.retired |= reason in ("channel_closed", "channel_expiring")
        return reason == "unknown_channel" and time.time() - channel.confirmed_at < SPREAD_SECONDS
