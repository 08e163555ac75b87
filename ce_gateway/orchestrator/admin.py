"""Runners and sessions, over the admin API."""

import asyncio
import hashlib
import logging
from functools import partial
from urllib.parse import unquote

from aiohttp import web

from ce_gateway.apps.activity import Activity
from ce_gateway.apps.fleet import DRAINED
from ce_gateway.apps.prices import takes_apps_price
from ce_gateway.apps.runner import Runner
from ce_gateway.apps.spec import PERSISTENT
from ce_gateway.calls.call import Call
from ce_gateway.errors import Refusal
from ce_gateway.gateway import Gateway
from ce_gateway.livepeer.session import Session
from ce_gateway.livepeer.sessions import Sessions
from ce_gateway.livepeer.sweep import SESSIONS_PER_TURN
from ce_gateway.orchestrator.prices import Prices
from ce_gateway.orchestrator.report import app_row, open_work, runner_row, work_row
from ce_gateway.routing import Router, json_response, pages
from ce_gateway.routing.listing import LISTING, Listing, Row
from ce_gateway.runtime.logs import without_secrets

log = logging.getLogger(__name__)


class AdminRoutes:
    def __init__(
        self, api: Router, sessions: Sessions, activity: Activity, gateway: Gateway
    ) -> None:
        self._gateway = gateway
        self._sessions, self._calls, self._activity = sessions, sessions.calls, activity
        self._fleet, self._store = self._calls.fleet, self._calls.backlog.store
        api.add("GET", "/api/apps", self.list_apps)
        api.add("GET", "/api/runners", self.list_runners)
        api.add("POST", "/api/runners/{runner_id}/drain", self.drain_runner)
        api.add("POST", "/api/runners/{runner_id}/resume", self.resume_runner)
        api.add("GET", "/api/sessions", self.list_sessions)
        api.add("DELETE", "/api/sessions/{handle}", self.stop_session)

    async def list_apps(self, request: web.BaseRequest) -> web.Response:
        pages.require_known(request, *LISTING)
        rows = map(app_row, list(self._fleet.apps.by_name.values()))
        listing = Listing(request, partial(self._price_apps, request), adds_text=False)
        return json_response(await listing.page("apps", rows))

    async def list_runners(self, request: web.BaseRequest) -> web.Response:
        pages.require_known(request, *LISTING, "app")
        app = request.query.get("app")
        every = self._fleet.runners
        runners = [every[name] for name in sorted(every) if not app or every[name].app == app]
        listing = Listing(request, partial(self._price_runners, request), adds_text=False)
        return json_response(await listing.page("runners", map(self._runner, runners)))

    async def drain_runner(self, request: web.BaseRequest, runner_id: str) -> web.Response:
        await self._store.sync()
        if (runner_id := unquote(runner_id)) not in self._fleet.runners:
            raise Refusal(404, f'there is no runner "{runner_id}"', reason="unknown_runner")
        await self._store.transact(lambda tx: tx.put(f"{DRAINED}/{runner_id}", b"1"))
        log.info('the operator drained runner "%s"', runner_id)
        return json_response({"id": runner_id, "drained": True})

    async def resume_runner(self, request: web.BaseRequest, runner_id: str) -> web.Response:
        """A runner that has left may be resumed too, before it comes back."""
        key = f"{DRAINED}/{(runner_id := unquote(runner_id))}"
        if runner_id not in self._fleet.runners and await self._store.get(key) is None:
            raise Refusal(404, f'there is no runner "{runner_id}"', reason="unknown_runner")
        await self._store.transact(lambda tx: tx.delete(key))
        log.info('the operator resumed runner "%s"', runner_id)
        return json_response({"id": runner_id, "drained": False})

    async def list_sessions(self, request: web.BaseRequest) -> web.Response:
        pages.require_known(request, "runner", "payer", *LISTING)
        runner = request.query.get("runner")
        payers = self._gateway.payers
        payer = (await payers.find(request.query.get("payer", ""))).lower()
        rows = (
            self._session(each)
            for each in list(open_work(self._sessions))
            if not runner or each.runner.id == runner
            if not payer or (each.payer or "").lower() == payer
        )
        return json_response(await Listing(request, payers.name_if_able).page("sessions", rows))

    async def stop_session(self, request: web.BaseRequest, handle: str) -> web.Response:
        await self._store.sync()
        for count, session in enumerate(list(open_work(self._sessions)), 1):
            if _handle(session) == handle:
                if isinstance(session, Session):
                    await self._sessions.release(session, "operator_stop")
                else:
                    await session.cut("operator_stop")
                log.info('the operator stopped session %s of "%s"', handle, session.runner.id)
                return json_response({"id": handle, "stopped": True})
            if not count % SESSIONS_PER_TURN:
                await asyncio.sleep(0)
        raise Refusal(404, "no open session has that id", reason="unknown_session")

    async def _price_apps(self, request: web.BaseRequest, rows: list[Row]) -> None:
        prices = Prices(request, self._calls.front, self._fleet)
        apps = self._fleet.apps.by_name
        for row in rows:
            row["prices"] = await prices.of(apps[row["name"]]) if row["name"] in apps else []

    async def _price_runners(self, request: web.BaseRequest, rows: list[Row]) -> None:
        prices = Prices(request, self._calls.front, self._fleet)
        for row in rows:
            runner = self._fleet.runners.get(row["id"])
            row["prices"] = await prices.of(runner) if runner else []
            await asyncio.sleep(0)

    def _runner(self, runner: Runner) -> dict[str, object]:
        spec = runner.spec
        if takes_apps_price(spec, self._fleet.apps.by_name):
            spec = self._fleet.apps.by_name[runner.app].spec
        return runner_row(runner, self._activity) | {
            "drained": runner.drained,
            "free": 0 if runner.hindrance else runner.free,
            "remedy": runner.remedy or None,
            "url": without_secrets(runner.spec.runner_url),
            "price_usd": f"{spec.price_info.price:f}" if spec.states_price else None,
            "unit": "fixed" if runner.price.unit == "fixed" else "hour",
            "facts": runner.facts,
        }

    def _session(self, work: Session | Call) -> dict[str, object]:
        row = {"id": _handle(work), "runner": work.runner.id, "mode": work.mode}
        return row | work_row(work, self._calls) | {"if_stopped": _if_stopped(work)}


def _handle(work: Session | Call) -> str:
    """Its own id is a credential."""
    salt = work.record.token if isinstance(work, Session) else work.serial
    return hashlib.sha256(f"{work.id} {salt}".encode()).hexdigest()[:16]


def _if_stopped(work: Session | Call) -> str:
    if work.terms is None:
        return "It is free."
    if work.terms.unit != "fixed":
        return "Its payer is charged for the seconds that were served."
    if work.mode == PERSISTENT:
        return "Its payer has paid a fixed price for the whole session, and gets nothing back."
    return "Its payer is charged only for what a meter has counted. A fixed price is not charged."
