"""Calls hook implementations.

pluggy registers and validates them but does not call them: it would take an unawaited coroutine
for an answer.
"""

import asyncio
import logging
from collections.abc import Awaitable, Callable, Container, Coroutine, Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress
from time import perf_counter, time
from typing import TYPE_CHECKING, Any, NamedTuple

from ce_gateway.errors import ConfigError, Refusal
from ce_gateway.metrics import Metrics
from ce_gateway.plugins.faults import describe
from ce_gateway.runtime.logs import without_secrets

log = logging.getLogger(__name__)

TIMEOUT = 30.0
MAX_PENDING_OBSERVERS = 10_000
MAX_FAULT = 1000


class Found(NamedTuple):
    """A plugin's function for a hook. It takes all of the hook's arguments, in their order."""

    plugin: str
    hook: str
    function: Callable[..., Any]
    #: The lowest is called first. Among equals, the plugins' order decides.
    rank: tuple[int, ...]
    is_async: bool


class Fault(NamedTuple):
    """The last exception in a hook, at this Unix time and at this count of its calls."""

    text: str
    time: float
    at_call: float


class Implementation:
    """One plugin's function for one hook, timed and with its failures counted."""

    def __init__(self, found: Found, argnames: tuple[str, ...], metrics: Metrics) -> None:
        self.plugin, self.hook, self.function, self.rank, self.is_async = found
        self._flow_at = argnames.index("flow") if "flow" in argnames else None
        #: Since this code was loaded. The metrics go on counting across reloads.
        self.failures = 0
        self.last_fault: Fault | None = None
        labels = ("plugin", "hook")
        self.seconds, self.calls, self._errors = (
            metrics.counter(f"plugin_{name}_total", text, labels).labels(self.plugin, self.hook)
            for name, text in (
                ("seconds", "Time in a plugin's hook, waits included."),
                ("calls", "Calls of a plugin's hook."),
                ("errors", "Exceptions in a plugin's hook."),
            )
        )

    def start(self, values: tuple[Any, ...]) -> Any:
        """Call the function. If the result is awaitable, pass it to `finish`."""
        self.calls.value += 1
        try:
            weight = 1 if self._flow_at is None else getattr(values[self._flow_at], "timing", 1)
            return self._timed(values, weight) if weight else self.function(*values)
        except (Refusal, ConfigError):
            raise
        except (Exception, SystemExit) as error:
            raise self.failure(error) from error

    def _timed(self, values: tuple[Any, ...], weight: int) -> Any:
        began = perf_counter()
        try:
            return self.function(*values)
        finally:
            self._took(perf_counter() - began, values, weight)

    async def finish(
        self, pending: Awaitable[Any], values: tuple[Any, ...], limit: float | None = TIMEOUT
    ) -> Any:
        began = perf_counter()
        try:
            async with asyncio.timeout(limit):
                return await pending
        except (Refusal, ConfigError):
            raise
        except (Exception, SystemExit) as error:
            raise self.failure(error) from error
        finally:
            self._took(perf_counter() - began, values)

    @property
    def totals(self) -> dict[str, object]:
        fault = self.last_fault
        return {
            "calls": self.calls.value,
            "seconds": self.seconds.value,
            "errors": self.failures,
            "last_error": fault and {"message": without_secrets(fault.text), "time": fault.time},
        }

    def _took(self, seconds: float, values: tuple[Any, ...], weight: int = 1) -> None:
        self.seconds.value += seconds * weight
        if self._flow_at is not None and (flow := values[self._flow_at]) is not None:
            spent = flow.plugin_seconds
            spent[self.plugin] = spent.get(self.plugin, 0.0) + seconds

    async def call(self, *values: object, limit: float | None = TIMEOUT) -> Any:
        result = self.start(values)
        return await self.finish(result, values, limit) if hasattr(result, "__await__") else result

    def failure(self, error: BaseException) -> Refusal:
        self._errors.value += 1
        self.failures += 1
        self.last_fault = Fault(describe(error)[-MAX_FAULT:], time(), self.calls.value)
        log.error('plugin "%s" failed in %s', self.plugin, self.hook, exc_info=error)
        return Refusal(500, "a gateway plugin failed", reason="plugin_error")


class Hook:
    """A hook's implementations, operators' first. A failure raises a 500 `Refusal`."""

    def __init__(
        self, name: str, argnames: tuple[str, ...], observers: set[asyncio.Task[None]]
    ) -> None:
        self.implementations: tuple[Implementation, ...] = ()
        # No later plugin may undo a refusal.
        self._until_answered = name in ("requestheaders", "request")
        self._argnames = argnames
        self._observers = observers

    def first(self, **arguments: object) -> Coroutine[Any, Any, Any]:
        """The first result that is not None."""
        return self.ask(*self._in_order(arguments))

    async def ask(self, *values: object) -> Any:
        """Like `first`, given all of the hook's arguments in their order."""
        for each in self.implementations:
            if (result := each.start(values)) is not None and hasattr(result, "__await__"):
                result = await each.finish(result, values)
            if result is not None:
                return result
        return None

    async def each(self, **arguments: object) -> list[Any]:
        """Every result, in order."""
        values = self._in_order(arguments)
        return [await implementation.call(*values) for implementation in self.implementations]

    def edit(
        self, flow: Any, message: Any = None, later: tuple[Implementation, ...] = ()
    ) -> Awaitable[None] | None:
        """Let each plugin edit the flow or its message, until one has answered or dropped it.

        Await the result unless it is None, as it is after plain functions.
        """
        for each in later or self.implementations:
            if (self._until_answered and flow.response) or (message and message.dropped):
                break
            if flow.timing:
                result = each.start((flow,) if message is None else (flow, message))
            else:
                # `start`, spelled out: nearly every request and event comes this way.
                each.calls.value += 1
                try:
                    result = (
                        each.function(flow) if message is None else each.function(flow, message)
                    )
                except (Refusal, ConfigError):
                    raise
                except (Exception, SystemExit) as error:
                    raise each.failure(error) from error
            if result is not None and hasattr(result, "__await__"):
                return self._edit_later(each, result, flow, message)
        return None

    def notify(self, *values: object) -> None:
        """Tell observers. They cannot refuse, and nothing waits for an async one."""
        for implementation in self.implementations:
            try:
                result = implementation.start(values)
            except (Refusal, ConfigError):
                continue
            if hasattr(result, "__await__"):
                self._observe(implementation, result, values)

    def _in_order(self, arguments: Mapping[str, object]) -> tuple[object, ...]:
        return tuple(map(arguments.get, self._argnames))

    async def _edit_later(
        self, running: Implementation, pending: Awaitable[Any], flow: object, message: object
    ) -> None:
        await running.finish(pending, (flow, message))
        later = self.implementations[self.implementations.index(running) + 1 :]
        if later and (rest := self.edit(flow, message, later)):
            await rest

    def _observe(
        self, implementation: Implementation, pending: Awaitable[Any], values: tuple[object, ...]
    ) -> None:
        if len(self._observers) >= MAX_PENDING_OBSERVERS:
            asyncio.ensure_future(pending).cancel()
            implementation.failure(OverflowError("too many of its calls are still running"))
            return

        async def observe() -> None:
            with suppress(Refusal, ConfigError):
                await implementation.finish(pending, values)

        task = asyncio.create_task(observe())
        self._observers.add(task)
        task.add_done_callback(self._observers.discard)


class Hooks:
    """Every hook as an attribute, plugins' own included: `hooks.sign_ticket`."""

    if TYPE_CHECKING:  # A real one would slow the lookup of every hook.

        def __getattr__(self, name: str) -> Hook: ...


class Dispatcher:
    """One gateway's hooks. `live` follows each change; `pinned` is replaced by it instead."""

    def __init__(self, specs: Mapping[str, tuple[str, ...]], metrics: Metrics) -> None:
        self._specs = specs
        self._metrics = metrics
        self._observers: set[asyncio.Task[None]] = set()
        self.implementations: list[Implementation] = []
        #: The plugins' names, in calling order.
        self.order: list[str] = []
        self._held = False
        self.live, self.pinned = self._empty(), self._empty()

    def add(self, found: Iterable[Found]) -> Callable[[], None]:
        """Returns the function that takes them out again."""
        added = [Implementation(each, self._specs[each.hook], self._metrics) for each in found]
        self._replace([*self.implementations, *added])
        return lambda: self._replace([each for each in self.implementations if each not in added])

    @contextmanager
    def held(self) -> Iterator[None]:
        """All that is added and taken out meanwhile takes effect at the end, in one step."""
        self._held = True
        try:
            yield
        finally:
            self._held = False
            self._replace(self.implementations)

    def without(self, left_out: Container[Implementation]) -> Hooks:
        """The hooks as they would be."""
        hooks = self._empty()
        places = {name: place for place, name in enumerate(self.order)}
        kept = (each for each in self.implementations if each not in left_out)
        for each in sorted(kept, key=lambda each: (each.rank, places.get(each.plugin, 0))):
            getattr(hooks, each.hook).implementations += (each,)
        return hooks

    async def flush(self, limit: float) -> None:
        """Give running observers a last chance to finish."""
        if self._observers:
            _, late = await asyncio.wait(self._observers, timeout=limit)
            for task in late:
                task.cancel()

    def _empty(self) -> Hooks:
        hooks = Hooks()
        for name, argnames in self._specs.items():
            setattr(hooks, name, Hook(name, argnames, self._observers))
        return hooks

    def _replace(self, implementations: list[Implementation]) -> None:
        self.implementations = implementations
        if not self._held:
            self.pinned = self.without(())
            for name in self._specs:
                pinned: Hook = getattr(self.pinned, name)
                getattr(self.live, name).implementations = pinned.implementations
