"""What one client can take, from a process with caps on its memory and descriptors."""

import asyncio
import resource
import signal
from pathlib import Path

import aiohttp
import pytest
import trustme

from tests.support.orchestrator import BOOTSTRAP, Orchestrator
from tests.support.waiting import eventually
from tests.support.wire import connect, read_message, status

MIB = 1 << 20


def resident(process):
    return int(Path(f"/proc/{process.process.pid}/statm").read_text().split()[1]) * 4096


@pytest.fixture
def capped(spawn, app, stack):
    async def capped(descriptors=8192, **sections):
        settings = {"listen": "127.0.0.1:0", "runner_grants": ["127.0.0.1"]}
        env = {"CE_GATEWAY_ORCHESTRATOR__BOOTSTRAP_SECRET": BOOTSTRAP}
        process = await spawn(
            {"orchestrator": settings, **sections}, env=env, descriptors=descriptors
        )
        resource.prlimit(process.process.pid, resource.RLIMIT_DATA, (768 * MIB,) * 2)
        # A new connection for each request, since a kept one has its descriptor already.
        connector = aiohttp.TCPConnector(force_close=True)
        http = await stack.enter_async_context(aiohttp.ClientSession(connector=connector))
        return process, Orchestrator(process.urls, http, app)

    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (max(soft, min(hard, 16384)), hard))
    return capped


async def stall(stack, url, count, request):
    for _ in range(count):
        (await stack.enter_async_context(connect(url)))[1].write(request)


@pytest.mark.parametrize(
    ("path", "count", "descriptors"), [("/nowhere", 600, 512), ("/refresh-payment", 4200, 8192)]
)
async def test_stalled_requests_leave_room_for_heartbeats(capped, stack, path, count, descriptors):
    _, orch = await capped(descriptors, chain={"network": "dev"}, tickets={})
    request = f"POST {path} HTTP/1.1\r\nHost: a\r\nContent-Length: 9\r\n\r\n{{".encode()
    await stall(stack, orch.url, count, request)
    assert (await orch.heartbeat()).status == 200
    assert (await orch.http.get(f"{orch.admin_url}/healthz")).status == 200


async def test_headers_behind_a_slow_call_have_the_usual_limit(capped, app):
    async def slow(request):
        await asyncio.sleep(1)
        return aiohttp.web.Response()

    (process, orch), app.handlers["/slow"] = await capped(), slow
    await orch.register(mode="single-shot")
    before, line = resident(process), b"X: " + b"a" * 60_000 + b"\r\n"
    async with connect(orch.url) as (reader, writer):
        writer.write(b"GET /apps/r1/app/slow HTTP/1.1\r\nHost: a\r\n\r\n")
        writer.write((b"GET / HTTP/1.1\r\nHost: a\r\n" + line * 250 + b"\r\n") * 4)
        await asyncio.sleep(0.5)
        assert resident(process) - before < 8 * MIB
        assert [status((await read_message(reader))[0]) for _ in range(2)] == [200, 431]


async def test_readers_that_never_read_share_one_listing(capped, stack):
    process, orch = await capped(proxy={"write_timeout": "1s"})
    for number in range(250):
        await orch.register(runner_id=f"r{number}", metadata="m" * 16_000)
    await orch.runners()
    before, files = resident(process), Path(f"/proc/{process.process.pid}/fd")
    held = len(list(files.iterdir()))
    for _ in range(60):
        _, writer = await stack.enter_async_context(connect(orch.url))
        writer.transport.pause_reading()
        writer.write(b"GET /discovery HTTP/1.1\r\nHost: a\r\n\r\n")
    await orch.runners()
    assert resident(process) - before < 60 * MIB
    await eventually(lambda: len(list(files.iterdir())) < held + 5, within=30)


async def test_the_session_that_holds_most_trickle_memory_loses(orchestrator, http, stack):
    orch = await orchestrator(sections={"trickle": {"max_memory": "1MiB"}})
    await orch.register(capacity=2)
    greedy, modest = await orch.reserve(), await orch.reserve()
    for number in range(4):
        path = (await greedy.channel(f"c{number}")).removeprefix(orch.url)
        head = f"POST {path}/0 HTTP/1.1\r\nHost: a\r\nContent-Length: 999999\r\n\r\n"
        await stall(stack, orch.url, 1, head.encode() + b"x" * 255_000)
    channel = await modest.channel()
    assert (await http.post(f"{channel}/0", data=b"y" * 100_000)).status == 200
    assert await (await http.get(f"{channel}/0")).read() == b"y" * 100_000


async def test_a_stalled_upload_ends(orchestrator):
    orch = await orchestrator(sections={"trickle": {"upload_timeout": "100ms"}})
    await orch.register()
    path = (await (await orch.reserve()).channel()).removeprefix(orch.url)
    async with connect(orch.url) as (reader, writer):
        writer.write(f"POST {path}/0 HTTP/1.1\r\nHost: a\r\nContent-Length: 9\r\n\r\nx".encode())
        assert status((await read_message(reader))[0]) == 408


async def test_a_burst_of_reload_signals_is_merged(spawn, tmp_path):
    plugin = tmp_path / "slow.py"
    plugin.write_text(
        "import asyncio, sys\n"
        "from ce_gateway import hookimpl\n"
        "@hookimpl\n"
        "def startup(gateway):\n"
        "    async def reload():\n"
        "        print('reloading', file=sys.stderr, flush=True)\n"
        "        await asyncio.sleep(0.3)\n"
        "    gateway.on_reload(reload)\n"
    )
    process = await spawn({"orchestrator": {"listen": "127.0.0.1:0"}}, "--plugin", plugin)
    for _ in range(300):
        process.process.send_signal(signal.SIGHUP)
        await asyncio.sleep(0.001)
    assert await process.kill(signal.SIGTERM) == 0
    assert 0 < process.log.count("reloading") < 30


@pytest.mark.parametrize("headers", [{"Host": "other.example"}, {"Origin": "http://other.example"}])
async def test_a_foreign_page_cannot_read_the_admin_listener(orchestrator, http, headers):
    response = await http.get(f"{(await orchestrator()).admin_url}/status", headers=headers)
    assert response.status == 403


async def test_stalled_handshakes_leave_room_for_health_checks(capped, stack, tmp_path):
    file = tmp_path / "tls.pem"
    trustme.CA().issue_cert("127.0.0.1").private_key_and_cert_chain_pem.write_to_path(file)
    edge = {
        "listen": "127.0.0.1:0",
        "tls_cert_file": file,
        "routes": [{"upstream": "http://a.test"}],
    }
    process, orch = await capped(512, edge=edge)
    await stall(stack, process.urls["edge"], 600, b"\x16\x03")
    assert (await orch.heartbeat()).status == 200
    descriptors = Path(f"/proc/{process.process.pid}/fd")
    await eventually(lambda: len(list(descriptors.iterdir())) < 480)
