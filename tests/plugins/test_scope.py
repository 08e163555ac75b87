import asyncio

import aiohttp
import pytest
from aiohttp import web

from ce_gateway import hookimpl
from ce_gateway.gateway import Gateway, load_config
from ce_gateway.settings import Listener
from ce_gateway.testing import Sandbox
from tests.support.orchestrator import metric
from tests.support.waiting import eventually

FREE = {"listen": "127.0.0.1:0"}


class Tagger:
    @hookimpl
    def responseheaders(self, flow):
        flow.response.headers.add("X-Tag", "on")


class Everything:
    def __init__(self):
        self.rounds, self.closed, self.seen = 0, False, []

    @hookimpl
    async def startup(self, gateway):
        async def hello(request):
            return web.Response(text="hello")

        async def count():
            self.rounds += 1

        async def close():
            self.closed = True

        gateway.register(Tagger())
        gateway.orchestrator.routes.add("GET", "/hello", hello)
        gateway.orchestrator.withhold("X-Key", "Connection")
        gateway.listen("own", Listener.model_validate(FREE), hello)
        gateway.every(0.01, count)
        gateway.on_close(close)
        gateway.readiness("mood", lambda: "grumpy")
        gateway.metrics.gauge("mine", "Mine.").labels().value = 1
        gateway.metrics.gauge("runners", "Shared with the core.")
        await gateway.store.watch("mine", lambda name, value: self.seen.append(name))


async def test_closing_a_plugin_takes_away_all_that_it_added():
    async with Sandbox(plugin := Everything(), settings={"admin": FREE}) as sandbox:
        gateway, http = sandbox.gateway, sandbox.http
        admin, own = gateway.urls["admin"], gateway.urls["own"]

        async def traces():
            answer = await sandbox.request("GET", "/", headers={"X-Key": "k"})
            plugin.seen.clear()
            await gateway.store.transact(lambda tx: tx.put("mine/a", b""))
            return [
                "X-Tag" in answer.headers,
                b"X-Key" not in answer.content,
                (await sandbox.request("GET", "/_ce/hello")).status_code == 200,
                (await http.get(f"{admin}/readyz")).status == 503,
                await metric(http, admin, "mine") == 1,
                bool(plugin.seen),
                not plugin.closed,
            ]

        assert await traces() == [True] * 7
        assert await (await http.get(own)).text() == "hello"
        await eventually(lambda: plugin.rounds)
        await gateway.close_plugin("Everything")
        rounds = plugin.rounds
        assert await traces() == [False] * 7
        assert await metric(http, admin, "runners") == 1
        with pytest.raises(aiohttp.ClientConnectionError):
            await http.get(own)
        await asyncio.sleep(0.05)
        assert plugin.rounds == rounds


async def test_an_open_flow_keeps_the_hooks_that_it_began_with(app, start, http):
    async def slow(request):
        await finish.wait()
        return web.Response()

    finish, app.handlers["/slow"] = asyncio.Event(), slow
    gateway = await start({"sidecar": {"app": app.url}, "orchestrator": FREE}, [Tagger()])
    url = gateway.urls["orchestrator"]
    opened = asyncio.ensure_future(http.get(f"{url}/slow"))
    await eventually(lambda: app.open_requests)
    await gateway.close_plugin("Tagger")
    assert "X-Tag" not in (await http.get(url)).headers
    finish.set()
    assert (await opened).headers["X-Tag"] == "on"


async def test_two_gateways_from_one_configuration_have_their_own_hook_objects(app, http, tmp_path):
    class Starter:
        @hookimpl
        def startup(self, gateway):
            gateway.register(Tagger())

    settings = {"sidecar": {"app": app.url}, "orchestrator": FREE, "data_dir": tmp_path}
    config = load_config(None, settings, [Starter()])
    async with Gateway(config) as first, Gateway(config) as second:
        for gateway in (first, second):
            assert (await http.get(gateway.urls["orchestrator"])).headers.getall("X-Tag") == ["on"]


async def test_a_file_may_have_the_name_of_a_built_in_plugin(tmp_path):
    (file := tmp_path / "admin.py").write_text(
        "from ce_gateway import hookimpl\n@hookimpl\n"
        "def responseheaders(flow): flow.response.headers['X-By'] = 'file'"
    )
    async with Sandbox(file, settings={"admin": FREE}) as sandbox:
        assert (await sandbox.request("GET", "/")).headers["X-By"] == "file"
        assert (await sandbox.http.get(sandbox.gateway.urls["admin"] + "/healthz")).status == 200
