"""Every known runner. Dynamic ones live in the store; this is each replica's view of it."""

import hashlib
import logging
import time
from collections.abc import Callable, Iterable
from operator import attrgetter

import msgspec

from ce_gateway.errors import Refusal
from ce_gateway.metrics import Metrics
from ce_gateway.plugins.dispatch import Hooks
from ce_gateway.runners.o2r import O2R
from ce_gateway.runners.prices import check_price
from ce_gateway.runners.registration import (
    Heartbeat,
    Registration,
    decode_registration,
    require_newer,
    with_draining,
)
from ce_gateway.runners.rules import check_fit, generated_id
from ce_gateway.runners.runner import Runner
from ce_gateway.runners.spec import PERSISTENT, InvalidRunner, RunnerSpec
from ce_gateway.runners.static import StaticRunner
from ce_gateway.runtime.clock import Clock
from ce_gateway.runtime.ids import random_id, same_secret
from ce_gateway.settings.core import OrchestratorSettings
from ce_gateway.store import Store, Transaction

log = logging.getLogger(__name__)

DRAINED = "drained"


class UnknownRunner(Exception):
    pass


class BadCredential(Exception):
    pass


class StaticRunnerId(Exception):
    pass


class TooManyRunners(Exception):
    pass


def digest(secret: str) -> str:
    return hashlib.sha256(secret.encode(errors="surrogateescape")).hexdigest()


class Registry:
    def __init__(
        self,
        settings: OrchestratorSettings,
        store: Store,
        clock: Clock,
        hooks: Hooks,
        metrics: Metrics,
        o2r: O2R,
    ) -> None:
        self._store = store
        self._clock = clock
        self._hooks = hooks
        self._metrics = metrics
        self._o2r = o2r
        self._ttl = round(settings.heartbeat_ttl * 1000)
        self._credentials: set[str] = set()
        self._registrations: dict[str, Registration] = {}
        self._drained: set[str] = set()
        #: By their ids in routes. Each app of a runner that has several is one.
        self.runners: dict[str, Runner] = {}
        self.configure(settings)

    def configure(self, settings: OrchestratorSettings) -> None:
        self._settings, secret = settings, settings.bootstrap_secret
        self._bootstrap = secret.get_secret_value() if secret else ""
        self._drain = round(settings.drain_timeout * 1000)
        for runner in self.runners.values():
            if runner.settings != settings:
                runner.settings = settings
                runner.describe(runner.spec)

    async def start(self) -> None:
        await self._store.watch(DRAINED, self._drain_changed)
        await self._store.watch("runner", self._changed)

    @property
    def has_dynamic(self) -> bool:
        return bool(self._credentials)

    def usable(self, runner: Runner) -> bool:
        return (
            runner.healthy
            and not runner.departure
            and runner.serving
            and (runner.registration is None or self._clock.now() <= runner.expires_at)
        )

    def on_offer(self, runner: Runner) -> bool:
        """Whether it takes new sessions."""
        return runner.ready and not (runner.retired or runner.drained) and self.usable(runner)

    def listed(self) -> list[Runner]:
        return list(filter(self.on_offer, self.runners.values()))

    async def available(self, runner_id: str, mode: str) -> Runner:
        runner = self.runners.get(runner_id)
        if runner is None or not self.on_offer(runner):
            await self._store.sync()
            runner = self.runners.get(runner_id)
            if runner is None or not self.on_offer(runner):
                raise UnknownRunner("the runner is unknown or not ready")
        if runner.mode != mode:
            route = "reserve a session" if runner.mode == PERSISTENT else "call it at .../app"
            raise Refusal(400, f"the runner is {runner.mode}; {route}", reason="wrong_mode")
        return runner

    def stand_in(self, runner_id: str, spec: RunnerSpec) -> Runner:
        """The runner of a stored session, or an unusable one if this replica does not know it."""
        runner = self.runners.get(runner_id)
        if runner is None:
            runner = self._new(runner_id)
            runner.describe(spec)
            runner.retired, runner.healthy = True, False
        return runner

    async def authenticate(self, credential: str) -> None:
        """Refuse a stranger before the body is read."""
        if same_secret(credential, self._bootstrap) or digest(credential) in self._credentials:
            return
        await self._store.sync()
        if digest(credential) not in self._credentials:
            raise BadCredential("invalid authorization")

    async def heartbeat(self, credential: str, beat: Heartbeat) -> tuple[str, Registration, str]:
        """Register or update. Returns the id, what is stored, and a new runner's secret."""
        runner_id = beat.runner_id or generated_id(random_id(8), beat.spec, self._settings)
        for member_id, spec in (beat.apps if beat.spec is None else {runner_id: beat.spec}).items():
            await self._check(member_id, spec)
        secret, o2r = random_id(52), f"{runner_id}-{random_id(16)}-o2r"

        def write(tx: Transaction) -> Registration:
            stored, now = tx.get(f"runner/{runner_id}"), self._clock.now()
            old = decode_registration(stored) if stored else None
            if old and not self._expired(old):
                if not same_secret(digest(credential), old.secret_digest):
                    raise BadCredential("invalid authorization")
                if (old.spec is None) != (beat.spec is None):
                    raise InvalidRunner("to begin or stop sending apps, register again")
                require_newer(old, beat.seq)
                apps = with_draining(old.apps, beat.apps, now, self._busy(old, now))
                new = Registration(
                    beat.spec, old.secret_digest, old.o2r, old.epoch, now, apps, beat.seq
                )
            elif not same_secret(credential, self._bootstrap):
                raise BadCredential("invalid authorization")
            else:
                self._o2r.discard(tx, runner_id)
                new = Registration(beat.spec, digest(secret), o2r, self._o2r.epoch, now)
                new.apps = with_draining({}, beat.apps, now, set())
                new.unconfirmed = beat.spec is None
            self._store_change(tx, runner_id, old, new)
            return new

        registration = await self._store.transact(write)
        return runner_id, registration, secret if registration.o2r == o2r else ""

    async def unregister(self, runner_id: str, credential: str) -> None:
        await self._store.sync()
        if runner_id not in self.runners and runner_id not in self._registrations:
            raise UnknownRunner("the runner is unknown")

        def is_own(stored: Registration) -> bool:
            return same_secret(digest(credential), stored.secret_digest)

        if not await self._remove(runner_id, is_own):
            raise BadCredential("invalid authorization")

    async def sweep(self, in_use: Callable[[Runner], bool]) -> None:
        """Remove runners past their TTL, and retired ones whose last session has ended."""
        for runner_id, registration in list(self._registrations.items()):
            if self._expired(registration):
                await self._remove(runner_id, self._expired)
        for runner in [each for each in self.runners.values() if each.retired]:
            if not in_use(runner):
                self._depart(runner, "runner_unregistered")

    def load_static(self, statics: Iterable[StaticRunner]) -> None:
        wanted = {static.id: static for static in statics}
        for runner in self.runners.values():
            runner.retired = runner.registration is None and runner.id not in wanted
        for static in wanted.values():
            runner = self.runners.get(static.id) or self._new(static.id)
            if runner.static is None or not static.health_url:
                runner.healthy = not static.health_url
            if runner.static != static:
                runner.static = static
                runner.describe(static.spec)

    async def _check(self, member_id: str, spec: RunnerSpec) -> None:
        known = self.runners.get(member_id)
        if known and known.registration is None and (known.static or not known.retired):
            raise StaticRunnerId("that id belongs to a static runner")
        check_fit(member_id, spec, self._settings)
        priced = attrgetter("price_info", "states_price", "app")
        if known is None or priced(known.spec) != priced(spec):
            await check_price(self._hooks, member_id, spec)

    def _busy(self, registration: Registration, now: int) -> set[str]:
        return {
            app_id
            for app_id, app in registration.apps.items()
            if (runner := self.runners.get(app_id)) and runner.sessions
            if app.omitted_at is None or now - app.omitted_at < self._drain
        }

    def _store_change(
        self, tx: Transaction, runner_id: str, old: Registration | None, new: Registration | None
    ) -> None:
        """Apps' ids and the older runners' own are one set of names, since routes hold either."""
        had, has = (each.members(runner_id).keys() if each else set() for each in (old, new))
        for member_id in has - had:
            other = tx.get(f"runner/{member_id}") if member_id != runner_id else None
            if tx.get(f"app/{member_id}") or (other and decode_registration(other).spec):
                raise Refusal(409, f'another runner has the id "{member_id}"', reason="id_taken")
        had, has = (each.apps.keys() if each else set() for each in (old, new))
        for app_id in had - has:
            tx.delete(f"app/{app_id}")
        for app_id in has - had:
            tx.put(f"app/{app_id}", runner_id.encode())
        if growth := (new.weight if new else 0) - (old.weight if old else 0):
            count = int(tx.get("count/runners") or 0) + growth
            if growth > 0 and count > self._settings.max_runners:
                raise TooManyRunners("the orchestrator has reached its limit of runners")
            tx.put("count/runners", b"%d" % max(count, 0))
        if new is None:
            tx.delete(f"runner/{runner_id}")
        else:
            tx.put(f"runner/{runner_id}", msgspec.json.encode(new))

    def _expired(self, registration: Registration) -> bool:
        return self._clock.now() - registration.seen_at > self._ttl

    async def _remove(self, runner_id: str, allowed: Callable[[Registration], bool]) -> bool:
        def delete(tx: Transaction) -> bool:
            stored = tx.get(f"runner/{runner_id}")
            if stored is None or not allowed(decode_registration(stored)):
                return False
            self._store_change(tx, runner_id, decode_registration(stored), None)
            return True

        return await self._store.transact(delete)

    def _changed(self, runner_id: str, value: bytes | None) -> None:
        old = self._registrations.pop(runner_id, None)
        new = decode_registration(value) if value else None
        members = new.members(runner_id) if new else {}
        is_same = old is not None and new is not None and old.o2r == new.o2r
        if old is not None:
            lapsed = not is_same and (new is not None or self._expired(old))
            for member_id in old.members(runner_id).keys() - (members.keys() if is_same else ()):
                if (runner := self.runners.get(member_id)) and runner.registration is old:
                    self._depart(runner, "runner_expired" if lapsed else "runner_unregistered")
            if not is_same:
                self._credentials.discard(old.secret_digest)
                self._o2r.close(runner_id)
        if new is None:
            return
        self._registrations[runner_id] = new
        if not is_same:
            self._credentials.add(new.secret_digest)
            self._o2r.open(runner_id, new)
        for member_id, app in members.items():
            self._update(member_id, runner_id, new, app.spec)

    def _update(self, member_id: str, host: str, new: Registration, spec: RunnerSpec) -> None:
        runner = self.runners.get(member_id)
        if runner and runner.static:
            return  # This replica's file wins over a registration made through another.
        if runner and (old := runner.registration) is None:
            self._depart(runner, "runner_unregistered")
            runner = None
        if runner is None:
            runner = self._new(member_id)
            runner.heartbeat_id, old = host, None
            log.info('runner "%s" registered for app "%s"', member_id, spec.app)
        runner.registration, runner.expires_at = new, new.seen_at + self._ttl
        if old is None or (runner.spec, old.unconfirmed) != (spec, new.unconfirmed):
            runner.describe(spec)
        runner.stats["runner_events_total", "heartbeat" if old else "registered"].value += 1
        runner.stats["runner_last_heartbeat_timestamp_seconds",].value = time.time()

    def _new(self, runner_id: str) -> Runner:
        runner = self.runners[runner_id] = Runner(runner_id, self._settings, self._metrics)
        runner.drained = runner_id in self._drained
        return runner

    def _drain_changed(self, runner_id: str, value: bytes | None) -> None:
        (self._drained.discard if value is None else self._drained.add)(runner_id)
        if runner := self.runners.get(runner_id):
            runner.drained = value is not None

    def _depart(self, runner: Runner, reason: str) -> None:
        del self.runners[runner.id]
        runner.departure = reason
        runner.stats.drop()
        log.info('runner "%s" removed: %s', runner.id, reason)
