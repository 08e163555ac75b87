import asyncio
import os
from contextlib import AsyncExitStack, suppress
from types import SimpleNamespace

import pytest
from aiohttp import web

from ce_gateway.gateway import Gateway, load_config
from ce_gateway.testing import serving
from ce_gateway_credits.wallet.kind import CREDITS
from ce_gateway_payer.command import paying_proxy
from ce_gateway_tickets.wallet.kind import TICKETS
from tests.support.credits import section
from tests.support.node import network  # noqa: F401
from tests.support.process import COMMAND

DEV = {"chain": {"network": "dev"}}


@pytest.fixture(autouse=True)
def state_folder(tmp_path, monkeypatch):
    """No test may touch the user's own."""
    monkeypatch.setenv("XDG_STATE_HOME", str(tmp_path / "state"))
    return tmp_path / "state" / "ce-gateway"


class Rail:
    """A way to pay, and sellers that take it. `fee` buys one call or one second."""

    def __init__(self, name, fee, flags, sections, orchestrator, start):
        self.name, self.fee, self.flags, self.sections = name, fee, flags, sections
        self._orchestrator, self._start = orchestrator, start

    def fees(self, count):
        """That many fees, as a flag's value."""
        return f"{int(count * self.fee)}e-18"

    async def seller(self, *plugins, mode="single-shot", unit="fixed", capacity=100, **fields):
        seller = await self._orchestrator(*plugins, sections=self.sections, heartbeat_ttl="1h")
        price = {"price": {"fixed": 0.001, "hour": 3.6, "free": 0}[unit]}
        price["unit"] = "hour" if unit == "free" else unit
        seller.registration = await seller.register(
            mode=mode, capacity=capacity, price_info=price, **fields
        )
        seller.runner_url = f"{seller.url}/apps/r1/{'app' if mode == 'single-shot' else 'session'}"
        return seller

    async def proxy(self, url=None, **flags):
        given = {"listen": "127.0.0.1:0", "budget": self.fees(1000), **self.flags, **flags}
        proxy = paying_proxy({"url": url, **given}, [TICKETS, CREDITS])
        gateway = await self._start({}, [proxy])
        return SimpleNamespace(url=gateway.urls["pay"], budget=proxy.budget, gateway=gateway)


@pytest.fixture
def restartable(stack, tmp_path):
    """Like `Rail.proxy`, always on one state folder. Each has a `stop`."""

    async def restartable(rail, url, **flags):
        given = {"listen": "127.0.0.1:0", "budget": rail.fees(1000), **rail.flags, **flags}
        proxy = paying_proxy({"url": url, **given}, [TICKETS, CREDITS])
        own = await stack.enter_async_context(AsyncExitStack())
        config = load_config(None, {"data_dir": str(tmp_path / "kept")}, [proxy])
        gateway = await own.enter_async_context(Gateway(config))
        return SimpleNamespace(url=gateway.urls["pay"], budget=proxy.budget, stop=own.aclose)

    return restartable


@pytest.fixture(autouse=True)
def ways_to_fail(app):
    async def status(request):
        return web.Response(status=int(request.query["is"]), headers={"Retry-After": "0.01"})

    async def silent(request):
        await asyncio.Event().wait()

    async def slow(request):
        await asyncio.sleep(0.1)
        return web.Response()

    async def breaks(request):
        response = web.StreamResponse()
        await response.prepare(request)
        await asyncio.sleep(0.05)
        request.transport.abort()
        return response

    app.handlers |= {"/status": status, "/silent": silent, "/slow": slow, "/breaks": breaks}


@pytest.fixture
def listing(stack):
    """A discovery service that lists these records."""

    async def listing(*records):
        async def discovery(request):
            return web.json_response([7, {"runners": [None, {"app": "echo"}, *records]}])

        service = web.Application()
        service.router.add_get("/discovery", discovery)
        return {"app": "echo", "discovery": await stack.enter_async_context(serving(service))}

    return listing


@pytest.fixture
async def pay(tmp_path):
    processes = []

    async def pay(rail, *arguments):
        flags = dict(rail.flags)
        env = os.environ | {"CE_API_TOKEN": flags.pop("node_token", "") + "\n"}
        words = [f"--{name}={value}" for name, value in flags.items()]
        process = await asyncio.create_subprocess_exec(
            *(*COMMAND, "pay", "--listen", "127.0.0.1:0", *words, *arguments),
            stdout=asyncio.subprocess.PIPE,
            env=env,
            cwd=tmp_path,
        )
        processes.append(process)
        return process, (await process.stdout.readline()).decode().split()[-1]

    yield pay
    for process in processes:
        with suppress(ProcessLookupError):
            process.kill()
        await process.wait()


@pytest.fixture
async def tickets(start, orchestrator):
    signer = await start({**DEV, "signer": {"listen": "127.0.0.1:0"}})
    sections = {**DEV, "tickets": {}, "settle_interval": "100ms"}
    flags = {"signer": signer.urls["signer"]}
    rail = Rail("tickets", 5 * 10**11, flags, sections, orchestrator, start)
    rail.signer = signer
    return rail


@pytest.fixture
async def credits(start, orchestrator, network):  # noqa: F811
    buyer, host = await network.node(), await network.node()
    await buyer.funded()
    sections = {"credits": section(host, poll_interval="250ms"), "settle_interval": "100ms"}
    flags = {"node": buyer.url, "node_token": buyer.token}
    rail = Rail("credits", 10**17, flags, sections, orchestrator, start)
    rail.buyer, rail.host = buyer, host
    return rail


@pytest.fixture(params=["tickets", "credits"])
def rail(request):
    return request.getfixturevalue(request.param)
