"""The processes on the store. Their beats keep service time running."""

import logging
import math
from collections.abc import Callable
from contextlib import suppress
from time import monotonic

import msgspec

from ce_gateway.runtime.clock import COAST_MS, Clock
from ce_gateway.runtime.ids import random_id
from ce_gateway.store import Store, StoreUnavailable, Transaction

log = logging.getLogger(__name__)

DEAD_AFTER_MS = 4000
#: With no beat of its own for this long, a replica cannot tell who else has missed theirs.
OUT_OF_TOUCH_SECONDS = 2


class _Beat(msgspec.Struct):
    url: str
    at: int


class Replicas:
    """A process that has the store to itself."""

    #: While it starts, clients had better wait for it: there is no other.
    queues_clients = True

    def __init__(self, store: Store, clock: Clock) -> None:
        self.id = random_id(12)
        self.url = ""
        #: The name on a certificate that all replicas share, whatever their URLs.
        self.tls_name: str | None = None
        #: Shows that a request comes from another replica. Empty matches nothing.
        self.secret = ""
        #: Whether anything reads service time now.
        self.timing: Callable[[], bool] = lambda: False
        self._store = store
        self._clock = clock
        self._beat_at = -math.inf

    async def start(self) -> None:
        # Start-up is downtime too, so the clock waits for the first beat after it.
        self._clock.stop_at(int(await self._store.get("clock/now") or 0))

    async def join(self) -> None:
        """Let the others know of this one, once `url` is set."""

    async def beat(self) -> None:
        began = monotonic()
        self._confirm(await self._store.transact(self._write_beat))
        self._beat_at = began

    async def keep_time(self) -> None:
        """Call it each second. With nothing to time, an idle gateway writes nothing."""
        if self.timing() or self._store.fault:
            await self.beat()

    async def wake(self) -> None:
        """Before new work: restart the clock if it has stopped, and be seen to be alive.

        Others' beats keep the clock running, so only its own last beat tells the second.
        """
        if max(self._clock.unconfirmed_for, monotonic() - self._beat_at) * 1000 > COAST_MS / 2:
            await self.beat()

    async def leave(self) -> None:
        """At shutdown."""

    def alive(self, replica: str) -> bool:
        return replica == self.id

    def owns(self, name: str) -> bool:
        """Whether any live process does. Such names start with a replica's id and a dot."""
        return self.alive(name.partition(".")[0])

    def url_of(self, replica: str) -> str | None:
        return None

    async def leads(self, duty: str) -> bool:
        return True

    def _write_beat(self, tx: Transaction) -> int:
        now = max(int(tx.get("clock/now") or 0), self._clock.now())
        tx.put("clock/now", b"%d" % now)
        return now

    def _confirm(self, stored: int) -> None:
        self._clock.confirm(stored)


class Cluster(Replicas):
    """One of several processes on a shared store."""

    queues_clients = False

    def __init__(self, store: Store, clock: Clock) -> None:
        super().__init__(store, clock)
        self._beats: dict[str, _Beat] = {}
        self._in_touch_since = 0
        self._warned = False

    async def start(self) -> None:
        await super().start()
        self.secret = (await self._store.secret("relay")).hex()
        await self._store.watch("replica", self._changed)

    async def join(self) -> None:
        await self._store.transact(self._write_beat)

    async def keep_time(self) -> None:
        await self.beat()

    async def leave(self) -> None:
        with suppress(StoreUnavailable):
            await self._store.transact(lambda tx: tx.delete(f"replica/{self.id}"))

    def alive(self, replica: str) -> bool:
        return replica == self.id or self._fresh(self._beats.get(replica))

    def url_of(self, replica: str) -> str | None:
        beat = self._beats.get(replica)
        # A process that had our own address is not there any more.
        return beat.url if beat and beat.url != self.url and self._fresh(beat) else None

    async def leads(self, duty: str) -> bool:
        """Whether this process holds `duty`. It takes one that is free, or whose holder is dead."""

        def take(tx: Transaction) -> bool:
            holder = (tx.get(f"duty/{duty}") or b"").decode()
            if holder == self.id:
                return True
            beat = tx.get(f"replica/{holder}")
            if beat and self._fresh(msgspec.json.decode(beat, type=_Beat)):
                return False
            tx.put(f"duty/{duty}", self.id.encode())
            return True

        return await self._store.transact(take)

    def _write_beat(self, tx: Transaction) -> int:
        now = super()._write_beat(tx)
        tx.put(f"replica/{self.id}", msgspec.json.encode(_Beat(self.url, now)))
        for other, beat in self._beats.items():
            if other != self.id and now - beat.at > 15 * DEAD_AFTER_MS:
                tx.delete(f"replica/{other}")
        return now

    def _fresh(self, beat: _Beat | None) -> bool:
        if beat is None:
            return False
        silent_for = self._clock.now() - max(beat.at, self._in_touch_since)
        return silent_for <= DEAD_AFTER_MS or self._clock.unconfirmed_for > OUT_OF_TOUCH_SECONDS

    def _confirm(self, stored: int) -> None:
        out_of_touch = self._clock.unconfirmed_for > OUT_OF_TOUCH_SECONDS
        self._clock.confirm(stored)
        if out_of_touch:
            # The store may have been away for all, so give the others time to beat again.
            self._in_touch_since = self._clock.now()

    def _changed(self, replica: str, value: bytes | None) -> None:
        if value is None:
            self._beats.pop(replica, None)
            return
        beat = msgspec.json.decode(value, type=_Beat)
        same_address = replica != self.id and self.url and beat.url == self.url
        if same_address and replica in self._beats and not self._warned:
            self._warned = True
            log.error("another replica is also at %s; give each its cluster.replica_url", self.url)
        self._beats[replica] = beat
        if beat.at > self._clock.now():
            self._confirm(beat.at)
