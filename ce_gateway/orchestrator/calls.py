"""Routes that take a slot or reach an app: reservations, calls and generated proxies."""

import asyncio
from collections.abc import Awaitable
from functools import lru_cache, partial
from time import perf_counter

from aiohttp import web

from ce_gateway.errors import Refusal
from ce_gateway.flow import Response
from ce_gateway.orchestrator.state import State
from ce_gateway.payments import meter
from ce_gateway.proxy.destinations import Purpose
from ce_gateway.proxy.exchange import Exchange
from ce_gateway.proxy.front import Front
from ce_gateway.proxy.http1.app_side import UpstreamFailed
from ce_gateway.proxy.http1.pool import Target
from ce_gateway.proxy.http1.server import Client
from ce_gateway.proxy.relays import Gate
from ce_gateway.routing import Router, encode_json
from ce_gateway.runners.registry import UnknownRunner
from ce_gateway.runners.runner import Runner
from ce_gateway.runners.spec import PERSISTENT, SINGLE_SHOT
from ce_gateway.runners.stats import RunnerStats
from ce_gateway.sessions.session import Session, SessionEnded, UnknownSession
from ce_gateway.sessions.slots import CapacityExhausted
from ce_gateway.store import StoreUnavailable

REFUND_WAIT = 2.0


class Calls:
    def __init__(self, state: State, front: Front, router: Router) -> None:
        self._state = state
        self._front = front
        self._reserve = router.operation("reserve")
        self._session_call = router.operation("session_call")
        self._single_shot = router.operation("single_shot_call")
        grants = state.settings.session_proxy_grants
        purpose = Purpose("session_proxy", "orchestrator.session_proxy_grants", grants)
        self._proxy_target = lru_cache(1024)(lambda url, headers: Target(url, purpose, headers))

    async def reserve(self, client: Client, runner_id: str) -> web.StreamResponse:
        exchange = Exchange(self._front, client, "reservation", "", "/")
        exchange.flow.runner = await self._runner(runner_id, PERSISTENT)
        return await self._front.serve(exchange, self._reserve, self._reserve_session)

    def session_call(
        self, client: Client, runner_id: str, session_id: str, prefix: str, path: str
    ) -> Awaitable[web.StreamResponse]:
        """Not a coroutine, since each one that a request passes through costs it twice."""
        session = self._state.index.open.get(session_id)
        if session is None or session.runner.id != runner_id or session.record.pending:
            return self._find_and_call(client, runner_id, session_id, prefix, path)
        if session.record.mode != PERSISTENT:
            raise UnknownSession("a single-shot session takes no further requests")
        exchange = Exchange(self._front, client, "call", prefix, path)
        exchange.flow.session, exchange.flow.runner = session, session.runner
        return self._front.serve(exchange, self._session_call, self._call_on_session)

    def single_shot(
        self, client: Client, runner_id: str, prefix: str, path: str
    ) -> Awaitable[web.StreamResponse]:
        exchange = Exchange(self._front, client, "call", prefix, path)
        registry = self._state.registry
        exchange.flow.runner = runner = registry.runners.get(runner_id)
        if runner and runner.mode == SINGLE_SHOT and registry.on_offer(runner):
            return self._front.serve(exchange, self._single_shot, self._call_once)
        return self._find_and_call_once(exchange, runner_id)

    async def _find_and_call(
        self, client: Client, runner_id: str, session_id: str, prefix: str, path: str
    ) -> web.StreamResponse:
        await self._state.index.find(runner_id, session_id)
        return await self.session_call(client, runner_id, session_id, prefix, path)

    async def _find_and_call_once(self, exchange: Exchange, runner_id: str) -> web.StreamResponse:
        exchange.flow.runner = await self._runner(runner_id, SINGLE_SHOT)
        return await self._front.serve(exchange, self._single_shot, self._call_once)

    async def generated_proxy(
        self, client: Client, proxy_id: str, prefix: str, path: str
    ) -> web.StreamResponse:
        state = self._state
        if proxy_id not in state.index.by_proxy and proxy_id not in state.registry.runners:
            await state.store.sync()
        session = state.index.by_proxy.get(proxy_id)
        if session is None:
            runner = state.registry.runners.get(proxy_id)
            if runner is not None and runner.spec.proxy and runner.mode == SINGLE_SHOT:
                return await self.single_shot(client, proxy_id, prefix, path)
            if reason := await state.index.ended_proxy(proxy_id):
                raise SessionEnded(reason)
            raise Refusal(404, "the proxy is unknown", reason="unknown_proxy")
        target, runner = None, session.runner
        if (url := session.record.proxies.get(proxy_id)) is not None:
            # The operator's upstream secrets go to the runner's own URL alone.
            headers = runner.static.headers if runner.static and not url else ()
            target = self._proxy_target(url or runner.spec.runner_url, headers)
        exchange = Exchange(self._front, client, "call", prefix, path)
        exchange.flow.session, exchange.flow.runner = session, runner
        call = partial(self._call_on_session, target=target)
        return await self._front.serve(exchange, self._session_call, call)

    async def _runner(self, runner_id: str, mode: str) -> Runner:
        runner = await self._state.registry.available(runner_id)
        if runner.mode != mode:
            route = "reserve a session" if runner.mode == PERSISTENT else "call it at .../app"
            raise Refusal(400, f"the runner is {runner.mode}; {route}", reason="wrong_mode")
        return runner

    async def _open(self, exchange: Exchange) -> Session:
        state, flow = self._state, exchange.flow
        runner, payment, outcome = flow.runner, None, "failed"
        assert runner is not None
        try:
            # Full comes before 402, so that nobody pays to find that out.
            if not state.slots.free(runner):
                await state.sessions.require_room(runner)
            if state.billing.enabled:
                payment = await state.billing.verify(flow, runner)
            if runner.departure or not runner.healthy:
                raise UnknownRunner("the runner is unknown or not ready")
            flow.session = await state.sessions.open(runner, payment)
            outcome = "success"
        except CapacityExhausted:
            outcome = "full"
            raise
        except Refusal as refusal:
            outcome = "payment_required" if refusal.status == 402 else "refused"
            raise
        finally:
            runner.stats["session_reservations_total", outcome].value += 1
        return flow.session

    async def _reserve_session(self, exchange: Exchange) -> None:
        body = encode_json(self._state.urls.reservation(await self._open(exchange)))
        exchange.answer(Response.make(200, body, {"Content-Type": "application/json"}))

    def _call_on_session(self, exchange: Exchange, target: Target | None = None) -> Awaitable[None]:
        state, flow = self._state, exchange.flow
        session = flow.session
        assert session is not None
        runner = session.runner
        if not session.record.reason and not state.registry.usable(runner):
            raise UnknownRunner("the runner is not ready")
        if state.store.fault is not None and state.sweeper.cut_off(session):
            raise StoreUnavailable
        if runner.static is not None and (target is None or target.headers):
            runner.check_request(flow.request.method, flow.request.path)
        return self._forward(exchange, session, target or runner.target)

    async def _call_once(self, exchange: Exchange) -> None:
        state, flow = self._state, exchange.flow
        runner = flow.runner
        assert runner is not None
        runner.check_request(flow.request.method, flow.request.path)
        if not state.billing.enabled and (session := state.sessions.open_at_once(runner)):
            flow.session = session
            runner.stats.reservations.value += 1
        else:
            session = await self._open(exchange)
        try:
            await self._forward(exchange, session, runner.target)
        finally:
            exchange.close()  # After this, a request that has not gone never will.
            served = exchange.delivered
            reason = "completed" if served else "reservation_failed"
            finishing = state.endings.finish(session, reason, served)
            task = asyncio.current_task() if finishing and not served else None
            if finishing and task and not task.cancelling():
                # The client may send the same payment again as soon as it has this answer.
                await asyncio.wait([finishing], timeout=REFUND_WAIT)

    async def _forward(self, exchange: Exchange, session: Session, target: Target) -> None:
        if session.record.reason:
            raise SessionEnded(session.record.reason)
        if not session.headers:
            session.headers = self._state.urls.session_headers(session)
        runner = session.runner
        exchange.stats = stats = runner.stats
        began, outcome = perf_counter(), "cancelled"
        session.streams.add(exchange)
        stats.in_flight.value += 1
        try:
            response = await exchange.ask(target, session.headers)
            stats.header_duration.observe(exchange.headers_at - began)
            metered_call = session.record.account is not None and session.mode == SINGLE_SHOT
            await exchange.relay(response, self._gate(exchange, session) if metered_call else None)
        except Refusal as refusal:
            outcome = refusal.outcome if isinstance(refusal, UpstreamFailed) else "refused"
            raise
        finally:
            session.streams.discard(exchange)
            if session.stored:
                session.active_at = self._state.clock.now()
            stats.in_flight.value -= 1
            stats.call_duration.observe(perf_counter() - began)
            _count_outcome(exchange, stats, target, outcome)

    def _gate(self, exchange: Exchange, session: Session) -> Gate | None:
        """The app has answered, so the call's leave to overdraw starts to run out."""
        if session.record.runs_out_at is None:
            return None
        session.headers_at = self._state.clock.now()
        self._state.index.deadlines.hasten(session)

        async def gate() -> bool:
            for_good = await self._state.billing.paid_up(session)
            if exchange.protocol == "websocket":
                # A tunnel cannot be held again, so it may not overdraw again.
                session.headers_at = -meter.FUNDING_DELAY_MS
                self._state.index.deadlines.hasten(session)
            return for_good

        return gate


def _count_outcome(exchange: Exchange, stats: RunnerStats, target: Target, failure: str) -> None:
    reply, outcome = exchange.reply, failure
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
