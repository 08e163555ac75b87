"""Finds out, with no setting, whether a runner can be reached and what kind of server it is."""

import asyncio
import ssl
from collections.abc import Callable, Iterable
from functools import cache, partial

from ce_gateway.addresses.target import Target
from ce_gateway.apps.runner import Runner
from ce_gateway.errors import Refusal
from ce_gateway.plugins.dispatch import Hooks
from ce_gateway.proxy.shared import Proxy
from ce_gateway.proxy.sides import UpstreamFailed

#: A tunnel takes a connection even if its app is dead, and then closes it. This is how long that
#: is waited for, after a call has broken.
LINGER_SECONDS = 0.3
ASK_SECONDS, MAX_ANSWER = 5, 4 << 20
#: How long a call waits to hear whether a runner is back, and for a new one's first answer.
RECHECK_SECONDS, START_SECONDS = 0.1, 2
MOST_RECHECKED, AT_ONCE = 8, 64


class _Knock(asyncio.Protocol):
    """A connection that sends nothing, so that the app has no request to serve or to log."""

    def __init__(self) -> None:
        #: False if the server speaks first, as one of HTTP/2 does.
        self.was_closed: asyncio.Future[bool] = asyncio.get_running_loop().create_future()

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self.transport = transport

    def data_received(self, data: bytes) -> None:
        if not self.was_closed.done():
            self.was_closed.set_result(False)

    def connection_lost(self, exc: Exception | None) -> None:
        if not self.was_closed.done():
            self.was_closed.set_result(True)


class Probes:
    """Only a failure to connect takes a runner out, since no buyer's request can cause that."""

    def __init__(self, proxy: Proxy, hooks: Hooks, on_change: Callable[[], None]) -> None:
        self._proxy = proxy
        self._hooks = hooks
        self._on_change = on_change
        self._tls = cache(self._new_tls)
        self._turns = asyncio.Semaphore(AT_ONCE)
        self._running: dict[Runner, asyncio.Task[None]] = {}

    def start(self, runner: Runner, connects: bool = True) -> asyncio.Task[None]:
        if (task := self._running.get(runner)) is None:
            task = self._running[runner] = asyncio.create_task(self._probe(runner, connects))
        return task

    async def recheck(self, runners: Iterable[Runner]) -> None:
        """So that an app which has just started is not refused a call."""
        absent = [each for each in runners if each.hindrance in ("down", "starting")]
        if tasks := [self.start(runner) for runner in absent[:MOST_RECHECKED]]:
            is_new = any(runner.hindrance == "starting" for runner in absent)
            await asyncio.wait(tasks, timeout=START_SECONDS if is_new else RECHECK_SECONDS)

    async def close(self) -> None:
        for task in self._running.values():
            task.cancel()
        await asyncio.gather(*self._running.values(), return_exceptions=True)

    async def _probe(self, runner: Runner, connects: bool) -> None:
        endpoint = runner.endpoint
        before = (runner.hindrance, runner.facts)
        try:
            async with self._turns:
                if connects:
                    await self._connect(endpoint.target, runner.is_suspect)
                    runner.is_suspect = False
                await self._inspect(runner)
        except Refusal as refusal:
            # Being out of descriptors says nothing of the app.
            if runner.endpoint is endpoint and refusal.reason != "too_many_streams":
                runner.went_down(refusal.message)
        finally:
            del self._running[runner]
        if before != (runner.hindrance, runner.facts):
            self._on_change()

    async def _connect(self, target: Target, lingers: bool) -> None:
        knock = await self._proxy.dialer.connect(target, _Knock, self._tls)
        try:
            await asyncio.wait([knock.was_closed], timeout=LINGER_SECONDS * lingers)
        finally:
            knock.transport.close()
        if lingers and knock.was_closed.done() and knock.was_closed.result():
            raise UpstreamFailed("closed", "the app closes each connection at once")

    def _new_tls(self) -> ssl.SSLContext:
        context = self._proxy.settings.client_tls()
        context.set_alpn_protocols(["http/1.1", "h2"])  # A gRPC server refuses a client without h2.
        return context

    async def _inspect(self, runner: Runner) -> None:
        target = runner.endpoint.target
        facts = dict[str, object]()
        try:
            for found in await self._hooks.inspect_runner.each(
                runner=runner, fetch=partial(self._fetch, target)
            ):
                facts |= found or {}
        except Refusal:
            # One that is at work may only be too busy to answer.
            if runner.is_starting or runner.outage:
                raise
        else:
            if runner.endpoint.target is target:
                runner.came_up(facts)

    async def _fetch(self, target: Target, path: str) -> tuple[int, bytes]:
        get = partial(self._proxy.fetch, target, "GET", path, None, MAX_ANSWER)
        try:
            async with asyncio.timeout(ASK_SECONDS):
                try:
                    return await get()
                except UpstreamFailed as failure:
                    if failure.outcome != "closed":
                        raise
                return await get()  # The app may close a pooled connection just as it is reused.
        except TimeoutError:
            text = f"the app did not answer GET {path} in {ASK_SECONDS} s"
            raise UpstreamFailed("timeout", text) from None
