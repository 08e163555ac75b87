"""Ends the sessions that nobody stops: idle, unpaid, or left by their runner or replica."""

import asyncio
from collections.abc import Coroutine
from contextlib import suppress
from typing import Any

from ce_gateway.errors import Refusal
from ce_gateway.payments import tariffs
from ce_gateway.runners.registry import Registry
from ce_gateway.runners.runner import FAILURES_TO_HIDE, Runner
from ce_gateway.runners.spec import PERSISTENT
from ce_gateway.runtime.clock import Clock
from ce_gateway.sessions.endings import Endings
from ce_gateway.sessions.funding import Funding
from ce_gateway.sessions.index import SessionIndex
from ce_gateway.sessions.lifecycle import Sessions
from ce_gateway.sessions.session import Session, SessionRecord
from ce_gateway.settings.core import OrchestratorSettings
from ce_gateway.store import Store, StoreUnavailable, Transaction
from ce_gateway.store.replicas import Replicas

NEVER = 1 << 62
DRAW_AHEAD_MS = 5000
_Work = Coroutine[Any, Any, None]


class Sweeper:
    def __init__(
        self,
        settings: OrchestratorSettings,
        store: Store,
        clock: Clock,
        replicas: Replicas,
        registry: Registry,
        index: SessionIndex,
        sessions: Sessions,
        funding: Funding,
        endings: Endings,
    ) -> None:
        self._store = store
        self._clock = clock
        self._replicas = replicas
        self._registry = registry
        self._index = index
        self._sessions = sessions
        self._funding = funding
        self._endings = endings
        self._check_every = round(settings.heartbeat_interval * 1000)
        self._grace = settings.store_grace
        self._idle = round(settings.session_idle_timeout * 1000) or NEVER
        self._known: set[Runner] = set()

    def cut_off(self, session: Session) -> bool:
        """Whether the store has been away too long for this session to go on unmetered."""
        return (
            self._store.fault is not None
            and self._clock.unconfirmed_for > self._grace
            and self._needs_store(session)
        )

    async def guard(self) -> None:
        """Apart from `sweep`, which waits for the very store whose absence this looks for."""
        if self._store.fault is not None:
            for session in filter(self.cut_off, self._index.stored.values()):
                session.cut(StoreUnavailable())

    async def sweep(self) -> None:
        index, now = self._index, self._clock.now()
        for session in list(index.unclaimed):
            index.unclaimed.discard(session)
            self._endings.fail(session)
        work = [self._leave(session, reason) for session, reason in self._without_runner()]
        for session in index.deadlines.due(now):
            if (step := self._review(session, now)) is not None:
                work.append(step)
        for outcome in await asyncio.gather(*work, return_exceptions=True):
            if isinstance(outcome, BaseException) and not isinstance(outcome, Refusal):
                raise outcome

    def held_by_sessions(self) -> set[str]:
        accounts = (session.record.account for session in self._index.stored.values())
        return {account.hold for account in accounts if account}

    async def end_calls(self) -> None:
        """At shutdown. Persistent sessions stay in the store for the next start."""
        for session in list(self._index.open.values()):
            if session.mode != PERSISTENT and session.record.owner == self._replicas.id:
                with suppress(StoreUnavailable):
                    await self._endings.release(session, "shutdown")
        await asyncio.sleep(0.01)  # For their clients and runners to be told.

    def _without_runner(self) -> list[tuple[Session, str]]:
        self._known.update(self._registry.runners.values())
        lost = {
            runner
            for runner in self._known
            if runner.departure or (not runner.healthy and runner.failed_checks >= FAILURES_TO_HIDE)
        }
        found = [each for each in self._index.open.values() if each.runner in lost] if lost else []
        self._known -= lost.difference(session.runner for session in found)
        return [(session, session.runner.departure or "runner_unhealthy") for session in found]

    def _leave(self, session: Session, reason: str) -> _Work:
        """The time that it took to notice a dead runner was not served, unless a stream was."""
        runner, until = session.runner, None
        if reason == "runner_expired" and runner.registration and not session.streams:
            until = max(runner.registration.seen_at, session.served_at, session.record.started_at)
        elif reason == "runner_unhealthy" and not session.streams:
            last_passed = self._clock.now() - runner.failed_checks * self._check_every
            until = max(last_passed, session.served_at, session.record.started_at)
        return self._endings.release(session, reason, until=until)

    def _review(self, session: Session, now: int) -> _Work | None:
        """What to do about a stored session. If nothing, set when to look again."""
        record, runner = session.record, session.runner
        ours = record.owner == self._replicas.id
        if runner.departure:
            return self._leave(session, runner.departure)
        if record.pending and not ours:
            if not self._replicas.alive(record.owner):
                session.due = now + 5000
                self._endings.fail(session)
            return None
        if not ours and (record.mode != PERSISTENT or (runner.retired and not runner.static)):
            # Only its owner drives a call, or knows a runner that our file lacks.
            if self._replicas.alive(record.owner):
                return None
            gone = "runner_unregistered" if record.mode == PERSISTENT else "gateway_lost"
            return self._endings.release(session, gone)

        def unpaid_at(record: SessionRecord) -> int:
            runs_out = record.runs_out_at
            if runs_out is None or record.mode == PERSISTENT:
                return NEVER if runs_out is None else runs_out
            return tariffs.cut_off_at(runs_out, session.headers_at)

        def idle_at(record: SessionRecord) -> int:
            if record.mode != PERSISTENT:
                return NEVER
            last = now if session.streams else max(session.active_at, record.active_at)
            return last + self._idle + self._idle_margin()

        runs_out, draw_at = record.runs_out_at, NEVER
        if runs_out is not None and record.account is not None and record.account.draws:
            draw_at = max(runs_out - DRAW_AHEAD_MS, session.drawn_at + 1000)
            # One last try once it has run out. More would keep a slow sweep from ever ending it.
            if draw_at <= now and session.drawn_at < unpaid_at(record):
                session.drawn_at = now
                return self._funding.draw(session)
        if unpaid_at(record) <= now:
            return self._endings.release(
                session, "insufficient_funds", still=lambda r: unpaid_at(r) <= now
            )
        if idle_at(record) <= now:
            return self._endings.release(session, "idle", still=lambda r: idle_at(r) <= now)
        session.due = min(unpaid_at(record), idle_at(record), draw_at)
        return self._report_traffic(session, now)

    def _needs_store(self, session: Session) -> bool:
        return session.record.runs_out_at is not None

    def _idle_margin(self) -> int:
        return 0

    def _report_traffic(self, session: Session, now: int) -> _Work | None:
        return None


class SharedSweeper(Sweeper):
    """Replicas tell each other of traffic four times in an idle timeout, and wait to be sure."""

    @property
    def _report_every(self) -> int:
        return self._idle // 4

    def _needs_store(self, session: Session) -> bool:
        return True

    def _idle_margin(self) -> int:
        return self._report_every + 1000

    def _report_traffic(self, session: Session, now: int) -> _Work | None:
        session.due = min(session.due, now + self._report_every)
        if session.record.mode != PERSISTENT:
            return None
        active_at = now if session.streams else session.active_at
        stored = session.record.active_at
        if active_at <= stored or now - stored < self._report_every:
            if active_at > stored:
                session.due = min(session.due, stored + self._report_every)
            return None

        def note(tx: Transaction, record: SessionRecord) -> None:
            record.active_at = max(record.active_at, active_at)

        return self._sessions.change(session, note)
