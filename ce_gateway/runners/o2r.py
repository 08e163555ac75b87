"""The orchestrator-to-runner channel: session events, one JSON object a segment.

One process numbers events in memory, from a base that rises at each start, so that a free call
writes nothing. Replicas number them in the store, so that each can serve the whole channel.
"""

import asyncio
from datetime import UTC, datetime

import msgspec

from ce_gateway.runners.runner import Registration
from ce_gateway.store import Store, Transaction
from ce_gateway.trickle.channel import Channel
from ce_gateway.trickle.hub import Hub

KEEP_ALIVE = b'{"keep":"alive"}'
KEEP_ALIVE_SECONDS = 10
RETAINED_EVENTS = 4096
EVENTS_PER_START = 10**10


def event(name: str, session_id: str, **fields: str) -> bytes:
    now = datetime.now(UTC)
    return msgspec.json.encode({"event": name, "session": session_id, **fields, "timestamp": now})


class O2R:
    def __init__(self, store: Store, hub: Hub) -> None:
        self._store = store
        self._hub = hub
        self._channels: dict[str, Channel] = {}
        self.epoch = 0

    async def start(self, resumed: bool) -> None:
        """`resumed` says whether runners of an earlier start are in the store."""

        def next_epoch(tx: Transaction) -> int:
            epoch = int(tx.get("count/starts") or 0) + resumed
            if resumed:
                tx.put("count/starts", b"%d" % epoch)
            return epoch

        if not self._store.shared:
            self.epoch = await self._store.transact(next_epoch)

    async def follow(self) -> None:
        if self._store.shared:
            await self._store.watch("event", self._changed)

    def open(self, runner_id: str, registration: Registration) -> None:
        base = (self.epoch - registration.epoch) * EVENTS_PER_START
        channel = Channel(registration.o2r, "application/json", RETAINED_EVENTS, max(base, 0))
        channel.is_o2r = True
        self._channels[runner_id] = self._hub.add(channel)

    def close(self, runner_id: str) -> None:
        """A moment late, so that the runner still hears of its sessions' release."""
        if channel := self._channels.get(runner_id):
            asyncio.get_running_loop().call_later(2, self._close, runner_id, channel)

    def publish(self, runner_id: str, message: bytes) -> None:
        """Announce what has happened. Among replicas, `stage` has done so already."""
        if not self._store.shared and (channel := self._channels.get(runner_id)):
            channel.publish(channel.head, message)

    def stage(self, tx: Transaction, runner_id: str, message: bytes) -> None:
        """Among replicas, announce what `tx` does, as part of it."""
        if self._store.shared and runner_id in self._channels:
            last = tx.get(f"event/{runner_id}")
            index = int(last.partition(b" ")[0]) + 1 if last else 0
            tx.put(f"event/{runner_id}", b"%d %s" % (index, message))

    def discard(self, tx: Transaction, runner_id: str) -> None:
        if self._store.shared:
            tx.delete(f"event/{runner_id}")

    async def keep_alive(self) -> None:
        def stage_all(tx: Transaction) -> None:
            for runner_id in self._channels:
                self.stage(tx, runner_id, KEEP_ALIVE)

        if self._store.shared:
            await self._store.transact(stage_all)
        for runner_id in self._channels:
            self.publish(runner_id, KEEP_ALIVE)

    async def sweep(self) -> None:
        """Forget the event counts of runners that have gone."""
        if self._store.shared:
            for runner_id in (await self._store.scan("event")).keys() - self._channels.keys():

                def forget(tx: Transaction, runner_id: str = runner_id) -> None:
                    if tx.get(f"runner/{runner_id}") is None:
                        self.discard(tx, runner_id)

                await self._store.transact(forget)

    def _close(self, runner_id: str, channel: Channel) -> None:
        if self._channels.get(runner_id) is channel:
            del self._channels[runner_id]
        self._hub.close(channel.name)

    def _changed(self, runner_id: str, value: bytes | None) -> None:
        if value and (channel := self._channels.get(runner_id)):
            index, _, message = value.partition(b" ")
            channel.publish(int(index), message)
