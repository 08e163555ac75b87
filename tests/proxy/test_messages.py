"""What the app and the client receive, byte for byte."""

import asyncio
import gzip
import json
import ssl

import aiohttp
import pytest
import trustme
from aiohttp import web
from yarl import URL

from ce_gateway.proxy.headers import SPELLINGS
from tests.support.wire import connect, read_head, read_message, send, status

OK = b"HTTP/1.1 200 OK\r\nContent-Length: 2\r\n\r\nok"


def request(url, line="GET /", *headers, body=b"", version="1.1"):
    method, path = line.split(" ", 1)
    prefix = URL(url).raw_path.rstrip("/")
    lines = [f"{method} {prefix}{path} HTTP/{version}", "Host: gw.example", *headers, "", ""]
    return "\r\n".join(lines).encode("latin-1") + body


def scripted(seen, *answers):
    """Records each request, and gives these answers in turn, the last one for ever."""
    answers = list(answers)

    async def handle(reader, writer):
        while True:
            seen.append(await read_message(reader))
            writer.write(answers.pop(0) if len(answers) > 1 else answers[0])

    return handle


async def test_any_method_and_the_raw_target_arrive_unchanged(via, raw):
    seen = []
    url = await via(await raw(scripted(seen, OK)))
    target = "/a%2Fb/%7e//c;d=%zz/..x?q=%20+%2B&q=../..&e"
    async with connect(url) as (reader, writer):
        for method in ("GET", "PROPFIND", "FROBNICATE", "DELETE"):
            writer.write(request(url, f"{method} {target}", "Content-Length: 1", body=b"x"))
            assert (await read_message(reader))[1] == b"ok"
            assert seen[-1][0].startswith(f"{method} {target} HTTP/1.1\r\n".encode())
            assert seen[-1][1] == b"x"


async def test_headers_cross_whole_apart_from_hop_by_hop_ones(via, raw):
    seen, packed = [], gzip.compress(b"hello")
    ours = b"Set-Cookie: a=1\r\nSet-Cookie: b=\xe9\r\nContent-Encoding: gzip\r\n"
    hops = b"Connection: X-Hop\r\nX-Hop: 1\r\nKeep-Alive: timeout=5\r\nProxy-Authenticate: x\r\n"
    length = b"Content-Length: %d\r\n\r\n" % len(packed)
    url = await via(
        await raw(scripted(seen, b"HTTP/1.1 201 Created\r\n" + ours + hops + length + packed))
    )
    kept = ["X-A: 1", "X-A: caf\xe9", "Content-Encoding: gzip", "X-Big: " + "p" * 12_000]
    dropped = [
        "Connection: x-hop",
        "X-Hop: 1",
        "Proxy-Authorization: x",
        "TE: gzip",
        "Forwarded: x",
    ]
    head, body = await send(
        url, request(url, "POST /", *kept, *dropped, f"Content-Length: {len(packed)}", body=packed)
    )
    assert head + body == b"HTTP/1.1 201 Created\r\n" + ours + length + packed
    lines = seen[0][0].decode("latin-1").split("\r\n")[1:-2]
    added = ("Host:", "X-Request-Id:", "X-Forwarded-", "Livepeer-", "Content-Length:")
    assert [line for line in lines if not line.startswith(added)] == kept
    assert seen[0][1] == packed


async def test_header_names_keep_their_spelling_and_few_are_remembered(sidecar, raw):
    long = "X-" + "n" * 100
    names = [["x-a", "X-A", long, *(f"X-{n}-{m}" for m in range(50))] for n in range(45)]
    heads = [OK[:17] + "".join(f"{name}: 1\r\n" for name in each).encode() for each in names]
    url = await sidecar(await raw(scripted([], *(head + OK[17:] for head in heads))))
    for head in heads:
        assert (await send(url, request(url)))[0].startswith(head)
    assert len(SPELLINGS) <= 2000 and long.encode() not in SPELLINGS


async def test_answers_without_a_body_keep_the_connections_in_step(via, raw):
    answers = [
        b"HTTP/1.1 200 OK\r\nContent-Length: 500\r\n\r\n",
        b"HTTP/1.1 204 No Content\r\n\r\n",
        b'HTTP/1.1 304 Not Modified\r\nEtag: "a"\r\nContent-Length: 500\r\n\r\n',
        b"HTTP/1.1 103 Early Hints\r\nLink: </a>\r\n\r\n" + OK,
    ]
    url = await via(await raw(scripted([], *answers)))
    async with connect(url) as (reader, writer):
        writer.write(request(url, "HEAD /") + request(url) * 3)
        assert [await read_head(reader) for _ in range(3)] == answers[:3]
        assert await read_head(reader) + b"".join(await read_message(reader)) == answers[3]


async def test_a_range_is_the_apps_business(via, app, http, tmp_path):
    async def file(request):
        return web.FileResponse(tmp_path / "file")

    (tmp_path / "file").write_bytes(b"0123456789")
    app.handlers["/file"] = file
    response = await http.get(f"{await via(app.url)}/file", headers={"Range": "bytes=2-4"})
    assert (response.status, await response.read()) == (206, b"234")
    assert response.headers["Content-Range"] == "bytes 2-4/10"


async def test_expect_is_answered_once_the_app_is_there(via, app):
    url = await via(app.url)
    async with connect(url) as (reader, writer):
        writer.write(request(url, "PUT /", "Expect: 100-continue", "Content-Length: 4"))
        assert status(await read_head(reader)) == 100
        writer.write(b"data")
        assert json.loads((await read_message(reader))[1])["body"] == "data"
    assert status((await send(url, request(url, "PUT /", "Expect: magic")))[0]) == 417


async def test_an_http_1_0_client_gets_no_chunks(via, app):
    url = await via(app.url)
    async with connect(url) as (reader, writer):
        writer.write(request(url, "GET /", "Connection: keep-alive", version="1.0"))
        assert b"Connection: keep-alive" in (await read_message(reader))[0]
        writer.write(request(url, "GET /events?data=a&data=b", version="1.0"))
        assert b"chunked" not in await read_head(reader)
        assert await reader.read() == b"data: a\n\ndata: b\n\n"


async def test_an_http_1_0_app_may_end_its_body_by_closing(via, raw, http):
    async def old(reader, writer):
        await read_head(reader)
        writer.write(b"HTTP/1.0 200 OK\r\n\r\nuntil the end")

    url = await via(await raw(old))
    assert [await (await http.get(url)).text() for _ in range(2)] == ["until the end"] * 2


async def test_trailers_reach_the_client(sidecar, raw):
    seen, tail = [], b"2\r\nok\r\n0\r\nChecksum: abc\r\n\r\n"
    head = b"HTTP/1.1 200 OK\r\nTransfer-Encoding: chunked\r\n\r\n"
    url = await sidecar(await raw(scripted(seen, head + tail)))
    async with connect(url) as (reader, writer):
        writer.write(request(url, "GET /", "TE: trailers"))
        assert await read_head(reader) + await reader.readexactly(len(tail)) == head + tail
    assert b"TE: trailers" in seen[0][0]


async def test_an_upgrade_to_h2c_is_not_passed_on(via, app):
    url = await via(app.url)
    offer = ("Connection: Upgrade, HTTP2-Settings", "Upgrade: h2c", "HTTP2-Settings: AA")
    _, body = await send(url, request(url, "POST /", *offer, "Content-Length: 2", body=b"hi"))
    assert json.loads(body)["body"] == "hi" and b"h2c" not in body


FORGED = {
    "X-Forwarded-For": "203.0.113.9, 198.51.100.7",
    "X-Forwarded-Host": "public.example",
    "X-Forwarded-Proto": "https",
    "X-Forwarded-Prefix": "/outer",
    "X_Forwarded_For": "203.0.113.9",
    "X-Real-Ip": "203.0.113.9",
}


async def forwarded(http, url):
    seen = (await (await http.get(f"{url}/x", headers=FORGED)).json())["headers"]
    return [seen.get(name, "") for name in FORGED]


async def test_forwarded_headers_are_ours(via, app, http):
    url = URL(await via(app.url))
    ours = ["127.0.0.1", url.raw_authority, "http", url.path.rstrip("/"), "", ""]
    assert await forwarded(http, url) == ours


async def test_a_configured_proxy_is_believed(via, app, http):
    url = URL(await via(app.url, trusted_proxies=["127.0.0.0/8"]))
    chain, prefix = "203.0.113.9, 198.51.100.7, 127.0.0.1", "/outer" + url.path.rstrip("/")
    assert await forwarded(http, url) == [chain, "public.example", "https", prefix, "", ""]


async def test_tls_works_on_both_sides_and_the_app_is_verified(start, raw, http, tmp_path):
    authority = trustme.CA()
    certificate = authority.issue_cert("localhost", "127.0.0.1")
    certificate.private_key_and_cert_chain_pem.write_to_path(tmp_path / "cert.pem")
    authority.cert_pem.write_to_path(tmp_path / "ca.pem")
    server, client = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER), ssl.create_default_context()
    certificate.configure_cert(server)
    authority.configure_trust(client)
    seen = []
    upstream = (await raw(scripted(seen, OK), ssl=server)).replace("127.0.0.1", "localhost")
    listener = {"listen": "127.0.0.1:0", "tls_cert_file": tmp_path / "cert.pem"}
    for proxy, expected in (({"ca_file": tmp_path / "ca.pem"}, 200), ({}, 503)):
        gateway = await start(
            {"sidecar": {"app": upstream}, "orchestrator": listener, "proxy": proxy}
        )
        assert (await http.get(gateway.urls["orchestrator"], ssl=client)).status == expected
    assert len(seen) == 1 and b"X-Forwarded-Proto: https" in seen[0][0]


async def test_a_connection_that_the_app_closes_on_reuse_repeats_only_safe_requests(
    sidecar, raw, http
):
    seen = []

    async def once(reader, writer):
        seen.append(await read_message(reader))
        writer.write(OK)
        seen.append(await read_message(reader))

    url = await sidecar(await raw(once))
    assert [(await http.get(url)).status for _ in range(2)] == [200, 200]
    assert (await http.post(url, data=b"x")).status == 502
    assert [head.split()[0] for head, _ in seen] == [b"GET"] * 3 + [b"POST"]


@pytest.mark.parametrize(
    "first",
    [
        OK + b"HTTP/1.1 200 OK\r\nContent-Length: 6\r\n\r\nforged",
        OK + b"surplus",
        b"HTTP/1.1 204 No Content\r\nContent-Length: 6\r\n\r\nforged",
    ],
    ids=["answer", "junk", "body"],
)
async def test_surplus_bytes_from_the_app_never_reach_the_next_client(sidecar, raw, http, first):
    url = await sidecar(await raw(scripted([], first, OK)))
    assert (await http.get(url)).ok
    assert await (await http.post(url)).text() == "ok"


@pytest.mark.parametrize(
    "answer",
    [
        b"hello\r\n\r\n",
        b"HTTP/1.1 200 OK\r\nContent-Length: 1\r\nContent-Length: 2\r\n\r\nab",
        b"HTTP/1.1 200 OK\r\nContent-Length: 1\r\nTransfer-Encoding: chunked\r\n\r\n0\r\n\r\n",
        b"HTTP/1.1 200 OK\r\nTransfer-Encoding: gzip, chunked\r\n\r\n0\r\n\r\n",
        b"HTTP/1.1 101 Switching\r\nConnection: upgrade\r\nUpgrade: websocket\r\n\r\n",
        b"HTTP/1.1 200 OK\r\nX: " + b"a" * 600_000,
    ],
    ids=["junk", "lengths", "both", "coding", "unasked", "huge"],
)
async def test_a_malformed_answer_is_a_502(sidecar, raw, http, answer):
    response = await http.get(await sidecar(await raw(scripted([], answer))))
    assert (response.status, "app" in (await response.json())["error"]) == (502, True)


async def test_an_app_that_never_answers_is_a_504_that_names_the_setting(via, raw, http, caplog):
    async def silent(reader, writer):
        await asyncio.Event().wait()

    url = await via(await raw(silent), response_header_timeout="100ms")
    response = await http.get(url, timeout=aiohttp.ClientTimeout(30))
    assert (response.status, "response_header_timeout" in await response.text()) == (504, True)
    assert "response_header_timeout" in caplog.text


async def test_pipelined_answers_keep_their_order_whoever_writes_them(sidecar, app):
    url = await sidecar(app.url)
    paths = ["/a", "/discovery", "/b", "/../c", "/d"]
    async with connect(url) as (reader, writer):
        writer.write(b"".join(request(url, f"GET {path}") for path in paths))
        bodies = [(await read_message(reader))[1] for _ in paths]
    for mark, body in zip((b'"/a"', b"runners", b'"/b"', b"segment", b'"/d"'), bodies, strict=True):
        assert mark in body
