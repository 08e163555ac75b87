"""Open and recent requests, over the admin API."""

import asyncio
import json

import aiohttp
import pytest

from ce_gateway import hookimpl
from ce_gateway.admin.masking import masked_path
from ce_gateway.routing.recent import KEPT
from ce_gateway.runtime import passes
from tests.support.admin import Operator
from tests.support.wire import connect, read_message, send


class Slow:
    @hookimpl
    async def requestheaders(self, flow):
        await asyncio.sleep(0.02)


@pytest.fixture
async def orch(orchestrator, http):
    orch = await orchestrator()
    await orch.register(mode="single-shot", capacity=100)
    orch.operator = Operator.of(orch.gateway, http)
    return orch


async def test_a_paid_call_is_found_by_its_request_id(orchestrator, http):
    orch = await orchestrator(Slow(), sections={"customers": {}})
    await orch.register(mode="single-shot", price_info={"price": "0.02", "unit": "fixed"})
    operator = Operator.of(orch.gateway, http)
    payer, key = await operator.customer()
    response = await orch.call("/v1/images", method="POST", data=b"a prompt", headers=key)
    sent = len(await response.read())
    flow = await operator.get(f"flows/{response.headers['X-Request-Id']}")
    expected = {"status": 200, "path": "/v1/images", "client": "127.0.0.1", "runner": "r1"}
    expected |= {"payer": payer, "charge_usd": "0.02", "bytes_in": 8, "bytes_out": sent}
    assert {name: flow[name] for name in expected} == expected
    assert flow["duration_ms"] >= flow["headers_ms"] >= flow["plugins_ms"]["Slow"] > 10


async def test_the_gateways_own_refusals_are_flows(orch):
    await orch.heartbeat(secret="wrong")
    await orch.call(runner_id="nobody")
    await send(orch.url, b"GET / HTTP/1.1\r\nX : y\r\n\r\n")
    await orch.call()
    failed = await orch.operator.flows(status="failed")
    assert [flow["status"] for flow in failed] == [400, 404, 401]
    assert [flow["reason"] for flow in failed[1:]] == ["unknown_runner", "bad_credential"]
    causes = (await orch.operator.get("traffic"))["failures"]
    assert {cause["latest"] for cause in causes} == {flow["id"] for flow in failed}


async def test_no_credential_or_body_is_shown(orchestrator, http):
    orch = await orchestrator()
    await orch.register()
    session, operator = await orch.reserve(), Operator.of(orch.gateway, http)
    channel = await session.channel()
    await http.post(f"{channel}/0", data=b"hush")
    await http.post(f"{channel}-gone/0", data=b"hush")
    headers = {
        "Authorization": "hush",
        "X-Own": "hush",
        "Referer": session.app_url,
        "Accept": "a/b",
    }
    await http.post(f"{session.app_url}/a?key=hush&hush", headers=headers, data=b"hush")
    await session.stop()
    await session.get()
    await http.post(f"{session.control_url}/payment")
    shown = [await operator.get(f"flows/{flow['id']}") for flow in await operator.flows()]
    text = json.dumps([shown, await operator.get("traffic")])
    assert len(shown) >= 6 and '["Accept", "a/b"]' in text
    secrets = ("hush", session.session_id[-10:], channel.rpartition("/")[2][-12:])
    assert [secret for secret in secrets if secret in text] == []


@pytest.mark.parametrize(
    ("path", "shown"),
    [
        ("/v1/audio/transcriptions", "/v1/audio/transcriptions"),
        ("/v1/models/llama-3.1-8b-instruct", "/v1/models/llama-3.1-8b-instruct"),
        ("/hook/9f8e7d6c5b4a/send?a=1&b", "/hook/•••/send?a=•••&•••"),
        ("/k/3b241101-e2bb-4255-8caf-4136c566a962", "/k/•••"),
        ("/run/abcdefghijklmnop/x", "/run/•••/x"),
        ("/gradio_api/run/predict", "/gradio_api/run/predict"),
    ],
)
def test_a_path_keeps_its_words_and_loses_what_looks_random(path, shown):
    assert masked_path(path, False) == shown


async def test_an_open_stream_is_listed_and_can_be_cut(orch):
    stream, other = await orch.call("/events"), await orch.call("/events")
    ids = [each.headers["X-Request-Id"] for each in (other, stream)]
    assert [flow["id"] for flow in await orch.operator.flows(state="open")] == ids
    await orch.operator.ask("DELETE", f"flows/{ids[1]}")
    with pytest.raises(aiohttp.ClientPayloadError):
        await stream.read()
    assert (await orch.operator.get(f"flows/{ids[1]}"))["reason"] == "operator_cut"
    assert [flow["id"] for flow in await orch.operator.flows(state="open")] == ids[:1]
    await orch.operator.ask("DELETE", f"flows/{ids[1]}", 404)


async def test_pages_cover_each_flow_once(orch):
    calls = [await orch.call(path) for path in ("/events", "/a", "/events", "/b", "/events")]
    seen, after = [], "o:"
    while after:
        page = await orch.operator.get("flows", limit=2, next=after)
        seen, after = seen + [flow["id"] for flow in page["flows"]], page["next"]
    assert sorted(seen) == sorted(call.headers["X-Request-Id"] for call in calls)


async def test_a_failure_outlasts_a_flood_and_a_stalled_follower_holds_nothing_up(orch):
    failure = (await orch.call(runner_id="nobody")).headers["X-Request-Id"]
    stalled = await orch.operator.send("GET", "flows/stream")
    stalled.connection.transport.pause_reading()
    async with connect(orch.url) as (reader, writer):
        for _ in range(KEPT + 1):
            writer.write(b"GET /apps/r1/app HTTP/1.1\r\nHost: a\r\n\r\n")
            await read_message(reader)
    assert len(orch.gateway.proxy.recent.ended) == KEPT
    assert (await orch.operator.get(f"flows/{failure}"))["status"] == 404


async def test_a_follower_gets_the_flows_that_match(orch):
    stream = await orch.operator.send("GET", "flows/stream", params={"q": "wanted"})
    for path in ("/other", "/wanted"):
        await orch.call(path)
    async for line in stream.content:
        if line.startswith(b"data: "):
            break
    assert json.loads(line[6:])["path"] == "/wanted"


@pytest.mark.parametrize("query", ["status=9", "stat=404", "limit=1001", "next=x:y", "state=shut"])
async def test_a_bad_filter_is_refused(orch, query):
    assert (
        query.partition("=")[0] in (await orch.operator.ask("GET", f"flows?{query}", 400))["error"]
    )


async def test_a_pass_stands_in_for_the_token_until_it_expires(orch, http, monkeypatch):
    token = orch.operator.headers["Authorization"].split()[1]
    good, foreign = passes.issue(token), passes.issue("another")
    monkeypatch.setattr(passes, "LIFETIME", -1)
    for given, status in ((good, 200), (foreign, 401), (passes.issue(token), 401), ("", 401)):
        headers = {"Authorization": f"Bearer {given}"}
        assert (await http.get(f"{orch.admin_url}/api/flows", headers=headers)).status == status
