"""The store on Valkey: optimistic transactions, committed in batches.

The waiting transactions run in order on what this process believes is stored. One script checks
all that they read and applies all that they wrote, or returns the true values for another run.
"""

import asyncio
import logging
from collections import OrderedDict
from collections.abc import AsyncGenerator, Callable, Iterable, Iterator, Sequence
from contextlib import aclosing, contextmanager
from contextvars import Context
from typing import Any, TypeVar

from ce_gateway import ConfigError
from ce_gateway.database import Groups, Outcome
from ce_gateway.gateway import undo_with_scope
from ce_gateway.store import Row, Store, StoreUnavailable, Transaction, Watcher
from ce_gateway_valkey.copies import Copies
from ce_gateway_valkey.mirror import ABSENT, Mirror, stored, value_of
from ce_gateway_valkey.server import FAULTS, Mode, Reply, Server, Write

log = logging.getLogger(__name__)
T = TypeVar("T")
_Change = Callable[[Transaction], Any]

MAX_BATCH = 256
#: A batch that has not won by then fails. Each wait for another's turn counts as one.
MAX_ATTEMPTS = 1000
TURN_PAUSE = 0.002
RETRY_PAUSE = 0.2
RECENT_KEYS = 2048


class _Lossy(OSError):
    pass


class _Run:
    """One run of a batch. A refusal is an outcome like any other: it stands if the reads do."""

    def __init__(self, jobs: list[_Change], believed: Callable[[str], bytes]) -> None:
        self._believed = believed
        self.reads: dict[str, bytes] = {}
        self.writes: list[Write] = []
        self.latest: dict[str, bytes] = {}
        self.outcomes: list[Outcome] = []
        #: The places of the jobs that must not be answered before a standby has the batch.
        self.vital: list[int] = []
        for place, change in enumerate(jobs):
            tx = Transaction(self._read)
            try:
                self.outcomes.append((change(tx), None))
            except Exception as error:
                self.outcomes.append((None, error))
                continue
            if tx.is_tentative:
                self.vital.append(place)
            for key, entry in tx.writes.items():
                self.latest[key] = held = stored(entry)
                self.writes.append((key, held, entry.keep_until if entry else None))

    def _read(self, key: str) -> bytes | None:
        if key not in self.latest:
            self.latest[key] = self.reads[key] = self._believed(key)
        return value_of(self.latest[key])


class ValkeyStore(Store):
    shared = True

    def __init__(self, server: Server) -> None:
        self.transactions = self.conflicts = self.reloads = 0
        self._server = server
        self._must_be_durable = False
        self._mirror = Mirror()
        self._recent: OrderedDict[str, bytes] = OrderedDict()
        self._batches = Groups[_Change](self._write, StoreUnavailable, MAX_BATCH, gathers=False)
        #: The number of the last batch that was sent, and of the last that wrote anything.
        self._number = self._written = 0
        self._confirming: set[asyncio.Task[None]] = set()
        self._follower: asyncio.Task[None] | None = None

    async def open(self, may_upgrade: bool = True) -> None:
        await self._server.open(may_upgrade)
        await self.sync()
        self._follower = asyncio.create_task(self._follow(), context=Context())

    def transact(self, change: Callable[[Transaction], T]) -> asyncio.Future[T]:
        if self.fault is None:
            return self._batches.join(change)
        (refused := asyncio.Future[T]()).set_exception(StoreUnavailable())
        return refused

    async def scan(self, space: str) -> dict[str, bytes]:
        await self.sync()
        try:
            return {name: held[1:] for name, held in (await self._server.scan(space)).items()}
        except FAULTS:
            raise StoreUnavailable from None

    async def page(
        self, space: str, first: str, past: str, limit: int, backwards: bool = False
    ) -> list[tuple[str, bytes]]:
        await self.sync()
        try:
            found = await self._server.page(space, first, past, limit, backwards)
        except FAULTS:
            raise StoreUnavailable from None
        return [(name, held[1:]) for name, held in found]

    async def excess(self, space: str, first: str) -> int:
        try:
            return await self._server.excess(space, first)
        except FAULTS:
            raise StoreUnavailable from None

    async def watch(self, space: str, watcher: Watcher) -> None:
        await self._batches.idle()
        self._mirror.add(space, watcher)
        undo_with_scope(lambda: self._mirror.watchers[space].remove(watcher))
        await self.sync()

    async def sync(self) -> None:
        await self.transact(lambda tx: None)

    async def close(self) -> None:
        if self._follower is not None:
            self._follower.cancel()
            await asyncio.wait([self._follower])
        await self._batches.idle()
        await asyncio.gather(*self._confirming)
        await self._server.close()

    async def snapshot(self) -> AsyncGenerator[list[Row], None]:
        with self._explained():
            async with aclosing(Copies(self._server).snapshot()) as pages:
                async for rows in pages:
                    yield rows

    async def revision(self) -> bytes:
        with self._explained():
            return await Copies(self._server).revision()

    async def replace(self, pages: Iterable[list[Row]], revision: bytes) -> None:
        with self._explained():
            await Copies(self._server).replace(pages, revision)
        try:
            await self._server.wait_for_standbys()
        except FAULTS as error:
            # The data has been replaced, so an error would tell the operator the opposite.
            log.warning("Valkey has the backup, but a failover now could undo it: %s", error)

    @contextmanager
    def _explained(self) -> Iterator[None]:
        try:
            yield
        except FAULTS as error:
            raise ConfigError(f"cannot use Valkey at {self._server.address}: {error}") from None

    async def require_durability(self) -> None:
        """From now on, a server that is known to lose writes is as one that is down."""
        self._must_be_durable = True
        try:
            await self._check_durability()
        except _Lossy as error:
            self._fail(error)
        except FAULTS:
            pass  # An outage is found by the writer, and the check is made again at its end.

    async def _check_durability(self) -> None:
        # Asking also finds out whether there is still a standby.
        if self._must_be_durable or self._server.standbys:
            risk = await self._server.loss_risk()
            if risk and self._must_be_durable:
                raise _Lossy(risk)

    async def _write(self, jobs: list[_Change]) -> Sequence[Outcome | asyncio.Future[Outcome]]:
        try:
            run = None if self.fault else await self._commit(jobs)
        except Exception as error:
            self._fail(error)
            run = None
        if run is None:
            return [(None, StoreUnavailable()) for _ in jobs]
        if not (run.vital and self._server.standbys):
            return run.outcomes
        held_back = {place: asyncio.Future[Outcome]() for place in run.vital}
        confirming = self._confirm(held_back, run, self._written, self._server.failures)
        self._confirming.add(task := asyncio.create_task(confirming, context=Context()))
        task.add_done_callback(self._confirming.remove)
        return [held_back.get(place, each) for place, each in enumerate(run.outcomes)]

    async def _confirm(
        self, held_back: dict[int, asyncio.Future[Outcome]], run: _Run, number: int, failures: int
    ) -> None:
        """Beside the writer, so that calls which a balance pays for do not wait."""
        try:
            await self._server.wait_for_standbys(number)
            is_safe = self._server.failures == failures
        except FAULTS as error:
            self._fail(error)
            is_safe = False
        for place, outcome in held_back.items():
            outcome.set_result(run.outcomes[place] if is_safe else (None, StoreUnavailable()))

    async def _commit(self, jobs: list[_Change]) -> _Run:
        learnt: dict[str, bytes] = {}

        def believed(key: str) -> bytes:
            if key in learnt:
                return learnt[key]
            return self._mirror.get(key) or self._recent.get(key, ABSENT)

        run = _Run(jobs, believed)
        lost_replies = 0
        for attempt in range(MAX_ATTEMPTS):
            self._number += 1
            try:
                # Most first runs fail only for a value not seen yet, which needs no turn.
                reply = await self._send("insist" if attempt else "try", run)
            except FAULTS:
                if (lost_replies := lost_replies + 1) > 1:
                    raise
                reply = await self._send("resolve")
            if reply.outcome == b"done":
                self.transactions += len(jobs)
                self._written = self._number if run.writes else self._written
                self._remember(run.latest)
                await self._load()
                return run
            if reply.outcome == b"wait":
                await asyncio.sleep(TURN_PAUSE)
                continue
            self.conflicts += 1
            learnt |= run.reads | reply.current
            run = _Run(jobs, believed)
        raise TimeoutError("other replicas keep changing the same entries")

    async def _send(self, mode: Mode, run: _Run | None = None) -> Reply:
        """Returns once the mirror has followed the log up to the moment of the reply."""
        mirror, position = self._mirror, self._mirror.position
        reads, writes = (run.reads, run.writes) if run else ({}, [])
        first = reply = await self._server.commit(
            position, self._number, mode, reads, writes, int(self.horizon())
        )
        while reply.head != position:
            if not reply.log or reply.log[0].after != position:
                self._start_over(reply.head)
                break
            mirror.follow(reply.log)
            if reply.log[-1].id == reply.head:
                break
            position = mirror.position
            reply = await self._server.commit(position)
        return first

    def _start_over(self, head: bytes) -> None:
        if self._mirror.watchers:
            self.reloads += 1
            log.warning("Valkey has gone back in time, or this replica fell behind; reloading")
        self._mirror.start_over(head)

    async def _load(self) -> None:
        while spaces := self._mirror.unloaded:
            reloads, scanned = self.reloads, {}
            for space in spaces:
                await self._server.log_changes_of(space)
                scanned[space] = await self._server.scan(space)
            await self._send("try")
            if reloads == self.reloads:
                for space, entries in scanned.items():
                    self._mirror.load(space, entries)

    def _remember(self, latest: dict[str, bytes]) -> None:
        for key, held in latest.items():
            self._recent.pop(key, None)
            if held and self._mirror.get(key) is None:
                self._recent[key] = held
        while len(self._recent) > RECENT_KEYS:
            self._recent.popitem(last=False)

    async def _follow(self) -> None:
        """Hear of others' changes at once, and after a fault, find out when Valkey is back."""
        while True:
            try:
                if self.fault is not None:
                    await asyncio.sleep(RETRY_PAUSE)
                    await self._check_durability()
                    await self._send("resolve")
                    await self._server.wait_for_standbys()
                    await self._load()
                    self.fault = None
                    log.info("Valkey at %s is back", self._server.address)
                position = self._mirror.position
                try:
                    entries = await self._server.wait_for_log(position)
                except FAULTS:
                    # It may be this connection alone. If not, the writer sets the fault.
                    await self.sync()
                    await asyncio.sleep(RETRY_PAUSE)
                    continue
                self._mirror.follow(entries)
                if entries and entries[0].after != position:
                    await self.sync()
            except StoreUnavailable:
                await asyncio.sleep(0)
            except Exception as error:
                self._fail(error)

    def _fail(self, error: Exception) -> None:
        fault = f"cannot use Valkey at {self._server.address}: {error}"
        if self.fault is None:
            log.error("%s", fault, exc_info=not isinstance(error, FAULTS))
        self.fault = fault
