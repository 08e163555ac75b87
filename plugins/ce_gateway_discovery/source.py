"""One polled source: its schedule, its last good inventory, and its metrics."""

import asyncio
import logging
import time
from collections.abc import Awaitable, Callable
from contextvars import Context
from dataclasses import dataclass
from typing import Any, TypeVar

from ce_gateway.metrics import Family, Histogram, Metrics, Series
from ce_gateway_discovery.fetch import FETCH_ERRORS
from ce_gateway_discovery.records import Inventory

log = logging.getLogger(__name__)
S = TypeVar("S", Series, Histogram)

FIRST_RETRY = 0.25
#: The longest pause while there is nothing at all to offer.
MAX_RETRY_WHILE_EMPTY = 5.0
MIN_DEFAULT_AGE = 900.0
STATES = ("uninitialized", "healthy", "retained", "evicted")


@dataclass(frozen=True)
class PollingRules:
    """How a role collects."""

    role: str
    metric_prefix: str
    timeout: float
    redirects: int
    verbatim: bool
    interval: float
    max_failures: int
    max_age: float | None
    accept_undated: bool

    @property
    def lifetime(self) -> float:
        """By default, long enough that eviction is what ends a silent source's records."""
        return self.max_age or max(MIN_DEFAULT_AGE, self.interval * (max(self.max_failures, 1) + 1))


class Source:
    """A URL or a plugin that is polled for runners."""

    def __init__(
        self,
        url: str,
        index: int,
        rules: PollingRules,
        read: Callable[[], Awaitable[Inventory]],
        metrics: Metrics,
        changed: Callable[[], None],
    ) -> None:
        self.url = url
        self.index = index
        self.inventory: Inventory | None = None
        self._rules = rules
        self._read = read
        self._changed = changed
        self._failures = 0
        self._last_success = 0.0
        self._polling: asyncio.Task[None] | None = None
        self._stats = _Stats(metrics, rules.metric_prefix, str(index))
        self._report()

    def poll(self) -> asyncio.Task[None]:
        """Start a poll, or join the one under way."""
        if self._polling is None or self._polling.done():
            self._polling = asyncio.create_task(self._refresh(), context=Context())
        return self._polling

    async def follow(self, lists_nothing: Callable[[], bool]) -> None:
        """Poll until cancelled. Each source keeps its own time, so none waits for another."""
        retry, interval = FIRST_RETRY, self._rules.interval
        while True:
            await asyncio.wait([self.poll()])
            if lists_nothing():
                pause = min(retry, MAX_RETRY_WHILE_EMPTY)
            elif not self._last_success:
                pause = retry
            else:
                pause = interval
                retry = FIRST_RETRY / 2
            retry = min(retry * 2, interval)
            await asyncio.sleep(min(pause, interval))

    def close(self) -> None:
        if self._polling is not None:
            self._polling.cancel()
        self._stats.drop()

    async def _refresh(self) -> None:
        rules = self._rules
        began = time.perf_counter()
        try:
            inventory = await self._read()
        except FETCH_ERRORS as error:
            self._fail(error)
        else:
            if self._failures:
                log.info("%s: source %d, %s, answers now", rules.role, self.index, self.url)
            self.inventory, self._failures, self._last_success = inventory, 0, time.time()
            self._stats.successes.value += 1
            self._changed()
        self._stats.duration.observe(time.perf_counter() - began)
        self._report()

    def _fail(self, error: Exception) -> None:
        self._failures += 1
        self._stats.errors.value += 1
        evicted = self.inventory is not None and self._failures >= self._rules.max_failures
        if evicted:
            self.inventory = None
            self._changed()
        level = logging.WARNING if evicted or self._failures == 1 else logging.DEBUG
        what = "is evicted" if evicted else "failed"
        log.log(
            level, "%s: source %d, %s, %s: %s", self._rules.role, self.index, self.url, what, error
        )

    def _report(self) -> None:
        stats = self._stats
        if self.inventory is None:
            state = "evicted" if self._last_success else "uninitialized"
        else:
            state = "retained" if self._failures else "healthy"
        for name, series in stats.states.items():
            series.value = name == state
        stats.failures.value = self._failures
        stats.runners.value = self.inventory.size if self.inventory else 0
        stats.last_success.value = self._last_success


class _Stats:
    """One source's series, which go when it does."""

    def __init__(self, metrics: Metrics, prefix: str, index: str) -> None:
        self._bound: list[tuple[Family[Any], tuple[str, ...]]] = []

        def bind(declare: Callable[..., Family[S]], name: str, text: str, **labels: str) -> S:
            family = declare(prefix + name, text, ("source_index", *labels))
            self._bound.append((family, (index, *labels.values())))
            return family.labels(index, *labels.values())

        self.successes, self.errors = (
            bind(metrics.counter, "refreshes_total", "Polls of a source.", outcome=outcome)
            for outcome in ("success", "error")
        )
        self.duration = bind(metrics.histogram, "refresh_duration_seconds", "Length of polls.")
        self.states = {
            state: bind(metrics.gauge, "source_state", "1 for the source's state.", state=state)
            for state in STATES
        }
        self.failures = bind(metrics.gauge, "source_failures", "Polls that failed in a row.")
        self.runners = bind(metrics.gauge, "cached_runners", "Valid records in the last answer.")
        self.last_success = bind(
            metrics.gauge, "last_success_timestamp_seconds", "Unix time of the last good poll."
        )

    def drop(self) -> None:
        for family, values in self._bound:
            family.remove(*values)
