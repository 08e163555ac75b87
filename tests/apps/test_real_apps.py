"""Stock apps, behind the sidecar, a runner's prefix, the edge and `pay`."""

import asyncio
import os
from contextlib import suppress
from pathlib import Path

import aiohttp
import pytest

from tests.support.browser import in_browser, running, script
from tests.support.process import COMMAND
from tests.support.programs import free_port

SAMPLES = Path(__file__).parent / "samples"
FREE, DEV = {"listen": "127.0.0.1:0"}, {"chain": {"network": "dev"}}
#: The runner and the edge have the same prefix, so that one copy of an app serves both.
PREFIX = "/apps/r1/app"
pytestmark = [pytest.mark.timeout(300), pytest.mark.xdist_group("browser")]


@pytest.fixture
def launch(stack, http, tmp_path):
    async def launch(*arguments):
        """`{port}` in an argument is filled in. Returns the app's URL once it answers."""
        port, home = free_port(), {"HOME": str(tmp_path)}
        words = [str(word).replace("{port}", str(port)) for word in arguments]
        process = await stack.enter_async_context(running(*words, env=home, cwd=tmp_path))
        while process.returncode is None:
            with suppress(aiohttp.ClientConnectionError):
                await http.get(url := f"http://127.0.0.1:{port}", allow_redirects=False)
                return url
            await asyncio.sleep(0.2)
        pytest.fail("the app has stopped")

    return launch


@pytest.fixture
def at_the_root(start, stack, tmp_path):
    async def at_the_root(app):
        """A free sidecar, and `pay` in front of a priced one."""
        free = await start({"sidecar": {"app": app}, "orchestrator": FREE})
        priced = {"app": app, "price": "0.0001", "unit": "fixed"}
        seller = await start({**DEV, "tickets": {}, "sidecar": priced, "orchestrator": FREE})
        signer = await start({**DEV, "signer": FREE})
        pay = await asyncio.create_subprocess_exec(
            *(*COMMAND, "pay", "--listen", "127.0.0.1:0", "--budget", "0.01"),
            *("--url", seller.urls["orchestrator"], "--signer", signer.urls["signer"]),
            stdout=asyncio.subprocess.PIPE,
            env=os.environ | {"XDG_STATE_HOME": str(tmp_path)},
            cwd=tmp_path,
        )
        stack.push_async_callback(pay.wait)
        stack.callback(pay.kill)
        return [free.urls["orchestrator"], (await pay.stdout.readline()).decode().split()[-1]]

    return at_the_root


@pytest.fixture
def under_a_prefix(start, orchestrator):
    async def under_a_prefix(app):
        orch = await orchestrator(heartbeat_ttl="1h")
        await orch.register(runner_url=app, mode="single-shot", capacity=100)
        edge = await start({"edge": FREE | {"routes": [{"prefix": PREFIX, "upstream": app}]}})
        return [orch.url + PREFIX, edge.urls["edge"] + PREFIX]

    return under_a_prefix


@pytest.fixture
def on_a_session(orchestrator, http):
    async def on_a_session(app):
        """With a host name of its own, since the app cannot be told a session's prefix."""
        port = free_port()
        template = f"http://{{proxy}}.localhost:{port}"
        orch = await orchestrator(
            listen=f"127.0.0.1:{port}", heartbeat_ttl="1h", proxy_url_template=template
        )
        await orch.register(runner_url=app, proxy=True)
        return [(await (await http.post(f"{orch.url}/apps/r1/session")).json())["app_url"]]

    return on_a_session


async def test_fastapi(launch, at_the_root, under_a_prefix):
    app = await launch(SAMPLES / "fastapi_app.py", "{port}")
    urls = await at_the_root(app) + await under_a_prefix(app)
    assert await in_browser(SAMPLES / "use.py", "fastapi", *urls) == [["/items/", "ada", "HI"]] * 4


async def test_gradio(launch, at_the_root, under_a_prefix, on_a_session):
    plain, prefixed = await asyncio.gather(
        launch(SAMPLES / "gradio_app.py", "{port}"),
        launch(SAMPLES / "gradio_app.py", "{port}", PREFIX),
    )
    urls = await at_the_root(plain) + await under_a_prefix(prefixed) + await on_a_session(plain)
    assert await in_browser(SAMPLES / "use.py", "gradio", *urls) == ["Hello, Ada"] * 5


async def test_jupyterlab(launch, at_the_root, under_a_prefix, on_a_session, http):
    lab = [
        *("-m", "jupyterlab", "--no-browser", "--allow-root", "--ip=127.0.0.1", "--port={port}"),
        *("--IdentityProvider.token=secret", "--log-level=ERROR"),
        *("--LabApp.news_url=", "--LabApp.extension_manager=readonly"),
        "--LabApp.check_for_updates_class=jupyterlab.NeverCheckForUpdate",
    ]
    plain, prefixed = await asyncio.gather(
        launch(*lab), launch(*lab, f"--ServerApp.base_url={PREFIX}")
    )
    urls = await at_the_root(plain) + await under_a_prefix(prefixed + PREFIX)
    urls += await on_a_session(plain)
    assert await in_browser(SAMPLES / "use.py", "jupyterlab", *urls) == ["42"] * 5

    login = await http.get(f"{urls[0]}/lab?token=secret")
    cookie = "; ".join(f"{name}={each.coded_value}" for name, each in login.cookies.items())
    events = f"{urls[0]}/api/events/subscribe"
    await (await http.ws_connect(events, origin=urls[0], headers={"Cookie": cookie})).close()
    with pytest.raises(aiohttp.WSServerHandshakeError, match="403"):
        await http.ws_connect(events, origin="http://other.example", headers={"Cookie": cookie})


async def test_mcp(launch, at_the_root, under_a_prefix):
    app = await launch(SAMPLES / "mcp_app.py", "{port}")
    urls = await at_the_root(app) + await under_a_prefix(app)
    assert await script(SAMPLES / "use.py", "mcp", *urls) == ["5"] * 4
