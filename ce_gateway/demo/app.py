"""A sample app, for the demo and for `ce_gateway.testing`. It is a plain aiohttp app."""

import asyncio
import itertools
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import asynccontextmanager

import aiohttp
from aiohttp import web


async def echo(request: web.Request) -> web.Response:
    """Any path: describes the request that arrived."""
    headers = {name: ", ".join(request.headers.getall(name)) for name in request.headers}
    body = (await request.read()).decode(errors="replace")
    return web.json_response(
        {"method": request.method, "path": request.raw_path, "headers": headers, "body": body}
    )


async def events(request: web.Request) -> web.StreamResponse:
    """`/events?data=a&data=b` sends those events. With no data it counts, five times a second."""
    response = web.StreamResponse(headers={"Content-Type": "text/event-stream"})
    await response.prepare(request)
    given = request.query.getall("data", [])
    for data in given or map(str, itertools.count(1)):
        await response.write(f"data: {data}\n\n".encode())
        await asyncio.sleep(0.01 if given else 0.2)
    return response


async def websocket(request: web.Request) -> web.WebSocketResponse:
    """`/ws` sends back each text message in capitals."""
    socket = web.WebSocketResponse()
    await socket.prepare(request)
    async for message in socket:
        if message.type is aiohttp.WSMsgType.TEXT:
            await socket.send_str(message.data.upper())
    return socket


async def channel(request: web.Request) -> web.Response:
    """`/channel` asks the gateway for a trickle channel, as a video app would."""
    async with (
        aiohttp.ClientSession() as http,
        http.post(
            request.headers["Livepeer-Session-Control"] + "/channels",
            json={"channels": [{"name": "out", "mime_type": "video/mp2t"}]},
            headers={"Livepeer-Session-Token": request.headers["Livepeer-Session-Token"]},
        ) as response,
    ):
        return web.json_response((await response.json())["channels"][0])


def sample_app() -> web.Application:
    app = web.Application(client_max_size=64 << 20)
    handler: Callable[[web.Request], Awaitable[web.StreamResponse]]
    for path, handler in (("/events", events), ("/ws", websocket), ("/channel", channel)):
        app.router.add_route("*", path, handler)
    app.router.add_route("*", "/{path:.*}", echo)
    return app


@asynccontextmanager
async def serving(app: web.Application) -> AsyncIterator[str]:
    """Serve an app on a free loopback port, and give its URL."""
    runner = web.AppRunner(app, access_log=None, handler_cancellation=True, shutdown_timeout=0.1)
    await runner.setup()
    try:
        await web.TCPSite(runner, "127.0.0.1", 0).start()
        yield f"http://127.0.0.1:{runner.addresses[0][1]}"
    finally:
        await runner.cleanup()
