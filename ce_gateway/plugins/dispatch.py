"""Calls hook implementations.

pluggy registers and validates them but does not call them: it would take an unawaited coroutine
for an answer.
"""

import asyncio
import logging
from collections.abc import Awaitable, Callable, Mapping
from time import perf_counter
from typing import TYPE_CHECKING, Any

from ce_gateway.errors import ConfigError, Refusal
from ce_gateway.metrics import Metrics

log = logging.getLogger(__name__)

TIMEOUT = 30.0
MAX_PENDING_OBSERVERS = 10_000


class Implementation:
    """One plugin's function for one hook, timed and with its failures counted."""

    def __init__(
        self,
        plugin: str,
        hook: str,
        function: Callable[..., Any],
        argnames: tuple[str, ...],
        metrics: Metrics,
    ) -> None:
        self.plugin = plugin
        self.hook = hook
        self.function = function
        self.argnames = argnames
        self._unary = function if argnames else lambda _: function()
        labels = ("plugin", "hook")
        self._seconds, self._calls, self._errors = (
            metrics.counter(f"plugin_{name}_total", text, labels).labels(plugin, hook)
            for name, text in (
                ("seconds", "Time in a plugin's hook, waits included."),
                ("calls", "Calls of a plugin's hook."),
                ("errors", "Exceptions in a plugin's hook."),
            )
        )

    def start(self, arguments: Mapping[str, object]) -> Any:
        """Call the function. If the result is awaitable, pass it to `finish`."""
        return self.invoke(arguments, self._by_name)

    def _by_name(self, arguments: Mapping[str, object]) -> Any:
        return self.function(*map(arguments.__getitem__, self.argnames))

    def invoke(self, argument: Any, through: Callable[[Any], Any] | None = None) -> Any:
        """Like `start`, for a hook of one argument."""
        self._calls.value += 1
        began = perf_counter()
        try:
            return (through or self._unary)(argument)
        except (Refusal, ConfigError):
            raise
        except (Exception, SystemExit) as error:
            raise self.failure(error) from error
        finally:
            self._seconds.value += perf_counter() - began

    async def finish(self, pending: Awaitable[Any], limit: float | None = TIMEOUT) -> Any:
        began = perf_counter()
        try:
            async with asyncio.timeout(limit):
                return await pending
        except (Refusal, ConfigError):
            raise
        except (Exception, SystemExit) as error:
            raise self.failure(error) from error
        finally:
            self._seconds.value += perf_counter() - began

    async def call(self, arguments: Mapping[str, object], limit: float | None = TIMEOUT) -> Any:
        result = self.start(arguments)
        if hasattr(result, "__await__"):
            return await self.finish(result, limit)
        return result

    def failure(self, error: BaseException) -> Refusal:
        self._errors.value += 1
        log.error('plugin "%s" failed in %s', self.plugin, self.hook, exc_info=error)
        return Refusal(500, "a gateway plugin failed", reason="plugin_error")


class Hook:
    """A hook's implementations, operators' first. A failure raises a 500 `Refusal`."""

    def __init__(self, observers: set[asyncio.Task[None]]) -> None:
        self.implementations: tuple[Implementation, ...] = ()
        self._observers = observers

    async def first(self, **arguments: object) -> Any:
        """The first result that is not None."""
        for implementation in self.implementations:
            if (result := await implementation.call(arguments)) is not None:
                return result
        return None

    async def each(self, **arguments: object) -> list[Any]:
        """Every result, in order."""
        return [await implementation.call(arguments) for implementation in self.implementations]

    def notify(self, **arguments: object) -> None:
        """Tell observers. They cannot refuse, and nothing waits for an async one."""
        for implementation in self.implementations:
            try:
                result = implementation.start(arguments)
            except (Refusal, ConfigError):
                continue
            if hasattr(result, "__await__"):
                self._observe(implementation, result)

    def _observe(self, implementation: Implementation, pending: Awaitable[Any]) -> None:
        if len(self._observers) >= MAX_PENDING_OBSERVERS:
            asyncio.ensure_future(pending).cancel()
            implementation.failure(OverflowError("too many of its calls are still running"))
            return

        async def observe() -> None:
            try:
                await implementation.finish(pending)
            except (Refusal, ConfigError):
                return

        task = asyncio.create_task(observe())
        self._observers.add(task)
        task.add_done_callback(self._observers.discard)


class Hooks:
    """Every hook as an attribute, plugins' own included: `hooks.sign_ticket`."""

    def __init__(self) -> None:
        self._observers: set[asyncio.Task[None]] = set()

    def declare(self, name: str) -> Hook:
        hook: Hook = vars(self).setdefault(name, Hook(self._observers))
        return hook

    if TYPE_CHECKING:  # A real one would slow the lookup of every hook.

        def __getattr__(self, name: str) -> Hook: ...

    async def flush(self, limit: float) -> None:
        """Give running observers a last chance to finish."""
        if self._observers:
            _, late = await asyncio.wait(self._observers, timeout=limit)
            for task in late:
                task.cancel()
