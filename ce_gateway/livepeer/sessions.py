"""The open sessions as this process sees them, and every change to one.

A reserved session is charged as it is released. The sale of a single-shot one is left to its call,
which alone knows what reached the client.
"""

import asyncio
import logging
import time
from collections import OrderedDict
from collections.abc import Callable
from time import perf_counter
from typing import TypeVar

from msgspec.structs import replace

from ce_gateway.apps.endpoint import Endpoint
from ce_gateway.apps.runner import Runner
from ce_gateway.apps.slots import Slot
from ce_gateway.apps.spec import PERSISTENT, RunnerSpec
from ce_gateway.calls.calls import Calls
from ce_gateway.livepeer import o2r
from ce_gateway.livepeer.deadlines import Deadlines
from ce_gateway.livepeer.session import (
    SESSIONS,
    Session,
    SessionEnded,
    SessionRecord,
    UnknownSession,
    decode_record,
)
from ce_gateway.livepeer.trickle.homes import Homes
from ce_gateway.livepeer.urls import Urls
from ce_gateway.payments.accounts.journal import Entry
from ce_gateway.payments.ledger import NO_CHARGE
from ce_gateway.payments.stored_sale import Funded, StoredSale
from ce_gateway.payments.types import Payment
from ce_gateway.runtime.ids import abridged, random_id
from ce_gateway.runtime.tasks import shielded
from ce_gateway.store import Transaction, encode

log = logging.getLogger(__name__)

T = TypeVar("T")
RUNNER_STOP_GRACE = 1.0
REMEMBERED_CALLS = 4096
#: For how many seconds the store keeps why a reserved session ended, and why a single-shot one did.
REMEMBER_ENDED, REMEMBER_ENDED_CALL = 3600, 120


class Sessions:
    def __init__(self, calls: Calls, urls: Urls, events: o2r.O2R, homes: Homes) -> None:
        self.calls, self.urls, self.homes = calls, urls, homes
        self._store, self._clock, self._fleet = calls.backlog.store, calls.clock, calls.fleet
        self._o2r = events
        self._hooks = calls.fleet.hooks
        self.open: dict[str, Session] = {}
        self.stored: dict[str, Session] = {}
        self.deadlines = Deadlines(self.stored)
        self.by_runner: dict[Runner, dict[str, Session]] = {}
        self.by_proxy: dict[str, Session] = {}
        #: Those by the hour, under the address whose outages they do not pay for.
        self.hourly: dict[Endpoint, set[Session]] = {}
        #: Sessions that the store took although their transaction reported a fault.
        self.unclaimed: set[Session] = set()
        #: Sessions that hold a slot here while their transaction runs, by token.
        self._opening: dict[str, Session] = {}
        self._ended_calls: OrderedDict[str, SessionRecord] = OrderedDict()

    async def start(self) -> None:
        await self._store.watch(SESSIONS, self._changed)

    # Finding one.

    async def find(self, runner_id: str, session_id: str) -> Session:
        """Raises `SessionEnded` with the reason, or `UnknownSession`."""
        record = await self.record(runner_id, session_id)
        if record.reason:
            raise SessionEnded(record.reason)
        if record.pending:
            await self._store.sync()
            if session_id not in self.open or self.open[session_id].record.pending:
                raise UnknownSession("the session is not confirmed")
        return self.open[session_id]

    async def record(self, runner_id: str, session_id: str) -> SessionRecord:
        """The record of an open session, or of one that ended lately."""
        ended = None
        if session_id not in self.open and not (ended := self._ended_calls.get(session_id)):
            stored = await self._store.get(f"{SESSIONS}/{session_id[:128]}")
            ended = decode_record(stored) if stored else None
            if ended and not ended.reason:
                ended = None
                await self._store.sync()
        record = self.open[session_id].record if session_id in self.open else ended
        if record is None or record.runner_id != runner_id:
            raise UnknownSession("the session is unknown")
        return record

    async def ended_proxy(self, proxy_id: str) -> str:
        """Why the session behind a generated proxy ended, if that was lately."""
        return (await self._store.get(f"ended_proxy/{proxy_id[:128]}") or b"").decode()

    def is_cut_off(self, session: Session) -> bool:
        """Whether the store has been away too long for this session to go on unmetered."""
        is_timed = session.terms is not None and session.terms.unit != "fixed"
        return self.store_is_lost and (is_timed or self._store.shared)

    @property
    def store_is_lost(self) -> bool:
        grace = self._fleet.settings.store_grace
        return self._store.fault is not None and self._clock.unconfirmed_for > grace

    # Opening one: `new`, then `write` if it is stored, then `announce` or `abandon`.

    def new(self, runner: Runner, slot: Slot, sale: StoredSale | None) -> Session:
        text = random_id(68)
        owner = self.calls.replicas.id
        session_id = sale.terms.manifest_id if sale else f"session_{text[:16]}"
        names = slot.names
        record = SessionRecord(
            session_id, runner.id, runner.app, runner.mode, text[16:], names, owner
        )
        record.sale = sale
        if is_reserved := runner.mode == PERSISTENT:
            record.pending = sale is not None and not sale.is_timed
            record.runner_url = runner.spec.runner_url if runner.moves_alone else ""
            record.app_proxy = random_id(16) if runner.spec.proxy else ""
        session = Session(record, runner, runner.endpoint, slot, is_reserved or self._store.shared)
        self._opening[record.token] = session
        return session

    def write(self, tx: Transaction, session: Session, held: int) -> None:
        now = self._clock.now()
        sale = session.record.sale
        sale = sale and replace(sale, held=held, started_at=now)
        record = replace(session.record, started_at=now, active_at=now, sale=sale)
        self.calls.slots.claim(tx, record.slots)
        tx.put(f"{SESSIONS}/{record.id}", encode(record))
        self._o2r.stage(tx, session.runner.heartbeat_id, _reserved(record))

    def announce(self, session: Session) -> None:
        """Tell the runner, the log and plugins. Only the process that opened it does."""
        record, runner = session.record, session.runner
        if not session.stored:
            self._appear(self._opening.pop(record.token))
        if runner.heartbeat_id:
            self._o2r.publish(runner.heartbeat_id, _reserved(record))
        if record.mode == PERSISTENT:
            log.info('session %s started on runner "%s"', abridged(record.id), runner.id)
        if self._hooks.session_started.implementations:
            self._hooks.session_started.notify(session)

    def abandon(self, session: Session) -> None:
        if self._opening.pop(session.record.token, None):
            session.slot.release()

    # Changing one.

    async def change(self, session: Session, edit: Callable[[Transaction, SessionRecord], T]) -> T:
        """Edit the record of an open session. For one in memory alone, `tx` goes nowhere."""
        if not session.stored:
            if session.record.reason:
                raise SessionEnded(session.record.reason)
            record = decode_record(encode(session.record))
            result = edit(Transaction(lambda key: None), record)
            self._update(session, record)
            return result

        def write(tx: Transaction) -> T:
            record = session.stored_record(tx)
            if record is None or record.reason:
                raise SessionEnded(record.reason if record else "reservation_failed")
            result = edit(tx, record)
            tx.put(f"{SESSIONS}/{session.id}", encode(record))
            return result

        return await self._store.transact(write)

    async def fund(self, session: Session, payment: Payment | None = None) -> Funded:
        """Of a session by the hour. With no payment, it draws on its payer's balance."""
        now = self._clock.now()

        def add(tx: Transaction, record: SessionRecord) -> Funded:
            assert record.sale is not None
            record.sale.excuse(*session.endpoint.outage(now))
            return record.sale.fund(tx, now, payment)

        return await self.change(session, add)

    def excuse(self, session: Session, since: int, until: int) -> None:
        """Leave a span out of the seconds of a session by the hour."""

        def write(tx: Transaction) -> None:
            if (record := session.stored_record(tx)) and record.hourly and not record.reason:
                record.hourly.excuse(since, until)
                tx.put(f"{SESSIONS}/{session.id}", encode(record))

        self.calls.backlog.add(write)

    # Ending one.

    async def release(
        self, session: Session, reason: str, still: Callable[[SessionRecord], bool] | None = None
    ) -> None:
        """End it, unless it has ended. `still` rechecks the cause against the stored record."""
        if not session.stored:
            return self.end_in_memory(session, reason)
        now = self._clock.now()
        unserved = session.unserved(now)
        closes_sale = session.mode == PERSISTENT or reason == "gateway_lost"

        def end(tx: Transaction) -> tuple[SessionRecord, Entry | None] | None:
            if (record := session.stored_record(tx)) is None or record.reason:
                return None
            if (sale := record.hourly) is not None:
                for span in unserved:
                    sale.excuse(*span)
            if still is not None and not still(record):
                return None
            entry = self._close_sale(tx, record, reason, now) if closes_sale else None
            return self.write_end(tx, session, record, reason, entry), entry

        async def commit() -> None:
            if (ended := await self._store.transact(end)) is not None:
                record, entry = ended
                if entry is not None:
                    self.calls.sales.charged(entry)
                self.ended(session, record)
                if closes_sale:
                    self._hooks.session_ended.notify(session, reason, record.charged)

        await shielded(commit())

    def write_end(
        self,
        tx: Transaction,
        session: Session,
        record: SessionRecord,
        reason: str,
        entry: Entry | None,
    ) -> SessionRecord:
        for channel in record.channels.values():
            tx.delete(f"head/{channel.channel_name}")
        remember = REMEMBER_ENDED if record.mode == PERSISTENT else REMEMBER_ENDED_CALL
        keep_until = int(time.time()) + remember
        for proxy_id in filter(None, (record.app_proxy, *record.proxies)):
            tx.put(f"ended_proxy/{proxy_id}", reason.encode(), keep_until)
        charged = entry.amount if entry else record.charged
        record = replace(record, reason=reason, charged=charged, proxies={}, channels={})
        tx.put(f"{SESSIONS}/{record.id}", encode(record), keep_until)
        self.calls.slots.claim(tx, record.slots, -1)
        self._o2r.stage(tx, session.runner.heartbeat_id, _released(record))
        return record

    def end_in_memory(self, session: Session, reason: str) -> None:
        if not (record := session.record).reason:
            record.reason = reason
            self._vanish(session, record)
            self.ended(session, record)

    def ended(self, session: Session, record: SessionRecord) -> None:
        """Tell the runner and the log. Only the process that ended it does."""
        runner, reason = session.runner, record.reason
        if runner.heartbeat_id and self._fleet.runners.get(runner.id, runner) is runner:
            self._o2r.publish(runner.heartbeat_id, _released(record))
        runner.stats.ended(reason)
        runner.stats.session_duration.observe(perf_counter() - session.began)
        level = logging.DEBUG if reason == "completed" else logging.INFO
        if log.isEnabledFor(level):
            text = 'session %s on runner "%s" ended: %s'
            log.log(level, text, abridged(record.id), runner.id, reason)

    def _close_sale(
        self, tx: Transaction, record: SessionRecord, reason: str, now: int
    ) -> Entry | None:
        sale, copies = record.sale, self.calls.sales.copies
        if sale is None:
            return None
        if record.pending or reason == "reservation_failed":
            return sale.close(tx, NO_CHARGE, reason, copies, is_unserved=True)
        return sale.close(tx, sale.owes(now) if record.hourly else None, reason, copies)

    # Following the store.

    def _changed(self, session_id: str, value: bytes | None) -> None:
        session = self.open.get(session_id)
        record = None if value is None else decode_record(value)
        if session is not None and record is not None and record.token == session.record.token:
            return (self._vanish if record.reason else self._update)(session, record)
        if session is not None and session.stored:
            # A shared store has lost it, or we lost touch and hear only of the id's newer use.
            self._vanish(session, replace(session.record, reason="reservation_failed"))
        if record is not None and not record.reason:
            session = self._opening.pop(record.token, None) or self._of_another_process(record)
            session.record = record
            self._appear(session)

    def _of_another_process(self, record: SessionRecord) -> Session:
        spec = RunnerSpec("http://runner.invalid", record.app, record.mode)
        runner = self._fleet.stand_in(record.runner_id, spec)
        now = self._clock.now()
        endpoint = runner.endpoint
        if record.runner_url not in ("", runner.spec.runner_url):
            endpoint = Endpoint(runner.target_at(record.runner_url), now)
        slot = self.calls.slots.adopt(record.slots, record.sale.payer if record.sale else "")
        session = Session(record, runner, endpoint, slot, True)
        session.began -= max(now - record.started_at, 0) / 1000
        if record.owner == self.calls.replicas.id:
            self.unclaimed.add(session)
        return session

    def _appear(self, session: Session) -> None:
        self.open[session.id] = session
        self.by_runner.setdefault(session.runner, {})[session.id] = session
        if session.stored:
            self.stored[session.id] = session
            self.deadlines.hasten(session)
            session.active_at = self._clock.now()
            self._reindex(session, None, session.record)
        if session.is_hourly:
            self.hourly.setdefault(session.endpoint, set()).add(session)

    def _update(self, session: Session, record: SessionRecord) -> None:
        old = session.record
        session.record = record
        self.deadlines.hasten(session)
        self._reindex(session, old, record)

    def _vanish(self, session: Session, record: SessionRecord) -> None:
        session.slot.release()
        del self.open[session.id], self.by_runner[session.runner][session.id]
        if not self.by_runner[session.runner]:
            del self.by_runner[session.runner]
        if session.is_hourly:
            self.hourly[session.endpoint].remove(session)
            if not self.hourly[session.endpoint]:
                del self.hourly[session.endpoint]
        if session.stored:
            del self.stored[session.id]
            self.unclaimed.discard(session)
        else:
            self._ended_calls[session.id] = record
            if len(self._ended_calls) > REMEMBERED_CALLS:
                self._ended_calls.popitem(last=False)
        self._reindex(session, session.record, None)
        session.record = record
        if session.streams:
            # A runner may call stop from inside its handler, before it has answered.
            grace = RUNNER_STOP_GRACE if record.reason == "runner_stop" else 0
            asyncio.get_running_loop().call_later(grace, session.cut, SessionEnded(record.reason))

    def _reindex(
        self, session: Session, old: SessionRecord | None, new: SessionRecord | None
    ) -> None:
        for proxy_id in (old.app_proxy, *old.proxies) if old else ():
            self.by_proxy.pop(proxy_id, None)
        for proxy_id in filter(None, (new.app_proxy, *new.proxies) if new else ()):
            self.by_proxy[proxy_id] = session
        before = old.channels if old else {}
        after = new.channels if new else {}
        if before or after:
            self.homes.update(session, before.values(), after.values())


def _reserved(record: SessionRecord) -> bytes:
    return o2r.event("reserved", record.id, app_id=record.runner_id, session_token=record.token)


def _released(record: SessionRecord) -> bytes:
    return o2r.event("released", record.id, app_id=record.runner_id, reason=record.reason)
