import asyncio

import pytest
from aiohttp import web

from ce_gateway.testing import serving
from tests.customers.shop import Shop, bearer
from tests.llm.prices import PRICES
from tests.support.llama import llama  # noqa: F401


class Script:
    """Gives any request the answer that a test has written. `then` is hang or break."""

    def __init__(self):
        self.requests, self.gone = [], asyncio.Event()
        self.answers("application/json", b"{}")

    def answers(self, kind, *chunks, then="", status=200):
        self._answer = kind, chunks, then, status

    async def handle(self, request):
        self.requests.append((request.headers, await request.read()))
        kind, chunks, then, status = self._answer
        response = web.StreamResponse(status=status, headers={"Content-Type": kind})
        try:
            for chunk in chunks:
                await response.prepare(request)
                await response.write(chunk)
                await asyncio.sleep(0.002)
            if then == "hang":
                await asyncio.Event().wait()
            if then == "break":
                await asyncio.sleep(0.05)
                request.transport.abort()
            return response
        finally:
            self.gone.set()


@pytest.fixture
async def script(stack):
    script, app = Script(), web.Application(client_max_size=64 << 20)
    app.router.add_route("*", "/{path:.*}", script.handle)
    script.url = await stack.enter_async_context(serving(app))
    return script


@pytest.fixture
def selling(start, http, script):
    async def selling(*plugins, url=None, models=None, usd="10", **sections):
        llm = {"models": models or {"m": PRICES}, **sections.pop("llm", {})}
        seller = await Shop.open(start, http, url or script.url, *plugins, llm=llm, **sections)
        seller.secret = await seller.key(usd)

        def post(path, body, headers=None):
            headers = bearer(seller.secret) if headers is None else headers
            options = {"json": {"model": "m", **body}} if isinstance(body, dict) else {"data": body}
            return http.post(seller.url + path, headers=headers, **options)

        seller.post = post
        return seller

    return selling
