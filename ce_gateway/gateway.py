"""Start-up and composition. A plugin's `startup` hook gets the `Gateway`."""

import asyncio
import fcntl
import os
from collections.abc import Awaitable, Callable, Collection, Iterable
from contextlib import AsyncExitStack, suppress
from fractions import Fraction
from functools import cache, cached_property, partial
from pathlib import Path
from typing import Any, Protocol, Self, TypeVar

import aiohttp
from aiohttp import web

from ce_gateway import migrations
from ce_gateway.addresses.destination import Purpose
from ce_gateway.apps.configured.layout import configured_apps, known_apps, require_known_apps
from ce_gateway.config import Config, load_config
from ce_gateway.errors import ConfigError, DataDirInUse
from ce_gateway.flow import Flow
from ce_gateway.metrics import Metrics
from ce_gateway.money import Terms
from ce_gateway.payments.accounts.reports import Payers
from ce_gateway.plugins.dispatch import Dispatcher, Hooks, Implementation
from ce_gateway.proxy.aiohttp_internals import ResolvingConnector
from ce_gateway.proxy.destinations import Dialer, Guard
from ce_gateway.proxy.front import Front
from ce_gateway.proxy.http1.pool import Pool
from ce_gateway.proxy.http1.server import Server
from ce_gateway.proxy.http2.pool import Pool as Http2Pool
from ce_gateway.proxy.http2.server import Server as Http2Server
from ce_gateway.proxy.records import Recorder
from ce_gateway.proxy.shared import RELOADED, SPARE_DESCRIPTORS, Proxy
from ce_gateway.proxy.sides import ClientSide, Route
from ce_gateway.reloading.reloader import Commit, Outcome, Prepare, Reloader
from ce_gateway.reloading.running import RunningPlugins
from ce_gateway.routing import Router
from ce_gateway.routing.json_bodies import limit_recursion
from ce_gateway.runtime.buffers import Buffers
from ce_gateway.runtime.clock import Clock
from ce_gateway.runtime.listeners import Listeners
from ce_gateway.runtime.logs import Warnings, without_secrets
from ce_gateway.runtime.scope import Moment, Scope, undo_with_scope
from ce_gateway.runtime.tasks import Work, shielded
from ce_gateway.runtime.writes import Writes
from ce_gateway.settings import Listener
from ce_gateway.store import Store, StoreUnavailable, Transaction, play_money
from ce_gateway.store.backlog import Backlog
from ce_gateway.store.files import FILE, note_elsewhere, require_nothing_left_behind
from ce_gateway.store.horizon import Horizon
from ce_gateway.store.local import LocalStore
from ce_gateway.store.replicas import Cluster, Replicas

__all__ = [
    "Config",
    "Gateway",
    "Warnings",
    "configured_apps",
    "known_apps",
    "load_config",
    "require_known_apps",
    "undo_with_scope",
    "without_secrets",
]

T = TypeVar("T")
NOTHING_TO_RUN = "nothing to run: give --app URL, or --config FILE with a section such as [sidecar]"


class OrchestratorView(Protocol):
    """What a plugin may use of the orchestrator."""

    routes: Router
    service_url: str

    @property
    def shop_url(self) -> str | None:
        """Where a person can see prices and pay, if anywhere. Read it once start-up is done."""

    def open_shop(self, url: str, has_own_host: bool) -> None:
        """Lead browsers to `url`, and link 402s to it. No app is served on a host of its own."""

    @property
    def withhold(self) -> Callable[..., None]:
        """Keeps the request headers that it is given from apps. Hooks still see them."""

    @property
    def copy_charges(self) -> Callable[[str], None]:
        """Has each charge's entry also written to this space, in the same transaction."""

    @property
    def refund(self) -> Callable[[str, int, int], Awaitable[bool]]:
        """Gives back a share of a call's charge, once: `refund(request_id, share, shares)`."""

    async def identify(self, flow: Flow) -> None:
        """Set `flow.rail` and `flow.payer` from a key or a balance token, and charge nothing.

        The answer is then marked as private.
        """

    async def sell(
        self,
        request: web.BaseRequest,
        name: str,
        usd: Fraction,
        deliver: Callable[[Transaction], T],
    ) -> tuple[T, dict[str, str]]:
        """Be paid on any rail for what `deliver` stores, in the transaction that takes the money.

        It is not counted as earned. Returns the result and the answer's headers, or raises the 402.
        """

    async def sell_to(
        self,
        request: web.BaseRequest,
        name: str,
        usd: Fraction,
        deliver: Callable[[Transaction, str, str], T],
    ) -> tuple[T, dict[str, str]]:
        """Like `sell`, but `deliver` is also given the rail and the payer."""

    async def terms(self, rail: str, manifest_id: str, holder: str = "") -> Terms | None:
        """The terms of an open session, or of a manifest that can still open one."""


class Gateway:
    """Runs every role of a configuration: `async with Gateway(load_config(file))`."""

    store: Store
    backlog: Backlog
    replicas: Replicas
    #: Whether it only serves a command, and never starts.
    is_onlooker = False

    def __init__(self, config: Config) -> None:
        self.metrics = Metrics()
        self.clock = Clock()
        self.orchestrator: OrchestratorView | None = None
        #: The admin listener's routes that need its token. Their paths start with /api/.
        self.admin_api: Router | None = None
        #: Those that need none, such as pages.
        self.admin_pages: Router | None = None
        self._dispatcher = Dispatcher(config.plugins.specs, self.metrics)
        self.hooks = self._dispatcher.live
        self._plugins = RunningPlugins(self, config, self._dispatcher)
        self.reloader = Reloader(self._plugins)
        self._guard = Guard(self.hooks)
        self._tls = cache(config.core.proxy.client_tls)
        dialer = Dialer(self._guard)
        writes = Writes()
        self._buffers = buffers = Buffers(config.core.proxy.max_buffered_total)
        self._pool = Pool(dialer, self._tls, writes, buffers)
        self._http2_pool = Http2Pool(dialer, config.core.proxy.client_tls, writes, buffers)
        self._http2_servers: list[Http2Server] = []
        self.proxy = Proxy(config.core, self._dispatcher, dialer, self._pool, self._http2_pool)
        self._listeners = Listeners(config.core.proxy.write_timeout)
        self._recorder = Recorder(self.proxy.recent, self.metrics)
        #: How many changes, such as charges, a failing store has lost at shutdown.
        self.given_up = 0
        #: Each listener's own URL, by role.
        self.urls = self._listeners.urls
        self.addresses = self._listeners.addresses
        self._checks: dict[str, Callable[[], str | None]] = {}
        #: Each app that has no runner up, with why. The gateway may be ready all the same.
        self.apps_down: Callable[[], dict[str, str]] = dict
        #: Whether the runner or the app that a flow names can be reached now.
        self.is_up: Callable[[str], bool] = lambda name: False
        self._on_reload, self._on_drained = Moment(), Moment()
        self._locks = AsyncExitStack()

    @property
    def config(self) -> Config:
        """The settings in effect. A reload replaces it."""
        return self._plugins.callers_config

    @cached_property
    def data_dir(self) -> Path:
        """Made, and locked against a second process, at first use."""
        path = self.config.core.data_dir
        try:
            path.mkdir(mode=0o700, parents=True, exist_ok=True)
            lock = os.open(path / "lock", os.O_RDWR | os.O_CREAT, 0o600)
            self._locks.callback(os.close, lock)
            fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise DataDirInUse(
                f"data_dir: another ce-gateway is using {path}; stop it, or give this one its own"
            ) from None
        except OSError as error:
            raise ConfigError(f"data_dir: cannot use {path}: {error.strerror}") from None
        return path

    @property
    def payers(self) -> Payers:
        return Payers(self.hooks, self.config, self.store)

    def register(self, plugin: object) -> None:
        """In `startup`: add the `@hookimpl` methods of an object, under the caller's name."""
        self._plugins.register(plugin)

    def router(self, role: str, **options: Any) -> Router:
        """A new API. Options: `errors`, `body` and `limit`; see `Router`."""
        recent = None if role == "admin" else self.proxy.recent
        return Router(role, self.metrics, self.config.core.log.access, recent=recent, **options)

    def front(self, router: Router, ignored: Iterable[str] = ()) -> Front:
        """A way onto the data path, for a listener that proxies."""
        return Front(self.proxy, self._recorder, router, ignored)

    def listen(
        self,
        role: str,
        settings: Listener,
        handler: Callable[[web.BaseRequest], Awaitable[web.StreamResponse]],
        router: Router | None = None,
    ) -> str:
        """Bind now, serve once start-up is done, and return the URL.

        `handler` is a `Router`, or a function with a `router` to shape its errors.
        """
        if router is None:
            router = handler if isinstance(handler, Router) else self.router(role)
        url = self.bind(role, settings)
        self.serve(role, lambda client: handler(client.request()), router)
        return url

    def bind(self, role: str, settings: Listener) -> str:
        """`listen` in two steps, for the core's proxies. They need no aiohttp request object."""
        if self._plugins.is_starting_anew:
            raise ConfigError(f'the new listener "{role}" needs a restart')
        self._scope.listens = True
        url = self._listeners.bind(role, settings, self.replicas.queues_clients)
        self.on_close(partial(self._listeners.close, role))
        return url

    def serve(self, role: str, route: Route, router: Router) -> None:
        settings, pool = self.config.core.proxy, self._pool
        proxy, blocks = self.proxy, self.proxy.blocks

        def screened(client: ClientSide) -> Awaitable[web.StreamResponse]:
            if blocks.lengths:
                proxy.require_unblocked(client)
            return route(client)

        first = route if role == "admin" else screened
        http2 = Http2Server(
            first, router.reject, settings.write_timeout, pool.writes, self._buffers
        )
        server = Server(
            first,
            router.reject,
            settings.request_header_timeout,
            pool.writes,
            pool.splicer,
            self._buffers,
            self._make_room,
            http2.adopt,
        )
        self._http2_servers.append(http2)
        self._listeners.attach(role, server, http2)

    async def refresh_certificates(self) -> None:
        """Have the listeners take up changed certificate files now, and not within a second."""
        await self._listeners.refresh_certificates()

    def client(self, purpose: Purpose | None = None, **options: Any) -> aiohttp.ClientSession:
        """An HTTP client that is closed for you. Give a `purpose` for URLs that peers supply."""
        if purpose is None:
            connector = aiohttp.TCPConnector(ssl=self._tls(), limit=0)
        else:
            resolve = partial(self._guard.resolved, purpose)
            connector = ResolvingConnector(resolve, ssl=self._tls(), limit=0)
        jar = aiohttp.DummyCookieJar()
        session = aiohttp.ClientSession(connector=connector, cookie_jar=jar, **options)
        self.on_close(session.close)
        return session

    async def protect(self, host: str, port: int) -> None:
        """Put a store's address out of reach of runner, proxy and health URLs."""
        await self._guard.protect(host, port)

    def spawn(self, work: Work) -> None:
        """Run `work()` from the end of start-up until shutdown. If it raises, it is restarted."""
        self._scope.tasks.spawn(work)

    def every(self, seconds: float, work: Work, delay: bool = False) -> None:
        """Repeat `work()` with a pause between. With `delay`, the first pause comes first."""
        self._scope.tasks.every(seconds, work, delay)

    def readiness(self, name: str, check: Callable[[], str | None]) -> None:
        """`check` says what is wrong with a dependency, or returns None. It must not wait."""
        self._checks[name] = check
        undo_with_scope(lambda: self._checks.get(name) is check and self._checks.pop(name))

    def on_close(self, close: Callable[[], Awaitable[object]]) -> None:
        """Run at shutdown, after requests and tasks have ended, last added first."""
        self._scope.on_close(close)

    def before_serving(self, work: Work) -> None:
        """Run once every plugin has started."""
        self._plugins.before_serving.add(self._scope, work)

    def reloads(self, settings: Collection[str], prepare: Prepare) -> None:
        """Have each reload apply these settings, such as `edge.routes`, through `prepare`."""
        self.reloader.add(settings, prepare)

    def on_reload(self, work: Work) -> None:
        """Run after each reload that succeeds."""
        self._on_reload.add(self._scope, work)

    def on_drained(self, work: Work) -> None:
        """Run at shutdown, once requests have had their time."""
        self._on_drained.add(self._scope, work)

    async def close_plugin(self, name: str) -> None:
        """Take away all that a plugin has added. Open flows keep its hooks."""
        scope = self._plugins.scopes.pop(name)
        scope.withdraw()
        await scope.close()

    async def leads(self, duty: str) -> bool:
        """Whether this process, of all on the store, holds `duty` now. Ask before each round."""
        return await self.replicas.leads(duty)

    def faults(self) -> dict[str, str | None]:
        faults: dict[str, str | None] = {}
        for name, check in self._checks.items():
            try:
                faults[name] = (fault := check()) and without_secrets(fault)
            except Exception as error:
                faults[name] = f"its check failed: {type(error).__name__}"
        return faults

    async def __aenter__(self) -> Self:
        try:
            await self._start()
        except BaseException as error:
            await self.__aexit__()
            if isinstance(error, StoreUnavailable):
                raise ConfigError(self.store.fault or "the store is unavailable") from None
            raise
        return self

    async def __aexit__(self, *exception: object) -> None:
        await self._listeners.close_all()
        await self._plugins.stop_tasks()
        if hasattr(self, "backlog"):
            self.given_up = await self.backlog.close()
        await self._dispatcher.flush(2)
        self._pool.close()
        self._http2_pool.close()
        async with self._locks:
            await self._plugins.close()

    async def drain(self) -> None:
        """Refuse new work and wait for what is under way, up to `shutdown_timeout`."""
        self.proxy.draining = True
        for server in self._http2_servers:
            server.drain()
        with suppress(TimeoutError):
            async with asyncio.timeout(self.config.core.shutdown_timeout):
                while self.proxy.has_work or any(each.is_sending for each in self._http2_servers):
                    await asyncio.sleep(0.02)
        await self._on_drained.run()

    async def reload(self) -> Outcome:
        """Read the configuration and the plugin files again. A fault is in the result."""
        if not (outcome := await shielded(self.reloader.reload())).error:
            await self._on_reload.run()
        return outcome

    def implementations(self) -> list[Implementation]:
        return self._dispatcher.implementations

    @property
    def _scope(self) -> Scope:
        return self._plugins.scope

    async def _start(self) -> None:
        await self._open_store()
        await self._start_store()
        if kind := self.config.kind_of_money():
            await self.store.transact(partial(play_money.keep_to, kind))
        self.replicas = (Cluster if self.store.shared else Replicas)(self.store, self.clock)
        await self.replicas.start()
        await self.proxy.blocks.follow(self.store)
        self.readiness("store", lambda: self.store.fault)
        self.readiness("gateway", lambda: "shutting down" if self.proxy.draining else None)
        for plugin in self.hooks.startup.implementations:
            await self._plugins.call_at_startup(plugin)
        if not self.urls.keys() - {"admin"}:
            raise ConfigError(NOTHING_TO_RUN)
        for address in self.addresses.values():
            await self.protect(*address)
        await self.replicas.join()
        self.on_close(self.replicas.leave)
        await self._plugins.before_serving.run()
        if self.store.shared and self.hooks.accept_payment.implementations:
            note_elsewhere(self.config.core.data_dir)
        self.every(1, self.replicas.keep_time)
        self.every(0.25, self._sweep_connections)
        self.every(1, self._fold_metrics)
        self.every(1, self.proxy.recent.renew_allowance)
        self.every(1, self.refresh_certificates)
        self.every(1, self._plugins.close_unused)
        self.reloads((*RELOADED, "proxy.max_buffered_total"), self._prepare_proxy)
        limit_recursion()
        await self._listeners.serve()
        self._plugins.start_tasks()

    def _prepare_proxy(self, config: Config, hooks: Hooks) -> Commit:
        def commit() -> None:
            self.proxy.configure(config.core)
            self._buffers.limit = config.core.proxy.max_buffered_total

        return commit

    async def _open_store(self) -> None:
        for plugin in self.hooks.open_store.implementations:
            if (store := await self._plugins.call_at_startup(plugin)) is not None:
                self.store = store
                self.on_close(store.close)
                return
        self.store = local = LocalStore(lambda: self.data_dir)
        self.on_close(local.close)
        self.every(30, local.forget)
        core = self.config.core
        if (core.orchestrator and not core.root_apps()) or (core.data_dir / FILE).exists():
            await local.open()

    async def _start_store(self) -> None:
        self.backlog, horizon = Backlog(self.store), Horizon(self.store)
        await horizon.start(await migrations.last_written(self.store))
        await migrations.run(self.store)
        await require_nothing_left_behind(self.store, self.config.core.data_dir)
        self.every(30, horizon.save)

    async def _sweep_connections(self) -> None:
        self._pool.sweep()
        self._http2_pool.sweep()
        self._listeners.sweep()
        self._make_room()

    def _make_room(self) -> None:
        # Idle and stalled clients must not take the descriptors that heartbeats need.
        room = self.proxy.descriptors + SPARE_DESCRIPTORS // 2
        self._listeners.make_room(room - self._pool.size - self._http2_pool.size)

    async def _fold_metrics(self) -> None:
        self._recorder.fold()
        self.metrics.fold()
