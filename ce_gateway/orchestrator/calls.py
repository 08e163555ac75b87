"""Routes that take a slot or reach an app: reservations, calls and generated proxies."""

import asyncio
from collections.abc import Awaitable, Callable
from functools import lru_cache, partial
from time import perf_counter

from aiohttp import web

from ce_gateway.addresses.destination import Purpose
from ce_gateway.addresses.target import Target
from ce_gateway.errors import Refusal
from ce_gateway.flow import Flow, Response
from ce_gateway.orchestrator.urls import Urls
from ce_gateway.payments import meter
from ce_gateway.payments.billing import Billing
from ce_gateway.proxy.exchange import Exchange
from ce_gateway.proxy.front import Front
from ce_gateway.proxy.relays import Gate
from ce_gateway.proxy.sides import ClientSide, UpstreamFailed
from ce_gateway.routing import Router, encode_json
from ce_gateway.runners.registry import Registry, UnknownRunner
from ce_gateway.runners.runner import Runner
from ce_gateway.runners.spec import PERSISTENT, SINGLE_SHOT
from ce_gateway.runners.stats import RunnerStats
from ce_gateway.runtime.clock import Clock
from ce_gateway.sessions.endings import Endings
from ce_gateway.sessions.index import SessionIndex
from ce_gateway.sessions.lifecycle import Sessions
from ce_gateway.sessions.session import Session, SessionEnded, UnknownSession
from ce_gateway.sessions.slots import CapacityExhausted, Slots
from ce_gateway.sessions.sweep import Sweeper
from ce_gateway.settings.core import OrchestratorSettings
from ce_gateway.store import Store, StoreUnavailable

REFUND_WAIT = 2.0


class Calls:
    def __init__(
        self,
        router: Router,
        front: Front,
        settings: OrchestratorSettings,
        urls: Urls,
        store: Store,
        clock: Clock,
        registry: Registry,
        slots: Slots,
        index: SessionIndex,
        sessions: Sessions,
        endings: Endings,
        sweeper: Sweeper,
        billing: Billing,
    ) -> None:
        self._urls = urls
        self._store = store
        self._clock = clock
        self._registry = registry
        self._slots = slots
        self._index = index
        self._sessions = sessions
        self._endings = endings
        self._sweeper = sweeper
        self._billing = billing
        self._front = front
        self._reserve = router.operation("reserve")
        self._session_call = router.operation("session_call")
        self._single_shot = router.operation("single_shot_call")
        grants = settings.session_proxy_grants
        purpose = Purpose("session_proxy", "orchestrator.session_proxy_grants", grants)
        self._proxy_target = lru_cache(1024)(lambda url, headers: Target(url, purpose, headers))

    async def reserve(self, client: ClientSide, runner_id: str) -> web.StreamResponse:
        exchange = self._front.begin(client, "reservation", "", "/")
        exchange.flow.runner = runner = await self._registry.available(runner_id, PERSISTENT)
        return await self._front.serve(exchange, self._reserve, partial(self._reserved, runner))

    def session_call(
        self, client: ClientSide, runner_id: str, session_id: str, prefix: str, path: str
    ) -> Awaitable[web.StreamResponse]:
        """Not a coroutine, like `single_shot`: that would add 3% to a request's CPU."""
        session = self._index.open.get(session_id)
        if session is None or session.runner.id != runner_id or session.record.pending:
            again = partial(self.session_call, client, runner_id, session_id, prefix, path)
            return _after(self._index.find(runner_id, session_id), again)
        if session.record.mode != PERSISTENT:
            raise UnknownSession("a single-shot session takes no further requests")
        exchange = self._front.begin(client, "call", prefix, path)
        exchange.flow.session, exchange.flow.runner = session, session.runner
        call = partial(self._call_on_session, session, None)
        return self._front.serve(exchange, self._session_call, call)

    def single_shot(
        self, client: ClientSide, runner_id: str, prefix: str, path: str
    ) -> Awaitable[web.StreamResponse]:
        runner = self._registry.runners.get(runner_id)
        if runner is None or runner.mode != SINGLE_SHOT or not self._registry.on_offer(runner):
            again = partial(self.single_shot, client, runner_id, prefix, path)
            return _after(self._registry.available(runner_id, SINGLE_SHOT), again)
        exchange = self._front.begin(client, "call", prefix, path)
        exchange.flow.runner = runner
        return self._front.serve(exchange, self._single_shot, partial(self._call_once, runner))

    async def generated_proxy(
        self, client: ClientSide, proxy_id: str, prefix: str, path: str
    ) -> web.StreamResponse:
        if proxy_id not in self._index.by_proxy and proxy_id not in self._registry.runners:
            await self._store.sync()
        session = self._index.by_proxy.get(proxy_id)
        if session is None:
            runner = self._registry.runners.get(proxy_id)
            if runner is not None and runner.spec.proxy and runner.mode == SINGLE_SHOT:
                return await self.single_shot(client, proxy_id, prefix, path)
            if reason := await self._index.ended_proxy(proxy_id):
                raise SessionEnded(reason)
            raise Refusal(404, "the proxy is unknown", reason="unknown_proxy")
        target, runner = None, session.runner
        if (url := session.record.proxies.get(proxy_id)) is not None:
            # The operator's upstream secrets go to the runner's own URL alone.
            headers = runner.static.headers if runner.static and not url else ()
            target = self._proxy_target(url or runner.spec.runner_url, headers)
        exchange = self._front.begin(client, "call", prefix, path)
        exchange.flow.session, exchange.flow.runner = session, runner
        call = partial(self._call_on_session, session, target)
        return await self._front.serve(exchange, self._session_call, call)

    async def _open(self, runner: Runner, flow: Flow) -> Session:
        payment, outcome = None, "failed"
        try:
            # Full comes before 402, so that nobody pays to find that out.
            if not self._slots.free(runner):
                await self._sessions.require_room(runner)
            if self._billing.enabled:
                payment = await self._billing.verify(flow, runner)
            if runner.departure or not runner.healthy:
                raise UnknownRunner("the runner is unknown or not ready")
            flow.session = session = await self._sessions.open(runner, payment)
            outcome = "success"
        except CapacityExhausted:
            outcome = "full"
            raise
        except Refusal as refusal:
            outcome = "payment_required" if refusal.status == 402 else "refused"
            raise
        finally:
            runner.stats["session_reservations_total", outcome].value += 1
        return session

    async def _reserved(self, runner: Runner, exchange: Exchange) -> None:
        body = encode_json(self._urls.reservation(await self._open(runner, exchange.flow)))
        exchange.answer(Response.make(200, body, {"Content-Type": "application/json"}))

    def _call_on_session(
        self, session: Session, target: Target | None, exchange: Exchange
    ) -> Awaitable[None]:
        flow, runner = exchange.flow, session.runner
        if not session.record.reason and not self._registry.usable(runner):
            raise UnknownRunner("the runner is not ready")
        if self._store.fault is not None and self._sweeper.cut_off(session):
            raise StoreUnavailable
        if runner.static is not None and (target is None or target.headers):
            runner.check_request(flow.request.method, flow.request.path)
        return self._forward(exchange, session, target or runner.target)

    async def _call_once(self, runner: Runner, exchange: Exchange) -> None:
        flow = exchange.flow
        if runner.static is not None:
            runner.check_request(flow.request.method, flow.request.path)
        session = await self._open(runner, flow)
        try:
            await self._forward(exchange, session, runner.target)
        finally:
            exchange.close()  # After this, a request that has not gone never will.
            served = exchange.delivered
            reason = "completed" if served else "reservation_failed"
            finishing = self._endings.finish(session, reason, served)
            task = asyncio.current_task() if finishing and not served else None
            if finishing and task and not task.cancelling():
                # The client may send the same payment again as soon as it has this answer.
                await asyncio.wait([finishing], timeout=REFUND_WAIT)

    async def _forward(self, exchange: Exchange, session: Session, target: Target) -> None:
        if session.record.reason:
            raise SessionEnded(session.record.reason)
        if not session.headers:
            session.headers = self._urls.session_headers(session)
        runner = session.runner
        stats = runner.stats
        exchange.traffic = stats.by_protocol
        began, outcome = perf_counter(), "cancelled"
        session.streams.add(exchange)
        stats.in_flight.value += 1
        try:
            response = await exchange.ask(target, session.headers)
            stats.header_duration.observe(exchange.headers_at - began)
            stats.upstream_duration.observe(exchange.headers_at - exchange.asked_at)
            metered_call = session.record.account is not None and session.mode == SINGLE_SHOT
            await exchange.relay(response, self._gate(exchange, session) if metered_call else None)
        except Refusal as refusal:
            outcome = refusal.outcome if isinstance(refusal, UpstreamFailed) else "refused"
            raise
        finally:
            session.streams.discard(exchange)
            if session.stored:
                session.active_at = self._clock.now()
            stats.in_flight.value -= 1
            stats.call_duration.observe(perf_counter() - began)
            _count_outcome(exchange, stats, target, outcome)

    def _gate(self, exchange: Exchange, session: Session) -> Gate | None:
        """The app has answered, so the call's leave to overdraw starts to run out."""
        if session.record.runs_out_at is None:
            return None
        session.headers_at = self._clock.now()
        self._index.deadlines.hasten(session)

        async def gate() -> bool:
            for_good = await self._sessions.paid_up(session)
            if exchange.protocol == "websocket":
                # A tunnel cannot be held again, so it may not overdraw again.
                session.headers_at = -meter.FUNDING_DELAY_MS
                self._index.deadlines.hasten(session)
            return for_good

        return gate


async def _after(
    look_up: Awaitable[object], route: Callable[[], Awaitable[web.StreamResponse]]
) -> web.StreamResponse:
    """`look_up` raises the refusal, or brings this replica up to date."""
    await look_up
    return await route()


def _count_outcome(exchange: Exchange, stats: RunnerStats, target: Target, failure: str) -> None:
    reply, outcome = exchange.client, failure
    if reply.ended and reply.status < 500 and target.purpose.name == "runner":
        stats.by_protocol[exchange.protocol].successes += 1
        return
    if reply.ended:
        outcome = "success" if reply.status < 500 else "app_error"
    elif reply.status:
        stats["stream_errors_total", exchange.protocol, outcome].value += 1
    answer = "success" if exchange.headers_at else outcome
    stats["upstream_requests_total", target.purpose.name, answer].value += 1
    stats["app_calls_total", exchange.protocol, outcome].value += 1
