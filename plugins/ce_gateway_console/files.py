"""Serves the console's files. They hold no data, so they need no token."""

from pathlib import Path

from aiohttp import web

from ce_gateway import Refusal
from ce_gateway.routing import Router

FOLDER = Path(__file__).with_name("static")
_TYPES = {
    ".html": "text/html",
    ".css": "text/css",
    ".js": "text/javascript",
    ".svg": "image/svg+xml",
}
_HEADERS = {
    "Content-Security-Policy": (
        "default-src 'none'; script-src 'self'; style-src 'self'; img-src 'self'; "
        "connect-src 'self'; base-uri 'none'; form-action 'none'; frame-ancestors 'none'; "
        "require-trusted-types-for 'script'"
    ),
    "X-Content-Type-Options": "nosniff",
    "Referrer-Policy": "no-referrer",
    "Cache-Control": "no-cache",
}


class Files:
    def __init__(self, pages: Router) -> None:
        self._files = {file.name: file for file in FOLDER.iterdir() if file.suffix in _TYPES}
        for path in ("/", "/console"):
            pages.add("GET", path, self.to_console)
        for path in ("/console/", "/console/{name}"):
            pages.add("GET", path, self.console)

    async def to_console(self, request: web.BaseRequest) -> web.Response:
        return web.Response(status=302, headers={"Location": "console/"})

    async def console(self, request: web.BaseRequest, name: str = "index.html") -> web.Response:
        if (file := self._files.get(name)) is None:
            raise Refusal(404, "no such route", reason="no_route")
        kind = _TYPES[file.suffix]
        return web.Response(
            body=file.read_bytes(), content_type=kind, charset="utf-8", headers=_HEADERS
        )
