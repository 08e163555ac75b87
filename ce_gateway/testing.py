"""Try a plugin on a real gateway, in front of a sample app.

from ce_gateway.testing import call

def test_strangers_are_refused():
    assert call("policies/keys.py", "GET", "/").status_code == 401
"""

import asyncio
import tempfile
from collections.abc import Mapping
from contextlib import AsyncExitStack
from typing import Any, Self

import aiohttp
from aiohttp import web
from multidict import CIMultiDict
from yarl import URL

from ce_gateway.addresses.destination import Destination, parse_ip
from ce_gateway.demo.app import sample_app, serving
from ce_gateway.flow import Response
from ce_gateway.gateway import Gateway, load_config

__all__ = ["Sandbox", "call", "sample_app", "serving"]


class Sandbox:
    """A sidecar with `plugins` (paths, modules or objects), for use with `async with`.

    The default app echoes any request as JSON, sends `/events?data=...` as SSE, and answers on
    the WebSocket `/ws`. `settings` has the shape of the configuration file.
    """

    url: str
    app_url: str
    gateway: Gateway
    http: aiohttp.ClientSession

    def __init__(
        self,
        *plugins: object,
        app: web.Application | None = None,
        settings: Mapping[str, Any] | None = None,
    ) -> None:
        self._plugins = plugins
        self._app = app or sample_app()
        self._settings = dict(settings or {})

    async def __aenter__(self) -> Self:
        async with AsyncExitStack() as stack:
            self.app_url = await stack.enter_async_context(serving(self._app))
            settings = {
                "data_dir": stack.enter_context(tempfile.TemporaryDirectory()),
                **self._settings,
                "sidecar": {"app": self.app_url, **self._settings.get("sidecar", {})},
                "orchestrator": {"listen": "127.0.0.1:0", **self._settings.get("orchestrator", {})},
            }
            config = load_config(None, settings, self._plugins)
            self.gateway = await stack.enter_async_context(Gateway(config))
            self.url = self.gateway.urls["orchestrator"]
            self.http = await stack.enter_async_context(aiohttp.ClientSession())
            self._stack = stack.pop_all()
        return self

    async def __aexit__(self, *exception: object) -> None:
        await self._stack.aclose()

    async def request(self, method: str, path: str, **options: Any) -> Response:
        """The whole answer. `options` are aiohttp's: `headers`, `json`, `data`."""
        url = URL(self.url + path, encoded=True)
        async with self.http.request(method, url, allow_redirects=False, **options) as response:
            return Response(response.status, CIMultiDict(response.headers), await response.read())

    async def allows(self, ip: str, port: int, purpose: str = "runner", host: str = "") -> bool:
        """What the destination policy decides with no grants. Nothing is dialled."""
        destination = Destination(purpose, host or ip, parse_ip(ip), port)
        return await self.gateway.hooks.destination_policy.first(destination=destination) is True


def call(
    plugin: object,
    method: str,
    path: str,
    *,
    settings: Mapping[str, Any] | None = None,
    **options: Any,
) -> Response:
    """One request through a fresh `Sandbox`, from a test that is not async."""

    async def once() -> Response:
        async with Sandbox(plugin, settings=settings) as sandbox:
            return await sandbox.request(method, path, **options)

    return asyncio.run(once())
