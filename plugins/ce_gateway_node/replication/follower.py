"""Follows the log into the ledger, and appends this node's records."""

import asyncio
import logging
import sqlite3
import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from typing import Any

from ce_gateway import ConfigError
from ce_gateway.metrics import Metrics
from ce_gateway_node.identity import Identity
from ce_gateway_node.ledger import records, rules
from ce_gateway_node.ledger.facts import Fact
from ce_gateway_node.ledger.ledger import Ledger
from ce_gateway_node.ledger.records import AnyBody, Attempt, Entry, Genesis, Invalid, Record, Signal
from ce_gateway_node.ledger.signals import rendered
from ce_gateway_node.replication import queries
from ce_gateway_node.replication.database import FILE, NodeDatabase
from ce_gateway_node.replication.shared_log import Appended, LogUnavailable, SharedLog

log = logging.getLogger(__name__)

MAX_IN_FLIGHT = 10_000
_SAVE_EVERY = 5_000
_REFRESH_SECONDS = 2


@dataclass(slots=True)
class _Flight:
    """One of our records on its way. The verdict is the error that refused it, or None."""

    record: Record
    sent_ms: int
    verdict: asyncio.Future[Exception | None]


def _local_ms() -> int:
    return time.time_ns() // 1_000_000


class Follower:
    """The node's one reader and writer of the log.

    Only the log decides a record's fate. An append that seemed to fail may yet be read back, so a
    record stays in flight until it, or a later nonce of ours, has been read.
    """

    ledger: Ledger

    def __init__(
        self,
        log: SharedLog,
        database: NodeDatabase,
        identity: Identity,
        timeout: float,
        metrics: Metrics,
    ) -> None:
        self.database = database
        self.identity = identity
        #: Called with each valid record and what it led to.
        self.observers: list[Callable[[Entry, list[Fact]], None]] = []
        self.faults: dict[str, str] = {}
        self._log = log
        self._timeout = timeout
        self._nonce = 0
        self._skew_ms = 0
        self._flights: dict[str, _Flight] = {}
        self._keyed: dict[str, tuple[Attempt, asyncio.Future[str]]] = {}
        self._outbox: list[bytes] = []
        self._queued, self._advanced = asyncio.Event(), asyncio.Event()
        self._tasks: list[asyncio.Task[None]] = []
        counter = metrics.counter("node_log_records_total", "Log records read.", ("outcome",))
        self._applied, self._skipped = counter.labels("applied"), counter.labels("skipped")

    def now_ms(self) -> int:
        """The log's time, which need not be this machine's."""
        return _local_ms() + self._skew_ms

    async def join(self, genesis: Genesis) -> None:
        """Catch up with the log, and found the network with `genesis` if there is none."""
        database = self.database
        if database.state is not None:
            await self._require_same_log()
            self.ledger = Ledger(database.state)
        await self._catch_up()
        if database.state is None:
            first = Record(self.identity.id, time.time_ns(), genesis)
            await self._log.append([records.signed(self.identity, records.NO_NETWORK, first)])
            await self._catch_up()
        self._tasks = [asyncio.create_task(work()) for work in (self._follow, self._send)]

    async def close(self) -> None:
        tasks: list[asyncio.Future[Any]] = [*self._tasks, *(o for _, o in self._keyed.values())]
        for task in tasks:
            task.cancel()
        await asyncio.gather(*tasks, return_exceptions=True)

    async def submit(self, body: AnyBody, attempt: Attempt | None = None) -> str:
        """Append a record and return its id, once it has been read back as valid."""
        try:
            async with asyncio.timeout(self._timeout):
                if attempt is None:
                    return await self._append(body, None)
                return await asyncio.shield(self._once(body, attempt))
        except TimeoutError:
            self._note("confirm", LogUnavailable("the log gives no answer within node.log_timeout"))
            raise LogUnavailable(
                "the log did not answer in time, so the outcome is unknown; "
                "a retry with the same Idempotency-Key is safe"
            ) from None

    async def save(self) -> None:
        """A failure is a fault to report. The node goes on, since the log has every record."""
        try:
            await self.database.save()
            self.faults.pop("save", None)
        except sqlite3.Error as error:
            self._note("save", LogUnavailable(f"cannot write {FILE}: {error}"))

    def require_room(self) -> None:
        if len(self._flights) >= MAX_IN_FLIGHT:
            raise LogUnavailable(f"{MAX_IN_FLIGHT} records are waiting for the log; try again")

    async def refresh(self) -> bool:
        """Wait, briefly, to have read all that is in the log now. True if anything was read."""
        before = self.database.position
        with suppress(TimeoutError, LogUnavailable):
            async with asyncio.timeout(_REFRESH_SECONDS):
                last = await self._log.last()
                while self.database.position < last:
                    await self._advanced.wait()
        return self.database.position > before

    def _once(self, body: AnyBody, attempt: Attempt) -> asyncio.Future[str]:
        async def first_or_repeat() -> str:
            if earlier := await self.database.attempt(attempt.key):
                _require_same_request(earlier[0], attempt)
                return earlier[1]
            return await self._append(body, attempt)

        def forget(outcome: asyncio.Future[str]) -> None:
            del self._keyed[attempt.key]
            if not outcome.cancelled():
                outcome.exception()

        if attempt.key not in self._keyed:
            task = asyncio.create_task(first_or_repeat())
            task.add_done_callback(forget)
            self._keyed[attempt.key] = attempt, task
        first, outcome = self._keyed[attempt.key]
        _require_same_request(first.request, attempt)
        return outcome

    async def _append(self, body: AnyBody, attempt: Attempt | None) -> str:
        try:
            id_, verdict = self._dispatch(body, attempt)
        except Invalid:
            # What the record needs may be in the log, and not yet read here.
            if isinstance(body, records.Seal) or not await self.refresh():
                raise
            id_, verdict = self._dispatch(body, attempt)
        if error := await verdict:
            raise error
        return id_

    def _dispatch(
        self, body: AnyBody, attempt: Attempt | None
    ) -> tuple[str, asyncio.Future[Exception | None]]:
        state, me = self.ledger.state, self.identity.id
        # A seal or signal may always go: one of them is what ends the flights after an outage.
        if not isinstance(body, records.Seal | Signal):
            self.require_room()
        # From the clock, so that it passes any record that an earlier process left on its way.
        self._nonce = max(self._nonce + 1, state.accounts.view(me).nonce + 1, time.time_ns())
        data = records.signed(
            self.identity, state.chain.network, Record(me, self._nonce, body, attempt)
        )
        # Judged as the other nodes will read it.
        record = records.parsed(data)
        id_ = records.record_id(data)
        rules.check(self.ledger, Entry(id_, -1, self.now_ms(), record))
        verdict = asyncio.get_running_loop().create_future()
        self._flights[id_] = _Flight(record, _local_ms(), verdict)
        self._outbox.append(data)
        self._queued.set()
        return id_, verdict

    async def _send(self) -> None:
        while True:
            await self._queued.wait()
            self._queued.clear()
            batch = self._outbox
            self._outbox = []
            try:
                await self._log.append(batch)
                self.faults.pop("append", None)
            except Exception as error:
                self._note("append", error)

    async def _follow(self) -> None:
        while True:
            try:
                await self._advance()
                self.faults.pop("read", None)
                self._advanced.set()
                self._advanced.clear()
            except Exception as error:
                self._note("read", error)
                await asyncio.sleep(0.5)

    def _note(self, action: str, error: Exception) -> None:
        if self.faults.get(action) != str(error):
            log.error("%s", error, exc_info=not isinstance(error, LogUnavailable))
        self.faults[action] = str(error)

    async def _require_same_log(self) -> None:
        database = self.database
        found = list[Appended]()
        if database.position <= await self._log.last():
            while not (found := await self._log.read(database.position)):
                pass
        if not found or records.record_id(found[0].data) != database.record:
            raise ConfigError(
                "node.log: this is not the log that the node has followed, or it has lost records; "
                f"restore that log, or delete {FILE} in data_dir to follow this one from its start"
            )

    async def _catch_up(self) -> None:
        last = await self._log.last()
        saved = self.database.position
        while self.database.position < last:
            await self._advance()
            if self.database.position - saved >= _SAVE_EVERY:
                await self.database.save()
                saved = self.database.position
                log.info("the node has read %d of the log's %d records", saved, last)

    async def _advance(self) -> None:
        for position, time_ms, data in await self._log.read(self.database.position + 1):
            id_ = records.record_id(data)
            flight = self._flights.get(id_)
            error = None
            try:
                record = flight.record if flight else records.verified(data, self._network)
                if isinstance(record.body, Signal):
                    await self._require_proof(record.signer, record.body)
                self._apply(Entry(id_, position, time_ms, record))
            except Invalid as invalid:
                error = invalid
                self._skipped.value += 1
                log.debug("record %d of the log is skipped: %s", position, invalid)
            self.database.position, self.database.record = position, id_
            if flight:
                self._land(id_, time_ms, error)

    @property
    def _network(self) -> str:
        return self.database.state.chain.network if self.database.state else records.NO_NETWORK

    async def _require_proof(self, sender: str, signal: Signal) -> None:
        """The one rule that needs the history, which the ledger does not hold."""
        if proof := signal.proof:
            if proof != await self.database.read(partial(queries.burn_proof, sender, proof.tx_id)):
                raise Invalid("the burn proof names no confirmed transaction of the sender")
            # Signals are large, so subscribers get a turn between them.
            await asyncio.sleep(0)

    def _apply(self, entry: Entry) -> None:
        database, record = self.database, entry.record
        if database.state is None:
            database.state = rules.founded(entry)
            self.ledger = Ledger(database.state)
            return
        rules.apply(self.ledger, entry)
        self._applied.value += 1
        facts = self.ledger.facts
        self.ledger.facts = []
        for fact in facts:
            database.add(fact)
        if isinstance(record.body, Signal):
            database.add_signal(entry.position, rendered(record.signer, record.body))
        if record.attempt and record.signer == self.identity.id:
            database.add_attempt(record.attempt, entry.id)
        for observer in self.observers:
            # The record is applied by now, and must not be read again.
            try:
                observer(entry, facts)
            except Exception:
                log.exception("the node failed to act on record %d of the log", entry.position)

    def _land(self, id_: str, time_ms: int, error: Exception | None) -> None:
        self.faults.pop("confirm", None)
        while True:
            first = next(iter(self._flights))
            flight = self._flights.pop(first)
            lost = first != id_
            with suppress(asyncio.InvalidStateError):
                flight.verdict.set_result(
                    LogUnavailable("the log did not take the record; try again") if lost else error
                )
            if not lost:
                break
        # The log stamped it between its sending and now, which bounds the clocks' difference.
        self._skew_ms = min(max(self._skew_ms, time_ms - _local_ms()), time_ms - flight.sent_ms)


def _require_same_request(first: str, attempt: Attempt) -> None:
    if first != attempt.request:
        raise Invalid("Idempotency-Key was already used for a different request")
