"""Routes that take a slot or reach an app: reservations, calls and generated proxies."""

from collections.abc import Awaitable, Callable
from functools import lru_cache, partial

from aiohttp import web

from ce_gateway.addresses.destination import Purpose
from ce_gateway.addresses.target import Target
from ce_gateway.apps.spec import PERSISTENT, SINGLE_SHOT
from ce_gateway.errors import Refusal
from ce_gateway.livepeer.calls import Reservation, SessionCall, SingleShot
from ce_gateway.livepeer.session import Session, SessionEnded, UnknownSession
from ce_gateway.livepeer.sessions import Sessions
from ce_gateway.proxy.sides import ClientSide
from ce_gateway.routing import Router
from ce_gateway.settings.core import OrchestratorSettings

_Answer = Awaitable[web.StreamResponse]


class CallRoutes:
    def __init__(self, router: Router, sessions: Sessions) -> None:
        self._sessions, self._calls = sessions, sessions.calls
        self._front, self._fleet = self._calls.front, self._calls.fleet
        self._reserve = router.operation("reserve")
        self._session_call = router.operation("session_call")
        self._single_shot = router.operation("single_shot_call")

    def configure(self, settings: OrchestratorSettings) -> None:
        grants = settings.session_proxy_grants
        purpose = Purpose("session_proxy", "orchestrator.session_proxy_grants", grants)
        self._proxy_target = lru_cache(1024)(lambda url, headers: Target(url, purpose, headers))

    async def reserve(self, client: ClientSide, runner_id: str) -> web.StreamResponse:
        flow = self._front.begin(client, "reservation", "", "/")
        flow.runner = runner = await self._fleet.available(runner_id, PERSISTENT)
        call = Reservation(self._calls, runner, runner.endpoint.target, sessions=self._sessions)
        return await self._front.serve(flow, self._reserve, call.run)

    def session_call(
        self, client: ClientSide, runner_id: str, session_id: str, prefix: str, path: str
    ) -> _Answer:
        """Not a coroutine: that would add 3% to a request's CPU."""
        session = self._sessions.open.get(session_id)
        if session is None or session.runner.id != runner_id or session.record.pending:
            again = partial(self.session_call, client, runner_id, session_id, prefix, path)
            return _after(self._sessions.find(runner_id, session_id), again)
        if session.mode != PERSISTENT:
            raise UnknownSession("a single-shot session takes no further requests")
        return self._on_session(client, session, session.endpoint.target, prefix, path)

    def single_shot(self, client: ClientSide, runner_id: str, prefix: str, path: str) -> _Answer:
        runner = self._fleet.runners.get(runner_id)
        if runner is None or runner.mode != SINGLE_SHOT or not runner.is_listed:
            again = partial(self.single_shot, client, runner_id, prefix, path)
            return _after(self._fleet.available(runner_id, SINGLE_SHOT), again)
        flow = self._front.begin(client, "call", prefix, path)
        flow.runner = runner
        call = SingleShot(self._calls, runner, runner.endpoint.target, sessions=self._sessions)
        return self._front.serve(flow, self._single_shot, call.run)

    async def generated_proxy(
        self, client: ClientSide, proxy_id: str, prefix: str, path: str
    ) -> web.StreamResponse:
        if proxy_id not in self._sessions.by_proxy and proxy_id not in self._fleet.runners:
            await self._calls.backlog.store.sync()
        session = self._sessions.by_proxy.get(proxy_id)
        if session is None:
            runner = self._fleet.runners.get(proxy_id)
            if runner is not None and runner.spec.proxy and runner.mode == SINGLE_SHOT:
                return await self.single_shot(client, proxy_id, prefix, path)
            if reason := await self._sessions.ended_proxy(proxy_id):
                raise SessionEnded(reason)
            raise Refusal(404, "the proxy is unknown", reason="unknown_proxy")
        target, runner = session.endpoint.target, session.runner
        if (url := session.record.proxies.get(proxy_id)) is not None:
            # The operator's upstream secrets go to the runner's own URL alone.
            headers = runner.static.headers if runner.static and not url else ()
            url = url or session.record.runner_url or runner.spec.runner_url
            target = self._proxy_target(url, headers)
        return await self._on_session(client, session, target, prefix, path)

    def _on_session(
        self, client: ClientSide, session: Session, target: Target, prefix: str, path: str
    ) -> _Answer:
        flow = self._front.begin(client, "call", prefix, path)
        flow.session, flow.runner = session, session.runner
        flow.rail, flow.payer = session.rail, session.payer
        call = SessionCall(
            self._calls, session.runner, target, sessions=self._sessions, session=session
        )
        return self._front.serve(flow, self._session_call, call.run)


async def _after(look_up: Awaitable[object], route: Callable[[], _Answer]) -> web.StreamResponse:
    """`look_up` raises the refusal, or brings this replica up to date."""
    await look_up
    return await route()
