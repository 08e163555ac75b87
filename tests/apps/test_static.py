import asyncio
import json
import signal
from decimal import Decimal

import pytest
from aiohttp import web
from yarl import URL

from ce_gateway import ConfigError
from ce_gateway.apps.configured.static import static_runners
from ce_gateway.gateway import load_config
from tests.support.orchestrator import Orchestrator
from tests.support.valkey import store_sections  # noqa: F401
from tests.support.waiting import eventually

TOML = """
[[Runners]]
ID = "sd"
RunnerURL = "http://127.0.0.1:9000/sd3"
App = "image/sd3"
Mode = "single-shot"
Capacity = 4
HealthURL = "http://127.0.0.1:9000/up"
HealthCode = 204
[Runners.GPU]
Name = "L4"
VRAMMB = 24000
[Runners.PriceInfo]
Price = 0.1
Unit = "fixed"
"""
ENTRY = {"label": "r1", "routing": "label", "runner_url": "http://127.0.0.1:9000", "app": "echo"}


def load(file):
    return static_runners(load_config(None, {"orchestrator": {"runners_file": file}}).core)


def write(file, *entries):
    file.write_text(json.dumps({"runners": [ENTRY | entry for entry in entries]}))
    return str(file)


@pytest.mark.parametrize(
    "saved",
    [str, str.lower, lambda text: "\ufeff" + text.replace("\n", "\r\n")],
    ids=["clean", "lowercase", "windows"],
)
def test_the_toml_format_is_read_exactly(tmp_path, saved):
    (file := tmp_path / "runners.TOML").write_bytes(saved(TOML).encode())
    (runner,) = load(file)
    spec = runner.spec
    assert (runner.id, spec.app, spec.capacity, runner.health_code) == ("sd", "image/sd3", 4, 204)
    assert (spec.gpu.vram_mb, spec.price_info.price) == (24000, Decimal("0.1"))


def test_the_json_format_routes_by_label_or_by_a_lasting_id(tmp_path):
    file = write(
        tmp_path / "runners.json",
        {"label": "llama-3.1", "runner_url": "http://h/v1/", "health_url": "/up", "note": 1},
        {"label": "other", "routing": None},
    )
    labelled, generated = load(file)
    assert (labelled.id, labelled.health_url) == ("llama-3.1", "http://h/v1/up")
    assert generated.id == load(file)[1].id and generated.id.startswith("runner_")
    assert generated.spec.price.usd == 0


@pytest.mark.parametrize(
    ("name", "text", "message"),
    [
        ("r.json", '{"runners": [{"price_info": {"price_per_unit": 1}}]}', 'needs a "price"'),
        ("r.toml", TOML + TOML, "runner 2: another runner has the same id"),
        ("r.toml", TOML.replace("Capacity", "Capcity"), 'did you mean "capacity"'),
        ("r.toml", TOML.replace('ID = "sd"', ""), "needs an ID"),
        ("r.toml", TOML.replace('"sd"', '".."'), "goes into URLs"),
        ("r.json", TOML, "must end in .toml"),
        ("r.json", "[]", "must be an object"),
        ("r.json", "{}", 'a list named "runners"'),
        ("r.json", json.dumps({"runners": [ENTRY | {"path": ["/v1"]}]}), 'did you mean "paths"'),
        ("r.json", json.dumps({"runners": [ENTRY | {"price": 1}]}), 'did you mean "price_info"'),
        ("r.json", json.dumps({"runners": [ENTRY | {"price_info": {"usd": 1}}]}), '"usd"'),
        ("r.json", json.dumps({"runners": [ENTRY | {"price_info": {"price": None}}]}), '"price"'),
        ("r.json", json.dumps({"runners": [ENTRY | {"paths": ["/v1/*"]}]}), "no wildcard"),
        ("r.json", json.dumps({"runners": [ENTRY | {"headers_file": "none"}]}), "cannot read"),
    ],
    ids=range(14),
)
def test_a_bad_file_says_what_is_wrong(tmp_path, name, text, message):
    (file := tmp_path / name).write_text(text)
    with pytest.raises(ConfigError, match=message):
        load(file)


async def test_a_static_runner_takes_no_heartbeat(orchestrator, tmp_path, http):
    orch = await orchestrator(runners_file=write(tmp_path / "r.json", {}))
    assert (await orch.heartbeat()).status == 403
    assert (await http.post(f"{orch.url}/runners/r1/unregister")).status == 401


async def test_an_api_is_resold_with_a_secret_header_and_limits(orchestrator, app, tmp_path, http):
    (tmp_path / "key").write_bytes(b"\xef\xbb\xbf# the vendor\r\nauthorization: Bearer sk-1\r\n")
    entry = {"runner_url": app.url, "mode": "single-shot", "headers_file": "key"}
    limits = {"methods": ["post"], "paths": ["/v1/chat/"]}
    orch = await orchestrator(runners_file=write(tmp_path / "r.json", entry | limits))
    theirs = [("Authorization", "mine"), ("Authorization", "mine too")]
    assert (await orch.call("/v1/chat/x?a=1", method="POST", headers=theirs)).status == 200
    assert app.requests[0].headers.getall("Authorization") == ["Bearer sk-1"]
    refused = await orch.call("/v1/chat")
    assert (refused.status, refused.headers["Allow"]) == (405, "POST")
    for path in ("", "/v1/chats", "/v1/files?/v1/chat", "/v1/%63hat", "//v1/chat"):
        url = URL(f"{orch.url}/apps/r1/app{path}", encoded=True)
        assert (await http.post(url)).status == 403
    assert len(app.requests) == 1


async def test_health_checks_hide_and_restore_a_runner(orchestrator, app, tmp_path):
    statuses = asyncio.Queue()

    async def health(request):
        return web.Response(status=await statuses.get())

    async def moved(request):
        raise web.HTTPFound("/health")

    async def answer(*codes):
        for code in codes:
            done = await orch.metric("runner_health_checks_total") or 0
            statuses.put_nowait(code)
            while (await orch.metric("runner_health_checks_total") or 0) == done:
                await asyncio.sleep(0.01)

    app.handlers |= {"/health": health, "/moved": moved}
    file = write(tmp_path / "r.json", {"runner_url": app.url, "health_url": "/moved"})
    orch = await orchestrator(
        runners_file=file, health_grants=[app.address], heartbeat_interval="10ms"
    )
    assert (await orch.try_reserve()).status == 404
    await answer(200)
    session = await orch.reserve()
    await answer(500, 204, 200, 500, 500)
    assert await session.end_reason() is None
    await answer(500)
    assert await orch.runners() == []
    assert await eventually(session.end_reason) == "runner_unhealthy"
    await answer(200)
    await orch.reserve()


async def test_a_health_url_needs_its_own_grant(orchestrator, app, tmp_path, caplog):
    file = write(tmp_path / "r.json", {"runner_url": app.url, "health_url": "/up"})
    orch = await orchestrator(runners_file=file)
    await eventually(lambda: "orchestrator.health_grants" in caplog.text)
    assert (await orch.runners(), app.requests) == ([], [])


async def test_sighup_reloads_the_file_without_dropping_a_stream(spawn, app, http, tmp_path):
    file = write(tmp_path / "r.json", {"runner_url": app.url})
    settings = {"listen": "127.0.0.1:0", "runners_file": file, "runner_grants": [app.address]}
    process = await spawn({"orchestrator": settings})
    orch = Orchestrator(process.urls, http, app)
    session = await orch.reserve()
    stream = await session.get("/events")

    write(tmp_path / "r.json", {"label": "r2", "runner_url": app.url})
    process.process.send_signal(signal.SIGHUP)
    await eventually(lambda: "reloaded; changed" in process.log)
    (tmp_path / "r.json").write_text("{")
    process.process.send_signal(signal.SIGHUP)
    await eventually(lambda: "the old settings stay" in process.log)

    assert [runner["url"] for runner in await orch.runners()] == [f"{orch.url}/apps/r2/session"]
    assert (await orch.try_reserve("r1")).status == 404
    stream.content.read_nowait()
    assert (await stream.content.readline()).startswith(b"data: ")
    assert (await session.get()).status == 200


async def test_an_excluded_header_still_carries_the_operators_own_value(
    orchestrator, app, tmp_path
):
    (tmp_path / "h").write_text("Authorization: Bearer ours")
    entry = {"runner_url": app.url, "mode": "single-shot", "headers_file": "h"}
    file = write(tmp_path / "r.json", entry)
    orch = await orchestrator(runners_file=file, excluded_headers=["Authorization"])
    seen = await (await orch.call(headers={"Authorization": "theirs"})).json()
    assert seen["headers"]["Authorization"] == "Bearer ours"
