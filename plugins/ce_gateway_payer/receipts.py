"""Pays in CE credits: opens channels through the user's node, and has it sign receipts."""

import asyncio
import logging
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field
from time import monotonic
from typing import Annotated, Any

import msgspec

from ce_gateway import Refusal
from ce_gateway.gateway import Gateway
from ce_gateway.money import Unit
from ce_gateway.routing import shielded
from ce_gateway_credits import wire
from ce_gateway_credits.client import Digits, Id, NodeClient, NodeError
from ce_gateway_payer.budget import Budget, Unsuitable
from ce_gateway_payer.control import Answer
from ce_gateway_payer.runners import Runner
from ce_gateway_payer.settings import WHOLE, PaySettings
from ce_gateway_payer.wallet import Proof, Purchase, Wallet

log = logging.getLogger(__name__)

#: A live session is paid `OPENING` seconds ahead, and `STEP` more whenever that many have gone.
OPENING, STEP = 6, 2
CONFIRM_SECONDS = 120
#: How long the host's node may take to see a channel that ours has confirmed.
SPREAD_SECONDS = 30
POLL_SECONDS = 10
#: No new work starts on a channel with fewer blocks than this to live.
MIN_BLOCKS = 360
#: A channel locks credits, so a server must not be able to make us open them without end.
MAX_CHANNELS, MAX_CHANNELS_PER_ORIGIN = 32, 4


class _Offer(msgspec.Struct):
    host: Id
    price: Digits
    unit: Unit
    manifest_id: Annotated[str, msgspec.Meta(pattern=r"^[!-~]{1,256}\Z")]
    payment_url: str
    channel_closed: bool = False


@dataclass
class _Channel:
    id: str
    origin: str
    host: str
    capacity: int
    cumulative: int = 0
    retired: bool = False
    opened_at: float = field(default_factory=monotonic)
    confirmed_at: float | None = None


@contextmanager
def _asking_node() -> Iterator[None]:
    try:
        yield
    except NodeError as error:
        raise Refusal(502, str(error), reason="node_failed") from None


class Receipts(Wallet):
    def __init__(self, gateway: Gateway, settings: PaySettings, budget: Budget) -> None:
        assert settings.node and settings.node_token
        token = settings.node_token.get_secret_value()
        self.node = NodeClient(gateway.client(), settings.node, token)
        self.budget = budget
        self._capacity = int((settings.channel_capacity or settings.budget) * WHOLE)
        self._channels: list[_Channel] = []
        self._opening = asyncio.Lock()
        self._left_alone: set[str] = set()
        gateway.every(POLL_SECONDS, self._tidy)

    async def introduce(self, runner: Runner) -> dict[str, str]:
        channel = self._current(runner.origin)
        return {wire.CHANNEL: channel.id} if channel else {}

    async def accept(
        self, runner: Runner, challenge: Mapping[str, Any], introduced: Mapping[str, str]
    ) -> Purchase:
        if wire.RAIL not in challenge:
            raise Unsuitable(402, "the runner does not take credits", reason="wrong_rail")
        try:
            offer = msgspec.convert(challenge[wire.RAIL], _Offer)
            if not (price := int(offer.price)):
                raise ValueError("its price is zero")
        except (msgspec.ValidationError, ValueError) as error:
            text = f"the runner's challenge is malformed: {error}"
            raise Unsuitable(502, text, reason="bad_challenge") from None
        offer.payment_url = runner.own(offer.payment_url, "payment_url")
        if (runner.unit, offer.unit) == ("fixed", "seconds"):
            text = "the runner is listed at a fixed fee, but its challenge's unit is seconds"
            raise Unsuitable(502, text, reason="bad_challenge")
        self.budget.check_price(price)
        for channel in self._channels:
            channel.retired |= offer.channel_closed and channel.id == introduced.get(wire.CHANNEL)
        first = price * (1 if offer.unit == "fixed" else OPENING)
        while True:
            self.budget.check_room(first)
            found = self._fitting(runner.origin, offer.host, first)
            if found is None:
                await shielded(self._open(runner.origin, offer.host, first))
            elif found.confirmed_at is None:
                await self._confirm(found)
            else:
                return _Receipts(self, found, offer)

    def _current(self, origin: str) -> _Channel | None:
        return next((c for c in self._channels if c.origin == origin and not c.retired), None)

    def _fitting(self, origin: str, host: str, amount: int) -> _Channel | None:
        channel = self._current(origin)
        if channel and (channel.host != host or channel.cumulative + amount > channel.capacity):
            channel.retired = True
            return None
        return channel

    async def _open(self, origin: str, host: str, first: int) -> None:
        async with self._opening:
            if self._current(origin):
                return
            status_free = await self._review()
            here = sum(channel.origin == origin for channel in self._channels)
            if here >= MAX_CHANNELS_PER_ORIGIN or len(self._channels) >= MAX_CHANNELS:
                text = "too many channels are waiting for their hosts to close them"
                raise Unsuitable(503, text, reason="too_many_channels")
            pending = sum(c.capacity for c in self._channels if c.confirmed_at is None)
            free = max(status_free - pending, 0)
            self.budget.check_room(first)
            capacity = min(max(self._capacity, first), self.budget.left, free)
            if capacity < first:
                text = f"the node has {self.budget.text(free)} free, and a channel needs"
                raise Unsuitable(402, f"{text} {self.budget.text(first)}", reason="no_funds")
            try:
                channel_id = await self.node.open_channel(host, capacity)
            except NodeError as error:
                kind = Unsuitable if error.status == 400 else Refusal
                raise kind(502, f"cannot open a channel: {error}", reason="node_failed") from None
            self._channels.append(_Channel(channel_id, origin, host, capacity))
            log.info("opening channel %s for %s", channel_id, self.budget.text(capacity))

    async def _confirm(self, channel: _Channel) -> None:
        """A receipt is good only once its channel is in a block."""
        while True:
            async with self._opening:
                if channel.confirmed_at is not None:
                    return
                if channel.retired:
                    text = "the node did not confirm the new channel in time"
                    raise Refusal(504, text, reason="channel_unconfirmed")
                await asyncio.sleep(0.2)
                await self._review()

    async def _review(self) -> int:
        """Bring our channels into line with the ledger, and return the free balance."""
        with _asking_node():
            listed = {each.channel_id: each for each in await self.node.channels()}
            status = await self.node.status()
        for channel in list(self._channels):
            if (entry := listed.get(channel.id)) is not None:
                channel.confirmed_at = channel.confirmed_at or monotonic()
                channel.retired |= entry.expiry_height - status.height < MIN_BLOCKS
            elif channel.confirmed_at or monotonic() - channel.opened_at > CONFIRM_SECONDS:
                channel.retired = True
                self._channels.remove(channel)
        return int(status.free)

    async def _tidy(self) -> None:
        """Take back what our expired channels lock.

        A reclaim voids the receipts that a host holds, and another program may be using the
        node's other channels, so those are left to the user.
        """
        async with self._opening:
            await self._review()
        with _asking_node():
            status = await self.node.status()
            expired = {
                channel.channel_id
                for channel in await self.node.channels()
                if channel.payer == status.node_id and status.height > channel.expiry_height
            }
            ours = {channel.id for channel in self._channels}
            for channel_id in expired - ours - self._left_alone:
                text = "an expired channel locks credits; free them with POST %s/channels/%s/expire"
                log.warning(text, self.node.url, channel_id)
            self._left_alone = expired - ours
            for channel_id in expired & ours:
                await self.node.expire_channel(channel_id)


class _Receipts(Purchase):
    def __init__(self, wallet: Receipts, channel: _Channel, offer: _Offer) -> None:
        self.live = offer.unit != "fixed"
        self.payment_url = offer.payment_url
        self._wallet = wallet
        self._channel = channel
        self._offer = offer
        self._paid_until: float | None = None

    async def due(self) -> None:
        await asyncio.sleep((self._paid_until or 0) - (OPENING - STEP) - monotonic())

    async def sign(self) -> Proof:
        channel, budget, price = self._channel, self._wallet.budget, int(self._offer.price)
        units = 1 if not self.live else OPENING if self._paid_until is None else STEP
        amount = price * units
        if channel.cumulative + amount > channel.capacity:
            budget.check_room(amount)
            raise Refusal(402, "its channel is used up", reason="channel_spent")
        budget.take(amount)
        cumulative = channel.cumulative = channel.cumulative + amount
        try:
            with _asking_node():
                signature = await self._wallet.node.sign_receipt(
                    channel.id, channel.host, cumulative
                )
        except BaseException:
            # If a later receipt exists, it includes this amount, which is then spent.
            if channel.cumulative == cumulative:
                channel.cumulative -= amount
                budget.give_back(amount)
            raise
        # A session that outlived its credit was not being metered, so that time is not owed.
        self._paid_until = max(self._paid_until or 0, monotonic()) + units
        return {
            wire.CHANNEL: channel.id,
            wire.CUMULATIVE: str(cumulative),
            wire.SIGNATURE: signature,
            wire.MANIFEST: self._offer.manifest_id,
            wire.AMOUNT: str(amount),
        }

    def too_early(self, refusal: Answer) -> bool:
        reason, channel = refusal.fields.get("reason"), self._channel
        channel.retired |= reason in ("channel_closed", "channel_expiring")
        young = monotonic() - (channel.confirmed_at or 0) < SPREAD_SECONDS
        return reason == "unknown_channel" and young
