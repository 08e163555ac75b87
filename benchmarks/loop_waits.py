"""A plugin for the benchmark of scrapes: the longest gap between two ticks of the event loop."""

import asyncio
from time import perf_counter

from aiohttp import web

from ce_gateway import hookimpl
from ce_gateway.gateway import Gateway


@hookimpl
def startup(gateway: Gateway) -> None:
    longest = 0.0

    async def tick() -> None:
        nonlocal longest
        while True:
            began = perf_counter()
            await asyncio.sleep(0.001)
            longest = max(longest, perf_counter() - began)

    async def longest_wait(request: web.BaseRequest) -> web.Response:
        nonlocal longest
        seconds, longest = longest, 0.0
        return web.json_response(seconds)

    assert gateway.orchestrator is not None
    gateway.orchestrator.routes.add("POST", "/longest-wait", longest_wait)
    gateway.spawn(tick)
