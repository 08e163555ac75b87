import asyncio
import logging
import re

import aiohttp
import pytest
from aiohttp import web

from ce_gateway import hookimpl
from tests.support.waiting import eventually


async def test_a_session_tells_the_app_who_it_is_and_a_client_cannot_forge_that(orchestrator, app):
    async def leak(request):
        return web.Response(headers={"Livepeer-Session-Token": "secret"})

    app.handlers["/leak"] = leak
    orch = await orchestrator()
    await orch.register()
    session = await orch.reserve()
    assert re.fullmatch(r"session_[a-z2-7]{16}", session.session_id)
    assert session.app_url == f"{orch.url}/apps/r1/session/{session.session_id}/app"
    names = ("Livepeer-Session-Id", "livepeer_session_token", "LIVEPEER-RUNNER-ROUTE")
    forged = dict.fromkeys(names, "forged") | {"Connection": "Livepeer-Session-Control"}
    seen = (await (await session.get(headers=forged)).json())["headers"]
    assert "forged" not in str(seen)
    assert (seen["Livepeer-Session-Id"], seen["Livepeer-Runner-Route"]) == (
        session.session_id,
        "r1",
    )
    assert seen["Livepeer-Session-Control"] == f"{orch.url}/runner/r1/session/{session.session_id}"
    assert seen["X-Forwarded-Prefix"] == session.app_url.removeprefix(orch.url)
    assert "Livepeer-Session-Token" not in (await session.get("/leak")).headers


async def test_the_apps_path_and_query_follow_the_runners(orchestrator, app):
    orch = await orchestrator()
    await orch.register(runner_url=f"{app.url}/sd3/?key=a%2Fb")
    session = await orch.reserve()
    for path, sent in (("", "/sd3/?key=a%2Fb"), ("/x/?q=1", "/sd3/x/?key=a%2Fb&q=1")):
        assert (await (await session.get(path)).json())["path"] == sent
    assert (await session.get("s")).status == 404


async def test_each_route_refuses_the_wrong_runner(orchestrator, http):
    orch = await orchestrator()
    secret = (await orch.register())["heartbeat_secret"]
    await orch.register(runner_id="once", mode="single-shot")
    session = await orch.reserve()
    assert (await orch.try_reserve("nobody")).status == 404
    assert (await orch.try_reserve("once")).status == 400
    assert (await orch.call()).status == 400
    assert (await http.get(f"{orch.url}/apps/r1/session")).status == 405
    assert (await http.get(session.app_url.replace("/r1/", "/once/"))).status == 404
    assert (await http.post(f"{orch.url}/apps/r1/session/session_unknown/stop")).status == 404
    await orch.register(secret=secret, status="draining")
    assert [(await session.get()).status, (await orch.try_reserve()).status] == [200, 404]
    await orch.register(secret=secret, status="starting")
    assert [(await session.get()).status, (await orch.try_reserve()).status] == [404, 404]
    await orch.register(secret=secret)
    assert (await session.get()).status == 200


async def test_capacity_is_never_overbooked_and_lowering_it_evicts_nobody(orchestrator):
    orch = await orchestrator()
    secret = (await orch.register(capacity=5))["heartbeat_secret"]
    answers = await asyncio.gather(*(orch.try_reserve() for _ in range(40)))
    assert sorted(answer.status for answer in answers) == [200] * 5 + [503] * 35
    assert len((await orch.register(secret=secret, capacity=1))["session_ids"]) == 5
    assert (await orch.runners())[0]["capacity_available"] == 0


async def test_runners_in_a_pool_share_its_slots(orchestrator):
    orch = await orchestrator(pools={"gpu0": {"capacity": 1, "apps": ["chat"], "runners": ["c"]}})
    await orch.register(runner_id="a", app="chat", capacity=4)
    await orch.register(runner_id="b", pool="gpu0", mode="single-shot")
    await orch.register(runner_id="c")
    await orch.register(runner_id="z")
    session = await orch.reserve("a")
    assert [(await orch.call(runner_id="b")).status, (await orch.try_reserve("c")).status] == [
        503
    ] * 2
    assert [runner["capacity_available"] for runner in await orch.runners()] == [1, 0, 0, 0]
    await session.stop()
    assert (await orch.call(runner_id="b")).status == 200


async def test_stopping_a_session_ends_its_open_streams(orchestrator, app, http, caplog):
    async def silent(request):
        await asyncio.Event().wait()

    caplog.set_level(logging.INFO, "ce_gateway")
    app.handlers["/silent"] = silent
    orch = await orchestrator()
    await orch.register()
    session = await orch.reserve()
    stream, socket = await session.get("/events"), await http.ws_connect(f"{session.app_url}/ws")
    waiting = asyncio.ensure_future(session.get("/silent"))
    await eventually(lambda: app.open_requests == 3)

    assert [await (await session.stop()).json() for _ in range(2)] == [{"ok": True}] * 2
    with pytest.raises(aiohttp.ClientPayloadError):
        await stream.read()
    closing = await socket.receive()
    assert closing.type is aiohttp.WSMsgType.CLOSE and "client_stop" in closing.extra
    assert ((await waiting).status, (await (await waiting).json())["reason"]) == (
        404,
        "client_stop",
    )
    await eventually(lambda: app.open_requests == 0)
    assert await orch.metric("session_ends_total", reason="client_stop") == 1
    assert "ended: client_stop" in caplog.text and session.session_id not in caplog.text


async def test_a_stop_ends_one_session_and_the_next_heartbeat_leaves_it_out(orchestrator, http):
    orch = await orchestrator()
    secret = (await orch.register(capacity=2))["heartbeat_secret"]
    await orch.register(runner_id="r2")
    stopped, kept = await orch.reserve(), await orch.reserve()
    assert (await http.post(kept.control_url.replace("/r1/", "/r2/") + "/stop")).status == 404
    await stopped.stop()
    assert (await orch.register(secret=secret))["session_ids"] == [kept.session_id]


@pytest.mark.parametrize("mode", ["persistent", "single-shot"])
async def test_a_runner_that_stops_its_session_can_still_answer(orchestrator, app, http, mode):
    async def last(request):
        url = request.headers["Livepeer-Session-Control"] + "/stop"
        token = {"Livepeer-Session-Token": request.headers["Livepeer-Session-Token"]}
        tries = ({"Livepeer-Session-Token": "wrong"}, token, token, {})
        return web.json_response([(await http.post(url, headers=each)).status for each in tries])

    app.handlers["/last"] = last
    orch = await orchestrator()
    await orch.register(mode=mode)
    call = (await orch.reserve()).get if mode == "persistent" else orch.call
    assert await (await call("/last")).json() == [401, 200, 200, 401]
    assert await orch.metric("session_ends_total", reason="runner_stop") == 1
    assert await orch.metric("sessions") == 0


async def test_an_idle_session_is_released_but_not_one_with_traffic(orchestrator, app):
    orch = await orchestrator(heartbeat_ttl="10h", session_idle_timeout="10m")
    await orch.register(capacity=3)
    idle, busy, streaming = [await orch.reserve() for _ in range(3)]
    stream = await streaming.get("/events")
    for _ in range(3):
        await orch.skip(400)
        assert (await busy.get()).status == 200
    assert await idle.end_reason() == "idle"
    assert await orch.metric("sessions") == 2
    stream.close()
    await eventually(lambda: app.open_requests == 0)
    await orch.skip(800)
    assert [await busy.end_reason(), await streaming.end_reason()] == ["idle", "idle"]


async def test_a_single_shot_call_holds_its_slot_until_it_ends(orchestrator, app):
    orch = await orchestrator()
    await orch.register(mode="single-shot")
    for _ in range(20):
        response = await orch.call()
        assert (response.status, (await response.json())["path"]) == (200, "/")
    stream = await orch.call("/events")
    assert (await orch.call()).status == 503
    stream.close()
    await eventually(lambda: app.open_requests == 0)
    assert (await orch.call()).status == 200


async def test_each_single_shot_call_is_a_session_of_its_own(orchestrator, app, http):
    orch = await orchestrator()
    await orch.register(mode="single-shot", capacity=2)
    forged = {"Livepeer-Session-Id": "forged", "Livepeer-Session-Token": "forged"}
    stopped, kept = [await orch.call("/events", headers=forged) for _ in range(2)]
    first, second = (request.headers for request in app.requests)
    for name in forged:
        assert len({first[name], second[name], "forged"}) == 3
    path = f"r1/session/{first['Livepeer-Session-Id']}"
    assert first["Livepeer-Session-Control"] == f"{orch.url}/runner/{path}"
    assert first["Livepeer-Runner-Route"] == "r1"

    assert (await http.post(f"{orch.url}/apps/{path}/stop")).status == 200
    with pytest.raises(aiohttp.ClientPayloadError):
        await stopped.read()
    await eventually(lambda: app.open_requests == 1)
    kept.content.read_nowait()
    assert await kept.content.readany()


async def test_plugins_see_sessions_start_and_end(orchestrator):
    seen = []

    class Watcher:
        @hookimpl
        async def session_started(self, session):
            seen.append((session.id, session.runner.app))
            raise RuntimeError("an observer's failure refuses nothing")

        @hookimpl
        def session_ended(self, session, reason, charged):
            seen.append((session.id, reason, charged))

    orch = await orchestrator(Watcher())
    await orch.register()
    session = await orch.reserve()
    await session.stop()
    assert seen == [(session.session_id, "echo"), (session.session_id, "client_stop", 0)]
    assert await orch.metric("plugin_errors_total", plugin="Watcher") == 1
