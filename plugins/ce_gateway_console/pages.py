"""Serves the console's files. They hold no data, so they need no token."""

from pathlib import Path

from aiohttp import web

from ce_gateway.routing import Router
from ce_gateway_widgets import Files


class ConsolePages:
    """The console's routes on the admin listener."""

    def __init__(self, router: Router) -> None:
        self._files = Files(Path(__file__).with_name("static"))
        for path in ("/", "/console"):
            router.add("GET", path, self.to_console)
        Files.route(router, "/console", self.console)

    async def to_console(self, request: web.BaseRequest) -> web.Response:
        return web.Response(status=302, headers={"Location": "console/"})

    async def console(self, request: web.BaseRequest, **file: str) -> web.Response:
        return self._files.answer(request, **file)
