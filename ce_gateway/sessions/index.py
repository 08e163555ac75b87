"""The open sessions as this process sees them, and what follows when one appears or ends."""

import asyncio
import logging
from collections import OrderedDict
from time import perf_counter

import msgspec

from ce_gateway.metrics import Metrics
from ce_gateway.plugins.dispatch import Hooks
from ce_gateway.runners import o2r
from ce_gateway.runners.registry import Registry
from ce_gateway.runners.runner import Runner
from ce_gateway.runners.spec import PERSISTENT, RunnerSpec
from ce_gateway.runtime.clock import Clock
from ce_gateway.runtime.ids import abridged
from ce_gateway.sessions.deadlines import Deadlines
from ce_gateway.sessions.session import (
    Session,
    SessionEnded,
    SessionRecord,
    UnknownSession,
    decode_record,
)
from ce_gateway.sessions.slots import Slots
from ce_gateway.store import Store
from ce_gateway.store.replicas import Replicas
from ce_gateway.trickle.channel import Channel
from ce_gateway.trickle.hub import Hub

log = logging.getLogger(__name__)

RUNNER_STOP_GRACE = 1.0
REMEMBERED_CALLS = 4096


def reserved(record: SessionRecord) -> bytes:
    return o2r.event("reserved", record.id, app_id=record.runner_id, session_token=record.token)


def released(record: SessionRecord) -> bytes:
    return o2r.event("released", record.id, app_id=record.runner_id, reason=record.reason)


class SessionIndex:
    def __init__(
        self,
        store: Store,
        clock: Clock,
        replicas: Replicas,
        registry: Registry,
        slots: Slots,
        events: o2r.O2R,
        hub: Hub,
        hooks: Hooks,
        metrics: Metrics,
    ) -> None:
        self._store = store
        self._clock = clock
        self._replicas = replicas
        self._replica = replicas.id
        self._registry = registry
        self._slots = slots
        self._o2r = events
        self._hub = hub
        self._hooks = hooks
        self._releases = metrics.counter(
            "session_releases_total", "Sessions released, of departed runners too.", ("reason",)
        )
        self.open: dict[str, Session] = {}
        self.stored: dict[str, Session] = {}
        self.deadlines = Deadlines(self.stored)
        #: Sessions that hold a slot here while their transaction runs, by token.
        self.opening: dict[str, Session] = {}
        #: Sessions that the store took although their transaction reported a fault.
        self.unclaimed: set[Session] = set()
        self.by_proxy: dict[str, Session] = {}
        self.by_channel: dict[str, Session] = {}
        #: Closed channels that another replica still drains, and its id.
        self.draining_at: dict[str, str] = {}
        self._ended_calls: OrderedDict[str, SessionRecord] = OrderedDict()

    async def start(self) -> None:
        await self._store.watch("session", self._changed)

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
            stored = await self._store.get(f"session/{session_id[:128]}")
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

    def appear(self, session: Session) -> None:
        self.open[session.id] = session
        if session.runner.registration is not None:
            session.runner.sessions[session.id] = session.record.token
        if session.stored:
            self.stored[session.id] = session
            self.deadlines.hasten(session)
            session.active_at = self._clock.now()
            self._reindex(session, None, session.record)

    def started(self, session: Session) -> None:
        """Tell the runner, the log and plugins. Only the process that opened it does."""
        record, runner = session.record, session.runner
        if runner.registration is not None:
            self._o2r.publish(runner.heartbeat_id, reserved(record))
        if record.mode == PERSISTENT:
            log.info('session %s started on runner "%s"', abridged(record.id), runner.id)
        if self._hooks.session_started.implementations:
            self._hooks.session_started.notify(session)

    def vanish(self, session: Session, record: SessionRecord) -> None:
        del self.open[session.id]
        if session.runner.sessions:
            session.runner.sessions.pop(session.id, None)
        self._slots.give_back(record.slots)
        if session.stored:
            del self.stored[session.id]
            self.unclaimed.discard(session)
            self._reindex(session, session.record, None)
        else:
            if record.proxies or record.channels:
                self._reindex(session, record, None)
            self._ended_calls[session.id] = record
            if len(self._ended_calls) > REMEMBERED_CALLS:
                self._ended_calls.popitem(last=False)
        session.record = record
        if session.streams:
            # A runner may call stop from inside its handler, before it has answered.
            grace = RUNNER_STOP_GRACE if record.reason == "runner_stop" else 0
            asyncio.get_running_loop().call_later(grace, session.cut, SessionEnded(record.reason))

    def ended(self, session: Session, record: SessionRecord) -> None:
        """Tell the runner and the log. Only the process that ended it does."""
        runner, reason = session.runner, record.reason
        if runner.registration is not None and self._is_current(runner):
            self._o2r.publish(runner.heartbeat_id, released(record))
        runner.stats["session_ends_total", reason].value += 1
        runner.stats.session_duration.observe(perf_counter() - session.began)
        self._releases.labels(reason).value += 1
        level = logging.DEBUG if reason == "completed" else logging.INFO
        if log.isEnabledFor(level):
            log.log(
                level, 'session %s on runner "%s" ended: %s', abridged(record.id), runner.id, reason
            )

    def charged(self, session: Session, reason: str, amount: int) -> None:
        """Tell plugins of its end. Only the process that closed its hold does."""
        if self._hooks.session_ended.implementations:
            self._hooks.session_ended.notify(session, reason, amount)

    def update(self, session: Session, record: SessionRecord) -> None:
        old, session.record = session.record, record
        self.deadlines.hasten(session)
        self._reindex(session, old, record)
        if session.funded is not None:
            session.funded.set()

    def _is_current(self, runner: Runner) -> bool:
        return self._registry.runners.get(runner.id, runner) is runner

    def _changed(self, session_id: str, value: bytes | None) -> None:
        session = self.open.get(session_id)
        if value is None:
            if session is not None and session.stored:  # A shared store has lost it.
                self.vanish(session, _as_ended(session.record))
            return
        record = decode_record(value)
        if session is not None and record.token == session.record.token:
            (self.vanish if record.reason else self.update)(session, record)
            return
        if session is not None:
            # After a lost connection to a shared store, only the id's newer use is reported.
            self.vanish(session, _as_ended(session.record))
        if record.reason:
            return
        if (session := self.opening.pop(record.token, None)) is None:
            spec = RunnerSpec("http://runner.invalid", record.app, record.mode)
            session = Session(record, self._registry.stand_in(record.runner_id, spec), stored=True)
            session.began -= max(self._clock.now() - record.started_at, 0) / 1000
            self._slots.take(record.slots)
            if record.owner == self._replica:
                self.unclaimed.add(session)
        session.record = record
        self.appear(session)

    def _reindex(
        self, session: Session, old: SessionRecord | None, new: SessionRecord | None
    ) -> None:
        for proxy_id in (old.app_proxy, *old.proxies) if old else ():
            self.by_proxy.pop(proxy_id, None)
        for proxy_id in filter(None, (new.app_proxy, *new.proxies) if new else ()):
            self.by_proxy[proxy_id] = session

        kept = {each.channel_name: each for each in new.channels.values()} if new else {}
        for gone in old.channels.values() if old else ():
            if gone.channel_name not in kept:
                self._close_channel(gone.channel_name, gone.home)
        for name, record in kept.items():
            self.by_channel[name] = session
            here = self._hub.channels.get(name)
            if record.home == self._replica and (here is None or here.moved):
                retained = self._hub.settings.segments
                channel = Channel(name, record.mime_type, retained, record.head)
                channel.owner = session.id
                self._hub.add(channel)
            elif record.home != self._replica and here is not None:
                here.moved = True
                self._hub.close(name)

    def _close_channel(self, name: str, home: str) -> None:
        self.by_channel.pop(name, None)
        self._hub.close(name)
        if home != self._replica and self._replicas.alive(home):
            self.draining_at[name] = home
            loop = asyncio.get_running_loop()
            loop.call_later(self._hub.settings.drain, self.draining_at.pop, name, None)


def _as_ended(record: SessionRecord) -> SessionRecord:
    return msgspec.structs.replace(record, reason="reservation_failed")
