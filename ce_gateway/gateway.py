"""Start-up and composition. A plugin's `startup` hook gets the `Gateway`."""

import asyncio
import fcntl
import os
from collections.abc import Awaitable, Callable, Iterable
from contextlib import AsyncExitStack, suppress
from functools import cached_property, partial
from pathlib import Path
from typing import Any, Self

import aiohttp
from aiohttp import web

from ce_gateway.admin.listener import Admin
from ce_gateway.config import Config, load_config
from ce_gateway.edge.listener import Edge
from ce_gateway.errors import ConfigError
from ce_gateway.metrics import Metrics
from ce_gateway.orchestrator.listener import Orchestrator
from ce_gateway.plugins.dispatch import Hooks, Implementation
from ce_gateway.plugins.loader import describe
from ce_gateway.proxy.destinations import GuardedConnector, Purpose
from ce_gateway.proxy.front import SPARE_DESCRIPTORS, Front, Proxy
from ce_gateway.proxy.http1.server import Route, Server
from ce_gateway.routing import Router
from ce_gateway.routing.json_bodies import limit_recursion
from ce_gateway.runtime.clock import Clock
from ce_gateway.runtime.listeners import Listeners
from ce_gateway.runtime.logs import without_secrets
from ce_gateway.runtime.tasks import Tasks, Work
from ce_gateway.settings import Listener
from ce_gateway.store import Store, StoreUnavailable
from ce_gateway.store.local import FILE, LocalStore
from ce_gateway.store.replicas import Replicas

__all__ = ["Config", "Gateway", "load_config"]


class Gateway:
    """Runs every role of a configuration: `async with Gateway(load_config(file))`."""

    store: Store
    replicas: Replicas

    def __init__(self, config: Config) -> None:
        self.config = config
        self.metrics = Metrics()
        self.hooks = Hooks()
        self.clock = Clock()
        config.plugins.bind(self.hooks, self.metrics)
        self.proxy = Proxy(config.core.proxy, self.hooks)
        self.orchestrator: Orchestrator | None = None
        self._listeners = Listeners()
        #: Each listener's own URL, by role.
        self.urls = self._listeners.urls
        self.addresses = self._listeners.addresses
        self._tasks = Tasks()
        self._checks: dict[str, Callable[[], str | None]] = {}
        self._cleanup = AsyncExitStack()
        self._locks = AsyncExitStack()
        self._starting = ""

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
            raise ConfigError(
                f"data_dir: another ce-gateway is using {path}; stop it, or give this one its own"
            ) from None
        except OSError as error:
            raise ConfigError(f"data_dir: cannot use {path}: {error.strerror}") from None
        return path

    def register(self, plugin: object) -> None:
        """In `startup`: add the `@hookimpl` methods of an object, under the caller's name."""
        self.config.plugins.extend(self._starting, plugin)
        self.config.plugins.bind(self.hooks, self.metrics)

    def router(self, role: str, **options: Any) -> Router:
        """A new API. Options: `errors`, `body` and `limit`; see `Router`."""
        return Router(role, self.metrics, self.config.core.log.access, **options)

    def front(self, router: Router, ignored: Iterable[str] = ()) -> Front:
        """A way onto the data path, for a listener that proxies."""
        return Front(self.proxy, router, ignored)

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
        return self.listen_directly(
            role, settings, lambda client: handler(client.request()), router
        )

    def listen_directly(self, role: str, settings: Listener, route: Route, router: Router) -> str:
        """For the core's own proxies, which save the cost of aiohttp's request object."""
        server = Server(
            route, router.reject, self.config.core.proxy.request_header_timeout, self.proxy.writes
        )
        # Alone, clients had better queue while we start. Among replicas, go to another.
        return self._listeners.bind(role, settings, server, queue_clients=not self.store.shared)

    def client(self, purpose: Purpose | None = None, **options: Any) -> aiohttp.ClientSession:
        """An HTTP client that is closed for you. Give a `purpose` for URLs that peers supply."""
        if purpose is None:
            connector = aiohttp.TCPConnector(ssl=self.proxy.tls(), limit=0)
        else:
            connector = GuardedConnector(self.proxy.guard, purpose, ssl=self.proxy.tls(), limit=0)
        jar = aiohttp.DummyCookieJar()
        session = aiohttp.ClientSession(connector=connector, cookie_jar=jar, **options)
        self.on_close(session.close)
        return session

    async def protect(self, host: str, port: int) -> None:
        """Put a store's address out of reach of runner, proxy and health URLs."""
        await self.proxy.guard.protect(host, port)

    def spawn(self, work: Work) -> None:
        """Run `work()` from the end of start-up until shutdown. If it raises, it is restarted."""
        self._tasks.spawn(work)

    def every(self, seconds: float, work: Work, delay: bool = False) -> None:
        """Repeat `work()` with a pause between. With `delay`, the first pause comes first."""
        self._tasks.every(seconds, work, delay)

    def readiness(self, name: str, check: Callable[[], str | None]) -> None:
        """`check` says what is wrong with a dependency, or returns None. It must not wait."""
        self._checks[name] = check

    def on_close(self, close: Callable[[], Awaitable[object]]) -> None:
        """Run at shutdown, after requests and tasks have ended, last added first."""
        self._cleanup.push_async_callback(close)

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
        await self._listeners.close()
        await self._tasks.stop()
        await self.hooks.flush(2)
        self.proxy.pool.close()
        async with self._locks:
            await self._cleanup.aclose()

    async def drain(self) -> None:
        """Refuse new work and wait for what is under way, up to `shutdown_timeout`."""
        self.proxy.draining = True
        with suppress(TimeoutError):
            async with asyncio.timeout(self.config.core.shutdown_timeout):
                while self.proxy.work:
                    await asyncio.sleep(0.02)
        if self.orchestrator is not None:
            await self.orchestrator.state.end_calls()

    async def reload(self) -> None:
        if self.orchestrator is not None:
            await self.orchestrator.state.reload()

    async def _start(self) -> None:
        core = self.config.core
        await self._open_store()
        self.replicas = Replicas(self.store, self.clock)
        self.readiness("store", lambda: self.store.fault)
        self.readiness("gateway", lambda: "shutting down" if self.proxy.draining else None)
        if core.admin:
            Admin(self, core.admin)
        if core.orchestrator:
            self.orchestrator = Orchestrator(self, core.orchestrator)
            self.replicas.url = self.store.replica_url or self.orchestrator.url
        edge = Edge(self, core.edge) if core.edge else None
        await self.replicas.start()
        if self.store.shared:
            self.every(1, self.replicas.beat)
            self.on_close(self.replicas.leave)
        for plugin in self.hooks.startup.implementations:
            await self._call_at_startup(plugin)
        if not self.urls.keys() - {"admin"}:
            raise ConfigError(
                "nothing to run: give --app URL, or add a section such as [orchestrator]"
            )
        for address in self.addresses.values():
            await self.protect(*address)
        if edge:
            await edge.start()
        if self.orchestrator:
            await self.orchestrator.state.start()
        self.every(0.25, self._sweep_connections)
        self.every(1, self._fold_metrics)
        for rail in self.hooks.settle.implementations:
            self.every(core.settle_interval, partial(rail.call, {}, None))

        limit_recursion()
        await self._listeners.serve()
        self._tasks.start()

    async def _open_store(self) -> None:
        for plugin in self.hooks.open_store.implementations:
            if (store := await self._call_at_startup(plugin)) is not None:
                self.store = store
                self.on_close(store.close)
                return
        self.store = local = LocalStore(lambda: self.data_dir)
        self.on_close(local.close)
        self.every(30, local.forget)
        core = self.config.core
        if (core.orchestrator and not core.sidecar) or (core.data_dir / FILE).exists():
            await local.open()

    async def _call_at_startup(self, plugin: Implementation) -> Any:
        self._starting = plugin.plugin
        try:
            result = plugin.function(*(self for _ in plugin.argnames))
            return await result if isinstance(result, Awaitable) else result
        except (ConfigError, StoreUnavailable):
            raise
        except Exception as error:
            text = f'plugin "{plugin.plugin}" failed in {plugin.hook}: {describe(error)}'
            raise ConfigError(text) from error

    async def _sweep_connections(self) -> None:
        self.proxy.pool.sweep()
        # Idle clients must not use up the descriptors that heartbeats and payments need.
        room = self.proxy.descriptors + SPARE_DESCRIPTORS // 2 - len(self.proxy.pool.connections)
        self._listeners.shed_idle(room)

    async def _fold_metrics(self) -> None:
        self.metrics.fold()
