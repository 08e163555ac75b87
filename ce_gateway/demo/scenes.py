"""The demo's scenes of free work."""

import asyncio

from ce_gateway.demo import Stage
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


async def video_session(stage: Stage) -> None:
    """A runner registers, and a session streams over trickle"""
    settings = {
        "listen": "127.0.0.1:0",
        "bootstrap_secret": "demo",
        "runner_grants": [stage.app_url.removeprefix("http://")],
    }
    url, http = (await stage.gateway({"orchestrator": settings})).urls["orchestrator"], stage.http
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
