"""Puts the orchestrator together in a gateway."""

import logging
from collections.abc import Callable
from fractions import Fraction
from functools import partial
from typing import TypeVar

from aiohttp import web

from ce_gateway.errors import REFUSAL
from ce_gateway.gateway import Gateway
from ce_gateway.hookspecs import hookimpl
from ce_gateway.money import Terms
from ce_gateway.orchestrator.admission import Admission
from ce_gateway.orchestrator.callbacks import Callbacks
from ce_gateway.orchestrator.calls import Calls
from ce_gateway.orchestrator.control import Control
from ce_gateway.orchestrator.eviction import Eviction
from ce_gateway.orchestrator.health import Health
from ce_gateway.orchestrator.listener import Dispatch
from ce_gateway.orchestrator.oversight import Oversight
from ce_gateway.orchestrator.paid_call import PaidCall
from ce_gateway.orchestrator.paying import Paying
from ce_gateway.orchestrator.report import report
from ce_gateway.orchestrator.statuses import STATUSES
from ce_gateway.orchestrator.trickle.channels import Channels
from ce_gateway.orchestrator.upkeep import RELOADED, Upkeep
from ce_gateway.orchestrator.urls import Urls
from ce_gateway.payments import tokens
from ce_gateway.payments.billing import BALANCE, HOLD, MANIFEST, Billing
from ce_gateway.payments.cashier import Cashier
from ce_gateway.runners.o2r import KEEP_ALIVE_SECONDS, O2R, LocalO2R, SharedO2R
from ce_gateway.runners.prices import describe_prices
from ce_gateway.runners.registry import Registry
from ce_gateway.sessions.endings import Endings
from ce_gateway.sessions.funding import Funding
from ce_gateway.sessions.index import SessionIndex
from ce_gateway.sessions.lifecycle import Sessions
from ce_gateway.sessions.slots import SharedSlots, Slots
from ce_gateway.sessions.sweep import SharedSweeper, Sweeper
from ce_gateway.settings.core import OrchestratorSettings
from ce_gateway.store import Transaction
from ce_gateway.trickle.hub import Hub

log = logging.getLogger(__name__)

T = TypeVar("T")

SWEEP_SECONDS = 0.25
ORPHANS_SECONDS = 5


class Orchestrator:
    """Plugins see it as an `OrchestratorView`."""

    def __init__(self, gateway: Gateway, settings: OrchestratorSettings) -> None:
        self._gateway = gateway
        self._settings = settings
        core, store, clock = gateway.config.core, gateway.store, gateway.clock
        replicas, hooks, metrics = gateway.replicas, gateway.hooks, gateway.metrics
        self.routes = routes = gateway.router("orchestrator", errors=STATUSES)
        front = gateway.front(routes)
        front.withhold(tokens.HEADER, MANIFEST, *settings.excluded_headers)
        front.exclude_cookies(*settings.excluded_cookies)
        front.distrust(REFUSAL, tokens.HEADER, BALANCE, HOLD)
        self.withhold = front.withhold
        url = gateway.bind("orchestrator", settings)
        replicas.url = store.replica_url or url
        urls = Urls(settings, url, core.sidecar is not None)
        self.service_url = urls.public
        if settings.service_url is None and settings.listen.host in ("0.0.0.0", "::"):
            log.warning("orchestrator.service_url is unset, so clients are sent to %s", url)

        self.hub = hub = Hub(core.trickle, metrics)
        o2r: O2R
        sweeping: type[Sweeper]
        if store.shared:
            o2r, sweeping = SharedO2R(store, hub), SharedSweeper
            slots: Slots = SharedSlots(settings.max_sessions, store)
        else:
            o2r, sweeping, slots = LocalO2R(store, hub), Sweeper, Slots(settings.max_sessions)
        self._o2r, self.slots = o2r, slots
        self.registry = registry = Registry(settings, store, clock, hooks, metrics, o2r)
        self.index = index = SessionIndex(
            store, clock, replicas, registry, slots, o2r, hub, hooks, metrics
        )
        self.cashier = cashier = Cashier(store, replicas, metrics)
        self.copy_charges = cashier.copy_charges
        self._billing = billing = Billing(urls.public, store, gateway.proxy.blocks.require_payer)
        endings = Endings(store, clock, index, slots, o2r, cashier)
        sessions = Sessions(store, clock, replicas, index, slots, endings, o2r, cashier)
        funding = Funding(clock, sessions)
        self._sweeper = sweeper = sweeping(
            settings, store, clock, replicas, registry, index, sessions, funding, endings
        )
        health = Health(gateway.client)
        self.upkeep = Upkeep(health, hub, registry, slots, index, sweeper, metrics)

        admission = Admission(slots, sessions, billing)
        paid_call = partial(PaidCall, store, clock, index.deadlines, funding, cashier)
        calls = Calls(
            routes,
            front,
            settings,
            urls,
            store,
            clock,
            registry,
            index,
            endings,
            sweeper,
            admission,
            paid_call,
        )
        # A front of its own, since it relays other replicas' refusals.
        relays = gateway.front(routes)
        channels = Channels(
            routes, relays, urls, store, clock, replicas, hub, index, sessions, sweeper
        )
        Control(
            routes,
            front,
            settings,
            urls,
            registry,
            slots,
            index,
            endings,
            sweeper,
            billing,
            replicas,
        )
        self._paying = Paying(routes, front, store, index, funding, billing, cashier)
        Callbacks(routes, urls, index, sessions, endings, replicas, hub)
        dispatch = Dispatch(
            urls, core.sidecar is not None, gateway.proxy.cors, routes, calls, channels
        )
        gateway.serve("orchestrator", dispatch.route, routes)

        replicas.timing = lambda: bool(index.stored) or registry.has_dynamic
        if gateway.admin_api is not None:
            Oversight(gateway.admin_api, store, clock, registry, slots, index, endings)
        gateway.before_serving(self._start)
        self._eviction = Eviction(gateway.proxy.blocks, index, endings)
        gateway.reloads(RELOADED, self.upkeep.prepare)
        gateway.reloads(
            ("orchestrator.session_proxy_grants",),
            lambda new, _: partial(calls.configure, new.core.orchestrator),
        )
        gateway.on_reload(self.upkeep.check_health)
        gateway.on_drained(sweeper.end_calls)
        self._closing = endings.close, health.close

    async def terms(self, rail: str, manifest_id: str, holder: str = "") -> Terms | None:
        if manifest_id not in self.index.open:
            await self._gateway.store.sync()
        if (session := self.index.open.get(manifest_id)) is None:
            return await self._billing.unspent_terms(
                rail, manifest_id, holder, self.registry.runners
            )
        terms = session.terms
        is_theirs = terms and terms.rail == rail and holder in (terms.holder, session.payer)
        return terms if is_theirs else None

    async def sell(
        self,
        request: web.BaseRequest,
        name: str,
        usd: Fraction,
        deliver: Callable[[Transaction], T],
    ) -> tuple[T, dict[str, str]]:
        return await self._paying.sell(request, name, usd, deliver)

    @hookimpl
    async def status_fields(self) -> dict[str, object]:
        store, now = self._gateway.store, self._gateway.clock.now()
        return await report(store, now, self.registry, self.slots, self.index)

    async def _start(self) -> None:
        """After the other plugins, whose hooks check the stored runners' prices."""
        gateway, upkeep = self._gateway, self.upkeep
        if gateway.hooks.accept_payment.implementations:
            await self._billing.start()
        await self._o2r.start()
        (await upkeep.prepare(gateway.config, gateway.hooks))()
        runners = self.registry.runners.values()
        describe_prices(gateway.hooks, [each.static for each in runners if each.static])
        await self.registry.start()
        await self._o2r.follow()
        await self.index.start()
        # Wait briefly, so that a runner that is up is usable from the first request.
        await upkeep.check_health(wait=1)
        for close in self._closing:
            gateway.on_close(close)
        gateway.every(self._settings.heartbeat_interval, upkeep.check_health, delay=True)
        gateway.every(SWEEP_SECONDS, upkeep.sweep)
        gateway.every(1, self._sweeper.guard)
        gateway.every(1, self._eviction.end_blocked)
        gateway.every(1, self.cashier.note_progress)
        gateway.every(
            ORPHANS_SECONDS, partial(self.cashier.close_orphans, self._sweeper.held_by_sessions)
        )
        gateway.every(KEEP_ALIVE_SECONDS, self._keep_o2r_alive, delay=True)

    async def _keep_o2r_alive(self) -> None:
        if await self._gateway.leads("o2r"):
            await self._o2r.keep_alive()
