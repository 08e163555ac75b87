"""The buyer's channels: opened through its node, kept on disk, and reclaimed when they expire."""

import asyncio
import logging
import secrets
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress

import msgspec

from ce_gateway import ConfigError, Refusal
from ce_gateway.routing import shielded
from ce_gateway_credits.client import Channel, NodeClient, NodeError, Status
from ce_gateway_payer.wallet import Unsuitable, WalletContext

log = logging.getLogger(__name__)

VERSION = 1
SPACE = "pay_channel"
#: How long calls wait for a channel to be in a block, and for one that the node may never have got.
CONFIRM_SECONDS, UNSURE_SECONDS = 120, 15
POLL_SECONDS = 10
#: A miner may drop an opening, so another follows after this many blocks. Each may yet arrive and
#: lock credits, so only a few are sent in a row.
DROPPED_AFTER_BLOCKS, MAX_OPENINGS = 3, 3
#: About a day. A few more at random make the expiry a mark to know our own opening by.
LIFETIME_BLOCKS, MARK_BLOCKS = 8640, 256
#: No new work starts on a channel with fewer blocks than this to live.
MIN_BLOCKS = 360
#: A channel locks credits, so a seller must not be able to make us open them without end. These
#: count the channels that are less than half spent.
MAX_CHANNELS, MAX_CHANNELS_PER_ORIGIN = 32, 4
#: How long a channel that has ended still tells its seller who we are.
REMEMBER_SECONDS = 400 * 24 * 3600


class OwnChannel(msgspec.Struct):
    """A channel that we pay on.

    It is stored before the node is asked to open it, so `id` is empty at first.
    """

    version: int
    key: str
    origin: str
    payer: str
    host: str
    capacity: int
    expiry_height: int
    #: The Unix time until which calls wait for it. If it comes later, it is still used.
    awaited_until: float
    id: str = ""
    cumulative: int = 0
    confirmed_at: float = 0
    retired: bool = False
    ended: bool = False

    @property
    def room(self) -> int:
        return self.capacity - self.cumulative

    @property
    def is_pending(self) -> bool:
        return not self.confirmed_at and time.time() < self.awaited_until

    def is_entry(self, listed: Channel) -> bool:
        if self.id:
            return listed.channel_id == self.id
        ours = self.payer, self.host, str(self.capacity), self.expiry_height
        return ours == (listed.payer, listed.host, listed.capacity, listed.expiry_height)


@contextmanager
def asking_node() -> Iterator[None]:
    try:
        yield
    except NodeError as error:
        raise Refusal(502, str(error), reason="node_failed") from None


class Channels:
    """All the channels that we pay on, at every seller."""

    def __init__(self, context: WalletContext, node: NodeClient, capacity: int | None) -> None:
        self.node = node
        self.budget = context.budget
        self._gateway, self._save_total = context.gateway, context.save_total
        self._capacity = capacity
        self._stored: list[OwnChannel] = []
        self._payer = ""
        self._changing = asyncio.Lock()
        self._reviewed_at = 0.0
        self._left_alone: set[str] = set()
        #: The height at which each channel, by its key, was first seen not to be listed.
        self._missed_at: dict[str, int] = {}
        self._ahead: set[asyncio.Task[None]] = set()

    async def load(self) -> None:
        for _, stored in sorted((await self._gateway.store.scan(SPACE)).items()):
            if msgspec.json.decode(stored)["version"] > VERSION:
                raise ConfigError("a newer release stored these channels; upgrade ce-gateway")
            self._stored.append(msgspec.json.decode(stored, type=OwnChannel))
        self._gateway.every(POLL_SECONDS, self._tidy)
        self._gateway.on_close(self._close)

    @property
    def is_empty(self) -> bool:
        return not self._stored

    async def payer(self) -> str:
        if not self._payer:
            async with self._changing:
                if not self._payer:
                    await self._review()
        return self._payer

    def at(self, origin: str) -> list[OwnChannel]:
        """Oldest first."""
        return [c for c in self._stored if (c.origin, c.payer) == (origin, self._payer)]

    def usable(self, origin: str) -> list[OwnChannel]:
        """Those that take receipts now, then those that soon will."""
        channels = [c for c in self.at(origin) if not c.retired and c.room]
        return [c for c in channels if c.confirmed_at] + [c for c in channels if c.is_pending]

    async def save(self, channel: OwnChannel) -> None:
        key = f"{SPACE}/{channel.key}"
        until = int(time.time()) + REMEMBER_SECONDS if channel.ended else None

        async def write() -> None:
            stored = msgspec.json.encode(channel)
            await self._gateway.store.transact(lambda tx: tx.put(key, stored, until))

        # Each later receipt includes what is stored here, so the run's total must not lag behind.
        await asyncio.gather(self._save_total(), write())

    async def fitting(
        self, origin: str, host: str, amount: int, wanted_room: int = 0
    ) -> OwnChannel:
        """A confirmed channel with room for `amount`. A new one has `wanted_room`, if it may."""
        while True:
            self.budget.check_room(amount)
            found = self._first_fit(origin, host, amount)
            if found is None:
                await shielded(self._open(origin, host, amount, wanted_room))
            elif found.confirmed_at:
                return found
            else:
                await self._confirm(found)

    def open_ahead(self, origin: str, host: str, amount: int, wanted_room: int) -> None:
        """A live session cannot wait for a block, so its next channel is opened in good time."""

        async def open_next() -> None:
            with suppress(Refusal):
                await self._open(origin, host, amount, wanted_room, beside=usable[0])

        usable = self.usable(origin)
        if (
            len(usable) == 1
            and usable[0].room < min(wanted_room, self.budget.left)
            and not self._ahead
        ):
            self._ahead.add(task := asyncio.create_task(open_next()))
            task.add_done_callback(self._ahead.discard)

    def _first_fit(
        self, origin: str, host: str, amount: int, beside: OwnChannel | None = None
    ) -> OwnChannel | None:
        for channel in self.usable(origin):
            if channel is not beside:
                if channel.host == host and amount <= channel.room:
                    return channel
                channel.retired = True
        return None

    async def _open(
        self, origin: str, host: str, first: int, wanted_room: int, beside: OwnChannel | None = None
    ) -> None:
        async with self._changing:
            if self._first_fit(origin, host, first, beside):
                return
            status, _ = await self._review()
            if self._first_fit(origin, host, first, beside):
                return
            self._require_few(origin)
            capacity = self._capacity_for(first, wanted_room, int(status.free))
            expiry = status.height + LIFETIME_BLOCKS + secrets.randbelow(MARK_BLOCKS)
            while any(each.expiry_height == expiry for each in self._own()):
                expiry += 1
            key, until = f"{time.time_ns():x}", time.time() + UNSURE_SECONDS
            channel = OwnChannel(VERSION, key, origin, self._payer, host, capacity, expiry, until)
            await self.save(channel)
            self._stored.append(channel)
            try:
                channel.id = await self.node.open_channel(host, capacity, expiry)
            except NodeError as error:
                channel.awaited_until = 0
                if error.status is not None and error.status < 500:
                    await self._forget(channel)
                text = f"cannot open a channel: {error}"
                if error.status == 402:
                    raise Unsuitable(402, text, reason="no_funds") from None
                kind = Unsuitable if error.status == 400 else Refusal
                raise kind(502, text, reason="node_failed") from None
            channel.awaited_until = time.time() + CONFIRM_SECONDS
            await self.save(channel)
            log.info("opening channel %s for %s", channel.id, self.budget.text(capacity))

    def _require_few(self, origin: str) -> None:
        locking = [c for c in self._own() if c.confirmed_at or c.is_pending]
        idle = [c.origin for c in locking if c.cumulative * 2 < c.capacity]
        if idle.count(origin) >= MAX_CHANNELS_PER_ORIGIN or len(idle) >= MAX_CHANNELS:
            text = "too many channels are waiting for their hosts to close them"
            raise Unsuitable(503, text, reason="too_many_channels")

    def _capacity_for(self, first: int, wanted_room: int, free: int) -> int:
        budget = self.budget
        free = max(free - sum(c.capacity for c in self._own() if c.is_pending), 0)
        budget.check_room(first)
        if free < first:
            text = f"the node has {budget.text(free)} free, and a channel needs"
            raise Unsuitable(402, f"{text} {budget.text(first)}", reason="no_funds")
        share = min(max(budget.limit // 4, min(wanted_room, budget.limit // 2)), free // 2)
        # Whole fees, so that the host sees the channel used up, and closes it.
        return min(max(self._capacity or share // first * first, first), budget.left, free)

    async def _confirm(self, channel: OwnChannel) -> None:
        """A receipt is good only once its channel is in a block."""
        while True:
            async with self._changing:
                if not channel.confirmed_at and time.monotonic() > self._reviewed_at + 0.2:
                    await self._review()
            is_given_up = not (channel.awaited_until and (channel.id or channel.is_pending))
            if channel.confirmed_at or is_given_up:
                return
            if not channel.is_pending:
                text = "the node did not confirm the new channel in time; try again"
                raise Refusal(504, text, reason="channel_unconfirmed")
            await asyncio.sleep(0.1)

    def _own(self) -> list[OwnChannel]:
        return [c for c in self._stored if c.payer == self._payer and not c.ended]

    async def _review(self) -> tuple[Status, list[Channel]]:
        """Bring our channels into line with the ledger. Returns all that this node pays on."""
        with asking_node():
            status = await self.node.status()
            listed = [each for each in await self.node.channels() if each.payer == status.node_id]
        self._payer, self._reviewed_at = status.node_id, time.monotonic()
        for channel in self._own():
            before = msgspec.structs.astuple(channel)
            if (entry := next(filter(channel.is_entry, listed), None)) is not None:
                channel.id = entry.channel_id
                channel.confirmed_at = channel.confirmed_at or time.time()
                channel.retired |= entry.expiry_height - status.height < MIN_BLOCKS
            elif channel.confirmed_at:
                channel.retired = channel.ended = True
            elif status.height > channel.expiry_height and not channel.is_pending:
                await self._forget(channel)
                continue
            elif channel.is_pending and self._seems_dropped(channel, status.height):
                log.warning("the node has not listed channel %s, so another is opened", channel.id)
                channel.awaited_until = 0
            if before != msgspec.structs.astuple(channel):
                await self.save(channel)
        await self._revive_or_prune(listed)
        return status, listed

    def _seems_dropped(self, channel: OwnChannel, height: int) -> bool:
        if height - self._missed_at.setdefault(channel.key, height) < DROPPED_AFTER_BLOCKS:
            return False
        latest = self.at(channel.origin)[-MAX_OPENINGS:]
        return sum(not each.confirmed_at for each in latest) < MAX_OPENINGS

    async def _revive_or_prune(self, listed: list[Channel]) -> None:
        """Of the channels that have ended, keep each origin's last used one, to be known by."""
        ids = {each.channel_id for each in listed}
        ended = [c for c in self._stored if c.ended and c.payer == self._payer]
        last = {channel.origin: channel for channel in ended if channel.cumulative}
        for channel in ended:
            if channel.id in ids:
                channel.ended = False  # The node was behind.
                await self.save(channel)
            elif last.get(channel.origin) is not channel:
                await self._forget(channel)

    async def _forget(self, channel: OwnChannel) -> None:
        self._stored.remove(channel)
        self._missed_at.pop(channel.key, None)
        await self._gateway.store.transact(lambda tx: tx.delete(f"{SPACE}/{channel.key}"))

    async def _tidy(self) -> None:
        """Take back what our expired channels lock.

        A reclaim voids the receipts that a host holds, and another program may be using the
        node's other channels, so those are left to the user.
        """
        async with self._changing:
            status, listed = await self._review()
        expired = {each.channel_id for each in listed if status.height > each.expiry_height}
        ours = {channel.id for channel in self._own()}
        for channel_id in expired - ours - self._left_alone:
            text = "an expired channel locks credits; free them with POST %s/channels/%s/expire"
            log.warning(text, self.node.url, channel_id)
        self._left_alone = expired - ours
        with asking_node():
            for channel_id in expired & ours:
                await self.node.expire_channel(channel_id)

    async def _close(self) -> None:
        await asyncio.gather(*self._ahead)
