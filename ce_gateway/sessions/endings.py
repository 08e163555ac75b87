"""Releasing sessions, and letting a fixed fee that bought nothing be used again."""

import asyncio
import time
from collections.abc import Awaitable, Callable, Coroutine
from typing import Any

import msgspec

from ce_gateway.errors import Refusal
from ce_gateway.payments import ledger
from ce_gateway.runners.o2r import O2R
from ce_gateway.runners.spec import PERSISTENT
from ce_gateway.runtime.clock import Clock
from ce_gateway.runtime.tasks import shielded
from ce_gateway.sessions.index import SessionIndex, released
from ce_gateway.sessions.session import Session, SessionRecord, encode_record, stored_record
from ce_gateway.sessions.slots import Slots
from ce_gateway.store import Store, Transaction

REMEMBER_ENDED = 3600
REMEMBER_ENDED_CALL = 120
RETRY_SECONDS = 0.5


class Endings:
    def __init__(
        self, store: Store, clock: Clock, index: SessionIndex, slots: Slots, events: O2R
    ) -> None:
        self._store = store
        self._clock = clock
        self._index = index
        self._slots = slots
        self._o2r = events
        self._finishing: set[asyncio.Task[None]] = set()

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
            record = stored_record(tx, session)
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
            self._slots.unclaim(tx, record.slots)
            self._o2r.stage(tx, record.runner_id, released(record))
            return record

        async def commit() -> None:
            if (record := await self._store.transact(end)) is not None:
                self._index.ended(session, record)

        await shielded(commit())

    def finish(self, session: Session, reason: str, served: bool) -> asyncio.Task[None] | None:
        """Release a session whose request is over, however long the store takes to allow it."""
        if not session.stored:
            self._end_in_memory(session, reason, served)
            if served or session.record.account is None:
                return None
        return self._in_background(self._finish(session, reason, served))

    def abandon(self, session: Session, commit: asyncio.Future[Any]) -> None:
        """The client left, or a step failed, while `commit` was opening the session."""
        if not commit.done() or _succeeded(commit):
            self._in_background(self._abandon(session, commit))

    async def catch_up(self) -> None:
        """Wait briefly for the releases that are under way."""
        if self._finishing:
            await asyncio.wait(self._finishing, timeout=RETRY_SECONDS)

    async def close(self) -> None:
        if self._finishing:
            _, late = await asyncio.wait(self._finishing, timeout=2)
            for task in late:
                task.cancel()

    async def _abandon(self, session: Session, commit: asyncio.Future[Any]) -> None:
        await asyncio.wait([commit])
        if _succeeded(commit):
            await self._finish(session, "reservation_failed", served=False)

    async def _finish(self, session: Session, reason: str, served: bool) -> None:
        # Once a fixed reservation is confirmed it may have served, so it stays the payer's.
        is_fixed = session.terms is not None and session.terms.unit == "fixed"
        still = _is_pending if is_fixed and session.mode == PERSISTENT else None
        await self._retry(lambda: self.release(session, reason, served, still))
        if is_fixed and not served:
            await self._retry(lambda: self._store.transact(lambda tx: _refund(tx, session)))

    async def _retry(self, attempt: Callable[[], Awaitable[None]]) -> None:
        while True:
            try:
                return await attempt()
            except Refusal:
                await asyncio.sleep(RETRY_SECONDS)

    def _end_in_memory(self, session: Session, reason: str, served: bool) -> None:
        record = session.record
        if not record.reason:
            record.reason, record.charged = reason, record.charge(0, served)
            self._index.vanish(session, record)
            self._index.ended(session, record)

    def _in_background(self, work: Coroutine[Any, Any, None]) -> asyncio.Task[None]:
        task = asyncio.create_task(work)
        self._finishing.add(task)
        task.add_done_callback(self._finishing.discard)
        return task


def _succeeded(commit: asyncio.Future[Any]) -> bool:
    return not commit.cancelled() and commit.exception() is None


def _is_pending(record: SessionRecord) -> bool:
    return record.pending


def _refund(tx: Transaction, session: Session) -> None:
    """Marked by token, because a retry after an uncertain commit must not refund twice."""
    account, done = session.record.account, f"refunded/{session.record.token}"
    if session.mode == PERSISTENT and not (
        (record := stored_record(tx, session)) and record.pending
    ):
        return
    if account is not None and tx.get(done) is None:
        ledger.leave_unserved(tx, account.terms, account.proof)
        if session.stored:
            tx.put(done, b"", account.terms.expires_at + ledger.CLOCK_MARGIN)
