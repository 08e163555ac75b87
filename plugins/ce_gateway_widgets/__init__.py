"""What the console and the shop share: their widgets, their styles, and the serving of files."""

from collections.abc import Awaitable, Callable
from hashlib import sha256
from pathlib import Path

from aiohttp import web

from ce_gateway import Refusal
from ce_gateway.routing import Router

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
    """A folder's files, with the shared ones under `widgets/`. They hold no data."""

    def __init__(self, folder: Path) -> None:
        folders = {"": folder, "widgets/": Path(__file__).with_name("static")}
        self._files = {
            prefix + file.name: file
            for prefix, each in folders.items()
            for file in each.iterdir()
            if file.suffix in _TYPES
        }

    @staticmethod
    def route(router: Router, base: str, handler: Callable[..., Awaitable[web.Response]]) -> None:
        """`handler` gets a `name` and maybe a `folder`, to give to `answer`."""
        for path in ("/", "/{name}", "/{folder}/{name}"):
            router.add("GET", base + path, handler)

    def answer(
        self, request: web.BaseRequest, name: str = "index.html", folder: str = ""
    ) -> web.Response:
        if (file := self._files.get(f"{folder}/{name}" if folder else name)) is None:
            raise Refusal(404, "no such route", reason="no_route")
        body = file.read_bytes()
        headers = _HEADERS | {"ETag": f'"{sha256(body).hexdigest()[:16]}"'}
        if request.headers.get("If-None-Match") == headers["ETag"]:
            return web.Response(status=304, headers=headers)
        kind = _TYPES[file.suffix]
        return web.Response(body=body, content_type=kind, charset="utf-8", headers=headers)
