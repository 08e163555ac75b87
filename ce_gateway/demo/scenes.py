"""The demo's scenes of free work."""

import asyncio
from collections import Counter
from contextlib import AsyncExitStack

from aiohttp import web

from ce_gateway.demo import Stage
from ce_gateway.demo.app import serving
from ce_gateway.flow import Flow, Response
from ce_gateway.hookspecs import hookimpl


class NoAdmin:
    @hookimpl
    def requestheaders(self, flow: Flow) -> None:
        if flow.request.path_components[:1] == ("admin",):
            flow.response = Response.make(403, "a plugin keeps /admin private")


async def free_app(stage: Stage) -> None:
    """An unmodified app behind a sidecar"""
    settings = {"sidecar": {"app": stage.app_url}, "orchestrator": {"listen": "127.0.0.1:0"}}
    url = (await stage.gateway(settings, [NoAdmin()])).urls["orchestrator"]
    http = stage.http
    stage.things_to_try += [f"curl {url}/hello", f"curl -N {url}/events", f"curl {url}/discovery"]

    async with http.post(f"{url}/generate", json={"prompt": "hi"}) as response:
        body = (await response.json())["body"]
    stage.show("JSON call", f"{response.status}, the app got {body}", body == '{"prompt": "hi"}')

    async with http.get(f"{url}/events") as response:
        events = [(await response.content.readuntil(b"\n\n")).decode().strip() for _ in range(3)]
    stage.show("SSE, still open", events, events == ["data: 1", "data: 2", "data: 3"])

    async with http.ws_connect(f"{url}/ws") as socket:
        await socket.send_str("hello")
        answer = await socket.receive_str()
    stage.show("WebSocket", f"hello -> {answer}", answer == "HELLO")

    async with http.get(f"{url}/admin") as response:
        refusal = f"{response.status} {await response.text()}"
    stage.show("A plugin's refusal", refusal, response.status == 403)


def _gpu(name: str) -> web.Application:
    async def work(request: web.Request) -> web.Response:
        await asyncio.sleep(0.05)
        return web.Response(text=name)

    app = web.Application()
    app.router.add_get("/", work)
    return app


async def fleet(stage: Stage) -> None:
    """Three GPUs behind one address, with a queue and failover (stand-in servers)"""
    async with AsyncExitStack() as running:
        stoppers = {name: await running.enter_async_context(AsyncExitStack()) for name in "abc"}
        runners = [
            {"id": name, "url": await own.enter_async_context(serving(_gpu(name))), "capacity": 2}
            for name, own in stoppers.items()
        ]
        settings = {
            "apps": {"work": {"runners": runners}},
            "orchestrator": {"listen": "127.0.0.1:0"},
        }
        gateway = await stage.gateway(settings)

        async def call() -> str:
            async with stage.http.get(gateway.urls["orchestrator"]) as response:
                return await response.text() if response.ok else f"status {response.status}"

        async def burst() -> dict[str, int]:
            return dict(sorted(Counter(await asyncio.gather(*(call() for _ in range(30)))).items()))

        served = await burst()
        stage.show("30 calls at once for 6 slots, served by", served, served.keys() == set("abc"))
        served, _ = await asyncio.gather(burst(), stoppers["a"].aclose())
        stage.show("The same while a is stopped", served, {"b", "c"} <= served.keys() <= set("abc"))
        gateway.on_close(running.pop_all().aclose)


async def video_session(stage: Stage) -> None:
    """A runner registers, and a session streams over trickle"""
    settings = {
        "listen": "127.0.0.1:0",
        "bootstrap_secret": "demo",
        "runner_grants": [stage.app_url.removeprefix("http://")],
    }
    url = (await stage.gateway({"orchestrator": settings})).urls["orchestrator"]
    http = stage.http
    runner = {"runner_url": stage.app_url, "app": "video"}
    await http.post(f"{url}/runners/heartbeat", json=runner, headers={"Authorization": "demo"})
    (listed,) = (await (await http.get(f"{url}/discovery")).json())[0]["runners"]
    stage.show("Discovery", f"{listed['app']} at {listed['url']}", listed["app"] == "video")

    session = await (await http.post(listed["url"])).json()
    channel = (await (await http.post(f"{session['app_url']}/channel")).json())["url"]
    segments = [b"first segment", b"second segment"]
    for index, segment in enumerate(segments):
        reading = asyncio.ensure_future(http.get(f"{channel}/{index}"))
        await http.post(f"{channel}/{index}", data=segment)
        read = await (await reading).read()
        stage.show(f"Trickle segment {index}", read.decode(), read == segment)

    await http.post(f"{session['control_url']}/stop")
    ended = await (await http.get(session["app_url"])).json()
    stage.show("After stop", ended["error"], ended["reason"] == "client_stop")
