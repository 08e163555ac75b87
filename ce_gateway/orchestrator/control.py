"""Control routes: heartbeats, discovery, and a client's stop and payment."""

from contextlib import suppress
from datetime import UTC, datetime
from typing import Any

import msgspec
from aiohttp import web

from ce_gateway.errors import Refusal
from ce_gateway.flow import Flow
from ce_gateway.orchestrator.state import State
from ce_gateway.proxy.front import Front
from ce_gateway.routing import Router, json_response, parse_json, read_body
from ce_gateway.runners.runner import Runner
from ce_gateway.runners.spec import InvalidRunner, parse_spec
from ce_gateway.sessions.session import SessionEnded

OK = {"ok": True}


def go_duration(seconds: float) -> str:
    """One number and one unit, which is all that the SDK can parse."""
    milliseconds = round(seconds * 1000)
    return f"{milliseconds}ms" if milliseconds % 1000 else f"{milliseconds // 1000}s"


class Control:
    def __init__(self, state: State, front: Front, router: Router) -> None:
        self._state = state
        self._front = front
        router.add("POST", "/runners/heartbeat", self.heartbeat)
        router.add("POST", "/runners/{runner_id}/unregister", self.unregister)
        router.add("GET", "/discovery", self.discovery)
        router.add("POST", "/apps/{runner_id}/session/{session_id}/stop", self.stop)
        router.add("POST", "/apps/{runner_id}/session/{session_id}/payment", self.payment)

    async def heartbeat(self, request: web.BaseRequest) -> web.Response:
        state, credential = self._state, request.headers.get("Authorization", "")
        await state.registry.authenticate(credential)
        fields = parse_json(await read_body(request))
        if not isinstance(fields, dict) or not isinstance(fields.get("runner_id") or "", str):
            raise InvalidRunner("the body must be an object, and its runner_id a string")
        spec = parse_spec(fields)
        await state.replicas.wake()
        runner_id, registration, secret = await state.registry.heartbeat(
            credential, fields.get("runner_id") or "", spec
        )
        runner = state.registry.runners.get(runner_id)
        sessions = state.index.open.values() if runner and state.slots.used(runner) else ()
        reply: dict[str, object] = {
            "runner_id": runner_id,
            "orchestrator": state.urls.internal,
            "heartbeat_interval": go_duration(state.settings.heartbeat_interval),
            "heartbeat_ttl": go_duration(state.settings.heartbeat_ttl),
            "session_ids": [session.id for session in sessions if session.runner is runner],
        }
        if secret:
            reply |= {"heartbeat_secret": secret, "o2r": state.urls.o2r(registration.o2r)}
        return json_response(reply)

    async def unregister(self, request: web.BaseRequest, runner_id: str) -> web.Response:
        await self._state.registry.unregister(runner_id, request.headers.get("Authorization", ""))
        await self._state.sweeper.sweep()
        return json_response(OK)

    async def discovery(self, request: web.BaseRequest) -> web.Response:
        state, now = self._state, datetime.now(UTC).isoformat().replace("+00:00", "Z")
        flow = self._front.open(request, "discovery", "", "/").flow
        records = []
        # The SDK tries runners in the order listed, so that order is the load balancing.
        for runner in sorted(state.registry.listed(), key=lambda r: (-state.slots.free(r), r.id)):
            with suppress(Refusal):
                records.append(await self._record(flow, runner) | {"observed_at": now})
        address = state.urls.public
        for plugin in state.hooks.discover.implementations:
            edited = await plugin.call(
                {"runners": records, "address": address, "role": "orchestrator"}
            )
            records = records if edited is None else list(edited)
        return json_response([{"address": address, "runners": records}])

    async def stop(self, request: web.BaseRequest, runner_id: str, session_id: str) -> web.Response:
        with suppress(SessionEnded):
            session = await self._state.index.find(runner_id, session_id)
            await self._state.endings.release(session, "client_stop")
        return json_response(OK)

    async def payment(
        self, request: web.BaseRequest, runner_id: str, session_id: str
    ) -> web.Response:
        state = self._state
        if not state.billing.enabled:
            raise Refusal(404, "this orchestrator takes no payments", reason="payments_off")
        flow = self._front.open(request, "payment", "", "/").flow
        flow.session = session = await state.index.find(runner_id, session_id)
        flow.runner = session.runner
        payment = await state.billing.verify_top_up(flow, session)
        await state.sessions.fund(session, payment)
        return json_response(payment.reply or OK)

    async def _record(self, flow: Flow, runner: Runner) -> dict[str, Any]:
        state, spec = self._state, runner.spec
        flow.runner = runner
        optional = {
            "version": spec.version,
            "metadata": spec.metadata,
            "gpu": msgspec.to_builtins(spec.gpu),
        }
        return {
            "url": state.urls.runner(runner),
            "app": spec.app,
            "mode": spec.mode,
            "capacity": spec.capacity,
            "capacity_used": state.slots.used(runner),
            "capacity_available": state.slots.free(runner),
            **{name: value for name, value in optional.items() if value},
            **(await state.billing.advertised(flow, runner) if state.billing.enabled else {}),
        }
