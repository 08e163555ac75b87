import gc
import itertools
import os
from contextlib import AsyncExitStack

import aiohttp
import pytest
import trustme
import uvloop

from ce_gateway.gateway import Gateway, load_config
from ce_gateway.testing import serving
from tests.support.apps import App
from tests.support.inbox import inbox  # noqa: F401
from tests.support.orchestrator import BOOTSTRAP, Orchestrator
from tests.support.process import GatewayProcess


def pytest_addoption(parser):
    parser.addoption("--reloads", type=int, default=50, help="How many to make under load.")


def pytest_asyncio_loop_factories():
    return {"uvloop": uvloop.new_event_loop}


def pytest_collection_finish():
    # As in a running gateway. Each full collection would otherwise walk every test and library.
    gc.freeze()
    gc.set_threshold(5000)


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport():
    report = yield
    if report.skipped and os.environ.get("CI"):
        report.outcome, report.longrepr = "failed", f"skipped in CI: {report.longrepr}"
    return report


@pytest.fixture(autouse=True, scope="session")
def no_public_authority(tmp_path_factory):
    """No test needs one, and reading them all is the dearest part of starting a gateway."""
    file = tmp_path_factory.mktemp("trust") / "unused.pem"
    trustme.CA().cert_pem.write_to_path(file)
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("SSL_CERT_FILE", str(file))
        yield


@pytest.fixture(autouse=True)
def no_stray_failure(caplog):
    """A task that dies unseen, or a handler's bug, fails the test that caused it."""
    yield
    records = [*caplog.get_records("call"), *caplog.get_records("teardown")]
    signs = ("exception was never retrieved", "Fatal error", "Exception in callback")
    assert [r.getMessage() for r in records if any(s in r.getMessage() for s in signs)] == []


@pytest.fixture
async def stack():
    async with AsyncExitStack() as stack:
        yield stack


@pytest.fixture
async def http():
    connector = aiohttp.TCPConnector(limit=0)
    async with aiohttp.ClientSession(connector=connector, auto_decompress=False) as session:
        yield session


@pytest.fixture
async def app(stack):
    app = App()
    app.url = await stack.enter_async_context(serving(app.application))
    return app


@pytest.fixture
def start(stack, tmp_path):
    """Start a gateway in this process, from settings shaped like the file."""
    serial = itertools.count()

    async def start(settings, plugins=()):
        settings = {
            "data_dir": str(tmp_path / f"data{next(serial)}"),
            "admin": {"listen": "127.0.0.1:0"},
            **settings,
        }
        return await stack.enter_async_context(Gateway(load_config(None, settings, plugins)))

    return start


@pytest.fixture
def store_sections():
    """The sections that choose a store. A folder's conftest may override this."""
    return {}


@pytest.fixture
def orchestrator(start, app, http, store_sections):
    """Start an orchestrator that may reach `app`. Keywords are its settings."""

    async def orchestrator(*plugins, sections=None, **settings):
        defaults = {
            "listen": "127.0.0.1:0",
            "bootstrap_secret": BOOTSTRAP,
            "runner_grants": ["127.0.0.1"],
        }
        sections = {**store_sections, **(sections or {}), "orchestrator": defaults | settings}
        gateway = await start(sections, plugins)
        return Orchestrator(gateway.urls, http, app, gateway)

    return orchestrator


@pytest.fixture
def spawn(stack, tmp_path):
    """Start `ce-gateway run` as a process of its own, with its file in a folder of its own."""
    serial = itertools.count()

    async def spawn(settings, *arguments, env=None, descriptors=None):
        process = GatewayProcess(tmp_path / f"process{next(serial)}", settings, arguments, env)
        stack.push_async_callback(process.kill)
        await process.start(descriptors)
        return process

    return spawn
