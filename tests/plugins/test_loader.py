import pytest

from ce_gateway import ConfigError
from ce_gateway.gateway import load_config
from ce_gateway.testing import Sandbox, call
from tests.support.orchestrator import metric
from tests.support.waiting import eventually

HEAD = "from ce_gateway import Response, hookimpl, hookspec\n"
TAG = HEAD + "@hookimpl\ndef responseheaders(flow): flow.response.headers.add('X-By', '{}')\n"


async def test_a_folders_files_run_in_name_order_before_installed_plugins(tmp_path, monkeypatch):
    (policies := tmp_path / "policies").mkdir()
    (policies / "b.py").write_bytes(
        b"\xef\xbb\xbf" + TAG.format("b").replace("\n", "\r\n").encode()
    )
    (policies / "a.PY").write_text(TAG.format("a"))
    (policies / "off.py").write_text("raise SystemExit")
    (policies / "_notes.py").write_text("not python")
    (tmp_path / "outsider.py").write_text(TAG.format("installed"))
    (info := tmp_path / "outsider-1.dist-info").mkdir()
    (info / "METADATA").write_text("Name: outsider\nVersion: 1\n")
    (info / "entry_points.txt").write_text("[ce_gateway]\nzeta = outsider\n")
    monkeypatch.syspath_prepend(tmp_path)
    async with Sandbox(settings={"plugins": {"paths": [policies], "disable": ["off"]}}) as sandbox:
        assert (await sandbox.request("GET", "/")).headers.getall("X-By") == ["a", "b", "installed"]
        assert list(sandbox.gateway.config.plugins.origins)[:3] == ["a", "b", "zeta"]


BROKEN = [
    ("@hookimpl\ndef requestheader(flow): pass", 'did you mean "requestheaders"'),
    ("def requestheaders(flow): pass", "put @hookimpl"),
    ("@hookimpl\ndef error(flow): pass\ndef request_headers(flow): pass", "named requestheaders"),
    ("def check(flow): pass", "has no hooks"),
    ("@hookimpl(wrapper=True)\ndef response(flow): yield", "wrapper"),
    ("@hookimpl(hookwrapper=True)\ndef response(flow): yield", "wrapper"),
    ("@hookimpl\ndef response(flwo): pass", "flwo"),
    ("@hookimpl\nasync def declare_settings(): pass", 'must be "def"'),
    ("def (", "line 2"),
    ("import no_such_library", "no_such_library.*line 2"),
]


@pytest.mark.parametrize(("source", "message"), BROKEN, ids=range(len(BROKEN)))
def test_a_broken_plugin_stops_start_up(tmp_path, source, message):
    (file := tmp_path / "policy.py").write_text(HEAD + source)
    with pytest.raises(ConfigError, match=message) as error:
        load_config(plugins=[file])
    assert "policy" in str(error.value) and "\n" not in str(error.value)


def test_a_failure_in_startup_names_the_plugin(tmp_path):
    (file := tmp_path / "policy.py").write_text(HEAD + "@hookimpl\nasync def startup(): 1 / 0")
    with pytest.raises(ConfigError, match='"policy" failed in startup: ZeroDivisionError'):
        call(file, "GET", "/")


SERVICE = """
from ce_gateway.routing import json_response
from ce_gateway.settings import ListenAddress, Listener, written

class Settings(Listener):
    listen: ListenAddress = written("127.0.0.1:0")
    name: str

class Specs:
    @hookspec
    def greeting(self, name): ...

@hookimpl
def declare_hooks(): return Specs

@hookimpl
def declare_settings(): return {"greeter": Settings}

@hookimpl
def startup(gateway):
    settings, rounds = gateway.config.section(Settings), []

    async def greet(request, who):
        name = f"{who}, from {settings.name}"
        return json_response(await gateway.hooks.greeting.first(name=name))

    async def flaky():
        rounds.append(1)
        gateway.metrics.counter("rounds_total", "Rounds.").labels().value += 1
        1 / (len(rounds) - 1)

    router = gateway.router("greeter")
    router.add("GET", "/greet/{who}", greet)
    gateway.listen("greeter", settings, router)
    gateway.every(0.01, flaky)
    gateway.readiness("mood", lambda: "grumpy")
"""


async def test_a_plugin_adds_settings_a_listener_tasks_readiness_and_hooks(start, http, tmp_path):
    (tmp_path / "service.py").write_text(HEAD + SERVICE)
    (tmp_path / "polite.py").write_text(
        HEAD + "@hookimpl\nasync def greeting(name): return 'Hi ' + name"
    )
    gateway = await start(
        {"greeter": {"name": "us"}}, [tmp_path / "polite.py", tmp_path / "service.py"]
    )
    urls = gateway.urls
    assert await (await http.get(f"{urls['greeter']}/greet/you")).json() == "Hi you, from us"
    ready = await http.get(f"{urls['admin']}/readyz")
    assert (ready.status, (await ready.json())["failing"]) == (503, {"mood": "grumpy"})

    async def outlived_its_failure():
        return await metric(http, urls["admin"], "rounds_total") > 2

    await eventually(outlived_its_failure)
