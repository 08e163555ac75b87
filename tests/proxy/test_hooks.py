import asyncio
import gzip
import random

import aiohttp
import pytest
from aiohttp import web

from ce_gateway import Refusal, Response, hookimpl
from ce_gateway.proxy.sse import EventSplitter
from tests.support.programs import free_port
from tests.support.waiting import eventually


def plugin(**hooks):
    marked = {name: staticmethod(hookimpl(function)) for name, function in hooks.items()}
    return type("Plugin", (), marked)()


class Recorder:
    def __init__(self):
        self.calls = []

    def _note(self, hook, flow):
        if flow.kind != "reservation":
            self.calls.append(hook)
            self.flow = flow

    @hookimpl
    async def requestheaders(self, flow):
        self._note("requestheaders", flow)

    @hookimpl
    def request(self, flow):
        self._note("request", flow)

    @hookimpl
    def responseheaders(self, flow):
        self._note("responseheaders", flow)

    @hookimpl
    def response(self, flow):
        self._note("response", flow)

    @hookimpl
    def error(self, flow):
        self._note(f"error {flow.error.reason}", flow)


async def test_a_flow_gets_its_hooks_in_order_and_one_ending(via, app, http):
    seen = Recorder()
    url = await via(app.url, seen)
    start = ["requestheaders", "request", "responseheaders"]
    await http.post(f"{url}/a%20b/./c?x=1", data=b"body")
    assert seen.calls == [*start, "response"]
    request = seen.flow.request
    assert (request.path, request.path_components) == ("/a%20b/c?x=1", ("a b", "c"))
    assert (request.query["x"], seen.flow.response.status_code) == ("1", 200)

    seen.calls.clear()
    (await http.get(f"{url}/events")).close()
    await eventually(lambda: seen.calls == [*start, "error client_left"])
    seen.calls.clear()
    await (await http.ws_connect(f"{url}/ws")).close()
    await eventually(lambda: seen.calls == [*start, "response"])


async def test_an_unreachable_app_is_an_error_that_hides_its_address(via, http, caplog):
    seen, port = Recorder(), free_port()
    url = await via(f"http://127.0.0.1:{port}", seen)
    await http.get(url)
    response = await http.get(url)
    assert caplog.text.count(f"cannot reach 127.0.0.1:{port}: Connection refused") == 1
    assert "Server" not in response.headers and response.headers["Date"].endswith("GMT")
    reason = response.headers["Gateway-Refusal"]
    assert (response.status, reason) in ((502, "upstream_unreachable"), (503, "runner_down"))
    assert str(port) not in await response.text()
    assert response.headers["X-Request-Id"] == seen.flow.id
    assert seen.calls[-1] == f"error {reason}" and "response" not in seen.calls


async def test_a_plugins_answer_is_final_and_takes_no_slot(orchestrator, app):
    async def refuse(flow):
        flow.response = Response.make(401, "who?", {"X-Kind": flow.kind})

    later = Recorder()
    orch = await orchestrator(plugin(requestheaders=refuse), later)
    await orch.register()
    await orch.register(runner_id="once", mode="single-shot")
    answers = [await orch.try_reserve(), await orch.call(runner_id="once")]
    assert [(a.status, a.headers["X-Kind"]) for a in answers] == [
        (401, "reservation"),
        (401, "call"),
    ]
    assert (later.calls, app.requests) == (["response"], [])
    assert await orch.metric("session_reservations_total") is None
    assert await orch.metric("refusals_total", reason="plugin") == 2


async def test_plugins_edit_the_request_and_the_response(sidecar, app, http):
    def requestheaders(flow):
        flow.request.method, flow.request.path = "PUT", "/v2" + flow.request.path
        flow.request.headers["X-User"] = flow.metadata["user"] = "alice"
        flow.request.headers["Content-Length"] = "999"

    def responseheaders(flow):
        flow.response.status_code = 202
        flow.response.headers["X-User"] = flow.metadata["user"]

    url = await sidecar(
        app.url, plugin(requestheaders=requestheaders, responseheaders=responseheaders)
    )
    response = await http.post(f"{url}/x", data=b"hi")
    seen = await response.json()
    assert (seen["method"], seen["path"], seen["body"]) == ("PUT", "/v2/x", "hi")
    assert (response.status, response.headers["X-User"], seen["headers"]["X-User"]) == (
        202,
        "alice",
        "alice",
    )


async def test_buffered_bodies_can_be_edited_up_to_a_limit(sidecar, app, http):
    def requestheaders(flow):
        flow.request.stream = False

    def request(flow):
        flow.request.content += b" and more"

    def responseheaders(flow):
        flow.response.stream = False

    def response(flow):
        flow.response.content = flow.response.content.replace(b"secret", b"***")

    hooks = plugin(
        requestheaders=requestheaders,
        request=request,
        responseheaders=responseheaders,
        response=response,
    )
    url = await sidecar(app.url, hooks, max_buffered_body=2000)
    assert (await (await http.post(url, data=b"secret")).json())["body"] == "*** and more"
    assert (await http.post(url, data=b"x" * 2001)).status == 413
    assert (await http.post(url, data=b"x" * 1900)).status == 502


async def test_a_function_maps_each_chunk_and_hears_of_the_end(sidecar, app, http):
    def requestheaders(flow):
        flow.request.stream = lambda chunk: chunk.upper() or b"!"

    def responseheaders(flow):
        flow.response.stream = lambda chunk: chunk.replace(b"HI", b"HELLO")

    url = await sidecar(
        app.url, plugin(requestheaders=requestheaders, responseheaders=responseheaders)
    )
    assert (await (await http.post(url, data=b"hi")).json())["body"] == "HELLO!"


def crash(flow):
    raise RuntimeError("the password is hunter2")


async def crash_later(flow):
    await asyncio.sleep(0)
    raise SystemExit


def forge(flow):
    flow.request.headers["X-User"] = flow.request.query["user"]


def climb(flow):
    flow.request.path = "/../admin"


def refuse(flow):
    raise Refusal(451, "not here")


def crash_in_stream(flow):
    flow.request.stream = crash


@pytest.mark.parametrize(
    ("hook", "expected"),
    [(crash, 500), (crash_later, 500), (forge, 500), (climb, 400), (refuse, 451)],
)
async def test_a_failure_in_a_deciding_hook_refuses_the_request(sidecar, app, http, hook, expected):
    url = await sidecar(app.url, plugin(requestheaders=hook))
    for _ in range(2):
        response = await http.get(f"{url}/?user=a%0D%0ALivepeer-Session-Id:b")
        assert response.status == expected and "hunter2" not in await response.text()
    assert not app.requests


@pytest.mark.parametrize("end", ["\n", "\r", "\r\n"])
@pytest.mark.parametrize("side", ["request", "response"])
async def test_a_plugin_cannot_put_a_line_break_in_a_header(sidecar, app, http, side, end):
    def edit(flow):
        getattr(flow, side).headers["X-User"] = f"a{end}X-Forged: b"

    response = await http.get(await sidecar(app.url, plugin(**{f"{side}headers": edit})))
    assert response.status == 500 and "X-Forged" not in response.headers
    assert len(app.requests) == (side == "response")


async def test_a_hook_need_not_take_the_flow(sidecar, app, http):
    calls = []
    url = await sidecar(app.url, plugin(requestheaders=lambda: calls.append("called")))
    assert ((await http.get(url)).status, calls) == (200, ["called"])


async def test_a_printed_flow_shows_no_credentials(sidecar, app, http):
    printed = []

    def responseheaders(flow):
        flow.response.headers["Set-Cookie"] = "hunter2"
        printed.append(f"{flow} {flow.request} {flow.response!r}")

    url = await sidecar(app.url, plugin(responseheaders=responseheaders))
    await http.get(f"{url}/?key=hunter2", headers={"Authorization": "hunter2"})
    assert "Flow" in printed[0] and "hunter2" not in printed[0]


async def test_a_failure_while_editing_the_answer_hides_it(sidecar, app, http):
    def buffer(flow):
        flow.response.stream = False

    for hooks in (
        plugin(responseheaders=crash),
        plugin(responseheaders=buffer, response=crash),
        plugin(requestheaders=crash_in_stream),
    ):
        assert (await http.get(await sidecar(app.url, hooks))).status == 500
    stream = await http.get(await sidecar(app.url, plugin(sse_event=crash)) + "/events")
    with pytest.raises(aiohttp.ClientPayloadError):
        await stream.read()
    assert stream.content.total_bytes == 0


async def test_a_failure_in_an_observing_hook_is_logged_and_changes_nothing(
    sidecar, app, http, caplog
):
    url = await sidecar(app.url, plugin(request=crash, response=crash_later))
    assert (await http.get(url)).status == 200
    await eventually(
        lambda: "failed in request" in caplog.text and "failed in response" in caplog.text
    )


@pytest.mark.parametrize("encoding", ["identity", "gzip"])
async def test_events_are_edited_whatever_their_line_ends_or_encoding(sidecar, app, http, encoding):
    untouched = b": ping\n\nid: 1\rdata:a\rdata: b\r\r"
    sent = b"\xef\xbb\xbfdata: x\r\n\r\n" + untouched + b"event: drop\ndata: c\n\ndata: x"

    async def stream(request):
        headers = {"Content-Type": "Text/Event-Stream; charset=utf-8", "Content-Encoding": encoding}
        return web.Response(
            body=gzip.compress(sent) if encoding == "gzip" else sent, headers=headers
        )

    def sse_event(event):
        event.data = event.data.replace("x", "y\nz")
        if event.event == "drop":
            event.drop()

    app.handlers["/stream"] = stream
    response = await http.get(await sidecar(app.url, plugin(sse_event=sse_event)) + "/stream")
    edited = b"data: y\ndata: z"
    assert await response.read() == edited + b"\n\n" + untouched + edited


def test_events_are_found_wherever_the_chunks_are_cut():
    chance = random.Random(2)
    for _ in range(300):
        end = chance.choice([b"\n", b"\r", b"\r\n"])
        events = [(b"data: %d" % n + end) * chance.randint(1, 3) + end for n in range(5)]
        stream, splitter, found, at = b"".join(events), EventSplitter(1000), [], 0
        while at < len(stream):
            found += splitter.feed(stream[at : (at := at + chance.randint(1, 9))])
        assert b"".join(found) == stream
        assert [each.strip() for each in found if each.strip()] == [each.strip() for each in events]


async def test_the_discover_hook_adds_filters_and_orders(orchestrator):
    async def discover(runners, role):
        return [{"url": "https://elsewhere.example", "app": role}, *runners[1:]]

    orch = await orchestrator(plugin(discover=discover))
    await orch.register(runner_id="a", app="hidden")
    await orch.register(runner_id="b", app="shown")
    assert [runner["app"] for runner in await orch.runners()] == ["orchestrator", "shown"]


async def test_a_plugin_that_buffers_everything_leaves_trickle_whole(orchestrator, http):
    def requestheaders(flow):
        flow.request.stream = False

    orch = await orchestrator(plugin(requestheaders=requestheaders))
    await orch.register()
    channel = await (await orch.reserve()).channel()
    await http.post(f"{channel}/0", data=b"frame")
    assert await (await http.get(f"{channel}/0")).read() == b"frame"


async def test_a_plain_event_hook_may_return_an_awaitable(sidecar, app, http):
    async def shout(event):
        await asyncio.sleep(0.005)
        event.data = event.data.upper()

    class Sometimes:
        @hookimpl
        def sse_event(self, event):
            return shout(event) if event.data in "bde" else None

    async def letters(request):
        response = web.StreamResponse(headers={"Content-Type": "text/event-stream"})
        await response.prepare(request)
        for letter in b"abcde":
            await response.write(b"data: %c\n\n" % letter)
            await asyncio.sleep(0.002)
        return response

    app.handlers["/"] = letters
    text = await (await http.get(await sidecar(app.url, Sometimes()))).text()
    assert text == "".join(f"data: {letter}\n\n" for letter in "aBcDE")
