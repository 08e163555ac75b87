"""What plugins change, where a protocol makes it tricky."""

import asyncio

import aiohttp
import pytest
from aiohttp import web

from tests.proxy.test_hooks import plugin
from tests.support.waiting import eventually

BOM = b"\xef\xbb\xbf"


async def test_a_status_set_on_a_websocket_refuses_it(via, app, http):
    def forbid(flow):
        flow.response.status_code = 403

    with pytest.raises(aiohttp.WSServerHandshakeError) as refused:
        await http.ws_connect(await via(app.url, plugin(responseheaders=forbid)) + "/ws")
    assert refused.value.status == 403
    assert "Sec-WebSocket-Accept" not in refused.value.headers
    await eventually(lambda: app.open_requests == 0)


@pytest.mark.parametrize("status", [101, 0, "404", 1000])
async def test_a_status_that_cannot_be_sent_is_the_plugins_failure(sidecar, app, http, status):
    def spoil(flow):
        flow.response.status_code = status

    assert (await http.get(await sidecar(app.url, plugin(responseheaders=spoil)))).status == 500


async def test_a_stream_function_gives_a_get_no_body(via, app, http):
    def shout(flow):
        flow.request.stream = bytes.upper

    url = await via(app.url, plugin(requestheaders=shout))
    seen = (await (await http.get(url)).json())["headers"]
    assert not {"Transfer-Encoding", "Content-Length"} & seen.keys()
    assert (await (await http.post(url, data="quiet")).json())["body"] == "QUIET"


def censor(event):
    if event.data == "drop":
        event.drop()
    event.data = event.data.replace("secret", "***")


@pytest.mark.parametrize(
    ("sent", "received"),
    [
        (BOM + b"data: a\n\n", BOM + b"data: a\n\n"),
        # After the start, the mark makes an unknown field of the line, and it must stay one.
        (b"data: a\n\n" + BOM + b"data: secret\n\n", b"data: a\n\n" + BOM + b"data: secret\n\n"),
        (b"data: drop\n\n" + BOM + b"data: secret\n\n", BOM + BOM + b"data: secret\n\n"),
        (b"id:7\nretry:9000\nevent:e\ndata:drop\n\n", b"retry:9000\nid: 7\n\n"),
    ],
)
async def test_an_edit_makes_no_event_and_loses_no_position(sidecar, app, http, sent, received):
    async def events(request):
        return web.Response(body=sent, content_type="text/event-stream")

    app.handlers["/"] = events
    assert (
        await (await http.get(await sidecar(app.url, plugin(sse_event=censor)))).read() == received
    )


async def test_only_the_path_makes_a_request_a_long_poll(start, app, http):
    async def silent(request):
        await asyncio.Event().wait()

    app.handlers["/x"] = silent
    edge = {"listen": "127.0.0.1:0", "routes": [{"upstream": app.url}]}
    gateway = await start({"edge": edge, "proxy": {"response_header_timeout": "100ms"}})
    assert (await http.get(f"{gateway.urls['edge']}/x?a=/ai/trickle/")).status == 504
