"""Runs the demo's scenes, and holds the first: a free app behind a sidecar."""

import asyncio
import signal
import tempfile
from contextlib import AsyncExitStack
from pathlib import Path

import aiohttp
import click

from ce_gateway import logs
from ce_gateway.demo import DemoFailed, Scene, Stage
from ce_gateway.demo.app import sample_app, serving
from ce_gateway.flow import Flow, Response
from ce_gateway.hookspecs import hookimpl
from ce_gateway.loader import Plugins, describe

TIME_LIMIT = 25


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


async def take_tour(stay: bool) -> bool:
    """Whether every step went as it should."""
    added = [scene for scenes in Plugins().call("declare_demo") for scene in scenes]
    scenes: list[Scene] = [free_app, video_session, *added]
    logs.configure("error", as_json=False)
    async with AsyncExitStack() as stack:
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="ce-gateway-")))
        app_url = await stack.enter_async_context(serving(sample_app()))
        http = await stack.enter_async_context(aiohttp.ClientSession())
        stages = [Stage(app_url, Path(tempfile.mkdtemp(dir=folder)), http, stack) for _ in scenes]
        plays = [asyncio.create_task(_play(*pair)) for pair in zip(scenes, stages, strict=True)]
        passed = True
        for scene, stage, play in zip(scenes, stages, plays, strict=True):
            click.secho((scene.__doc__ or scene.__name__).splitlines()[0], bold=True)
            passed &= await play
            click.echo("\n".join(stage.lines) + "\n")
        click.echo("Everything worked." if passed else "The demo failed.")
        if stay and passed:
            commands = "".join(f"  {line}\n" for stage in stages for line in stage.things_to_try)
            click.echo(f"Still serving; Ctrl-C stops. Try:\n{commands}")
            stop = asyncio.Event()
            for number in (signal.SIGINT, signal.SIGTERM):
                asyncio.get_running_loop().add_signal_handler(number, stop.set)
            await stop.wait()
    return passed


async def _play(scene: Scene, stage: Stage) -> bool:
    try:
        async with asyncio.timeout(TIME_LIMIT):
            await scene(stage)
    except DemoFailed:
        return False
    except Exception as error:
        stage.lines.append(f"  FAILED {describe(error)}")
        return False
    return True
