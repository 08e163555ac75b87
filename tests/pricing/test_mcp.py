"""An MCP server is sold by the tool call that works."""

import asyncio
import json

import pytest
from aiohttp import web

from ce_gateway_pricing.jobs import ids
from tests.apps.test_real_apps import launch  # noqa: F401
from tests.pricing.conftest import recipe
from tests.pricing.speech import SAMPLES
from tests.support.browser import script
from tests.support.waiting import eventually

JSON = {"Content-Type": "application/json"}
WORKED = {"result": {"content": []}}


def call(tool, **more):
    return {"jsonrpc": "2.0", "id": 1, "method": "tools/call", "params": {"name": tool}, **more}


@pytest.fixture
async def tools(selling, boxes):
    """Two runners that number their sessions alike, and give the reply in `seller.reply`."""

    def serve(box):
        async def handle(request):
            if callable(seller.reply):
                return await seller.reply(request)
            is_new = b"initialize" in await request.read()
            session = {"Mcp-Session-Id": f"{box.name}{len(box.seen)}"} if is_new else {}
            return web.json_response({"by": box.name, **seller.reply}, headers=session)

        box.handler = handle
        return box.listed(9)

    fleet = await boxes("ab")
    apps = {"tools": {"runners": [serve(box) for box in fleet]}}
    prices = {"paint": "0.05", "free": "0", "*": "0.001"}
    seller = await selling({"apps": apps, "mcp": {"tools": prices}})
    seller.reply, seller.fleet = WORKED, fleet
    return seller


async def test_the_official_client_pays_only_for_tools_that_work(market, launch):  # noqa: F811
    servers = [(SAMPLES / "painter.py", "{port}", *each) for each in (("a", "sse"), ("b", "json"))]
    urls = await asyncio.gather(*(launch(*each) for each in servers))
    settings = recipe("MCP tools", urls[0])
    settings["apps"] = {"tools": {"runners": [{"url": url} for url in urls]}}
    del settings["sidecar"]
    seller = await market(settings)
    in_a_session, with_none = await script(
        SAMPLES / "patron.py", seller.buyer.url, seller.buyer.key
    )
    who = in_a_session[1][0]
    assert in_a_session == [3, f"{who} painted a cat", None, "5", None, f"{who} painted a dog"]
    assert [each and each[-3:] for each in with_none[1:]] == ["cat", None, "5", None, "dog"]
    paint, other = ("0.05", {"paint": 1}), ("0.001", {"tool": 1})
    assert (await seller.paid(), await seller.failures()) == ([paint, other, paint] * 2, {})


@pytest.mark.parametrize("form", ["sse", "json"])
async def test_another_calls_error_does_not_make_a_tool_free(selling, launch, form):  # noqa: F811
    """The server sends a reply to the latest request that has its id."""
    seller = await selling(
        recipe("MCP tools", await launch(SAMPLES / "painter.py", "{port}", "a", form))
    )
    headers = {"Accept": "application/json, text/event-stream"}

    async def send(method, params=None, after=0, **more):
        await asyncio.sleep(after)
        body = {"jsonrpc": "2.0", "method": method, "params": params or {}, **more}
        return await seller.send("/mcp", json=body, headers=headers)

    def slow(seconds, works, after, **more):
        params = {"name": "slow", "arguments": {"seconds": seconds, "works": works}}
        return asyncio.create_task(send("tools/call", params, after, **more))

    client = {"capabilities": {}, "clientInfo": {"name": "a", "version": "1"}}
    opened = await send("initialize", {"protocolVersion": "2025-06-18", **client}, id=0)
    headers["Mcp-Session-Id"] = opened.headers["Mcp-Session-Id"]
    await send("notifications/initialized")
    failing = slow(2, False, after=0, id=7)
    crossing = await asyncio.gather(*(slow(3, True, after=0.5, id=each) for each in (7, "7", 7.0)))
    assert [each.refusal for each in crossing] == ["request_id_in_use"] * 3
    assert b"Error executing" in (await failing).said
    assert b"slowly painted" in (await slow(0, True, after=0.2, id=7)).said
    assert await seller.paid() == [("0.001", {"tool": 1})]


async def test_no_spelling_of_a_tool_call_is_free(tools):
    paint = json.dumps(call("paint"))
    refused = [
        f"[{paint}]",
        " " * 100 + f"[{paint}]",
        paint.replace('"method"', '"method": "ping", "method"'),
        paint.replace('"method"', '"method": "ping", "Method"'),
        paint.replace('"name"', '"name": "free", "name"'),
        paint.replace('"name"', '"name": "free", "NAME"'),
        paint.replace('"params"', '"params": {"name": "free"}, "param\\u017f"'),
        paint.replace("tools/call", "Tools/Call "),
        '{"method": "ping"}\n' + paint,
        *(json.dumps(call("paint", **each)) for each in ({"id": None}, {"params": ["paint"]})),
        json.dumps(call(["paint"])),
        json.dumps(call("paint", method=["tools/call"])),
    ]
    for body in refused:
        answer = await tools.send("/mcp", data=body, headers=JSON)
        assert (answer.status, json.loads(answer.said)["error"]["code"]) == (400, -32600), body
    others = [
        await tools.send("/mcp", data=paint),
        await tools.send("/mcp", "GET", data=paint, headers=JSON),
        await tools.send("/mcp", "PUT", data=paint, headers=JSON),
        await tools.send("/MCP", data=paint, headers=JSON),
        await tools.send("/messages", data=paint, headers=JSON),
        await tools.send("/mcp", json=call("free"), headers={"Mcp-Name": "paint"}),
        await tools.send("/mcp", json={"method": "ping"}, headers={"Mcp-Method": "tools/call"}),
        await tools.send("/mcp", json=call("paint"), key={}),
    ]
    assert [each.status for each in others] == [415, 400, 405, 400, 403, 400, 400, 402]
    assert [box.seen for box in tools.fleet] == [[], []]
    for tool in ("PAINT", "*", "free"):
        assert (await tools.send("/mcp/", json=call(tool))).status == 200
    assert [usd for usd, _ in await tools.paid()] == ["0.05", "0.001"]


async def test_with_no_star_other_tools_are_not_for_sale(selling, app):
    mcp = {"tools": {"paint": "0.05"}, "path": "/rpc"}
    seller = await selling({"sidecar": {"app": app.url, "price": "0"}, "mcp": mcp})
    assert (await seller.send("/rpc", json=call("add"))).refusal == "not_for_sale"
    assert (await seller.send("/other", json=call("add"))).status == 200


@pytest.mark.parametrize(
    ("reply", "usd", "outcome"),
    [
        (WORKED, "0.05", "served"),
        ({"result": {"content": [{"isError": True}], "isError": False}}, "0.05", "served"),
        ({"result": {"isError": True}}, "0", "app_error"),
        ({"error": {"code": -32602}}, "0", "app_error"),
        ({"result": {"resultType": "input_required"}}, "0", "served"),
        ({}, "0.05", "served"),
    ],
)
async def test_only_a_reply_that_says_so_makes_a_call_free(tools, reply, usd, outcome):
    tools.reply = reply
    await tools.send("/mcp", json=call("paint"))
    assert [(each["usd"], each["outcome"]) for each in await tools.entries()] == [(usd, outcome)]
    assert list(await tools.failures()) == ["mcp.tools"] * (not reply)


async def test_a_session_stays_with_its_payer_and_its_runner(tools):
    _, bob = await tools.operator.customer("bob")
    opened = [await tools.send("/mcp", json={"method": "initialize"}, key=k) for k in (None, {})]
    ours, nobodys = ({"Mcp-Session-Id": each.headers["Mcp-Session-Id"]} for each in opened)

    async def who(session, key):
        answer = await tools.send("/mcp", json=call("free"), headers=session, key=key)
        return answer.refusal or json.loads(answer.said)["by"]

    assert {await who(ours, None) for _ in range(4)} == {ours["Mcp-Session-Id"][0]}
    assert {await who(nobodys, bob) for _ in range(4)} == {nobodys["Mcp-Session-Id"][0]}
    disguised = {"Mcp_Session_Id": ours["Mcp-Session-Id"]}
    strangers = (ours, bob), (ours, {}), (disguised, bob), (nobodys | disguised, bob)
    assert {await who(*each) for each in strangers} == {"unknown_session"}


async def test_a_call_in_a_session_is_charged_if_its_client_leaves(tools):
    async def slow(request):
        await asyncio.sleep(30)

    opened = await tools.send("/mcp", json={"method": "initialize"})
    tools.reply, session = slow, {"Mcp-Session-Id": opened.headers["Mcp-Session-Id"]}
    sending = asyncio.create_task(tools.send("/mcp", json=call("paint"), headers=session))
    await eventually(lambda: sum(len(box.seen) for box in tools.fleet) == 2)
    sending.cancel()
    assert (await tools.paid(), await tools.failures()) == ([("0.05", {"paint": 1})], {})


async def test_free_sessions_cannot_fill_the_store(tools, monkeypatch):
    monkeypatch.setattr(ids, "FREE_UNKNOWN", 2)
    hello = {"method": "initialize"}
    assert 429 in [(await tools.send("/mcp", json=hello, key={})).status for _ in range(6)]
    assert (await tools.send("/mcp", json=hello)).status == 200
