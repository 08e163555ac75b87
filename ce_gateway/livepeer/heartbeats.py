"""Runners that register by heartbeat. They live in the store, which each replica follows."""

import hashlib
import logging
import time
from collections.abc import Callable
from operator import attrgetter

from ce_gateway.apps.fleet import Fleet, unknown_runner
from ce_gateway.apps.prices import check_price, takes_apps_price
from ce_gateway.apps.rules import check_fit, generated_id
from ce_gateway.apps.spec import InvalidRunner, RunnerSpec
from ce_gateway.errors import Refusal
from ce_gateway.livepeer.o2r import O2R
from ce_gateway.livepeer.registration import (
    Heartbeat,
    Registration,
    decode_registration,
    require_newer,
    with_draining,
)
from ce_gateway.runtime.ids import random_id, same_secret
from ce_gateway.store import Transaction, encode

log = logging.getLogger(__name__)


def bad_credential(text: str = "invalid authorization") -> Refusal:
    return Refusal(401, text, reason="bad_credential")


def digest(secret: str) -> str:
    return hashlib.sha256(secret.encode(errors="surrogateescape")).hexdigest()


class Heartbeats:
    def __init__(self, fleet: Fleet, o2r: O2R) -> None:
        self._fleet, self._store, self._clock = fleet, fleet.store, fleet.clock
        self._o2r = o2r
        self._ttl = round(fleet.settings.heartbeat_ttl * 1000)
        self._credentials: set[str] = set()
        self.registrations: dict[str, Registration] = {}

    async def start(self) -> None:
        await self._store.watch("runner", self._changed)

    @property
    def _bootstrap(self) -> str:
        secret = self._fleet.settings.bootstrap_secret
        return secret.get_secret_value() if secret else ""

    async def authenticate(self, credential: str) -> None:
        """Refuse a stranger before the body is read."""
        if same_secret(credential, self._bootstrap) or digest(credential) in self._credentials:
            return
        await self._store.sync()
        if digest(credential) not in self._credentials:
            raise bad_credential()

    async def heartbeat(self, credential: str, beat: Heartbeat) -> tuple[str, Registration, str]:
        """Register or update. Returns the id, what is stored, and a new runner's secret."""
        runner_id = beat.runner_id or generated_id(random_id(8), beat.spec, self._fleet.settings)
        for member_id, spec in (beat.apps if beat.spec is None else {runner_id: beat.spec}).items():
            await self._check(member_id, spec)
        secret = random_id(52)
        o2r = f"{runner_id}-{random_id(16)}-o2r"

        def write(tx: Transaction) -> Registration:
            stored = tx.get(f"runner/{runner_id}")
            now = self._clock.now()
            old = decode_registration(stored) if stored else None
            if old and not self._expired(old):
                if not same_secret(digest(credential), old.secret_digest):
                    raise bad_credential()
                if (old.spec is None) != (beat.spec is None):
                    raise InvalidRunner("to begin or stop sending apps, register again")
                require_newer(old, beat.seq)
                apps = with_draining(old.apps, beat.apps, now, self._busy(old, now))
                new = Registration(
                    beat.spec, old.secret_digest, old.o2r, old.epoch, now, apps, beat.seq
                )
            elif not same_secret(credential, self._bootstrap):
                raise bad_credential()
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
        if runner_id not in self._fleet.runners and runner_id not in self.registrations:
            raise unknown_runner("the runner is unknown")

        def is_own(stored: Registration) -> bool:
            return same_secret(digest(credential), stored.secret_digest)

        if not await self._remove(runner_id, is_own):
            raise bad_credential()

    async def sweep(self) -> None:
        """Remove the runners that are past their TTL."""
        for runner_id, registration in list(self.registrations.items()):
            if self._expired(registration):
                await self._remove(runner_id, self._expired)

    async def _check(self, member_id: str, spec: RunnerSpec) -> None:
        known = self._fleet.runners.get(member_id)
        if known and known.static:
            raise Refusal(403, "that id belongs to a static runner", reason="static_runner_id")
        check_fit(member_id, spec, self._fleet.settings)
        priced = attrgetter("price_info", "states_price", "app")
        is_new_price = known is None or priced(known.spec) != priced(spec)
        if is_new_price and not takes_apps_price(spec, self._fleet.apps.by_name):
            await check_price(self._fleet.hooks, member_id, spec)

    def _busy(self, registration: Registration, now: int) -> set[str]:
        drain = self._fleet.settings.drain_timeout * 1000
        return {
            app_id
            for app_id, app in registration.apps.items()
            if (runner := self._fleet.runners.get(app_id)) and runner.used
            if app.omitted_at is None or now - app.omitted_at < drain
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
            if growth > 0 and count > self._fleet.settings.max_runners:
                raise Refusal(503, "max_runners has been reached", reason="too_many_runners")
            tx.put("count/runners", b"%d" % max(count, 0))
        if new is None:
            tx.delete(f"runner/{runner_id}")
        else:
            tx.put(f"runner/{runner_id}", encode(new))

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
        old = self.registrations.pop(runner_id, None)
        new = decode_registration(value) if value else None
        members = new.members(runner_id) if new else {}
        is_same = old is not None and new is not None and old.o2r == new.o2r
        if old is not None:
            lapsed = not is_same and (new is not None or self._expired(old))
            reason = "runner_expired" if lapsed else "runner_unregistered"
            for member_id in old.members(runner_id).keys() - (members.keys() if is_same else ()):
                runner = self._fleet.runners.get(member_id)
                if runner and runner.heartbeat_id == runner_id:
                    self._fleet.remove(runner, reason)
            if not is_same:
                self._credentials.discard(old.secret_digest)
                self._o2r.close(runner_id)
        if new is None:
            return
        self.registrations[runner_id] = new
        if not is_same:
            self._credentials.add(new.secret_digest)
            self._o2r.open(runner_id, new)
        for member_id, app in members.items():
            self._update(member_id, runner_id, new, app.spec)

    def _update(self, member_id: str, host: str, new: Registration, spec: RunnerSpec) -> None:
        runner = self._fleet.runners.get(member_id)
        if runner and runner.static:
            return  # This replica's file wins over a registration made through another.
        if runner and runner.is_stand_in:
            self._fleet.remove(runner, "runner_unregistered")
            runner = None
        event = "heartbeat" if runner else "registered"
        if runner is None:
            runner = self._fleet.add(member_id)
            runner.heartbeat_id, runner.moves_alone = host, new.spec is None
            log.info('runner "%s" registered for app "%s"', member_id, spec.app)
        runner.seen_at, runner.expires_at = new.seen_at, new.seen_at + self._ttl
        if event == "registered" or runner.spec != spec or runner.is_confirmed == new.unconfirmed:
            runner.is_confirmed = not new.unconfirmed
            runner.describe(spec)
        runner.endpoint.seen_at = new.seen_at
        runner.stats["runner_events_total", event].value += 1
        runner.stats["runner_last_heartbeat_timestamp_seconds",].value = time.time()
