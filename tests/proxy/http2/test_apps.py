"""Apps at h2c:// URLs: nghttpd, and one whose frames are the test's."""

import asyncio
import random
from contextlib import suppress

import ngh2
import pytest

from tests.customers.shop import Shop, bearer
from tests.proxy.http2.test_grpc import GRPC, QUARTER
from tests.proxy.test_hooks import plugin
from tests.proxy.test_streaming import MIB, settled
from tests.support.programs import free_port, need
from tests.support.waiting import eventually
from tests.support.wire import connect, read_head

OK = [(b":status", b"200")]


@pytest.fixture
def h2c(raw):
    """Serve with `answer(engine, stream, path)`, called at each request's end."""

    async def h2c(answer, max_streams=100):
        async def handle(reader, writer):
            engine = ngh2.Connection(ngh2.Role.SERVER)
            engine.initiate_connection({ngh2.Setting.MAX_CONCURRENT_STREAMS: max_streams})
            paths = {}
            while data := await reader.read(MIB):
                if engine not in h2c.engines:  # A probe connects, and sends nothing.
                    h2c.engines.append(engine)
                engine.receive_data(data)
                for event in engine.events():
                    h2c.events.append(event)
                    if isinstance(event, ngh2.RequestReceived):
                        paths[event.stream_id] = dict(event.headers)[b":path"]
                    if getattr(event, "end_stream", isinstance(event, ngh2.TrailersReceived)):
                        answer(engine, event.stream_id, paths[event.stream_id])
                writer.write(engine.data_to_send())

        return (await raw(handle)).replace("http", "h2c")

    h2c.engines, h2c.events = [], []
    h2c.seen = lambda kind: [event for event in h2c.events if isinstance(event, kind)]
    return h2c


def simply(engine, stream, path):
    if path != b"/silent":
        engine.send_response(stream, OK)
        engine.send_data(stream, bytes(20 * MIB) if path == b"/long" else b"ok", end_stream=True)


async def test_a_padded_header_is_a_502_that_is_logged_and_not_asked_again(
    h2c, sidecar, http, caplog
):
    def padded(engine, stream, path):
        engine.send_response(stream, [*OK, (b"x-note", b"padded ")], end_stream=True)

    url = await sidecar(await h2c(padded))
    for _ in range(2):
        answer = await http.get(f"{url}/a")
        assert (answer.status, answer.headers["Gateway-Refusal"]) == (502, "upstream_malformed")
    assert len(h2c.seen(ngh2.RequestReceived)) == 2
    assert "starts or ends with a space" in caplog.text


async def test_nghttpd_serves_by_every_way(via, http, tmp_path, stack):
    async def listening():
        with suppress(OSError):
            async with connect(f"http://127.0.0.1:{port}"):
                return True

    port, data = free_port(), random.Random(1).randbytes(3 * MIB)
    options = ["--no-tls", "-a", "127.0.0.1", "--echo-upload", "-d", tmp_path, str(port)]
    server = await asyncio.create_subprocess_exec(need("nghttpd"), *options)
    stack.push_async_callback(server.wait)
    stack.callback(server.terminate)
    await eventually(listening)
    (tmp_path / "file").write_bytes(b"content")
    url = await via(f"h2c://127.0.0.1:{port}")
    assert await (await http.get(f"{url}/file")).read() == b"content"
    assert (await http.head(f"{url}/file")).headers["Content-Length"] == "7"
    assert await (await http.post(f"{url}/echo", data=data)).read() == data


async def test_requests_share_connections_up_to_the_apps_limit(sidecar, h2c, dial):
    client = await dial(await sidecar(await h2c(simply, max_streams=4)))
    streams = [client.open("/silent") for _ in range(10)]
    await eventually(lambda: len(h2c.seen(ngh2.RequestReceived)) == 10)
    assert len(h2c.engines) == 3
    for stream in streams:
        stream.close()
    await eventually(lambda: len(h2c.seen(ngh2.StreamReset)) == 10)
    assert (await client.open().read(), len(h2c.engines)) == (b"ok", 3)


async def test_a_stalled_client_holds_back_its_own_stream_alone(sidecar, h2c, dial):
    client = await dial(await sidecar(await h2c(simply)))
    stalled = await client.open("/long").head()
    assert await settled(h2c.engines[0].queued_body_size) > 19 * MIB
    assert (await client.open().read(), len(h2c.engines)) == (b"ok", 1)
    assert len(await stalled.read()) == 20 * MIB


async def test_a_refused_stream_is_sent_again_and_a_reset_post_is_not(sidecar, h2c, http):
    def answer(engine, stream, path):
        if code := codes.pop(0):
            return engine.reset_stream(stream, code)
        simply(engine, stream, path)

    codes = [0, ngh2.ErrorCode.REFUSED_STREAM, 0, ngh2.ErrorCode.INTERNAL_ERROR, 0]
    url = await sidecar(await h2c(answer))
    assert [(await http.post(url)).status for _ in range(3)] == [200, 200, 502]
    assert codes == [0]


async def test_a_connection_that_the_app_retires_or_leaves_silent_is_replaced(sidecar, h2c, http):
    def answer(engine, stream, path):
        simply(engine, stream, path)
        if path == b"/last":
            engine.send_goaway()

    url = await sidecar(await h2c(answer), response_header_timeout="1s")
    paths = ("/last", "/silent", "/")
    assert [(await http.get(url + path)).status for path in paths] == [200, 504, 200]
    assert len(h2c.engines) == 3


@pytest.mark.parametrize("buffered", [False, True])
@pytest.mark.parametrize("split", [False, True])
async def test_http1_gets_hints_and_trailers_both_ways(sidecar, h2c, buffered, split):
    def answer(engine, stream, path):
        engine.send_informational_response(stream, [(b":status", b"103"), (b"link", b"</a>")])
        engine.send_response(stream, [*OK, (b"content-length", b"2"), (b"trailer", b"sum")])
        engine.send_data(stream, b"ok")
        engine.send_trailers(stream, [(b"sum", b"2")])

    def both(flow):
        (flow.response or flow.request).stream = not buffered

    url = await sidecar(await h2c(answer), plugin(requestheaders=both, responseheaders=both))
    async with connect(url) as (reader, writer):
        head = b"POST / HTTP/1.1\r\nHost: a\r\nTransfer-Encoding: chunked\r\nTrailer: Sum\r\n\r\n"
        for piece in (head, b"1\r\nx\r\n0\r\nSu", b"m: 1\r\nX-Real-Ip: 1\r\n\r\n"):
            writer.write(piece)
            await asyncio.sleep(0.05) if split else None
        assert await read_head(reader) == b"HTTP/1.1 103 Early Hints\r\nlink: </a>\r\n\r\n"
        await read_head(reader)
        assert await reader.readuntil(b"\r\n\r\n") == b"2\r\nok\r\n0\r\nsum: 2\r\n\r\n"
    assert [event.headers for event in h2c.seen(ngh2.TrailersReceived)] == [((b"sum", b"1"),)]


async def test_a_grpc_answer_without_a_status_is_an_error_and_free(start, http, h2c, dial):
    def answer(engine, stream, path):
        engine.send_response(stream, [*OK, (b"content-type", b"application/grpc")])
        engine.send_data(stream, bytes(5), end_stream=True)

    shop = await Shop.open(start, http, await h2c(answer), sidecar=QUARTER)
    key = await shop.key()
    await (call := (await dial(shop.url)).open("/a.B/C", "POST", GRPC | bearer(key))).read()
    await shop.charges()
    assert (call.trailers["grpc-status"], await shop.balance(key)) == ("13", 1)
