"""curl, nghttp and Chromium."""

import asyncio
import json
import random
import ssl
from pathlib import Path

from aiohttp import web
from yarl import URL

from tests.proxy.test_hooks import plugin
from tests.proxy.test_messages import scripted
from tests.proxy.test_streaming import mirror
from tests.support.browser import in_browser
from tests.support.programs import need
from tests.support.wire import read_head

HINTED = (
    b"HTTP/1.1 103 Early Hints\r\nLink: </a.css>; rel=preload\r\nSet-Cookie: a=1\r\n\r\n"
    b"HTTP/1.1 200 OK\r\nTransfer-Encoding: chunked\r\n\r\n2\r\nok\r\n0\r\nChecksum: abc\r\n\r\n"
)


async def run(program, *arguments):
    command = [need(program), *map(str, arguments)]
    process = await asyncio.create_subprocess_exec(*command, stdout=asyncio.subprocess.PIPE)
    output, _ = await process.communicate()
    assert process.returncode == 0, output
    return output


def curl(*arguments):
    return run("curl", "-sS", "--noproxy", "*", *arguments)


async def test_curl_gets_http2_on_every_listener_by_alpn_or_prior_knowledge(start, app, tls):
    edge = {"listen": "127.0.0.1:0", "routes": [{"upstream": app.url}]}
    sections = {"sidecar": {"app": app.url}, "orchestrator": tls.listener, "edge": edge}
    urls, told = (await start(sections)).urls, ("-w", " %{http_version} %{http_code}")
    for url in (urls["edge"], f"{urls['admin']}/metrics"):
        assert (await curl("--http2-prior-knowledge", *told, url)).endswith(b" 2 200")
    for flag, ending in (("--http2", b" 2 200"), ("--http1.1", b" 1.1 200")):
        for path in ("/discovery", "/"):
            output = await curl(flag, "--cacert", tls.ca, *told, urls["orchestrator"] + path)
            assert output.endswith(ending)
        assert b'"https"' in output


async def test_curl_sends_a_long_body_and_hears_an_early_refusal(sidecar, app, tmp_path):
    async def refuse(request):
        return web.Response(status=413, text="too much")

    app.handlers |= {"/mirror": mirror, "/small": refuse}
    (file := tmp_path / "body").write_bytes(data := random.Random(1).randbytes(5 << 20))
    url, options = await sidecar(app.url), ("--http2-prior-knowledge", "--data-binary", f"@{file}")
    assert await curl(*options, f"{url}/mirror") == data
    assert await curl(*options, f"{url}/small") == b"too much"


async def test_nghttp_sees_hints_and_trailers(sidecar, raw):
    output = (await run("nghttp", "-v", await sidecar(await raw(scripted([], HINTED))))).decode()
    lines = [":status: 103", "link: </a.css>; rel=preload", ":status: 200", "checksum: abc"]
    places = [output.index(line) for line in lines]
    assert places == sorted(places) and "cookie" not in output


async def test_nghttps_trailers_reach_the_app_unless_they_would_forge(sidecar, raw, tmp_path):
    async def handle(reader, writer):
        seen.extend([await read_head(reader), await reader.readuntil(b"\r\n\r\n")])
        writer.write(b"HTTP/1.1 204 No Content\r\n\r\n")

    seen, names = [], ("checksum", "x-forwarded-for", "livepeer-session-id", "authorization")
    (file := tmp_path / "body").write_bytes(b"data")
    trailers = [f"--trailer={name}: 1" for name in names]
    await run("nghttp", "-d", file, *trailers, await sidecar(await raw(handle)))
    assert b"\r\nTrailer: checksum\r\n" in seen[0]
    assert seen[1] == b"4\r\ndata\r\n0\r\nchecksum: 1\r\n\r\n"


async def test_chromium_holds_fifty_event_streams_and_can_still_ask(start, app, tls):
    async def held(request):
        response = web.StreamResponse(headers={"Content-Type": "text/event-stream"})
        await response.prepare(request)
        await response.write(f"data: event {request.query['n']}\n\n".encode())
        streams.append(request)
        await asyncio.Event().wait()

    async def count(request):
        return web.Response(text=json.dumps(sum(each.transport is not None for each in streams)))

    async def home(request):
        return web.Response(text="<p>home", content_type="text/html")

    def shout(event):
        event.data = event.data.upper()

    streams = []
    app.handlers |= {"/held": held, "/open": count, "/": home}
    sections = {"sidecar": {"app": app.url}, "orchestrator": tls.listener}
    gateway = await start(sections, [plugin(sse_event=shout)])
    seen = await in_browser(Path(__file__).with_name("page.py"), gateway.urls["orchestrator"])
    assert seen == ["h2", [f"EVENT {n}" for n in range(50)], "50"]


async def test_a_client_that_chose_http2_and_sends_something_else_gets_no_http1(start, app, tls):
    gateway = await start({"sidecar": {"app": app.url}, "orchestrator": tls.listener})
    context = ssl.create_default_context(cafile=tls.ca)
    context.set_alpn_protocols(["h2"])
    port = URL(gateway.urls["orchestrator"]).port
    reader, writer = await asyncio.open_connection("127.0.0.1", port, ssl=context)
    writer.write(b"INVALID CONNECTION PREFACE\r\n\r\n")
    assert b"HTTP/1.1" not in await reader.read()
    writer.close()
