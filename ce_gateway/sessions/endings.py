"""Releasing sessions, and charging them.

A reserved session is charged as it is released. A call's hold is left to the process that serves
the call, which alone knows what reached the client.
"""

import asyncio
import time
from collections.abc import Callable, Coroutine
from contextlib import suppress
from typing import Any

import msgspec

from ce_gateway.errors import Refusal
from ce_gateway.payments import holds
from ce_gateway.payments.cashier import Cashier, Verdict
from ce_gateway.payments.earnings import Entry
from ce_gateway.payments.sale import Opening, Sale
from ce_gateway.payments.tariffs import Served
from ce_gateway.runners.o2r import O2R
from ce_gateway.runners.spec import PERSISTENT
from ce_gateway.runtime.clock import Clock
from ce_gateway.runtime.tasks import shielded
from ce_gateway.sessions.index import SessionIndex, released
from ce_gateway.sessions.session import (
    Account,
    Session,
    SessionRecord,
    encode_record,
    hold_key,
    stored_record,
)
from ce_gateway.sessions.slots import Slots
from ce_gateway.store import Store, Transaction

REMEMBER_ENDED = 3600
REMEMBER_ENDED_CALL = 120
RETRY_SECONDS = 0.5

Recheck = Callable[[SessionRecord], bool]


class Endings:
    def __init__(
        self,
        store: Store,
        clock: Clock,
        index: SessionIndex,
        slots: Slots,
        events: O2R,
        cashier: Cashier,
    ) -> None:
        self._store = store
        self._clock = clock
        self._index = index
        self._slots = slots
        self._o2r = events
        self._cashier = cashier
        self._finishing: set[asyncio.Task[None]] = set()

    async def release(
        self, session: Session, reason: str, still: Recheck | None = None, until: int | None = None
    ) -> None:
        """End it, unless it has ended. `still` rechecks the cause against the stored record.

        `until` is when it stopped being served, if that was before now.
        """
        if session.stored:
            await shielded(self._commit(session, reason, None, still, until))
        else:
            self._end_in_memory(session, reason)

    def finish(
        self, session: Session, reason: str, verdict: Verdict | None = None
    ) -> asyncio.Task[None] | None:
        """Release a session whose request is over, however long the store takes to allow it."""
        if not session.stored:
            self._end_in_memory(session, reason)
            if verdict is None:
                return None
        return self._in_background(self._finish(session, reason, verdict))

    def fail(self, session: Session) -> asyncio.Task[None] | None:
        """`finish` a session that never served."""
        account = session.record.account
        return self.finish(session, "reservation_failed", _unserved(account))

    def abandon(
        self, session: Session, commit: asyncio.Future[Opening | None], sale: Sale | None
    ) -> None:
        """The client left, or a step failed, while `commit` was opening the session."""
        if not commit.done() or _opened(commit):
            self._in_background(self._abandon(session, commit, sale))

    async def catch_up(self) -> None:
        """Wait briefly for the releases that are under way."""
        if self._finishing:
            await asyncio.wait(self._finishing, timeout=RETRY_SECONDS)

    async def close(self) -> None:
        if self._finishing:
            _, late = await asyncio.wait(self._finishing, timeout=2)
            for task in late:
                task.cancel()

    async def _abandon(
        self, session: Session, commit: asyncio.Future[Opening | None], sale: Sale | None
    ) -> None:
        await asyncio.wait([commit])
        if _opened(commit) and (
            task := self.finish(session, "reservation_failed", _unserved(sale))
        ):
            await task

    async def _finish(self, session: Session, reason: str, verdict: Verdict | None) -> None:
        if verdict is not None and verdict.collect is not None:
            with suppress(Refusal):  # The hold then lacks the price, so nothing is charged.
                await verdict.collect()
        # Once a fixed reservation is confirmed it has been charged, so it stays the payer's.
        record = session.record
        is_fixed = record.mode == PERSISTENT and record.account and record.runs_out_at is None
        while True:
            try:
                return await self._commit(
                    session, reason, verdict, _is_pending if is_fixed else None
                )
            except Refusal:
                await asyncio.sleep(RETRY_SECONDS)

    async def _commit(
        self,
        session: Session,
        reason: str,
        verdict: Verdict | None,
        still: Recheck | None,
        until: int | None = None,
    ) -> None:
        def end(tx: Transaction) -> tuple[SessionRecord | None, Entry | None, bool]:
            record = stored_record(tx, session) if session.stored else None
            if record is None or record.reason or (still is not None and not still(record)):
                if verdict is None or (account := session.record.account) is None:
                    return None, None, False
                return None, self._cashier.close(tx, account.hold, verdict), False
            key, entry = hold_key(tx, record), None
            is_left = bool(key) and not (
                verdict or record.mode == PERSISTENT or reason == "gateway_lost"
            )
            if key and not is_left:
                entry = self._cashier.close(
                    tx, key, verdict or self._by_the_clock(record, key, reason, until)
                )
            return (
                self._store_end(tx, session.runner.heartbeat_id, record, reason, entry),
                entry,
                is_left,
            )

        record, entry, is_left = await self._store.transact(end)
        if entry is not None:
            self._cashier.closed(entry)
        if record is not None:
            self._index.ended(session, record)
            if not is_left:
                self._index.charged(session, reason, record.charged)
        elif entry is not None:
            self._index.charged(session, session.record.reason or reason, entry.amount)

    def _by_the_clock(
        self, record: SessionRecord, key: str, reason: str, until: int | None
    ) -> Verdict | None:
        if not key.startswith(holds.OF_SESSIONS):
            return None
        elapsed = (self._clock.now() if until is None else until) - record.started_at
        return Verdict(
            Served.ALL if elapsed >= 0 and not record.pending else Served.NOTHING, reason, elapsed
        )

    def _store_end(
        self,
        tx: Transaction,
        heartbeat_id: str,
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
        record = msgspec.structs.replace(
            record, reason=reason, charged=charged, proxies={}, channels={}
        )
        tx.put(f"session/{record.id}", encode_record(record), keep_until)
        self._slots.unclaim(tx, record.slots)
        self._o2r.stage(tx, heartbeat_id, released(record))
        return record

    def _end_in_memory(self, session: Session, reason: str) -> None:
        record = session.record
        if not record.reason:
            record.reason = reason
            self._index.vanish(session, record)
            self._index.ended(session, record)
            if record.account is None:
                self._index.charged(session, reason, 0)

    def _in_background(self, work: Coroutine[Any, Any, None]) -> asyncio.Task[None]:
        task = asyncio.create_task(work)
        self._finishing.add(task)
        task.add_done_callback(self._finishing.discard)
        return task


def _unserved(paid: Account | Sale | None) -> Verdict | None:
    if paid is None:
        return None
    return Verdict(Served.NOTHING, "reservation_failed", unserved_proof=paid.proof)


def _opened(commit: asyncio.Future[Opening | None]) -> bool:
    if commit.cancelled() or commit.exception() is not None:
        return False
    opening = commit.result()
    return opening is None or opening.held is not None


def _is_pending(record: SessionRecord) -> bool:
    return record.pending
