"""Opening, funding and changing sessions.

A session is stored if it can outlive one request of one process: it is persistent, metered, or
among replicas. Any other lives in memory alone, so a free call never waits for a disk.
"""

import asyncio
from collections.abc import Callable
from functools import partial
from typing import TypeVar

from ce_gateway.errors import Refusal
from ce_gateway.metrics import Metrics
from ce_gateway.payments import Payment, ledger, meter
from ce_gateway.runners.o2r import O2R
from ce_gateway.runners.runner import Runner
from ce_gateway.runners.spec import PERSISTENT
from ce_gateway.runtime.clock import Clock
from ce_gateway.runtime.ids import random_id
from ce_gateway.runtime.tasks import shielded
from ce_gateway.sessions.endings import Endings
from ce_gateway.sessions.index import SessionIndex, reserved
from ce_gateway.sessions.session import (
    Account,
    Session,
    SessionEnded,
    SessionRecord,
    decode_record,
    encode_record,
    stored_record,
)
from ce_gateway.sessions.slots import CapacityExhausted, Slots
from ce_gateway.store import Store, Transaction
from ce_gateway.store.replicas import Replicas

T = TypeVar("T")
#: Gives the amount credited, if any was.
_Commit = asyncio.Future[ledger.Amount | None]


class Sessions:
    def __init__(
        self,
        store: Store,
        clock: Clock,
        replicas: Replicas,
        index: SessionIndex,
        slots: Slots,
        endings: Endings,
        events: O2R,
        metrics: Metrics,
    ) -> None:
        self._store = store
        self._clock = clock
        self._replicas = replicas
        self._index = index
        self._slots = slots
        self._endings = endings
        self._o2r = events
        self._revenue = metrics.counter(
            "revenue_total", "Value credited, in the rail's smallest unit.", ("app", "rail")
        )

    async def require_room(self, runner: Runner) -> None:
        """Raise `CapacityExhausted`, unless a release that is under way makes room."""
        if self._slots.free(runner):
            return
        await self._endings.catch_up()
        await self._slots.catch_up()
        if not self._slots.free(runner):
            raise CapacityExhausted

    async def open(self, runner: Runner, payment: Payment | None) -> Session:
        """Take a slot and the payment together, or neither."""
        metered = payment is not None and payment.terms.unit != "fixed"
        stored = runner.mode == PERSISTENT or metered or self._slots.in_store
        if stored:
            await self._replicas.wake()
        if not self._slots.free(runner):
            raise CapacityExhausted
        if payment is None and not stored:
            session = self._take_slot(runner, "", stored=False)
            self._index.appear(session)
            self._index.started(session)
            return session
        session = self._take_slot(runner, payment.terms.manifest_id if payment else "", stored)
        # The commit and what follows it go on if the client leaves, which cancels only `opened`.
        opened = asyncio.get_running_loop().create_future()
        commit = self._commit(session, payment)
        commit.add_done_callback(partial(self._committed, session, payment, opened))
        try:
            await opened
            if session.record.pending:
                await self.change(session, _confirm)
        except BaseException:
            self._endings.abandon(session, commit)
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

    async def paid_up(self, session: Session) -> bool:
        """Hold a single-shot call's body while it is overdrawn. True once it may no longer be."""
        while (session.record.runs_out_at or 0) <= self._clock.now():
            session.funded = asyncio.Event()
            await session.funded.wait()
        return self._clock.now() >= (session.headers_at or 0) + meter.FUNDING_DELAY_MS

    async def change(self, session: Session, edit: Callable[[Transaction, SessionRecord], T]) -> T:
        """Edit the record of an open session. For one in memory alone, `tx` goes nowhere."""
        if not session.stored:
            if session.record.reason:
                raise SessionEnded(session.record.reason)
            record = decode_record(encode_record(session.record))
            result = edit(Transaction(lambda key: None), record)
            self._index.update(session, record)
            return result

        def write(tx: Transaction) -> T:
            record = stored_record(tx, session)
            if record is None or record.reason:
                raise SessionEnded(record.reason if record else "reservation_failed")
            result = edit(tx, record)
            tx.put(f"session/{session.id}", encode_record(record))
            return result

        return await self._store.transact(write)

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

    def _commit(self, session: Session, payment: Payment | None) -> _Commit:
        record, runner = session.record, session.runner
        limits = runner.limits
        if payment is not None:
            record.account = Account(payment.terms, payment.payer, ledger.proof_digest(payment))
            record.pending = runner.mode == PERSISTENT and payment.terms.unit == "fixed"
        if runner.mode == PERSISTENT and runner.spec.proxy:
            record.app_proxy = random_id(16)

        def write(tx: Transaction) -> ledger.Amount | None:
            amount = None
            self._slots.claim(tx, limits)
            if payment is not None and record.account is not None:
                amount = ledger.admit(tx, payment, record.account.proof, record.app)
                record.account.credited = ledger.dump(amount or 0).decode()
            if session.stored:
                record.started_at = record.active_at = self._clock.now()
                tx.put(f"session/{record.id}", encode_record(record))
                self._o2r.stage(tx, runner.id, reserved(record))
            return amount

        self._index.opening[record.token] = session
        return asyncio.ensure_future(self._store.transact(write))

    def _committed(
        self,
        session: Session,
        payment: Payment | None,
        opened: asyncio.Future[None],
        commit: _Commit,
    ) -> None:
        try:
            self._take_up(session, payment, commit)
        except (Exception, asyncio.CancelledError) as error:
            if not opened.done():
                opened.set_exception(error)
        else:
            if not opened.done():
                opened.set_result(None)

    def _take_up(self, session: Session, payment: Payment | None, commit: _Commit) -> None:
        record, index = session.record, self._index
        try:
            amount = commit.result()
        except BaseException:
            if index.opening.pop(record.token, None):
                self._slots.give_back(record.slots)
            elif index.open.get(session.id) is session:
                index.unclaimed.add(session)
            raise
        if not session.stored:
            index.appear(index.opening.pop(record.token))
        index.started(session)
        if payment is not None and amount is not None:
            self._earned(session, payment, amount)

    def _earned(self, session: Session, payment: Payment, amount: ledger.Amount) -> None:
        self._revenue.labels(session.record.app, payment.terms.rail).value += float(amount)
        if payment.on_credit is not None:
            payment.on_credit()


def _confirm(tx: Transaction, record: SessionRecord) -> None:
    record.pending = False
