"""Opening, funding and releasing sessions.

A session is stored if it can outlive one request of one process: it is persistent, metered, or
among replicas. Any other lives in memory alone, so a free call never waits for a disk.
"""

import asyncio
import time
from collections.abc import Callable, Coroutine
from typing import Any, TypeVar

import msgspec

from ce_gateway.errors import Refusal
from ce_gateway.ids import random_id
from ce_gateway.metrics import Metrics
from ce_gateway.payments import Payment
from ce_gateway.replicas import Clock, Replicas
from ce_gateway.routing import shielded
from ce_gateway.runners.o2r import O2R
from ce_gateway.runners.runner import Runner
from ce_gateway.runners.spec import PERSISTENT
from ce_gateway.sessions import ledger
from ce_gateway.sessions.session import (
    Account,
    Session,
    SessionEnded,
    SessionRecord,
    decode_record,
    encode_record,
)
from ce_gateway.sessions.slots import CapacityExhausted, Slots, give_back_shared, take_shared
from ce_gateway.sessions.table import Table, released, reserved
from ce_gateway.store import Store, Transaction

T = TypeVar("T")
REMEMBER_ENDED = 3600
REMEMBER_ENDED_CALL = 120
RETRY_SECONDS = 0.5
#: How long another replica may take to free the slot of a call that it has just answered.
RELEASE_LAG = 0.03


class Sessions:
    def __init__(
        self,
        store: Store,
        clock: Clock,
        replicas: Replicas,
        table: Table,
        slots: Slots,
        events: O2R,
        metrics: Metrics,
    ) -> None:
        self._store = store
        self._clock = clock
        self._replicas = replicas
        self._table = table
        self._slots = slots
        self._o2r = events
        self._revenue = metrics.counter(
            "revenue_total", "Value credited, in the rail's smallest unit.", ("app", "rail")
        )
        self._finishing: set[asyncio.Task[None]] = set()

    async def require_room(self, runner: Runner) -> None:
        """Raise `CapacityExhausted`, unless a release that is under way makes room."""
        if self._slots.free(runner):
            return
        if self._finishing:
            await asyncio.wait(self._finishing, timeout=RETRY_SECONDS)
        if self._store.shared:
            await asyncio.sleep(RELEASE_LAG)
            await self._store.sync()
        if not self._slots.free(runner):
            raise CapacityExhausted

    def open_at_once(self, runner: Runner) -> Session | None:
        """A free single-shot call's session, unless that takes waiting: for the store, or room."""
        if self._store.shared or not self._slots.free(runner):
            return None
        session = self._take_slot(runner, "", stored=False)
        self._table.appear(session)
        self._table.started(session)
        return session

    async def open(self, runner: Runner, payment: Payment | None) -> Session:
        """Take a slot and the payment together, or neither."""
        if payment is None and runner.mode != PERSISTENT and (session := self.open_at_once(runner)):
            return session
        if not self._slots.free(runner):
            raise CapacityExhausted
        metered = payment is not None and payment.terms.unit != "fixed"
        stored = runner.mode == PERSISTENT or metered or self._store.shared
        session = self._take_slot(runner, payment.terms.manifest_id if payment else "", stored)
        opened = asyncio.create_task(self._commit(session, payment))
        try:
            await asyncio.shield(opened)
            if session.record.pending:
                await self.change(session, _confirm)
        except BaseException:
            if not opened.done() or (not opened.cancelled() and opened.exception() is None):
                self._in_background(self._abandon(session, opened))
            raise
        return session

    async def fund(self, session: Session, payment: Payment) -> None:
        def add(tx: Transaction, record: SessionRecord) -> ledger.Amount:
            account = record.account
            if account is None or (account.terms, account.payer) != (payment.terms, payment.payer):
                raise Refusal(403, "the session belongs to another payer", reason="wrong_payer")
            amount = ledger.credit(tx, payment, record.app)
            account.credited = ledger.dump(record.credited + amount).decode()
            return amount

        async def commit() -> None:
            self._earned(session, payment, await self.change(session, add))

        session.active_at = self._clock.now()
        await shielded(commit())

    async def change(self, session: Session, edit: Callable[[Transaction, SessionRecord], T]) -> T:
        """Edit the record of an open session. For one in memory alone, `tx` goes nowhere."""
        if not session.stored:
            if session.record.reason:
                raise SessionEnded(session.record.reason)
            record = decode_record(encode_record(session.record))
            result = edit(Transaction(lambda key: None), record)
            self._table.update(session, record)
            return result

        def write(tx: Transaction) -> T:
            record = _stored(tx, session)
            if record is None or record.reason:
                raise SessionEnded(record.reason if record else "reservation_failed")
            result = edit(tx, record)
            tx.put(f"session/{session.id}", encode_record(record))
            return result

        return await self._store.transact(write)

    async def release(
        self,
        session: Session,
        reason: str,
        served: bool = True,
        still: Callable[[SessionRecord], bool] | None = None,
    ) -> None:
        """End it, unless it has ended. `still` rechecks the cause against the stored record."""
        if not session.stored:
            self._end_in_memory(session, reason, served)
            return

        def end(tx: Transaction) -> SessionRecord | None:
            record = _stored(tx, session)
            if record is None or record.reason or (still is not None and not still(record)):
                return None
            for channel in record.channels.values():
                tx.delete(f"head/{channel.channel_name}")
            remember = REMEMBER_ENDED if record.mode == PERSISTENT else REMEMBER_ENDED_CALL
            keep_until = int(time.time()) + remember
            for proxy_id in filter(None, (record.app_proxy, *record.proxies)):
                tx.put(f"ended_proxy/{proxy_id}", reason.encode(), keep_until)
            charged = record.charge(self._clock.now(), served)
            record = msgspec.structs.replace(
                record, reason=reason, charged=charged, proxies={}, channels={}
            )
            tx.put(f"session/{session.id}", encode_record(record), keep_until)
            if self._store.shared:
                give_back_shared(tx, record.slots)
            self._o2r.stage(tx, record.runner_id, released(record))
            return record

        async def commit() -> None:
            if (record := await self._store.transact(end)) is not None:
                self._table.ended(session, record)

        await shielded(commit())

    def finish(self, session: Session, reason: str, served: bool) -> asyncio.Task[None] | None:
        """Release a session whose request is over, however long the store takes to allow it."""
        if not session.stored:
            self._end_in_memory(session, reason, served)
            if served or session.record.account is None:
                return None
        return self._in_background(self._finish(session, reason, served))

    async def close(self) -> None:
        if self._finishing:
            _, late = await asyncio.wait(self._finishing, timeout=2)
            for task in late:
                task.cancel()

    def _take_slot(self, runner: Runner, session_id: str, stored: bool) -> Session:
        text = random_id(68)
        session_id = session_id or f"session_{text[:16]}"
        record = SessionRecord(
            session_id,
            runner.id,
            runner.app,
            runner.mode,
            text[16:],
            runner.slots,
            self._replicas.id,
        )
        self._slots.take(runner.slots)
        return Session(record, runner, stored)

    async def _commit(self, session: Session, payment: Payment | None) -> None:
        record, runner, table = session.record, session.runner, self._table
        limits = runner.limits
        if payment is not None:
            record.account = Account(payment.terms, payment.payer, ledger.proof_digest(payment))
            record.pending = runner.mode == PERSISTENT and payment.terms.unit == "fixed"
        if runner.mode == PERSISTENT and runner.spec.proxy:
            record.app_proxy = random_id(16)

        def write(tx: Transaction) -> ledger.Amount | None:
            amount = None
            if self._store.shared:
                take_shared(tx, limits)
            if payment is not None and record.account is not None:
                amount = ledger.admit(tx, payment, record.account.proof, record.app)
                record.account.credited = ledger.dump(amount or 0).decode()
            if session.stored:
                record.started_at = record.active_at = self._clock.now()
                tx.put(f"session/{record.id}", encode_record(record))
                self._o2r.stage(tx, runner.id, reserved(record))
            return amount

        table.opening[record.token] = session
        try:
            if session.stored:
                await self._replicas.wake()
            amount = await self._store.transact(write)
        except BaseException:
            if table.opening.pop(record.token, None):
                self._slots.give_back(record.slots)
            elif table.open.get(session.id) is session:
                table.unclaimed.add(session)
            raise
        if not session.stored:
            table.appear(table.opening.pop(record.token))
        if payment is not None and amount is not None:
            self._earned(session, payment, amount)
        table.started(session)

    async def _abandon(self, session: Session, opened: asyncio.Task[None]) -> None:
        """The client left, or the store failed, while the session was being opened."""
        await asyncio.wait([opened])
        if not opened.cancelled() and opened.exception() is None:
            await self._finish(session, "reservation_failed", served=False)

    async def _finish(self, session: Session, reason: str, served: bool) -> None:
        # Once a fixed reservation is confirmed it may have served, so it stays the payer's.
        is_fixed = session.terms is not None and session.terms.unit == "fixed"
        still = _is_pending if is_fixed and session.mode == PERSISTENT else None
        await self._retry(lambda: self.release(session, reason, served, still))
        if is_fixed and not served:
            await self._retry(lambda: self._store.transact(lambda tx: _refund(tx, session)))

    async def _retry(self, attempt: Callable[[], Coroutine[Any, Any, None]]) -> None:
        while True:
            try:
                return await attempt()
            except Refusal:
                await asyncio.sleep(RETRY_SECONDS)

    def _end_in_memory(self, session: Session, reason: str, served: bool) -> None:
        record = session.record
        if not record.reason:
            record.reason, record.charged = reason, record.charge(0, served)
            self._table.vanish(session, record)
            self._table.ended(session, record)

    def _earned(self, session: Session, payment: Payment, amount: ledger.Amount) -> None:
        self._revenue.labels(session.record.app, payment.terms.rail).value += float(amount)
        if payment.on_credit is not None:
            payment.on_credit()

    def _in_background(self, work: Coroutine[Any, Any, None]) -> asyncio.Task[None]:
        task = asyncio.create_task(work)
        self._finishing.add(task)
        task.add_done_callback(self._finishing.discard)
        return task


def _stored(tx: Transaction, session: Session) -> SessionRecord | None:
    """An unserved manifest may open a second session of the same id, so check the token."""
    value = tx.get(f"session/{session.id}")
    record = decode_record(value) if value else None
    return record if record and record.token == session.record.token else None


def _is_pending(record: SessionRecord) -> bool:
    return record.pending


def _confirm(tx: Transaction, record: SessionRecord) -> None:
    record.pending = False


def _refund(tx: Transaction, session: Session) -> None:
    """Marked by token, because a retry after an uncertain commit must not refund twice."""
    account, done = session.record.account, f"refunded/{session.record.token}"
    if session.mode == PERSISTENT and not ((record := _stored(tx, session)) and record.pending):
        return
    if account is not None and tx.get(done) is None:
        ledger.leave_unserved(tx, account.terms, account.proof)
        if session.stored:
            tx.put(done, b"", account.terms.expires_at + ledger.CLOCK_MARGIN)
