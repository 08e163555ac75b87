"""Every known runner. Dynamic ones live in the store; this is each replica's view of it."""

import hashlib
import logging
import time
from collections.abc import Callable, Iterable

import msgspec

from ce_gateway.errors import ConfigError, Refusal
from ce_gateway.metrics import Metrics
from ce_gateway.plugins.dispatch import Hooks
from ce_gateway.runners.o2r import O2R
from ce_gateway.runners.rules import check_fit, generated_id
from ce_gateway.runners.runner import Registration, Runner
from ce_gateway.runners.spec import PERSISTENT, InvalidRunner, RunnerSpec
from ce_gateway.runners.static import StaticRunner
from ce_gateway.runtime.clock import Clock
from ce_gateway.runtime.ids import ID, random_id, same_secret
from ce_gateway.settings.core import OrchestratorSettings
from ce_gateway.store import Store, Transaction

log = logging.getLogger(__name__)
_decode = msgspec.json.Decoder(Registration).decode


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
        self._settings = settings
        self._store = store
        self._clock = clock
        self._hooks = hooks
        self._metrics = metrics
        self._o2r = o2r
        self._ttl = round(settings.heartbeat_ttl * 1000)
        secret = settings.bootstrap_secret
        self._bootstrap = secret.get_secret_value() if secret else ""
        self._credentials: set[str] = set()
        self.runners: dict[str, Runner] = {}

    async def start(self) -> None:
        await self._store.watch("runner", self._changed)

    @property
    def has_dynamic(self) -> bool:
        return bool(self._credentials)

    def usable(self, runner: Runner) -> bool:
        return (
            runner.healthy
            and not runner.departure
            and runner.ready
            and (runner.registration is None or self._clock.now() <= runner.expires_at)
        )

    def on_offer(self, runner: Runner) -> bool:
        """Whether it takes new sessions."""
        return not runner.retired and self.usable(runner)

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
            runner = self.runners[runner_id] = Runner(runner_id, self._settings, self._metrics)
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

    async def heartbeat(
        self, credential: str, runner_id: str, spec: RunnerSpec
    ) -> tuple[str, Registration, str]:
        """Register or update. Returns the id, what is stored, and a new runner's secret."""
        if runner_id and not ID.fullmatch(runner_id):
            raise InvalidRunner('runner_id must be 1 to 128 letters, digits, "_" and "-"')
        runner_id = runner_id or generated_id(random_id(8), spec, self._settings)
        known = self.runners.get(runner_id)
        if known and known.registration is None and (known.static or not known.retired):
            raise StaticRunnerId("that id belongs to a static runner")
        check_fit(runner_id, spec, self._settings)
        if known is None or known.price != spec.price:
            await self._check_price(runner_id, spec)
        key, secret = f"runner/{runner_id}", random_id(52)
        o2r = f"{runner_id}-{random_id(16)}-o2r"

        def write(tx: Transaction) -> Registration:
            stored = tx.get(key)
            current = _decode(stored) if stored else None
            if current and not self._expired(current):
                if not same_secret(digest(credential), current.secret_digest):
                    raise BadCredential("invalid authorization")
                current.spec, current.seen_at = spec, self._clock.now()
            elif not same_secret(credential, self._bootstrap):
                raise BadCredential("invalid authorization")
            else:
                count = int(tx.get("count/runners") or 0) + (current is None)
                if count > self._settings.max_runners:
                    raise TooManyRunners("the orchestrator has reached its limit of runners")
                tx.put("count/runners", b"%d" % count)
                self._o2r.discard(tx, runner_id)
                current = Registration(
                    spec, digest(secret), o2r, self._o2r.epoch, self._clock.now()
                )
            tx.put(key, msgspec.json.encode(current))
            return current

        registration = await self._store.transact(write)
        return runner_id, registration, secret if registration.o2r == o2r else ""

    async def unregister(self, runner_id: str, credential: str) -> None:
        await self._store.sync()
        if runner_id not in self.runners:
            raise UnknownRunner("the runner is unknown")

        def is_own(stored: Registration) -> bool:
            return same_secret(digest(credential), stored.secret_digest)

        if not await self._remove(runner_id, is_own):
            raise BadCredential("invalid authorization")

    async def sweep(self, in_use: Callable[[Runner], bool]) -> None:
        """Remove runners past their TTL, and retired ones whose last session has ended."""
        now = self._clock.now()
        for runner in list(self.runners.values()):
            if runner.expires_at < now:
                await self._remove(runner.id, self._expired)
            elif runner.retired and not in_use(runner) and self.runners.get(runner.id) is runner:
                self._depart(runner, "runner_unregistered")

    async def load_static(self, statics: Iterable[StaticRunner]) -> None:
        """Replace the static runners, all or none. Raises `ConfigError`."""
        wanted = {static.id: static for static in statics}
        for static in wanted.values():
            try:
                await self._check_price(static.id, static.spec)
            except Refusal as refusal:
                raise ConfigError(f'runner "{static.id}": {refusal.message}') from None
        for runner in self.runners.values():
            if runner.registration and runner.id in wanted:
                raise ConfigError(f'runner "{runner.id}": a registered runner has this id')
        for runner in self.runners.values():
            runner.retired = runner.registration is None and runner.id not in wanted
        for static in wanted.values():
            runner = self.runners.get(static.id) or Runner(static.id, self._settings, self._metrics)
            if runner.static is None or not static.health_url:
                runner.healthy = not static.health_url
            runner.static = static
            runner.describe(static.spec)
            self.runners[static.id] = runner

    async def _check_price(self, runner_id: str, spec: RunnerSpec) -> None:
        paid = bool(self._hooks.accept_payment.implementations)
        if spec.price.usd and not paid:
            log.warning(
                'runner "%s" has a price but no payment rail is on, so it works for free; '
                "add [tickets] or [credits]",
                runner_id,
            )
        elif spec.price.usd:
            await self._hooks.check_price.each(runner_id=runner_id, price=spec.price)
        elif paid and not self._hooks.quote_price.implementations:
            log.warning('runner "%s" has no price, so it works for free', runner_id)

    def _expired(self, registration: Registration) -> bool:
        return self._clock.now() - registration.seen_at > self._ttl

    async def _remove(self, runner_id: str, allowed: Callable[[Registration], bool]) -> bool:
        def delete(tx: Transaction) -> bool:
            stored = tx.get(f"runner/{runner_id}")
            if stored is None or not allowed(_decode(stored)):
                return False
            tx.delete(f"runner/{runner_id}")
            tx.put("count/runners", b"%d" % (int(tx.get("count/runners") or 1) - 1))
            return True

        return await self._store.transact(delete)

    def _changed(self, runner_id: str, value: bytes | None) -> None:
        runner = self.runners.get(runner_id)
        registration = _decode(value) if value else None
        if runner and runner.static:
            return  # This replica's file wins over a registration made through another.
        old = runner.registration if runner else None
        if runner and (not old or not registration or old.o2r != registration.o2r):
            lapsed = old is not None and (registration is not None or self._expired(old))
            self._depart(runner, "runner_expired" if lapsed else "runner_unregistered")
            runner = old = None
        if registration is None:
            return
        if runner is None:
            runner = self.runners[runner_id] = Runner(runner_id, self._settings, self._metrics)
            self._credentials.add(registration.secret_digest)
            self._o2r.open(runner_id, registration)
            log.info('runner "%s" registered for app "%s"', runner_id, registration.spec.app)
        runner.registration, runner.expires_at = registration, registration.seen_at + self._ttl
        if old is None or old.spec != registration.spec:
            runner.describe(registration.spec)
        runner.stats["runner_events_total", "heartbeat" if old else "registered"].value += 1
        runner.stats["runner_last_heartbeat_timestamp_seconds",].value = time.time()

    def _depart(self, runner: Runner, reason: str) -> None:
        del self.runners[runner.id]
        runner.departure = reason
        runner.stats.drop()
        if runner.registration:
            self._credentials.discard(runner.registration.secret_digest)
            self._o2r.close(runner.id)
        log.info('runner "%s" removed: %s', runner.id, reason)
