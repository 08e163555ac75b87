"""Stopping, draining and blocking."""

import json

import aiohttp
import pytest

from tests.support.admin import Operator
from tests.support.orchestrator import BOOTSTRAP, Orchestrator
from tests.support.process import run_command
from tests.support.programs import free_port
from tests.support.waiting import eventually


async def test_a_session_is_stopped_by_an_id_that_is_no_credential(orchestrator, http, caplog):
    caplog.set_level("INFO")
    orch = await orchestrator()
    await orch.register()
    session, operator = await orch.reserve(), Operator.of(orch.gateway, http)
    (listed,) = (await operator.get("sessions"))["sessions"]
    assert session.session_id[-10:] not in json.dumps(listed)
    await operator.ask("DELETE", f"sessions/{listed['id']}")
    assert await session.end_reason() == "operator_stop"
    assert f"the operator stopped session {listed['id']}" in caplog.text
    await operator.ask("DELETE", f"sessions/{listed['id']}", 404)


async def test_a_blocked_payer_loses_its_session_and_is_charged_no_more(orchestrator, http):
    orch = await orchestrator(sections={"customers": {}})
    await orch.register(price_info={"price": "3.6"}, capacity=3)
    operator = Operator.of(orch.gateway, http)
    (payer, key), (_, other) = await operator.customer(), await operator.customer("bob")
    session = await orch.reserve(headers=key)
    stream = await session.get("/events")
    await operator.ask("POST", "blocks", json={"payer": payer.upper()})
    with pytest.raises(aiohttp.ClientPayloadError):
        await stream.read()
    await eventually(lambda: not orch.gateway.orchestrator.sessions.open)
    assert await session.end_reason() == "blocked"
    assert [(await orch.try_reserve(headers=each)).status for each in (key, other)] == [403, 200]
    await operator.ask("DELETE", "blocks", params={"payer": payer})
    assert (await orch.try_reserve(headers=key)).status == 200


async def test_a_range_is_blocked_behind_a_trusted_proxy(orchestrator, http):
    orch = await orchestrator(sections={"proxy": {"trusted_proxies": ["127.0.0.1"]}})
    operator = Operator.of(orch.gateway, http)
    for block in ("203.0.113.7/24", "2001:DB8::/32", "198.51.100.1"):
        await operator.ask("POST", "blocks", json={"address": block})
    await operator.ask("DELETE", "blocks", params={"address": "198.51.100.1"})
    statuses = {"203.0.113.9": 403, "203.0.114.9": 200, "2001:db8::1": 403, "198.51.100.1": 200}
    for client, status in statuses.items():
        response = await http.get(f"{orch.url}/discovery", headers={"X-Forwarded-For": client})
        assert (client, response.status) == (client, status)
    for bad in ({"address": "a.example"}, {"payer": ""}, {"address": 1}, {}, []):
        await operator.ask("POST", "blocks", 400, json=bad)


async def test_commands_change_what_outlives_a_restart(spawn, app, http):
    ours = {"listen": "127.0.0.1:0", "runner_grants": ["127.0.0.1"], "heartbeat_ttl": "1h"}
    settings = {"orchestrator": ours, "admin": {"listen": f"127.0.0.1:{free_port()}"}}
    process = await spawn(settings, env={"CE_GATEWAY_ORCHESTRATOR__BOOTSTRAP_SECRET": BOOTSTRAP})

    async def command(*words):
        status, out, errors = await run_command(*words, "--config", process.file)
        assert status == 0, errors
        return out

    orch = Orchestrator(process.urls, http, app)
    await orch.register(capacity=5)
    session = await orch.reserve()
    await command("runner", "drain", "r1")
    assert ((await session.get("/seen")).status, await orch.runners()) == (200, [])
    assert "/seen" in await command("flows")
    seen = next(f for f in json.loads(await command("flows", "--json")) if "/seen" in f["path"])
    assert json.loads(await command("flows", seen["id"]))["duration_ms"] > 0
    await process.kill()
    await process.start()
    await command("block", "--address", "127.0.0.0/8")

    await process.kill()
    await process.start()
    orch = Orchestrator(process.urls, http, app)
    assert (await orch.try_reserve()).status == 403
    assert "127.0.0.0/8" in await command("block")
    await command("block", "--lift", "--address", "127.0.0.0/8")
    assert (await orch.try_reserve()).status == 404
    await command("runner", "resume", "r1")
    (listed,) = json.loads(await command("session", "list", "--json"))
    await command("session", "stop", listed["id"])
    assert [runner["capacity_used"] for runner in await orch.runners()] == [0]
    assert "no setting" in await command("reload")


async def test_the_reload_command_names_the_line_of_a_fault(tmp_path):
    (file := tmp_path / "gateway.toml").write_text('[admin]\n[log]\nlevle = "debug"\n')
    status, _, errors = await run_command("reload", "--config", file)
    assert status == 2
    assert f'{file}, line 3: log: unknown key "levle"' in errors


async def test_a_blocked_address_loses_the_session_that_it_can_no_longer_stop(orchestrator, http):
    orch = await orchestrator()
    await orch.register()
    await orch.reserve()
    await Operator.of(orch.gateway, http).ask("POST", "blocks", json={"address": "127.0.0.1"})
    await eventually(lambda: not orch.gateway.orchestrator.sessions.open)
