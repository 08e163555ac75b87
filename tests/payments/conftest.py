import asyncio

import pytest
from aiohttp import web

from tests.support.books import Rail
from tests.support.valkey import store_sections  # noqa: F401


@pytest.fixture
def rail():
    return Rail()


@pytest.fixture
def paid(orchestrator, rail):
    async def paid(price, mode, *plugins, **fields):
        orch = await orchestrator(rail, *plugins, heartbeat_ttl="1h")
        orch.registration = await orch.register(
            **{"price_info": price, "mode": mode, "capacity": 10, **fields}
        )
        return orch

    return paid


@pytest.fixture(autouse=True)
def ways_to_fail(app):
    async def status(request):
        headers = {name: request.query[name] for name in request.query if name != "is"}
        return web.Response(status=int(request.query["is"]), headers=headers)

    async def silent(request):
        await asyncio.Event().wait()

    async def breaks(request):
        response = web.StreamResponse()
        await response.prepare(request)
        await response.write(request.query.get("after", "").encode())
        await asyncio.sleep(0.05)
        request.transport.abort()
        return response

    app.handlers |= {"/status": status, "/silent": silent, "/breaks": breaks}
