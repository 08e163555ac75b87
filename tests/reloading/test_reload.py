"""Changing settings and plugins under open streams."""

import asyncio
import gc
import ssl
import sys

import pytest
import trustme

from ce_gateway.gateway import Gateway, load_config
from ce_gateway.plugins.dispatch import Implementation
from ce_gateway.reloading import reloader
from tests.support.admin import Operator
from tests.support.process import toml
from tests.support.waiting import eventually

FREE = {"listen": "127.0.0.1:0"}
TAGGER = """
from ce_gateway import hookimpl

@hookimpl
def startup(gateway):
    async def close():
        (gateway.config.loaded_from.file.parent / "closed-{tag}").touch()
    gateway.on_close(close)

@hookimpl
def responseheaders(flow):
    flow.response.headers.add("X-Tag", "{tag}")

@hookimpl
def sse_event(flow, event):
    event.data = "{tag}"
"""


class Running:
    def __init__(self, folder, app, http):
        self.folder, self.http = folder, http
        (folder / "plugins").mkdir()
        self.settings = {
            "admin": FREE,
            "orchestrator": FREE,
            "sidecar": {"app": app.url},
            "plugins": {"paths": ["plugins"]},
        }

    def write(self, **sections):
        for name, section in sections.items():
            self.settings[name] = self.settings.get(name, {}) | section
        lines = (f"[{name}]\n{toml(section)}" for name, section in self.settings.items())
        (self.folder / "gateway.toml").write_text("".join(lines))

    def plugin(self, source):
        (self.folder / "plugins" / "tagger.py").write_text(source)

    async def reload(self, status=200, **sections):
        self.write(**sections)
        return await self.operator.ask("POST", "reload", status)

    async def tags(self):
        async with self.http.get(self.url) as response:
            assert response.status == 200
            return response.headers.getall("X-Tag", [])


@pytest.fixture
def running(tmp_path, app, http, stack):
    async def running(plugin=None, **sections):
        one = Running(tmp_path, app, http)
        one.write(**sections)
        if plugin:
            one.plugin(plugin)
        one.gateway = await stack.enter_async_context(
            Gateway(load_config(tmp_path / "gateway.toml"))
        )
        one.url, one.operator = one.gateway.urls["orchestrator"], Operator.of(one.gateway, http)
        return one

    return running


async def test_an_open_stream_keeps_its_plugin_which_closes_after_it(running, http, tmp_path):
    one = await running(TAGGER.format(tag="old"))
    stream = await http.get(f"{one.url}/events")
    one.plugin(TAGGER.format(tag="new"))
    assert (await one.reload())["changed"] == ["plugin tagger"]
    assert await one.tags() == ["new"]
    await asyncio.sleep(1.2)
    stream.content.read_nowait()
    assert await stream.content.readuntil(b"\n\n") == b"data: old\n\n"
    assert not (tmp_path / "closed-old").exists()
    stream.close()
    await eventually(lambda: gc.collect() >= 0 and (tmp_path / "closed-old").exists())
    assert not (tmp_path / "closed-new").exists()


async def test_a_plugin_comes_and_goes_with_its_file(running, tmp_path):
    one = await running()
    one.plugin(TAGGER.format(tag="a"))
    await one.reload()
    assert (await one.tags(), (await one.reload())["changed"]) == (["a"], [])
    (tmp_path / "plugins" / "tagger.py").unlink()
    await one.reload()
    assert await one.tags() == []


@pytest.mark.parametrize(
    ("plugin", "sections", "named"),
    [
        ("def broken(:", {}, "tagger.py, line 1"),
        (TAGGER.replace("    gateway.on_close(close)", "    1 / 0"), {}, "tagger.py, line 8"),
        (TAGGER, {"sidecar": {"capacity": "many"}}, "gateway.toml, line 7: sidecar.capacity"),
        (TAGGER, {"log": {"levle": "info"}}, "gateway.toml, line 11: log: unknown key"),
        (TAGGER, {"sidecar": {"price": "1", "unit": "hour"}}, "no payment rail"),
        ("import re\n\nre.compile('(')", {}, "tagger.py, line 3"),
        ("import json, pathlib\njson.loads(pathlib.Path('none').read_text())", {}, "py, line 2)"),
        (TAGGER.replace("def sse_event", "def sse_events"), {}, "line 14): there is no hook"),
    ],
)
async def test_a_fault_is_located_and_changes_nothing(running, plugin, sections, named):
    one = await running(TAGGER.format(tag="old"))
    one.plugin(plugin)
    one.write(sidecar={"capacity": 7})
    assert named in (await one.reload(400, **sections))["error"]
    assert await one.tags() == ["old"]
    assert (await one.operator.get("runners"))["runners"][0]["capacity"] == 10_000


async def test_a_startup_that_never_returns_is_refused_and_later_reloads_work(running, monkeypatch):
    monkeypatch.setattr(reloader, "STEP_SECONDS", 2)
    one = await running(TAGGER.format(tag="old"))
    waits = "import asyncio\nasync def startup():\n    await asyncio.Event().wait()"
    one.plugin(f"from ce_gateway import hookimpl\n{waits}\nstartup = hookimpl(startup)")
    text = 'plugin "tagger" is still in startup after 2 s'
    assert (await one.reload(400))["error"] == text
    assert (await one.operator.get("plugins"))["last_reload"]["error"] == text
    assert await one.tags() == ["old"]
    monkeypatch.undo()
    one.plugin(TAGGER.format(tag="new"))
    await one.reload()
    assert await one.tags() == ["new"]


@pytest.mark.parametrize(
    ("name", "runner", "whole", "line"),
    [
        (
            "r.toml",
            '[[runners]]\nid = "%s"\napp = "a"\nrunner_url = "http://a.example"\n'
            'price_info = { price = "%s", unit = "fixed" }\n',
            "%s%s",
            10,
        ),
        (
            "r.json",
            '{"id": "%s", "app": "{a}",\n"runner_url": "http://a.example",\n'
            '"price_info": {"price": "%s"}}',
            '{"runners": [\n%s,\n%s]}',
            7,
        ),
    ],
)
async def test_a_change_in_the_runners_file_names_the_runner_and_a_fault_its_line(
    running, tmp_path, name, runner, whole, line
):
    def price(usd):
        (tmp_path / name).write_text(whole % (runner % ("one", "1"), runner % ("two", usd)))

    price("1")
    one = await running(orchestrator={"runners_file": name})
    price("2")
    assert (await one.reload())["changed"] == ["runner two"]
    price("2,5")
    assert (await one.reload(400))["error"].startswith(f"{tmp_path / name}, line {line}: runner 2:")


async def test_a_setting_that_needs_a_restart_is_named_each_time(running):
    one = await running()
    changes = {"orchestrator": {"heartbeat_ttl": "1h", "max_runners": 5}, "customers": {}}
    outcome = await one.reload(**changes)
    assert outcome["changed"] == ["orchestrator.max_runners"]
    assert outcome["needs_restart"] == ["orchestrator.heartbeat_ttl", "customers"]
    assert await one.reload() == {"changed": [], "needs_restart": outcome["needs_restart"]}


async def test_an_open_call_keeps_its_price(running, http):
    one = await running(customers={}, sidecar={"price": "0.01", "unit": "fixed"})
    _, key = await one.operator.customer()
    stream = await http.get(f"{one.url}/events", headers=key)
    await one.reload(sidecar={"price": "0.02"})
    await (await http.get(one.url, headers=key)).read()
    await one.reload(pricing={"rules": [{"paths": ["/a"], "price": "0.03", "unit": "fixed"}]})
    await (await http.get(f"{one.url}/a", headers=key)).read()
    stream.close()
    await eventually(lambda: not one.gateway.proxy.recent.open)
    assert [flow["charge_usd"] for flow in await one.operator.flows()] == ["0.01", "0.03", "0.02"]


async def test_removing_the_last_rail_does_not_make_priced_runners_free(running, tmp_path):
    rail = "from ce_gateway import hookimpl\n@hookimpl\ndef accept_payment(): ...\n"
    one = await running(rail, sidecar={"price": "0"})
    (tmp_path / "plugins" / "tagger.py").unlink()
    assert "last payment rail" in str(await one.reload(400))
    assert one.gateway.hooks.accept_payment.implementations


async def test_routes_grants_pools_and_secrets_apply(running, app, http, tmp_path):
    (secret := tmp_path / "secret").write_text("first")
    ours = {"bootstrap_secret_file": "secret", "runner_grants": [app.address]}
    one = await running(orchestrator=ours, edge=FREE | {"routes": [{"upstream": app.url}]})

    async def register(secret, name):
        body = {"runner_id": name, "runner_url": app.url, "app": "a", "mode": "single-shot"}
        url, headers = f"{one.url}/_ce/runners/heartbeat", {"Authorization": secret}
        return (await http.post(url, json=body | {"capacity": 9}, headers=headers)).status

    assert await register("first", "r1") == (await http.get(f"{one.url}/_ce/apps/r1/app")).status
    secret.write_text("second")
    await one.reload(
        orchestrator={"runner_grants": [], "pools": {"gpu": {"capacity": 1, "apps": ["app"]}}},
        edge={"routes": [{"prefix": "/p", "upstream": app.url}]},
    )
    assert [await register("first", "r2"), await register("second", "r2")] == [401, 200]
    assert (await http.get(f"{one.url}/_ce/apps/r1/app")).status == 502
    edge = one.gateway.urls["edge"]
    assert [(await http.get(edge + path)).status for path in ("/", "/p/events")] == [404, 200]
    stream = await http.get(f"{one.url}/events")
    assert (stream.status, (await http.get(f"{one.url}/_ce/apps/app/app")).status) == (200, 503)


async def test_reloads_under_load_drop_nothing_and_leave_nothing(running, request):
    one, answers = await running(TAGGER.format(tag=0)), []

    async def load():
        while True:
            answers.append(await one.tags())
            await asyncio.sleep(0.002)

    def held():
        gc.collect()
        alive = sum(isinstance(each, Implementation) for each in gc.get_objects())
        return alive, sum(name.startswith("ce_gateway_plugin_") for name in sys.modules)

    before, callers = held(), [asyncio.create_task(load()) for _ in range(4)]
    for number in range(1, request.config.getoption("reloads") + 1):
        one.plugin(TAGGER.format(tag=number))
        await one.reload()
        assert await one.tags() == [str(number)]
    assert [caller.cancel() for caller in callers] == [True] * 4
    assert answers and {len(tags) for tags in answers} == {1}
    await eventually(lambda: all(map(int.__le__, held(), before)))


async def test_a_renewed_certificate_is_served_with_no_signal(running, http, tmp_path):
    old, new, file = trustme.CA(), trustme.CA(), tmp_path / "tls.pem"
    old.issue_cert("127.0.0.1").private_key_and_cert_chain_pem.write_to_path(file)
    one = await running(orchestrator={"tls_cert_file": "tls.pem"})

    async def works(authority):
        authority.configure_trust(context := ssl.create_default_context())
        return (await http.get(one.url, ssl=context)).status == 200

    file.write_text("half of a file")
    await asyncio.sleep(1.2)
    assert await works(old)
    new.issue_cert("127.0.0.1").private_key_and_cert_chain_pem.write_to_path(file)
    await asyncio.sleep(2.2)
    assert await works(new)


async def test_watch_reloads_a_plugin_as_it_is_saved(spawn, app, http, tmp_path):
    (file := tmp_path / "tagger.py").write_text(TAGGER.format(tag="old"))
    settings = {"sidecar": {"app": app.url}, "orchestrator": FREE}
    process = await spawn(settings, "--watch", "--plugin", file)
    await asyncio.sleep(0.5)
    file.write_text(TAGGER.format(tag="new"))
    await eventually(lambda: "changed: plugin tagger" in process.log)
    assert (await http.get(process.urls["orchestrator"])).headers["X-Tag"] == "new"


async def test_an_app_comes_and_goes_while_its_stream_stays_open(running, app, http):
    running = await running()
    url, images = running.gateway.urls["orchestrator"], {"paths": ["/events"], "max_wait": "0"}
    await running.reload(apps={"images": images | {"runners": [{"url": app.url, "capacity": 1}]}})
    stream = await http.get(f"{url}/events")
    assert (await http.get(f"{url}/events")).status == 429
    del running.settings["apps"]
    await running.reload()
    assert (await http.get(f"{url}/events?data=a")).status == 200
    assert await stream.content.readuntil(b"\n\n")
    stream.close()
    await eventually(lambda: list(running.gateway.orchestrator.fleet.runners) == ["app"])
