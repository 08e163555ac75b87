"""Control routes: heartbeats, discovery, and a client's stop and payment."""

import time
from contextlib import suppress
from datetime import UTC, datetime
from typing import Any

import msgspec
from aiohttp import web

from ce_gateway.apps.runner import Runner
from ce_gateway.errors import Refusal
from ce_gateway.flow import Flow
from ce_gateway.livepeer.heartbeats import Heartbeats
from ce_gateway.livepeer.registration import Heartbeat
from ce_gateway.livepeer.session import SessionEnded
from ce_gateway.livepeer.sessions import Sessions
from ce_gateway.livepeer.sweep import Sweeper
from ce_gateway.payments.challenges import advertised
from ce_gateway.routing import Router, encode_json, json_response, parse_json, read_body

OK = {"ok": True}
SHARED_LISTING = 64 << 10


def go_duration(seconds: float) -> str:
    """One number and one unit, which is all that the SDK can parse."""
    milliseconds = round(seconds * 1000)
    return f"{milliseconds}ms" if milliseconds % 1000 else f"{milliseconds // 1000}s"


class ControlRoutes:
    def __init__(
        self, router: Router, sessions: Sessions, heartbeats: Heartbeats, sweeper: Sweeper
    ) -> None:
        self._sessions = sessions
        self._urls = sessions.urls
        calls = sessions.calls
        self._front, self._replicas, self._fleet = calls.front, calls.replicas, calls.fleet
        self._heartbeats = heartbeats
        self._sweeper = sweeper
        self._listing, self._listed_at = b"", 0.0
        router.add("POST", "/runners/heartbeat", self.heartbeat)
        router.add("POST", "/runners/{runner_id}/unregister", self.unregister)
        router.add("GET", "/healthz", self.healthz)
        router.add("GET", "/discovery", self.discovery)
        router.add("POST", "/apps/{runner_id}/session/{session_id}/stop", self.stop)

    async def heartbeat(self, request: web.BaseRequest) -> web.Response:
        credential = request.headers.get("Authorization", "")
        await self._heartbeats.authenticate(credential)
        beat = Heartbeat.parse(parse_json(await read_body(request)))
        await self._replicas.wake()
        runner_id, registration, secret = await self._heartbeats.heartbeat(credential, beat)
        reply: dict[str, object] = {
            "runner_id": runner_id,
            "orchestrator": self._urls.internal,
            "heartbeat_interval": go_duration(self._fleet.settings.heartbeat_interval),
            "heartbeat_ttl": go_duration(self._fleet.settings.heartbeat_ttl),
        }
        if beat.spec is not None:
            reply |= self._sessions_of(runner_id, beat)
        else:
            reply["apps"] = [
                {"id": app_id, "status": app.spec.status, **self._sessions_of(app_id, beat)}
                for app_id, app in registration.apps.items()
            ]
        if secret or beat.spec is None:
            reply["o2r"] = self._urls.o2r(registration.o2r)
        if secret:
            reply["heartbeat_secret"] = secret
        if registration.seq is not None:
            reply["seq"] = registration.seq
        return json_response(reply)

    async def healthz(self, request: web.BaseRequest) -> web.Response:
        return web.Response(text="ok\n")

    async def unregister(self, request: web.BaseRequest, runner_id: str) -> web.Response:
        await self._heartbeats.unregister(runner_id, request.headers.get("Authorization", ""))
        await self._sweeper.sweep()
        return json_response(OK)

    async def discovery(self, request: web.BaseRequest) -> web.Response:
        # Callers of a large listing get the same bytes, so that slow readers share one copy.
        if len(self._listing) < SHARED_LISTING or time.time() > self._listed_at + 2:
            self._listed_at = time.time()
        now = datetime.fromtimestamp(self._listed_at, UTC).isoformat().replace("+00:00", "Z")
        flow = self._front.open(request, "discovery", "", "/")
        records = []
        # The SDK tries runners in the order listed, so that order is the load balancing.
        listed = (each for each in self._fleet.runners.values() if each.is_listed)
        for runner in sorted(listed, key=lambda r: (bool(r.outage), -r.free, r.id)):
            with suppress(Refusal):
                records.append(await self._record(flow, runner) | {"observed_at": now})
        address = self._urls.public
        for plugin in flow.hooks.discover.implementations:
            edited = await plugin.call(records, address, "orchestrator")
            records = records if edited is None else list(edited)
        if (body := encode_json([{"address": address, "runners": records}])) != self._listing:
            self._listing = body
        return web.Response(body=self._listing, content_type="application/json")

    async def stop(self, request: web.BaseRequest, runner_id: str, session_id: str) -> web.Response:
        with suppress(SessionEnded):
            session = await self._sessions.find(runner_id, session_id)
            await self._sessions.release(session, "client_stop")
        return json_response(OK)

    def _sessions_of(self, member_id: str, beat: Heartbeat) -> dict[str, object]:
        runner = self._fleet.runners.get(member_id)
        sessions = self._sessions.by_runner.get(runner, {}) if runner else {}
        tokens = {each.id: each.record.token for each in sessions.values()}
        return {
            "session_ids": list(tokens),
            **({"session_tokens": tokens} if beat.wants_tokens else {}),
        }

    async def _record(self, flow: Flow, runner: Runner) -> dict[str, Any]:
        spec = runner.spec
        flow.runner, has_rail = runner, flow.hooks.accept_payment.implementations
        optional = {
            "version": spec.version,
            "metadata": spec.metadata,
            "gpu": msgspec.to_builtins(spec.gpu),
        }
        return {
            "url": self._urls.runner(runner),
            "app": spec.app,
            "mode": spec.mode,
            "capacity": spec.capacity,
            "capacity_used": runner.used,
            "capacity_available": runner.free,
            **{name: value for name, value in optional.items() if value},
            **(await advertised(flow, runner) if has_rail else {}),
        }
