"""Routes that take a slot or reach an app: reservations, calls and generated proxies."""

import asyncio
from collections.abc import Awaitable, Callable
from functools import lru_cache, partial
from time import perf_counter

from aiohttp import web

from ce_gateway.addresses.destination import Purpose
from ce_gateway.addresses.target import Target
from ce_gateway.errors import Refusal
from ce_gateway.flow import Response
from ce_gateway.orchestrator.admission import Admission
from ce_gateway.orchestrator.paid_call import PaidCall
from ce_gateway.orchestrator.urls import Urls
from ce_gateway.payments.sale import Sale
from ce_gateway.proxy.cors import ASKED_METHOD, is_preflight
from ce_gateway.proxy.exchange import Exchange
from ce_gateway.proxy.front import Front
from ce_gateway.proxy.sides import ClientSide, UpstreamFailed
from ce_gateway.routing import Router, encode_json
from ce_gateway.runners.registry import Registry, UnknownRunner
from ce_gateway.runners.runner import Runner
from ce_gateway.runners.spec import PERSISTENT, SINGLE_SHOT
from ce_gateway.runners.stats import RunnerStats
from ce_gateway.runtime.clock import Clock
from ce_gateway.sessions.endings import Endings
from ce_gateway.sessions.index import SessionIndex
from ce_gateway.sessions.session import Session, SessionEnded, UnknownSession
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
        index: SessionIndex,
        endings: Endings,
        sweeper: Sweeper,
        admission: Admission,
        paid_call: Callable[[Exchange, Session, Sale], PaidCall],
    ) -> None:
        self._urls = urls
        self._store = store
        self._clock = clock
        self._registry = registry
        self._index = index
        self._endings = endings
        self._sweeper = sweeper
        self._admission = admission
        self._paid_call = paid_call
        self._front = front
        self._reserve = router.operation("reserve")
        self._session_call = router.operation("session_call")
        self._single_shot = router.operation("single_shot_call")
        self._former_target = lru_cache(1024)(Target)
        self.configure(settings)

    def configure(self, settings: OrchestratorSettings | None) -> None:
        assert settings is not None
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
        action = self._preflight if exchange.unusual and is_preflight(client) else self._call_once
        return self._front.serve(exchange, self._single_shot, partial(action, runner))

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
            target = self._proxy_target(
                url or session.record.runner_url or runner.spec.runner_url, headers
            )
        exchange = self._front.begin(client, "call", prefix, path)
        exchange.flow.session, exchange.flow.runner = session, runner
        call = partial(self._call_on_session, session, target)
        return await self._front.serve(exchange, self._session_call, call)

    async def _reserved(self, runner: Runner, exchange: Exchange) -> None:
        session, _ = await self._admission.admit(runner, exchange)
        body = encode_json(self._urls.reservation(session))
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
        if target is None and session.record.runner_url not in ("", runner.spec.runner_url):
            target = self._former_target(
                session.record.runner_url, runner.target.purpose, (), runner.spec.preserve_host
            )
        return self._forward(exchange, session, target or runner.target)

    async def _preflight(self, runner: Runner, exchange: Exchange) -> None:
        runner.check_request(exchange.client.headers[ASKED_METHOD], exchange.flow.request.path)
        await self._front.preflight(exchange, runner.target)

    async def _call_once(self, runner: Runner, exchange: Exchange) -> None:
        if runner.static is not None:
            runner.check_request(exchange.flow.request.method, exchange.flow.request.path)
        session, sale = await self._admission.admit(runner, exchange)
        paid = None if sale is None else self._paid_call(exchange, session, sale)
        error = None
        try:
            await self._forward(exchange, session, runner.target, paid)
        except BaseException as raised:
            error = raised
            raise
        finally:
            verdict = None if paid is None else paid.verdict(error)
            if verdict is not None and sale is not None:
                held = max(session.record.credited, sale.opening.held or 0)
                exchange.flow.charge_usd = verdict.usd(held)
            exchange.close()  # After this, a request that has not gone never will.
            reason = "completed" if exchange.delivered else "reservation_failed"
            finishing = self._endings.finish(session, reason, verdict)
            if finishing and verdict and isinstance(error, Refusal):
                # The client may try again, on another replica too, as soon as it has this answer.
                await asyncio.wait([finishing], timeout=REFUND_WAIT)
            error = None  # Its traceback leads back to this frame.

    async def _forward(
        self, exchange: Exchange, session: Session, target: Target, paid: PaidCall | None = None
    ) -> None:
        if session.record.reason:
            raise SessionEnded(session.record.reason)
        if not session.headers:
            session.headers = self._urls.session_headers(session)
        runner = session.runner
        stats = runner.stats
        exchange.traffic = stats.by_protocol
        outcome = "cancelled"
        session.streams.add(exchange)
        stats.in_flight.value += 1
        try:
            response = await exchange.ask(target, session.headers)
            stats.header_duration.observe(exchange.headers_at - exchange.began)
            stats.upstream_duration.observe(exchange.headers_at - exchange.asked_at)
            if paid is not None:
                await paid.answered(response)
            await exchange.relay(response, paid)
        except Refusal as refusal:
            outcome = refusal.outcome if isinstance(refusal, UpstreamFailed) else "refused"
            runner.unreachable |= outcome == "unreachable" and target is runner.target
            raise
        finally:
            session.streams.discard(exchange)
            if session.stored:
                session.active_at = now = self._clock.now()
                if exchange.headers_at:
                    session.served_at = now
            stats.in_flight.value -= 1
            stats.call_duration.observe(perf_counter() - exchange.began)
            _count_outcome(exchange, stats, target, outcome)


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
