"""Puts the orchestrator together in a gateway, and keeps it current while that runs."""

import asyncio
import logging
from collections.abc import Callable
from contextlib import suppress
from fractions import Fraction
from functools import partial
from typing import TypeVar

from aiohttp import web
from yarl import URL

from ce_gateway.addresses.hosts import host_name
from ce_gateway.apps.activity import Activity
from ce_gateway.apps.configured.layout import read_layout
from ce_gateway.apps.fleet import Fleet
from ce_gateway.apps.health import PROBE_PAUSE, Health
from ce_gateway.apps.prices import check_layout, describe_prices, require_no_price
from ce_gateway.apps.queue import Queue
from ce_gateway.apps.rivals import Rivals
from ce_gateway.apps.slots import Slots
from ce_gateway.apps.spec import InvalidRunner
from ce_gateway.calls.call import tell_payer
from ce_gateway.calls.calls import Calls
from ce_gateway.config import Config
from ce_gateway.errors import REFUSAL, ConfigError, Refusal
from ce_gateway.flow import Flow
from ce_gateway.gateway import Gateway
from ce_gateway.hookspecs import hookimpl
from ce_gateway.livepeer.callbacks import Callbacks
from ce_gateway.livepeer.control import ControlRoutes
from ce_gateway.livepeer.heartbeats import Heartbeats
from ce_gateway.livepeer.o2r import KEEP_ALIVE_SECONDS, LocalO2R, SharedO2R
from ce_gateway.livepeer.outages import Outages
from ce_gateway.livepeer.payments import PRIVATE, PaymentRoutes
from ce_gateway.livepeer.sessions import Sessions
from ce_gateway.livepeer.sweep import Sweeper
from ce_gateway.livepeer.trickle.homes import Homes
from ce_gateway.livepeer.trickle.hub import Hub
from ce_gateway.livepeer.trickle.routes import TrickleRoutes
from ce_gateway.livepeer.urls import Urls
from ce_gateway.money import Terms
from ce_gateway.orchestrator.admin import AdminRoutes
from ce_gateway.orchestrator.listener import Dispatch
from ce_gateway.orchestrator.prices import PriceList
from ce_gateway.orchestrator.report import report
from ce_gateway.payments import tokens
from ce_gateway.payments.accounts import retention
from ce_gateway.payments.challenges import BALANCE, HOLD, MANIFEST
from ce_gateway.payments.sales import Sales
from ce_gateway.plugins.dispatch import Hooks
from ce_gateway.proxy.exchange import Exchange
from ce_gateway.reloading.reloader import Changed, Commit
from ce_gateway.runtime.scope import undo_with_scope
from ce_gateway.settings.core import OrchestratorSettings, SidecarSettings, TrickleSettings
from ce_gateway.store import StoreUnavailable, Transaction

log = logging.getLogger(__name__)

T = TypeVar("T")

SWEEP_SECONDS = 0.25
RETENTION_SECONDS = 5
_OF_ITS_OWN = (
    *("runners_file", "pools", "bootstrap_secret", "max_runners", "max_sessions", "drain_timeout"),
    *("runner_grants", "health_grants", "session_proxy_grants"),
)
#: What `_prepare` applies.
RELOADED = (
    "apps",
    *(f"orchestrator.{key}" for key in _OF_ITS_OWN),
    *(f"sidecar.{key}" for key in SidecarSettings.model_fields),
    *(f"trickle.{key}" for key in TrickleSettings.model_fields),
)


class Orchestrator:
    """Plugins see it as an `OrchestratorView`."""

    def __init__(self, gateway: Gateway, settings: OrchestratorSettings) -> None:
        self._gateway = gateway
        core, store, clock = gateway.config.core, gateway.store, gateway.clock
        replicas, hooks, metrics = gateway.replicas, gateway.hooks, gateway.metrics
        self.routes = routes = gateway.router("orchestrator", errors={InvalidRunner: 400})
        front = gateway.front(routes)
        front.withhold(tokens.HEADER, MANIFEST, *settings.excluded_headers)
        front.exclude_cookies(*settings.excluded_cookies)
        front.distrust(REFUSAL, tokens.HEADER, BALANCE, HOLD)
        self.withhold = front.withhold
        url = gateway.bind("orchestrator", settings)
        replicas.url = store.replica_url or url
        replicas.tls_name = settings.supplied_name
        if settings.supplied_name:
            # A client that is sent to the listener's address would refuse its certificate.
            url = str(URL(url).with_host(settings.supplied_name))
        urls = Urls(settings, url, bool(core.root_apps()))
        self.service_url = urls.public
        if settings.service_url is None and URL(url).host in ("0.0.0.0", "::"):
            log.warning("orchestrator.service_url is unset, so clients are sent to %s", url)

        blocks = gateway.proxy.blocks
        slots = Slots(store, replicas)
        self._rivals = Rivals(store, replicas, slots)
        queue = Queue(slots, self._rivals)
        self.fleet = fleet = Fleet(settings, store, clock, slots, queue, gateway.proxy, metrics)
        sales = Sales(urls.public, gateway.backlog, replicas, hooks, metrics, blocks.require_payer)
        self.copy_charges, self.refund = sales.copy_charges, sales.refund
        self.calls = calls = Calls(front, gateway.backlog, clock, replicas, fleet, slots, sales)
        self.activity = activity = Activity(fleet, sales.earned, metrics)
        on_lost = partial(calls.cut, "runner_unhealthy")
        self._health = Health(gateway.client, gateway.proxy, clock, on_lost)

        self.hub = Hub(core.trickle, metrics)
        self._o2r = o2r = (SharedO2R if store.shared else LocalO2R)(store, self.hub)
        self._heartbeats = heartbeats = Heartbeats(fleet, o2r)
        self.sessions = sessions = Sessions(calls, urls, o2r, Homes(self.hub, replicas))
        self._sweeper = Sweeper(sessions, blocks)
        self._outages = Outages(sessions, self._health)

        # A front of its own, since it relays other replicas' refusals.
        trickle = TrickleRoutes(routes, gateway.front(routes), sessions)
        ControlRoutes(routes, sessions, heartbeats, self._sweeper)
        self._payments = PaymentRoutes(routes, sessions)
        PriceList(routes, front, fleet, urls)
        Callbacks(routes, sessions)
        self._dispatch = dispatch = Dispatch(routes, sessions, trickle, gateway.proxy.cors)
        gateway.serve("orchestrator", dispatch.route, routes)
        if gateway.admin_api is not None:
            AdminRoutes(gateway.admin_api, sessions, activity, gateway)

        replicas.timing = lambda: bool(sessions.stored or sales.timed or heartbeats.registrations)
        gateway.readiness("apps", activity.fault)
        gateway.apps_down, gateway.is_up = activity.apps_down, activity.is_up
        gateway.before_serving(self._start)
        gateway.reloads(RELOADED, self._prepare)
        gateway.on_reload(self.check_health)
        gateway.on_drained(self._end_calls)

    @property
    def shop_url(self) -> str | None:
        return self.calls.front.shop_url

    def open_shop(self, url: str, has_own_host: bool) -> None:
        self._set_shop(url, host_name(url.split("/")[2]) if has_own_host else "")
        undo_with_scope(lambda: self._set_shop(None, ""))

    def _set_shop(self, url: str | None, own_host: str) -> None:
        self.calls.front.shop_url, self._dispatch.shop_host = url, own_host

    async def terms(self, rail: str, manifest_id: str, holder: str = "") -> Terms | None:
        sales = self.calls.sales
        if manifest_id not in self.sessions.open:
            await self._gateway.store.sync()
        if (session := self.sessions.open.get(manifest_id)) is not None:
            sale = session.record.sale
        elif (sale := await sales.timed_sale(manifest_id)) is None:
            return await sales.unspent_terms(rail, manifest_id, holder, self.fleet.offers)
        if sale is None or sale.terms.rail != rail or holder not in (sale.terms.holder, sale.payer):
            return None
        return sale.terms

    async def sell(
        self,
        request: web.BaseRequest,
        name: str,
        usd: Fraction,
        deliver: Callable[[Transaction], T],
    ) -> tuple[T, dict[str, str]]:
        return await self.sell_to(request, name, usd, lambda tx, rail, payer: deliver(tx))

    async def sell_to(
        self,
        request: web.BaseRequest,
        name: str,
        usd: Fraction,
        deliver: Callable[[Transaction, str, str], T],
    ) -> tuple[T, dict[str, str]]:
        flow = self._payments.flow_of(request)
        delivered, headers = await self.calls.sales.sell(flow, name, usd, deliver)
        return delivered, headers | PRIVATE

    async def identify(self, flow: Flow) -> None:
        headers = await self.calls.sales.identify(flow)
        if isinstance(flow, Exchange):
            flow.client.header_edits += (partial(tell_payer, headers),)

    @hookimpl
    async def status_fields(self) -> dict[str, object]:
        return await report(self.sessions, self.activity)

    @hookimpl
    def needs_attention(self) -> list[dict[str, str]]:
        return [
            {"kind": "runner", "subject": each.id, "what": each.reason, "advice": each.remedy}
            for each in self.fleet.runners.values()
            if each.hindrance in ("down", "unhealthy") and not (each.retired or each.drained)
        ]

    async def sweep(self) -> None:
        self.hub.sweep()
        self._outages.review()
        with suppress(StoreUnavailable):
            await self._heartbeats.sweep()
        self.fleet.sweep()
        await self.calls.cut_expired()
        await self._sweeper.sweep()

    async def check_health(self, wait: float = 0) -> None:
        checks = self._health.check(list(self.fleet.runners.values()), wait)
        await asyncio.gather(checks, self.fleet.probe_idle(wait))

    async def _start(self) -> None:
        """After the other plugins, whose hooks check the stored runners' prices."""
        gateway, calls, fleet = self._gateway, self.calls, self.fleet
        await calls.sales.start()
        await calls.slots.start()
        await self._rivals.start()
        await self._o2r.start()
        (await self._prepare(gateway.config, gateway.hooks))()
        describe_prices(
            gateway.hooks, [each.static for each in fleet.runners.values() if each.static]
        )
        await fleet.start()
        await self._heartbeats.start()
        await self._o2r.follow()
        await self.sessions.start()
        gateway.on_close(self._health.close)
        gateway.on_close(fleet.probes.close)
        # Wait briefly, so that a runner that is up is usable from the first request.
        await self.check_health(wait=1)
        gateway.every(fleet.settings.heartbeat_interval, self.check_health, delay=True)
        gateway.every(SWEEP_SECONDS, self.sweep)
        gateway.every(SWEEP_SECONDS, calls.review)
        gateway.every(PROBE_PAUSE, fleet.probe_absent, delay=True)
        gateway.every(1, calls.note_progress)
        gateway.every(1, calls.collect_expiring)
        gateway.every(1, calls.evict_stalled)
        gateway.every(1, self.activity.look)
        gateway.every(1, self._cut_unmetered)
        gateway.every(1, self._sweeper.end_blocked)
        gateway.every(RETENTION_SECONDS, self._sum_old_charges, delay=True)
        gateway.every(KEEP_ALIVE_SECONDS, self._keep_o2r_alive, delay=True)
        gateway.spawn(self._close_orphans)

    async def _prepare(self, config: Config, hooks: Hooks) -> Commit:
        """Check every runner against these settings and hooks. Raises `ConfigError`."""
        core, known = config.core, self.fleet.runners
        layout = await asyncio.to_thread(read_layout, config)
        settings = core.orchestrator
        statics = layout.runners
        assert settings is not None
        if bool(core.root_apps()) != bool(self._gateway.config.core.root_apps()):
            raise ConfigError(
                "apps: the first app and the last move the API, so they need a restart"
            )
        if not hooks.accept_payment.implementations:
            require_no_price(core)
        registered = {each.id: each.spec for each in known.values() if each.heartbeat_id}
        await check_layout(hooks, layout, registered, settings)
        for static in statics:
            if static.id in known and known[static.id].heartbeat_id:
                raise ConfigError(f'runner "{static.id}": a registered runner has this id')

        def commit() -> Changed:
            before = {each.id: each.static for each in known.values() if not each.retired}
            after = {each.id: each for each in statics}
            self.fleet.configure(settings, layout)
            self.hub.settings = core.trickle
            self._health.use(settings.health_grants)
            self._dispatch.call_routes.configure(settings)
            differing = (name for name in before | after if before.get(name) != after.get(name))
            return Changed(f"runner {name}" for name in differing)

        return commit

    async def _cut_unmetered(self) -> None:
        """Apart from `sweep`, which waits for the very store whose absence this looks for."""
        if self.sessions.store_is_lost:
            self.calls.cut_unmetered()
            self._sweeper.cut_unmetered()

    async def _close_orphans(self) -> None:
        """Only a shared store can gain any after start-up."""

        def held_by_sessions() -> set[str]:
            records = (session.record for session in self.sessions.stored.values())
            return {record.sale.hold for record in records if record.sale}

        while True:
            await self.calls.sales.close_orphans(held_by_sessions)
            await self.calls.slots.end_orphans()
            if not self._gateway.store.shared:
                return
            await self._rivals.review()
            await asyncio.sleep(1)

    async def _sum_old_charges(self) -> None:
        if await self._gateway.leads("journal"):
            await retention.sum_old_charges(self._gateway.store)

    async def _keep_o2r_alive(self) -> None:
        if await self._gateway.leads("o2r"):
            await self._o2r.keep_alive()

    async def _end_calls(self) -> None:
        """At shutdown. Reserved sessions stay in the store for the next start."""
        self.fleet.queue.refuse_all(Refusal(503, "the gateway is shutting down", reason="draining"))
        await self.calls.cut("shutdown")
        await self.calls.finish()
        await asyncio.sleep(0.01)  # For their clients and runners to be told.
