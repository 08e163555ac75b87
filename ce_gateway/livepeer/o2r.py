"""The orchestrator-to-runner channel: session events, one JSON object a segment."""

import asyncio
from datetime import UTC, datetime

import msgspec

from ce_gateway.livepeer.registration import Registration
from ce_gateway.livepeer.trickle.channel import Channel
from ce_gateway.livepeer.trickle.hub import Hub
from ce_gateway.store import Store, Transaction

KEEP_ALIVE = b'{"keep":"alive"}'
KEEP_ALIVE_SECONDS = 10
RETAINED_EVENTS = 4096
EVENTS_PER_START = 10**10


def event(name: str, session_id: str, **fields: str) -> bytes:
    now = datetime.now(UTC)
    return msgspec.json.encode({"event": name, "session": session_id, **fields, "timestamp": now})


class O2R:
    """Each event is given to both `stage` and `publish`. A subclass uses one of them."""

    def __init__(self, store: Store, hub: Hub) -> None:
        self._store = store
        self._hub = hub
        self._channels: dict[str, Channel] = {}
        self.epoch = 0

    async def start(self) -> None:
        """Before the stored runners' channels are opened."""

    async def follow(self) -> None:
        """After they are."""

    def open(self, runner_id: str, registration: Registration) -> None:
        base = (self.epoch - registration.epoch) * EVENTS_PER_START
        channel = Channel(registration.o2r, "application/json", RETAINED_EVENTS, max(base, 0))
        channel.is_o2r = True
        self._channels[runner_id] = self._hub.add(channel)

    def close(self, runner_id: str) -> None:
        """A moment late, so that the runner still hears of its sessions' release."""
        if channel := self._channels.get(runner_id):
            asyncio.get_running_loop().call_later(2, self._close, runner_id, channel)

    def stage(self, tx: Transaction, runner_id: str, message: bytes) -> None:
        """Announce what `tx` does, as part of it."""

    def publish(self, runner_id: str, message: bytes) -> None:
        """Announce what has happened."""

    def discard(self, tx: Transaction, runner_id: str) -> None:
        """Forget a runner's count of events."""

    async def keep_alive(self) -> None:
        for runner_id in self._channels:
            self.publish(runner_id, KEEP_ALIVE)

    def _close(self, runner_id: str, channel: Channel) -> None:
        if self._channels.get(runner_id) is channel:
            del self._channels[runner_id]
        self._hub.close(channel.name)


class LocalO2R(O2R):
    """Numbers events in memory, from a base that rises at each start, to save a write."""

    async def start(self) -> None:
        def next_epoch(tx: Transaction) -> int:
            epoch = int(tx.get("count/starts") or 0) + resumed
            if resumed:
                tx.put("count/starts", b"%d" % epoch)
            return epoch

        resumed = bool(await self._store.scan("runner"))
        self.epoch = await self._store.transact(next_epoch)

    def publish(self, runner_id: str, message: bytes) -> None:
        if channel := self._channels.get(runner_id):
            channel.publish(channel.head, message)


class SharedO2R(O2R):
    """Numbers events in the store, so that each replica can serve the whole channel."""

    async def follow(self) -> None:
        await self._store.watch("event", self._changed)

    def stage(self, tx: Transaction, runner_id: str, message: bytes) -> None:
        if runner_id in self._channels:
            last = tx.get(f"event/{runner_id}")
            index = int(last.partition(b" ")[0]) + 1 if last else 0
            tx.put(f"event/{runner_id}", b"%d %s" % (index, message))

    def discard(self, tx: Transaction, runner_id: str) -> None:
        tx.delete(f"event/{runner_id}")

    async def keep_alive(self) -> None:
        """Also forgets the counts of runners that have gone."""

        def stage_all(tx: Transaction) -> None:
            for runner_id in self._channels:
                self.stage(tx, runner_id, KEEP_ALIVE)
            for runner_id in counted - self._channels.keys():
                if tx.get(f"runner/{runner_id}") is None:
                    self.discard(tx, runner_id)

        counted = (await self._store.scan("event")).keys()
        await self._store.transact(stage_all)

    def _changed(self, runner_id: str, value: bytes | None) -> None:
        if value and (channel := self._channels.get(runner_id)):
            index, _, message = value.partition(b" ")
            channel.publish(int(index), message)
