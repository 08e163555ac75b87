"""The plugins of a running gateway: each one's scope, from its start to its close."""

import asyncio
import weakref
from collections.abc import Awaitable
from contextlib import AsyncExitStack, ExitStack
from functools import partial
from typing import Any

from ce_gateway.config import Config
from ce_gateway.errors import ConfigError
from ce_gateway.plugins.dispatch import Dispatcher, Implementation
from ce_gateway.plugins.faults import describe
from ce_gateway.runtime.scope import Moment, Scope, current_scope
from ce_gateway.store import StoreUnavailable


class RunningPlugins:
    """`gateway` is what the plugins' `startup` is given."""

    def __init__(self, gateway: object, config: Config, dispatcher: Dispatcher) -> None:
        self._gateway = gateway
        self.config = config
        self.dispatcher = dispatcher
        self.before_serving = Moment()
        self._own = Scope("")
        self.scopes = {name: Scope(name) for name in config.plugins.origins}
        #: In the order of their start. They close in the opposite one.
        self._started = [self._own]
        #: Those that a reload is starting, with the configuration that they will run under.
        self._starting: dict[Scope, Config] = {}
        self._retired: dict[Scope, list[weakref.ref[Implementation]]] = {}
        dispatcher.order = list(self.scopes)
        with dispatcher.held():
            for scope in self.scopes.values():
                with scope.entered():
                    self.register(None)

    @property
    def scope(self) -> Scope:
        """The caller's."""
        scope = current_scope.get()
        # One gateway may be started from a task of another.
        is_ours = scope in self._starting or (scope and self.scopes.get(scope.plugin) is scope)
        return scope if scope is not None and is_ours else self._own

    @property
    def is_starting_anew(self) -> bool:
        return self.scope in self._starting

    @property
    def callers_config(self) -> Config:
        return self._starting.get(self.scope, self.config) if self._starting else self.config

    def register(self, plugin: object | None) -> None:
        scope, plugins = self.scope, self.callers_config.plugins
        scope.on_undo(self.dispatcher.add(plugins.found_in(scope.plugin, plugin)))

    async def call_at_startup(self, hook: Implementation, scope: Scope | None = None) -> Any:
        try:
            with (scope or self._enlist(self.scopes[hook.plugin])).entered():
                result = hook.function(self._gateway)
                return await result if isinstance(result, Awaitable) else result
        except (ConfigError, StoreUnavailable):
            raise
        except Exception as error:
            text = f'plugin "{hook.plugin}" failed in {hook.hook}: {describe(error)}'
            raise ConfigError(text) from error

    def start_tasks(self) -> None:
        for scope in self.scopes.values():
            self._schedule_settlement(scope)
        for scope in self._started:
            scope.tasks.start()

    async def start_anew(self, name: str, config: Config, undo: ExitStack) -> Scope:
        """Start a plugin beside its former self, until `adopt` or `undo`."""
        self._starting[scope := Scope(name)] = config
        undo.callback(self._discard, scope)
        before = list(self.dispatcher.implementations)
        with scope.entered():
            self.register(None)
        for each in self.dispatcher.implementations[len(before) :]:
            if each.hook == "startup":
                await self.call_at_startup(each, scope)
        await self.before_serving.run(scope)
        return scope

    def adopt(self, scope: Scope) -> None:
        del self._starting[scope]
        self.scopes[scope.plugin] = self._enlist(scope)
        self._schedule_settlement(scope)
        scope.tasks.start()

    def retire(self, name: str, users: list[weakref.ref[Implementation]]) -> None:
        """What it has opened stays open until no flow has any of its hooks, the `users`."""
        scope = self.scopes.pop(name)
        scope.withdraw()
        scope.tasks.cancel()
        self._retired[self._enlist(scope)] = users

    async def close_unused(self) -> None:
        for scope, users in list(self._retired.items()):
            if not any(user() for user in users):
                del self._retired[scope]
                self._started.remove(scope)
                await scope.close()

    async def stop_tasks(self) -> None:
        await asyncio.gather(*(scope.tasks.stop() for scope in self._started))

    async def close(self) -> None:
        async with AsyncExitStack() as scopes:
            for scope in self._started:
                scopes.push_async_callback(scope.close)

    def _discard(self, scope: Scope) -> None:
        del self._starting[scope]
        scope.withdraw()
        self._retired[self._enlist(scope)] = []

    def _enlist(self, scope: Scope) -> Scope:
        if scope not in self._started:
            self._started.append(scope)
        return scope

    def _schedule_settlement(self, scope: Scope) -> None:
        for each in self.dispatcher.implementations:
            if (each.plugin, each.hook) == (scope.plugin, "settle"):
                settle = partial(each.call, limit=None)
                self._enlist(scope).tasks.every(self.config.core.settle_interval, settle, False)
