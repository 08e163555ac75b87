"""Opening and changing sessions.

A session is stored if it can outlive one request of one process: it is persistent, charged by the
second, or among replicas. Any other lives in memory alone, so a free call never waits for a disk.
"""

import asyncio
from collections.abc import Callable
from functools import partial
from typing import TypeVar

from ce_gateway.money import dump_units
from ce_gateway.payments import collection
from ce_gateway.payments.cashier import Cashier, Verdict
from ce_gateway.payments.earnings import Entry
from ce_gateway.payments.sale import LowBalance, Opening, Sale
from ce_gateway.payments.tariffs import Served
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
_Commit = asyncio.Future[Opening | None]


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
        cashier: Cashier,
    ) -> None:
        self._store = store
        self._clock = clock
        self._replicas = replicas
        self._index = index
        self._slots = slots
        self._endings = endings
        self._o2r = events
        self._cashier = cashier

    async def require_room(self, runner: Runner) -> None:
        """Raise `CapacityExhausted`, unless a release that is under way makes room."""
        if self._slots.free(runner):
            return
        await self._endings.catch_up()
        await self._slots.catch_up()
        if not self._slots.free(runner):
            raise CapacityExhausted

    async def open(self, runner: Runner, sale: Sale | None) -> Session:
        """Take a slot and the hold together, or neither. Raises `LowBalance`."""
        timed = sale is not None and sale.tariff.is_timed
        stored = runner.mode == PERSISTENT or timed or self._slots.in_store
        if stored:
            await self._replicas.wake()
        if not self._slots.free(runner):
            raise CapacityExhausted
        session = self._take_slot(runner, sale.payment.terms.manifest_id if sale else "", stored)
        if sale is None and not stored:
            self._index.appear(session)
            self._index.started(session)
            return session
        # The commit and what follows it go on if the client leaves, which cancels only `opened`.
        opened = asyncio.get_running_loop().create_future()
        commit = self._commit(session, sale)
        commit.add_done_callback(partial(self._committed, session, sale, opened))
        try:
            await opened
            if sale is not None and session.record.pending:
                await collection.collect(self._store, sale)
                await shielded(self._confirm(session, sale))
        except BaseException:
            self._endings.abandon(session, commit, sale)
            raise
        return session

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

    def _commit(self, session: Session, sale: Sale | None) -> _Commit:
        record, runner = session.record, session.runner
        limits, is_reserved = runner.limits, runner.mode == PERSISTENT
        if sale is not None:
            payment, timed = sale.payment, sale.tariff.is_timed
            sale.key = self._cashier.new_key(outlives_request=is_reserved and timed)
            # After a crash, one that is collected late may have moved money, so it stays spent.
            proof = sale.proof if payment.collect is None else ""
            record.account = Account(payment.terms, payment.payer, proof, "0", sale.key, sale.draws)
            record.pending, session.payer = is_reserved and not timed, payment.payer
        if is_reserved and runner.registration is not None and runner.registration.spec is None:
            record.runner_url = runner.spec.runner_url
        if is_reserved and runner.spec.proxy:
            record.app_proxy = random_id(16)

        def write(tx: Transaction) -> Opening | None:
            opening = None
            self._slots.claim(tx, limits)
            if sale is not None and record.account is not None:
                opening = sale.open(tx)
                if opening.held is None:
                    self._slots.unclaim(tx, limits)
                    return opening
                record.account.credited = dump_units(opening.held)
            if session.stored:
                record.started_at = record.active_at = self._clock.now()
                tx.put(f"session/{record.id}", encode_record(record))
                self._o2r.stage(tx, runner.heartbeat_id, reserved(record))
            return opening

        self._index.opening[record.token] = session
        return asyncio.ensure_future(self._store.transact(write))

    async def _confirm(self, session: Session, sale: Sale) -> None:
        """A reservation at a fixed price has been served once its client can be told of it."""

        def charge(tx: Transaction, record: SessionRecord) -> Entry:
            entry = self._cashier.close(tx, sale.key, Verdict(Served.ALL, "reserved"))
            if entry is None:
                raise SessionEnded("reservation_failed")
            record.pending, record.charged = False, entry.amount
            return entry

        self._cashier.closed(await self.change(session, charge))

    def _committed(
        self,
        session: Session,
        sale: Sale | None,
        opened: asyncio.Future[None],
        commit: _Commit,
    ) -> None:
        try:
            self._take_up(session, sale, commit)
        except (Exception, asyncio.CancelledError) as error:
            if not opened.done():
                opened.set_exception(error)
        else:
            if not opened.done():
                opened.set_result(None)

    def _take_up(self, session: Session, sale: Sale | None, commit: _Commit) -> None:
        record, index = session.record, self._index
        try:
            if (opening := commit.result()) is not None and sale is not None:
                sale.opening = opening
                self._cashier.opened(sale)
                if opening.held is None:
                    raise LowBalance
        except BaseException:
            if index.opening.pop(record.token, None):
                self._slots.give_back(record.slots)
            elif index.open.get(session.id) is session:
                index.unclaimed.add(session)
            raise
        if not session.stored:
            index.appear(index.opening.pop(record.token))
        index.started(session)
