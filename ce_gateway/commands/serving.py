"""Running the event loop, and a gateway on it."""

import asyncio
import gc
import logging
import resource
import signal
from collections.abc import Callable, Coroutine
from contextlib import suppress
from functools import partial
from typing import Any, TypeVar

import uvloop

from ce_gateway.config import Config
from ce_gateway.gateway import Gateway
from ce_gateway.reloading.watching import watch
from ce_gateway.runtime import logs

log = logging.getLogger(__name__)
T = TypeVar("T")


def run_async(work: Coroutine[Any, Any, T]) -> T:
    return uvloop.run(work)


def serve(
    config: Config, ready: Callable[[Gateway], None] | None = None, watching: bool = False
) -> None:
    """Run a gateway until SIGTERM or SIGINT. A second signal cuts the drain short."""
    _log_as(config)
    _, most = resource.getrlimit(resource.RLIMIT_NOFILE)
    with suppress(ValueError):
        resource.setrlimit(resource.RLIMIT_NOFILE, (most, most))
    if lost := run_async(_serve(config, ready, watching)):
        raise SystemExit(f"the store has failed: {lost} changes are lost, and the log names each")


async def _serve(config: Config, ready: Callable[[Gateway], None] | None, watching: bool) -> int:
    loop = asyncio.get_running_loop()
    stops = asyncio.Semaphore(0)
    hung_up = asyncio.Event()
    loop.add_signal_handler(signal.SIGHUP, hung_up.set)
    for number in (signal.SIGTERM, signal.SIGINT):
        loop.add_signal_handler(number, stops.release)

    async def reload_when_asked() -> None:
        """Signals that come during a reload make one more, not one each."""
        while await hung_up.wait():
            hung_up.clear()
            await gateway.reload()

    async with Gateway(config) as gateway:
        for role, url in gateway.urls.items():
            log.info("%s is listening on %s", role, url)
        log.info("the gateway is ready")
        if ready is not None:
            ready(gateway)
        # What start-up made is there for good, so full collections need not walk it.
        gc.freeze()
        # Requests leave few cycles, and each young collection walks all that are in flight.
        gc.set_threshold(5000)
        gateway.spawn(reload_when_asked)
        gateway.reloads(("log.level", "log.format"), lambda new, hooks: partial(_log_as, new))
        if watching:
            gateway.spawn(partial(watch, lambda: gateway.config, hung_up.set))
        await stops.acquire()
        log.info("draining for up to %g s", config.core.shutdown_timeout)
        waits = [asyncio.create_task(gateway.drain()), asyncio.create_task(stops.acquire())]
        await asyncio.wait(waits, return_when=asyncio.FIRST_COMPLETED)
        for wait in waits:
            wait.cancel()
    return gateway.given_up


def _log_as(config: Config) -> None:
    logs.configure(config.core.log.level, config.core.log.format == "json")
