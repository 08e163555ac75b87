"""Ends the sessions that nobody stops: idle, unpaid, blocked, or left by a runner or replica."""

import asyncio
from collections.abc import Awaitable

from ce_gateway.apps.spec import PERSISTENT
from ce_gateway.livepeer.session import Session, SessionRecord
from ce_gateway.livepeer.sessions import Sessions
from ce_gateway.payments.tariffs import DRAW_AHEAD_MS
from ce_gateway.routing.blocks import Blocks
from ce_gateway.runtime.tasks import all_of
from ce_gateway.store import StoreUnavailable, Transaction

NEVER = 1 << 62
SESSIONS_PER_TURN = 2000
#: More than one look after a new block, for sessions that were still being opened.
BLOCK_ROUNDS = 10


class Sweeper:
    def __init__(self, sessions: Sessions, blocks: Blocks) -> None:
        self._sessions = sessions
        calls = sessions.calls
        self._clock, self._replicas = calls.clock, calls.replicas
        self._blocks = blocks
        self._blocks_seen = self._rounds_left = 0
        self._idle = round(calls.fleet.settings.session_idle_timeout * 1000) or NEVER
        # Replicas tell each other of traffic four times in an idle timeout, and wait to be sure.
        self._report_every = self._idle // 4 if calls.backlog.store.shared else 0
        self._idle += self._report_every and self._report_every + 1000

    async def sweep(self) -> None:
        sessions = self._sessions
        now = self._clock.now()
        work: list[Awaitable[object]] = [
            sessions.release(each, "reservation_failed") for each in sessions.unclaimed
        ]
        for runner, own in sessions.by_runner.items():
            if runner.is_lost:
                reason = runner.departure or "runner_unhealthy"
                work += (sessions.release(each, reason) for each in own.values())
        for session in sessions.deadlines.due(now):
            if not session.runner.is_lost and (step := self._review(session, now)) is not None:
                work.append(step)
        await all_of(work)

    def cut_unmetered(self) -> None:
        for session in filter(self._sessions.is_cut_off, self._sessions.stored.values()):
            session.cut(StoreUnavailable())

    async def end_blocked(self) -> None:
        """Blocking cuts a client's streams at once. Its sessions must stop being charged too."""
        blocks = self._blocks
        if self._blocks_seen != blocks.added:
            self._blocks_seen, self._rounds_left = blocks.added, BLOCK_ROUNDS
        if not self._rounds_left:
            return
        for count, session in enumerate(list(self._sessions.open.values()), 1):
            if blocks.has_payer(session.payer) or blocks.has_address(session.client_ip):
                await self._sessions.release(session, "blocked")
            elif not count % SESSIONS_PER_TURN:
                await asyncio.sleep(0)
        self._rounds_left -= 1

    def _review(self, session: Session, now: int) -> Awaitable[object] | None:
        """What to do about a stored session. If nothing, set when to look again."""
        record, release = session.record, self._sessions.release
        if record.owner != self._replicas.id and (reason := _without_its_owner(session)):
            return None if self._replicas.alive(record.owner) else release(session, reason)
        if record.mode != PERSISTENT:
            session.due = NEVER
            return None

        def unpaid_at(record: SessionRecord) -> int:
            return record.hourly.runs_out_at if record.hourly else NEVER

        def idle_at(record: SessionRecord) -> int:
            return self._idle + (
                now if session.streams else max(session.active_at, record.active_at)
            )

        draw_at = NEVER
        if record.hourly and record.hourly.draws:
            draw_at = max(unpaid_at(record) - DRAW_AHEAD_MS, session.drawn_at + 1000)
            # One last try once it has run out. More would keep a slow sweep from ever ending it.
            if draw_at <= now and session.drawn_at < unpaid_at(record):
                session.drawn_at = now
                return self._sessions.fund(session)
        if unpaid_at(record) <= now:
            return release(session, "insufficient_funds", lambda stored: unpaid_at(stored) <= now)
        if idle_at(record) <= now:
            return release(session, "idle", lambda stored: idle_at(stored) <= now)
        session.due = min(unpaid_at(record), idle_at(record), draw_at)
        return self._report_traffic(session, now) if self._report_every else None

    def _report_traffic(self, session: Session, now: int) -> Awaitable[None] | None:
        session.due = min(session.due, now + self._report_every)
        active_at = now if session.streams else session.active_at
        stored = session.record.active_at
        if active_at <= stored:
            return None
        if now - stored < self._report_every:
            session.due = min(session.due, stored + self._report_every)
            return None

        def note(tx: Transaction, record: SessionRecord) -> None:
            record.active_at = max(record.active_at, active_at)

        return self._sessions.change(session, note)


def _without_its_owner(session: Session) -> str:
    """Why it must end if the process that opened it dies. Empty if any can serve it."""
    if session.mode != PERSISTENT or session.record.is_restored:
        return "gateway_lost"
    if session.record.pending:
        return "reservation_failed"
    return "runner_unregistered" if session.runner.is_stand_in else ""
