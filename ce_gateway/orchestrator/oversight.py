"""Runners and sessions, over the admin API."""

import asyncio
import hashlib
import logging
from urllib.parse import unquote

from aiohttp import web

from ce_gateway.errors import Refusal
from ce_gateway.orchestrator.report import charged_so_far
from ce_gateway.routing import Router, json_response, pages
from ce_gateway.runners.registry import DRAINED, Registry
from ce_gateway.runners.runner import Runner
from ce_gateway.runtime.clock import Clock
from ce_gateway.sessions.endings import Endings
from ce_gateway.sessions.index import SessionIndex
from ce_gateway.sessions.session import Session
from ce_gateway.sessions.slots import Slots
from ce_gateway.store import Store

log = logging.getLogger(__name__)

SESSIONS_PER_TURN = 2000


class Oversight:
    def __init__(
        self,
        api: Router,
        store: Store,
        clock: Clock,
        registry: Registry,
        slots: Slots,
        index: SessionIndex,
        endings: Endings,
    ) -> None:
        self._store = store
        self._clock = clock
        self._registry = registry
        self._slots = slots
        self._index = index
        self._endings = endings
        api.add("GET", "/api/runners", self.list_runners)
        api.add("POST", "/api/runners/{runner_id}/drain", self.drain_runner)
        api.add("POST", "/api/runners/{runner_id}/resume", self.resume_runner)
        api.add("GET", "/api/sessions", self.list_sessions)
        api.add("DELETE", "/api/sessions/{handle}", self.stop_session)

    async def list_runners(self, request: web.BaseRequest) -> web.Response:
        pages.require_known(request, "q", "limit", "next")
        text, every = request.query.get("q", "").lower(), self._registry.runners.values()
        found = [each for each in every if text in f"{each.id}\n{each.app}".lower()]
        shown, more = pages.page(request, sorted(found, key=lambda each: each.id))
        runners = [self._runner(each) for each in shown]
        return json_response({"runners": runners, "count": len(found), "next": more})

    async def drain_runner(self, request: web.BaseRequest, runner_id: str) -> web.Response:
        await self._store.sync()
        if (runner_id := unquote(runner_id)) not in self._registry.runners:
            raise Refusal(404, f'there is no runner "{runner_id}"', reason="unknown_runner")
        await self._store.transact(lambda tx: tx.put(f"{DRAINED}/{runner_id}", b"1"))
        log.info('the operator drained runner "%s"', runner_id)
        return json_response({"id": runner_id, "drained": True})

    async def resume_runner(self, request: web.BaseRequest, runner_id: str) -> web.Response:
        """A runner that has left may be resumed too, before it comes back."""
        key = f"{DRAINED}/{(runner_id := unquote(runner_id))}"
        if runner_id not in self._registry.runners and await self._store.get(key) is None:
            raise Refusal(404, f'there is no runner "{runner_id}"', reason="unknown_runner")
        await self._store.transact(lambda tx: tx.delete(key))
        log.info('the operator resumed runner "%s"', runner_id)
        return json_response({"id": runner_id, "drained": False})

    async def list_sessions(self, request: web.BaseRequest) -> web.Response:
        pages.require_known(request, "runner", "payer", "limit", "next")
        runner, payer = request.query.get("runner"), request.query.get("payer", "").lower()
        shown, more = pages.page(
            request,
            (
                each
                for each in self._index.open.values()
                if not runner or each.runner.id == runner
                if not payer or (each.payer or "").lower() == payer
            ),
        )
        return json_response({"sessions": [self._session(each) for each in shown], "next": more})

    async def stop_session(self, request: web.BaseRequest, handle: str) -> web.Response:
        await self._store.sync()
        for count, session in enumerate(list(self._index.open.values()), 1):
            if _handle(session) == handle:
                await self._endings.release(session, "operator_stop")
                log.info('the operator stopped session %s of "%s"', handle, session.runner.id)
                return json_response({"id": handle, "stopped": True})
            if not count % SESSIONS_PER_TURN:
                await asyncio.sleep(0)
        raise Refusal(404, "no open session has that id", reason="unknown_session")

    def _runner(self, runner: Runner) -> dict[str, object]:
        price = runner.spec.price_info
        return {
            "id": runner.id,
            "app": runner.app,
            "mode": runner.mode,
            "state": self._state(runner),
            "drained": runner.drained,
            "static": runner.registration is None,
            "sessions": self._slots.used(runner),
            "capacity": runner.spec.capacity,
            "price_usd": f"{price.price:f}" if runner.spec.states_price else None,
            "unit": "fixed" if runner.price.unit == "fixed" else "hour",
        }

    def _state(self, runner: Runner) -> str:
        if not runner.healthy:
            return "unhealthy"
        if runner.drained or runner.retired or (runner.serving and not runner.ready):
            return "draining"
        if not self._registry.on_offer(runner):
            return "not ready"
        return "ready" if self._slots.free(runner) else "full"

    def _session(self, session: Session) -> dict[str, object]:
        record, now = session.record, self._clock.now()
        return {
            "id": _handle(session),
            "runner": session.runner.id,
            "mode": session.mode,
            "seconds": (now - record.started_at) // 1000 if session.stored else None,
            "streams": len(session.streams),
            "rail": session.rail,
            "payer": session.payer,
            "charged": str(charged_so_far(record, now)),
        }


def _handle(session: Session) -> str:
    """Its own id is a credential."""
    return hashlib.sha256(f"{session.id} {session.record.token}".encode()).hexdigest()[:16]
