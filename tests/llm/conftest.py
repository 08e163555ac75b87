import asyncio
import json

import pytest
from aiohttp import web

from ce_gateway.testing import serving
from tests.customers.shop import Shop, bearer
from tests.llm.prices import PRICES
from tests.support.llama import llama  # noqa: F401
from tests.support.ollama import ollama  # noqa: F401


class Script:
    """Gives any request the answer that a test has written.

    A number among the chunks is a pause in seconds. `then` is hang or break.
    """

    def __init__(self):
        self.requests, self.gone = [], asyncio.Event()
        self.answers("application/json", b"{}")
        self.is_a("other")

    def is_a(self, kind, context=None):
        """Say so before the gateway starts. It answers as that kind of server does when asked."""
        listed = {"id": "m", "owned_by": kind, "max_model_len": kind != "ollama" and context}
        self._about = {
            "/v1/models": "{}" if kind == "other" else json.dumps({"data": [listed]}),
            "/api/ps": json.dumps({"models": [{"name": "m:latest", "context_length": context}]}),
            "/": "Ollama is running" if kind == "ollama" else "",
        }

    @property
    def last(self):
        return json.loads(self.requests[-1][1])

    def answers(self, kind, *chunks, then="", status=200):
        self._answer = kind, chunks, then, status

    async def handle(self, request):
        if request.method == "GET" and request.path in self._about:
            return web.Response(text=self._about[request.path])
        self.requests.append((request.headers, await request.read()))
        kind, chunks, then, status = self._answer
        response = web.StreamResponse(status=status, headers={"Content-Type": kind})
        try:
            for chunk in chunks:
                await response.prepare(request)
                if isinstance(chunk, bytes):
                    await response.write(chunk)
                await asyncio.sleep(0.002 if isinstance(chunk, bytes) else chunk)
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
