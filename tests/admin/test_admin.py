import asyncio
import json
import time

from ce_gateway import hookimpl
from tests.support.process import run_command
from tests.support.programs import free_port
from tests.support.tickets import Payer
from tests.support.waiting import eventually


async def test_readiness_names_what_fails_and_health_stays_up(orchestrator, http):
    faults = {"queue": None}
    running = await orchestrator()
    running.gateway.readiness("queue", lambda: faults["queue"])
    readyz = f"{running.admin_url}/readyz"
    assert await (await http.get(readyz)).json() == {"ready": True, "failing": {}}

    faults["queue"] = "https://me:pw@queue.test/key is down"
    running.gateway.readiness("buggy", lambda: faults["missing"])
    response = await http.get(readyz)
    assert response.status == 503
    assert (await response.json())["failing"] == {
        "queue": "https://queue.test/... is down",
        "buggy": "its check failed: KeyError",
    }
    assert await running.metric("ready", dependency="queue") == 0
    assert await running.metric("ready", dependency="store") == 1
    assert (await http.get(f"{running.admin_url}/healthz")).status == 200


async def test_a_blocking_plugin_shows_in_its_own_time_and_in_the_loop_lag(orchestrator):
    class Slow:
        @hookimpl
        def requestheaders(self):
            time.sleep(0.4)

    running = await orchestrator(Slow())
    await running.register(mode="single-shot")
    await running.call()
    await asyncio.sleep(0.01)
    assert await running.metric("plugin_seconds_total", hook="requestheaders") >= 0.4
    assert await running.metric("event_loop_lag_seconds_sum") >= 0.25


async def test_clients_add_no_series_and_a_departed_runner_leaves_none(orchestrator, http):
    running = await orchestrator()
    secret = (await running.register(runner_id="leaver", mode="single-shot"))["heartbeat_secret"]
    await running.call("/marker", "leaver")
    await running.call("/", "marker", method="PROPFIND")
    await http.get(f"{running.url}/marker")
    assert await running.metric("app_calls_total", runner_id="leaver", outcome="success") == 1
    assert await running.metric("refusals_total", reason="unknown_runner") == 1
    await http.post(f"{running.url}/runners/leaver/unregister", headers={"Authorization": secret})
    text = await (await http.get(f"{running.admin_url}/metrics")).text()
    assert not [word for word in ("marker", "PROPFIND", "leaver") if word in text]


async def test_a_good_answer_counts_once_however_often_it_is_scraped(orchestrator):
    running = await orchestrator()
    await running.register(mode="single-shot")
    for calls in (1, 2):
        await running.call()
        for name in ("app_calls_total", "upstream_requests_total"):
            assert await running.metric(name, outcome="success") == calls


async def test_status_shows_runners_sessions_and_exact_earnings(orchestrator):
    running = await orchestrator(sections={"chain": {"network": "dev"}, "tickets": {}})
    name = "[red]a/b:smile:\x9b2J"
    await running.register(app=name, capacity=3, price_info={"price": "0.001", "unit": "fixed"})
    payer = Payer()
    challenge = await payer.challenged(await running.try_reserve(headers=payer.headers))
    session = await running.reserve(headers=challenge.pay())
    wei = str(int(challenge.params.ev))

    (_, text, _), (status, table, err) = await asyncio.gather(
        run_command("status", "--url", running.admin_url, "--json"),
        run_command("status", "--url", running.admin_url, env={"COLUMNS": "40"}),
    )
    report = json.loads(text)
    assert report["earnings"] == [{"rail": "tickets", "app": name, "amount": wei}]
    assert [(r["id"], r["sessions"], r["capacity"]) for r in report["runners"]] == [("r1", 1, 3)]
    assert [(s["runner_id"], s["credited"]) for s in report["sessions"]] == [("r1", wei)]
    assert await running.metric("revenue_total", app=name, rail="tickets") >= int(wei)
    assert (status, err) == (0, "")
    assert ["tickets", "[red]a/b:smile:\\x9b2J", wei] in [row.split() for row in table.splitlines()]
    assert table.split().count(wei) == 3, "credited, charged and earned, each in one piece"
    assert session.session_id not in text + table


async def test_status_finds_the_listener_in_the_file_and_explains_a_wrong_one(spawn, app):
    admin = {"listen": f"127.0.0.1:{free_port()}"}
    process = await spawn({"admin": admin, "discovery": {"listen": "127.0.0.1:0"}})
    status, out, _ = await run_command("status", "--config", process.file)
    assert (status, process.urls["discovery"] in out) == (0, True)
    await process.kill()
    for arguments, advice in (
        (("--config", process.file), "is it running"),
        (("--url", app.url), "not a gateway's admin listener"),
    ):
        status, _, err = await run_command("status", *arguments)
        assert (status, advice in err, "object at" in err, err.count("\n")) == (2, True, False, 1)


PLUGIN = """
import logging, warnings
from ce_gateway import hookimpl

@hookimpl
def requestheaders(flow):
    logging.getLogger(__name__).info("asked")
    warnings.warn("old")
    raise RuntimeError("https://rpc.test/v2/hunter2")
"""


async def test_json_logs_tie_a_refusal_to_its_cause_without_secrets(spawn, app, http, tmp_path):
    (tmp_path / "policy.py").write_text(PLUGIN)
    settings = {"log": {"format": "JSON", "access": True}}
    arguments = ("--app", app.url, "--listen", "127.0.0.1:0", "--plugin", tmp_path / "policy.py")
    process = await spawn(settings, *arguments)
    response = await http.get(f"{process.urls['orchestrator']}/hunter2")
    await eventually(lambda: "ce_gateway.access" in process.log)
    lines = [json.loads(line) for line in process.log.splitlines()]
    own = [line for line in lines if line.get("request_id") == response.headers["X-Request-Id"]]
    assert [line["level"] for line in own] == ["info", "warning", "error", "info"]
    assert own[2]["exception"].endswith("RuntimeError: https://rpc.test/...")
    assert "hunter2" not in process.log
