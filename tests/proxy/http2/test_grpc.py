"""grpcio on both sides of the gateway."""

import asyncio
import signal
from fractions import Fraction
from pathlib import Path

import pytest

from ce_gateway import Refusal
from tests.customers.shop import Shop, bearer
from tests.proxy.test_hooks import Recorder, plugin
from tests.support.browser import running, script
from tests.support.programs import free_port
from tests.support.waiting import eventually

HERE = Path(__file__).parent
KINDS = {
    "unary": ["hi", "1", "00ff"],
    "server_stream": ["0", "1", "2"],
    "client_stream": 3_000_000,
    "both_ways": ["A", "B"],
}
FAILURES = {
    "fail": ["OUT_OF_RANGE", "no café", None],
    "fail_later": ["DATA_LOSS", "the rest is gone", None],
}
GRPC = {"content-type": "application/grpc", "te": "trailers"}
QUARTER = {"price": "0.25", "unit": "fixed"}


@pytest.fixture
def service(stack):
    async def service(*pem):
        app = running(HERE / "grpc_app.py", *pem, stdout=asyncio.subprocess.PIPE)
        process = await stack.enter_async_context(app)
        port = int(await process.stdout.readline())
        process.url = f"{'https' if pem else 'http'}://127.0.0.1:{port}"
        return process

    return service


async def calls(url, *jobs, key="", ca=""):
    return await script(HERE / "grpc_client.py", url.partition("//")[2], ca, key, *jobs)


def message(data):
    return b"\0" + len(data).to_bytes(4) + data


async def test_every_kind_of_call_passes_with_its_status_and_its_hooks(service, sidecar):
    seen, expected = Recorder(), KINDS | FAILURES | {"large": True}
    url = await sidecar((await service()).url, seen)
    assert await calls(url, *expected) == list(expected.values())
    for hook in ("requestheaders", "request", "responseheaders", "response"):
        assert seen.calls.count(hook) == len(expected)


async def test_calls_pass_with_tls_on_both_sides(service, start, tls):
    sections = {"sidecar": {"app": (await service(tls.pem)).url}, "proxy": {"ca_file": tls.ca}}
    url = (await start({**sections, "orchestrator": tls.listener})).urls["orchestrator"]
    assert await calls(url, *KINDS, ca=tls.ca) == list(KINDS.values())


@pytest.mark.parametrize("stream", [False, bytes], ids=["buffered", "mapped"])
async def test_an_answer_that_a_plugin_reads_keeps_its_status(service, sidecar, stream):
    def read(flow):
        flow.response.stream = stream

    url = await sidecar((await service()).url, plugin(responseheaders=read))
    assert await calls(url, "unary", *FAILURES) == [KINDS["unary"], *FAILURES.values()]


async def test_a_deadline_and_a_cancellation_reach_the_app(service, sidecar):
    app = await service()
    cancelled, late = await calls(await sidecar(app.url), "cancel", "deadline")
    assert (cancelled, late[0]) == (True, "DEADLINE_EXCEEDED")
    assert {await app.stdout.readline() for _ in range(2)} == {b"cancel\n", b"deadline\n"}


async def test_refusals_are_grpc_statuses(sidecar, app, caplog):
    def guard(flow):
        if flow.request.path.endswith("Fail"):
            raise Refusal(403, "100% naïve", reason="nope")

    url = await sidecar(f"http://127.0.0.1:{free_port()}", plugin(requestheaders=guard))
    assert await calls(url, "fail", "both_ways") == [
        ["PERMISSION_DENIED", "100% naïve", "nope"],
        ["UNAVAILABLE", "no runner is up; try again", "runner_down"],
    ]
    (old,) = await calls(await sidecar(app.url), "server_stream")
    assert old[:2] == ["UNAVAILABLE", "the app does not speak HTTP/2"]
    assert "which gRPC calls and h2c:// URLs need" in caplog.text


async def test_a_value_with_a_space_at_its_edge_is_internal_and_is_logged(
    service, start, http, caplog
):
    app, jobs = await service(), ("crash", "pad", "crash_later")
    assert (await calls(app.url, "crash"))[0][1].endswith(" ")
    shop = await Shop.open(start, http, app.url, sidecar=QUARTER)
    *failures, answer = await calls(shop.url, *jobs, "unary", key=await shop.key())
    assert failures == [["INTERNAL", "the app's answer is not valid HTTP/2", None]] * 3
    assert answer == KINDS["unary"]
    assert caplog.text.count("starts or ends with a space") == 1

    async def all_charges():
        return len(found := await shop.charges()) == 4 and found

    # Only the call that got good answers to several messages pays for its error.
    charged = sorted((each["outcome"], each["usd"]) for each in await eventually(all_charges))
    assert charged == [*[("app_error", usd) for usd in ("0", "0", "0.25")], ("served", "0.25")]


async def test_a_deadline_that_cannot_be_read_is_refused(sidecar, app, dial):
    client = await dial(await sidecar(app.url))
    for values in (["1000000000n"], ["1H", "1S"]):
        headers = [*GRPC.items(), *(("grpc-timeout", value) for value in values)]
        assert (await client.open("/a.B/C", "POST", headers).head()).headers["grpc-status"] == "3"


async def test_an_app_that_dies_mid_stream_is_unavailable(service, sidecar, dial):
    app = await service()
    call = (await dial(await sidecar(app.url))).open("/test.App/Hang", "POST", GRPC, end=False)
    await call.send(message(b""), end=True)
    await call.readany()
    app.kill()
    await call.read()
    assert (call.trailers["grpc-status"], call.trailers["gateway-refusal"]) == (
        "14",
        "upstream_broken",
    )


async def test_an_edge_routes_calls_by_host_to_a_gateway_behind_it(service, sidecar, start):
    routes = [{"host": "127.0.0.1", "upstream": await sidecar((await service()).url)}]
    url = (await start({"edge": {"listen": "127.0.0.1:0", "routes": routes}})).urls["edge"]
    assert await calls(url, *KINDS, *FAILURES) == [*KINDS.values(), *FAILURES.values()]


async def test_a_call_that_outlasts_a_shutdown_is_unavailable(service, spawn, dial):
    options = ("--app", (await service()).url, "--listen", "127.0.0.1:0")
    process = await spawn({"shutdown_timeout": "100ms"}, *options)
    call = (await dial(process.urls["orchestrator"])).open("/test.App/Hang", "POST", GRPC, False)
    await call.send(message(b""), end=True)
    await call.readany()
    assert await process.kill(signal.SIGTERM) == 0
    await call.read()
    assert call.trailers["grpc-status"] == "14"


@pytest.mark.parametrize(
    ("job", "is_charged"), [("fail_later", False), ("spoil", True), ("spoil_ahead", True)]
)
@pytest.mark.parametrize("unit", ["hour", "fixed"])
async def test_an_error_after_good_messages_is_free_unless_the_client_could_cause_it(
    service, start, http, job, is_charged, unit
):
    price = {"price": "0.36", "unit": unit}
    shop = await Shop.open(start, http, (await service()).url, sidecar=price)
    await calls(shop.url, job, key=await shop.key())
    (charge,) = await eventually(shop.charges)
    assert (charge["outcome"], charge["usd"] != "0") == ("app_error", is_charged)


async def test_a_key_in_the_metadata_pays_and_an_error_status_is_free(service, start, http):
    shop = await Shop.open(start, http, (await service()).url, sidecar=QUARTER)
    key = await shop.key("1.3")
    *results, seen, low = await calls(shop.url, *FAILURES, *KINDS, "metadata", "fail", key=key)
    assert results == [*FAILURES.values(), *KINDS.values()]
    assert "x-request-id" in seen and key not in str(seen)
    assert (low[0], low[2]) == ("FAILED_PRECONDITION", "underpaid")
    assert "needs 0.25 USD, and the balance is 0.05 USD" in low[1]
    assert [each["usd"] for each in await shop.charges() if each["usd"] != "0"] == ["0.25"] * 5
    assert await shop.balance(key) == Fraction("0.05")
    assert (await calls(shop.url, "fail", key="sk-wrong"))[0][0] == "UNAUTHENTICATED"


async def test_a_client_that_outstays_its_own_deadline_still_pays(service, start, http, dial):
    shop = await Shop.open(start, http, (await service()).url, sidecar=QUARTER)
    key, client = await shop.key(), await dial(shop.url)
    call = client.open("/test.App/Hang", "POST", GRPC | bearer(key) | {"grpc-timeout": "2S"}, False)
    await call.send(message(b""), end=True)
    assert await call.read()
    assert call.trailers["grpc-status"] == "4"
    charges = await eventually(shop.charges)
    assert [(each["usd"], each["outcome"]) for each in charges] == [("0.25", "client_left")]


async def test_calls_pass_a_dead_runner_and_probes_keep_the_others_in(service, start):
    dead, twin = await service(), await service()
    runners = [{"url": each.url, "id": name} for name, each in (("dead", dead), ("twin", twin))]
    listener = {"listen": "127.0.0.1:0", "heartbeat_interval": "20ms"}
    gateway = await start({"apps": {"rpc": {"runners": runners}}, "orchestrator": listener})
    dead.kill()
    await dead.wait()
    assert await calls(gateway.urls["orchestrator"], *KINDS) == list(KINDS.values())
    states = [each.hindrance for each in gateway.orchestrator.fleet.runners.values()]
    assert states == ["down", ""]
