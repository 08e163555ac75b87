import asyncio
from contextlib import asynccontextmanager, suppress

from aiohttp import web

from ce_gateway.testing import sample_app


class App:
    """The sample app, watched. `handlers[path]` takes over a path."""

    url = ""

    def __init__(self):
        self.requests = []
        self.open_requests = 0
        self.handlers = {}
        self.application = sample_app()
        self.application.middlewares.append(self._watch)

    @property
    def address(self):
        return self.url.removeprefix("http://")

    @web.middleware
    async def _watch(self, request, handler):
        self.requests.append(request)
        self.open_requests += 1
        try:
            return await self.handlers.get(request.path, handler)(request)
        finally:
            self.open_requests -= 1


@asynccontextmanager
async def raw_app(handle, ssl=None):
    """A server whose every byte is the test's: `handle(reader, writer)` gets each connection."""
    tasks = set()

    async def connected(reader, writer):
        tasks.add(asyncio.current_task())
        try:
            with suppress(asyncio.IncompleteReadError, ConnectionError, asyncio.CancelledError):
                await handle(reader, writer)
        finally:
            writer.close()

    server = await asyncio.start_server(connected, "127.0.0.1", 0, ssl=ssl, limit=1 << 20)
    try:
        yield f"http{'s' if ssl else ''}://127.0.0.1:{server.sockets[0].getsockname()[1]}"
    finally:
        server.close()
        for task in tasks:
            task.cancel()
        await asyncio.gather(*tasks, return_exceptions=True)
