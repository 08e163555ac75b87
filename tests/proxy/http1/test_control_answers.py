"""What a plugin's route may do with aiohttp's `Response`."""

import asyncio

from aiohttp import web
from yarl import URL

from ce_gateway import hookimpl


async def sent(orchestrator, handler):
    class Plugin:
        @hookimpl
        def startup(self, gateway):
            gateway.orchestrator.routes.add("GET", "/mine", handler)

    url = URL((await orchestrator(Plugin())).url)
    reader, writer = await asyncio.open_connection(url.host, url.port)
    writer.write(b"GET /mine HTTP/1.1\r\nHost: a\r\nConnection: close\r\n\r\n")
    answer = await reader.read()
    writer.close()
    return answer


async def test_a_routes_cookie_reaches_the_client(orchestrator):
    async def log_out(request):
        response = web.Response(text="bye")
        response.del_cookie("login")
        return response

    assert b"Set-Cookie: login=" in await sent(orchestrator, log_out)


async def test_an_answer_that_the_route_has_sent_is_not_sent_again(orchestrator):
    async def early(request):
        response = web.Response(text="ok")
        await response.prepare(request)
        await response.write_eof()
        return response

    assert (await sent(orchestrator, early)).count(b"HTTP/1.1 200") == 1


async def test_bytes_with_no_type_are_not_left_for_a_browser_to_sniff(orchestrator):
    async def blob(request):
        return web.Response(body=b"<html>")

    assert b"Content-Type: application/octet-stream" in await sent(orchestrator, blob)
