import asyncio

import pytest
from yarl import URL

from ce_gateway.addresses.paths import climbs
from tests.support.orchestrator import BOOTSTRAP
from tests.support.waiting import eventually
from tests.support.wire import connect, read_message, send, status

CLIMBS = [
    "/..",
    "/a/../b",
    "/%2e%2E/x",
    "/.%2e/x",
    "/a%2f..%2fb",
    "/..%5cx",
    "/a\\..\\b",
    "/..;/x",
    "/%252e%252e/x",
    "/%c0%ae%c0%ae/x",
    "/%u002e%u002e/x",
    "/%ef%bc%8e%ef%bc%8e/x",
    "/.%09./x",
    "/..%00/x",
    "/..#x",
]


async def test_a_path_that_climbs_is_refused_however_it_is_spelt(via, app):
    url = URL(await via(app.url))
    for path in CLIMBS:
        target = url.path.rstrip("/") + path
        head, body = await send(url, f"GET {target} HTTP/1.1\r\nHost: a\r\n\r\n".encode())
        assert (status(head), b"segment" in body) == (400, True), path
    assert not app.requests


@pytest.mark.parametrize(
    "path", ["/a..b", "/...", "/..a/b..", "/./a", "/100%25", "/caf%C3%A9", "/%"]
)
def test_dots_and_escapes_that_do_not_climb_pass(path):
    assert not climbs(path)


POST = b"POST / HTTP/1.1\r\nHost: a\r\n"
MALFORMED = {
    "both": (
        POST + b"Content-Length: 1\r\nTransfer-Encoding: chunked\r\n\r\n",
        400,
        b"Content-Length",
    ),
    "lengths": (POST + b"Content-Length: 1\r\nContent-Length: 2\r\n\r\n", 400, b"Content-Length"),
    "signed": (POST + b"Content-Length: +1\r\n\r\nx", 400, b"Content-Length"),
    "coding": (POST + b"Transfer-Encoding: gzip, chunked\r\n\r\n", 400, b"Transfer-Encoding"),
    "old": (b"POST / HTTP/1.0\r\nTransfer-Encoding: chunked\r\n\r\n", 400, b"Transfer-Encoding"),
    "folded": (POST + b"X: a\r\n b\r\n\r\n", 400, b"malformed"),
    "space": (POST + b"Content-Length : 1\r\n\r\nx", 400, b"malformed"),
    "bare LF": (POST + b"X: a\nY: b\r\n\r\n", 400, b"malformed"),
    "hosts": (POST + b"Host: b\r\n\r\n", 400, b"Host"),
    "long": (POST + b"X: " + b"a" * 70_000 + b"\r\n\r\n", 431, b"64 KiB"),
    "many": (POST + b"X: a\r\n" * 300 + b"\r\n", 431, b"256 headers"),
    "host with a path": (b"POST / HTTP/1.1\r\nHost: a/b@c\r\n\r\n", 400, b"Host"),
    "tunnel": (b"CONNECT a:1 HTTP/1.1\r\nHost: a\r\n\r\n", 400, b"path"),
    "bad URL": (b"GET http://[ HTTP/1.1\r\nHost: a\r\n\r\n", 400, b"malformed"),
    "no host": (b"POST http://[::1]@/a HTTP/1.1\r\nHost: a\r\n\r\n", 400, b"malformed"),
    "bad port": (b"GET http://a:b/ HTTP/1.1\r\nHost: a\r\n\r\n", 400, b"malformed"),
}


@pytest.mark.parametrize("method", [b"POST", b"CUSTOM"])
@pytest.mark.parametrize("name", MALFORMED)
async def test_a_malformed_request_gets_a_4xx_that_names_the_cause(
    sidecar, app, caplog, name, method
):
    request, expected, cause = MALFORMED[name]
    head, body = await send(await sidecar(app.url), request.replace(b"POST", method))
    assert (status(head), cause in body) == (expected, True), body
    assert not app.requests and not caplog.text


async def test_an_absolute_target_goes_to_the_app_and_nowhere_else(sidecar, app):
    await send(await sidecar(app.url), b"GET http://other.invalid/x?y HTTP/1.1\r\nHost: a\r\n\r\n")
    assert app.requests[0].raw_path == "/x?y"


async def test_a_bad_chunk_mid_upload_is_a_400_and_the_app_never_sees_an_end(sidecar, app):
    async with connect(await sidecar(app.url)) as (reader, writer):
        writer.write(POST + b"Transfer-Encoding: chunked\r\n\r\n1\r\na\r\n")
        await eventually(lambda: app.open_requests)
        writer.write(b"zz\r\n")
        head, body = await read_message(reader)
    assert (status(head), b"chunk" in body) == (400, True)
    await eventually(lambda: not app.open_requests)
    assert not app.requests[0].content.is_eof()


async def test_slow_headers_get_408_but_a_silent_connection_may_wait(sidecar, app):
    url = await sidecar(app.url, request_header_timeout="200ms")
    async with connect(url) as (quiet, quiet_writer), connect(url) as (reader, writer):
        writer.write(POST)
        answer = asyncio.create_task(read_message(reader))
        while not answer.done():
            writer.write(b"x")
            await asyncio.wait([answer], timeout=0.13)
        assert status(answer.result()[0]) == 408
        quiet_writer.write(POST + b"\r\n")
        assert status((await read_message(quiet))[0]) == 200


async def test_headers_have_a_total_size_limit(sidecar, app):
    url = await sidecar(app.url)
    for ending in (b"", b"\r\n"):
        head, body = await send(url, POST + (b"X: " + b"a" * 60_000 + b"\r\n") * 10 + ending)
        assert (status(head), b"256 KiB" in body) == (431, True)


async def test_a_slow_control_body_gets_408(orchestrator, monkeypatch):
    monkeypatch.setattr("ce_gateway.routing.json_bodies.BODY_TIMEOUT", 0.1)
    start = f"POST /runners/heartbeat HTTP/1.1\r\nHost: a\r\nAuthorization: {BOOTSTRAP}\r\n"
    head, body = await send(
        (await orchestrator()).url, f"{start}Content-Length: 9\r\n\r\n{{".encode()
    )
    assert (status(head), b"body took" in body) == (408, True)


async def test_a_body_that_was_never_invited_closes_the_connection(orchestrator):
    orch = await orchestrator()
    for path in ("/apps/nobody/app", "/runners/heartbeat", "/ai/trickle/none/0"):
        request = (
            f"POST {path} HTTP/1.1\r\nHost: a\r\nExpect: 100-continue\r\nContent-Length: 9\r\n\r\n"
        )
        head, _ = await send(orch.url, request.encode())
        assert status(head) in (401, 404) and b"Connection: close" in head


async def test_idle_connections_give_way_when_descriptors_run_short(orchestrator, stack):
    orch = await orchestrator()
    readers = [(await stack.enter_async_context(connect(orch.url)))[0] for _ in range(120)]
    orch.gateway.proxy.descriptors = 0
    await eventually(lambda: sum(reader.at_eof() for reader in readers) >= 20)
    assert readers[0].at_eof() and (await orch.heartbeat()).status == 200


@pytest.mark.parametrize("method", [b"POST", b"PURGE"])
@pytest.mark.parametrize(
    "rest", [b"zz\r\n", b"0\r\n" + b"X: a\r\n" * 300], ids=["size", "trailers"]
)
async def test_a_fault_right_behind_the_end_of_a_chunk_is_answered_at_once(
    sidecar, app, method, rest
):
    start = POST.replace(b"POST", method) + b"Transfer-Encoding: chunked\r\n\r\n1\r\na"
    async with connect(await sidecar(app.url)) as (reader, writer):
        writer.write(start)
        await eventually(lambda: app.open_requests)
        writer.write(b"\r\n" + rest)
        head, _ = await asyncio.wait_for(read_message(reader), 2)
    assert status(head) == 400
