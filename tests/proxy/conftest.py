import pytest

from tests.support.apps import raw_app
from tests.support.http2 import Session
from tests.support.orchestrator import Orchestrator


@pytest.fixture(params=["http1", "http2"])
async def http(request, http):
    """Each test that uses a client runs over both versions."""
    if request.param == "http1":
        yield http
        return
    session = Session(http)
    yield session
    await session.close()


@pytest.fixture(params=["sidecar", "edge", "session"])
def via(request, start, http, app):
    """The URL that leads to an upstream, by each of the three ways onto the data path."""

    async def via(upstream, *plugins, **proxy):
        free = {"listen": "127.0.0.1:0"}
        if request.param == "sidecar":
            settings = {"sidecar": {"app": upstream}, "orchestrator": free}
            return (await start({**settings, "proxy": proxy}, plugins)).urls["orchestrator"]
        if request.param == "edge":
            edge = {**free, "routes": [{"prefix": "/p", "upstream": upstream}]}
            return (await start({"edge": edge, "proxy": proxy}, plugins)).urls["edge"] + "/p"
        settings = {**free, "bootstrap_secret": "s", "runner_grants": ["127.0.0.1", "::1"]}
        gateway = await start({"orchestrator": settings, "proxy": proxy}, plugins)
        orch = Orchestrator(gateway.urls, http, app)
        await orch.register(secret="s", runner_url=upstream)
        return (await orch.reserve()).app_url

    return via


@pytest.fixture
def raw(stack):
    return lambda handle, **options: stack.enter_async_context(raw_app(handle, **options))


@pytest.fixture
def sidecar(start):
    async def sidecar(upstream, *plugins, **proxy):
        settings = {"sidecar": {"app": upstream}, "orchestrator": {"listen": "127.0.0.1:0"}}
        return (await start({**settings, "proxy": proxy}, plugins)).urls["orchestrator"]

    return sidecar
