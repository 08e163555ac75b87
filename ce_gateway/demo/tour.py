"""Runs the demo's scenes side by side, and prints them in order."""

import asyncio
import signal
import tempfile
from contextlib import AsyncExitStack
from pathlib import Path

import aiohttp
import click

from ce_gateway.demo import DemoFailed, Scene, Stage
from ce_gateway.demo.app import sample_app, serving
from ce_gateway.demo.scenes import fleet, free_app, video_session
from ce_gateway.plugins.faults import describe
from ce_gateway.plugins.loader import Plugins
from ce_gateway.runtime import logs
from ce_gateway.runtime.tasks import Tasks
from ce_gateway.settings.sources import forget_environment

#: Only for a scene that is stuck. Some wait out seconds that were paid for, on a busy machine too.
TIME_LIMIT = 75


async def take_tour(stay: bool) -> bool:
    """Whether every step went as it should."""
    forget_environment()
    added = [scene for scenes in Plugins().call("declare_demo") for scene in scenes]
    scenes: list[Scene] = [free_app, fleet, video_session, *added]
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
            tasks = Tasks(lambda: None)
            stack.push_async_callback(tasks.stop)
            for seconds, work in (each for stage in stages for each in stage.while_serving):
                tasks.every(seconds, work, delay=True)
            tasks.start()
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
