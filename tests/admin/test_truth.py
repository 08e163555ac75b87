"""The admin API says what is true now, whatever has come before."""

import asyncio
import json
import signal

import aiohttp
import pytest
from aiohttp import web

from ce_gateway import Price, hookimpl
from ce_gateway.routing.recent import KEPT
from tests.support.admin import Operator
from tests.support.programs import free_port
from tests.support.waiting import eventually
from tests.support.wire import connect, read_message
from tests.x402.parties import answering

FREE = {"listen": "127.0.0.1:0"}
PRICED = {"price": "0.25", "unit": "fixed"}


@pytest.fixture
def seller(start, http):
    async def seller(*plugins, **sections):
        gateway = await start({"admin": FREE, "orchestrator": FREE, **sections}, plugins)
        return gateway.urls["orchestrator"], Operator.of(gateway, http)

    return seller


async def test_a_failed_call_says_who_failed_who_called_and_that_it_was_free(seller, app, http):
    app.handlers["/boom"] = answering(500)
    sidecar = {"app": app.url, "capacity": 1, "max_wait": "0", **PRICED}
    url, operator = await seller(sidecar=sidecar, customers={})
    payer, key = await operator.customer()

    async def outcome(path):
        answer = await http.get(url + path, headers=key)
        await answer.read()
        flow = await operator.get(f"flows/{answer.headers['X-Request-Id']}")
        assert (flow["payer"], flow["charge_usd"]) == (payer, "0")
        return flow["reason"], flow["fault"]

    assert await outcome("/boom") == ("app_error", "app")
    async with http.get(f"{url}/events", headers=key):
        assert await outcome("/") == ("queue_full", "gateway")
    await operator.ask("POST", f"customers/{payer}/debit", json={"usd": "9.7", "reference": "a"})
    await eventually(lambda: free_slots(operator))
    assert await outcome("/") == ("underpaid", "client")
    await operator.ask("POST", "blocks", json={"payer": payer})
    assert await outcome("/") == ("blocked", "operator")


async def free_slots(operator):
    return (await operator.get("runners"))["runners"][0]["free"]


async def test_no_flood_distorts_a_count_or_pushes_out_a_cause(seller, app, http):
    app.handlers["/boom"] = answering(500)
    url, operator = await seller(sidecar={"app": app.url, "price": "0"}, customers={})
    ids = [(await http.get(f"{url}/boom")).headers["X-Request-Id"] for _ in range(3)]
    async with connect(url) as (reader, writer):
        for _ in range(KEPT + 1):
            writer.write(b"GET / HTTP/1.1\r\nHost: a\r\nX-Api-Key: sk-ce-wrong\r\n\r\n")
            await read_message(reader)
    causes = (await operator.get("traffic"))["failures"]
    assert [(each["status"], each["count"]) for each in causes] == [(500, 3), (401, KEPT + 1)]
    found = await operator.get("flows", reason="app_error", status="500", runner="app")
    assert ([flow["id"] for flow in found["flows"]], found["count"]) == (ids[::-1], 3)
    assert (await operator.get("flows", runner="-"))["count"] == 0


async def test_an_outage_is_told_while_it_lasts_and_is_over_when_the_app_is_back(seller, http):
    port = free_port()
    url, operator = await seller(sidecar={"app": f"http://127.0.0.1:{port}"})
    assert (await http.get(url)).status == 503

    async def now():
        (cause,) = (await operator.get("traffic"))["failures"]
        concerns = (await operator.get("attention"))["attention"]
        return cause["over"], cause["advice"][:9], [each["advice"][:9] for each in concerns]

    assert await now() == (False, "Start the", ["Start the"])
    async with await asyncio.start_server(lambda reader, writer: None, "127.0.0.1", port):
        await eventually(lambda: free_slots(operator))
        assert await now() == (True, "Nothing: ", [])


async def test_an_app_that_dies_in_mid_stream_is_blamed(seller, app, http):
    async def broken(request):
        await (response := web.StreamResponse()).prepare(request)
        await response.write(b"half")
        request.transport.close()
        return response

    app.handlers["/broken"] = broken
    url, operator = await seller(sidecar={"app": app.url})
    with pytest.raises(aiohttp.ClientError):
        await (await http.get(f"{url}/broken")).read()
    (cause,) = (await operator.get("traffic"))["failures"]
    assert (cause["fault"], cause["advice"][:17]) == ("app", "The app broke off")


async def test_a_runner_says_why_it_takes_no_work(seller, app, http, tmp_path):
    runner = {"app": "a", "runner_url": app.url, "mode": "single-shot", "capacity": 200}

    def listed(*ids):
        runners = [runner | {"id": each, "pool": "gpu"} for each in ids]
        (tmp_path / "r.json").write_text(json.dumps({"runners": runners}))

    async def states():
        rows = (await operator.get("runners"))["runners"]
        return [(each["state"], each["free"], each["reason"]) for each in rows]

    listed("one", "two")
    more = {"runners_file": str(tmp_path / "r.json"), "runner_grants": [app.address]}
    url, operator = await seller(orchestrator=FREE | more | {"pools": {"gpu": {"capacity": 1}}})
    async with http.get(f"{url}/apps/one/app/events"):
        full = "full", 0, 'the pool "gpu" allows 1 at once, and 1 are in use'
        assert await states() == [full, full]
        listed("two")
        await operator.ask("POST", "reload")
        await operator.ask("POST", "runners/two/drain")
        assert await states() == [
            ("removed", 0, "it has left the configuration, and finishes its work"),
            ("draining", 0, "the operator has drained it"),
        ]


async def test_a_list_has_search_order_a_count_and_pages(seller, app):
    runners = [{"id": f"Box{n}", "url": app.url, "capacity": n} for n in range(1, 251)]
    _, operator = await seller(apps={"chat": {"runners": runners}})
    seen, after = [], "0"
    while after:
        page = await operator.get("runners", q="ｂｏｘ1", order="-capacity", limit=7, next=after)  # noqa: RUF001
        seen, after = seen + [each["capacity"] for each in page["runners"]], page["next"]
    assert seen == [n for n in range(250, 0, -1) if str(n)[0] == "1"]
    assert page["count"] == len(seen)
    refusal = await operator.ask("GET", "runners?order=capcity", 400)
    assert 'did you mean "capacity"' in refusal["error"]


async def test_a_flow_is_found_by_the_path_as_it_was_called(seller, app, http):
    url, operator = await seller(sidecar={"app": app.url})
    await http.get(f"{url}/_ce/apps/app/app/v1/images")
    (flow,) = await operator.flows(q="/apps/app/app/v1/images")
    assert flow["prefix"] + flow["path"] == "/_ce/apps/app/app/v1/images"


async def test_a_request_id_from_before_a_restart_finds_its_entry(spawn, app, http):
    settings = {"sidecar": {"app": app.url, **PRICED}, "customers": {}}
    process = await spawn(settings | {"admin": FREE, "orchestrator": FREE})
    _, key = await Operator(http, process.urls["admin"], process.folder / "data").customer()
    request_id = (await http.get(process.urls["orchestrator"], headers=key)).headers["X-Request-Id"]
    await process.kill(signal.SIGTERM)
    await process.start()
    operator = Operator(http, process.urls["admin"], process.folder / "data")
    found = await operator.get(f"flows/{request_id}")
    assert (found["state"], [each["usd"] for each in found["entries"]]) == ("forgotten", ["0.25"])
    await operator.ask("GET", f"flows/{request_id}0", 404)


async def test_a_hook_that_raises_shows_its_message_and_line_until_it_is_mended(
    seller, app, http, tmp_path
):
    source = (
        "import json, ce_gateway\n@ce_gateway.hookimpl\ndef requestheaders():\n    json.loads(%r)"
    )
    (file := tmp_path / "mine.py").write_text(source % "{")
    url, operator = await seller(file, sidecar={"app": app.url})

    async def hook():
        plugins = (await operator.get("plugins"))["plugins"]
        return next(each for each in plugins if each["name"] == "mine")["hooks"]["requestheaders"]

    assert (await http.get(url)).status == 500
    assert (await hook())["last_error"]["message"].endswith(f"(char 1) ({file}, line 4)")
    assert [each["subject"] for each in (await operator.get("attention"))["attention"]] == ["mine"]
    file.write_text(source % "{}")
    await operator.ask("POST", "reload")
    assert ((await hook())["errors"], (await operator.get("attention"))["count"]) == (0, 0)


class Dearer:
    @hookimpl
    def quote_price(self):
        return Price.of("0.3", "fixed")


@pytest.mark.parametrize(
    ("plugins", "sections", "prices"),
    [
        ((), {}, ["$0.125 per call"]),
        ((Dearer(),), {}, ["$0.30 per call"]),
        ((), {"pricing": {"rules": [{"price": "0.3", "unit": "fixed"}]}}, ["$0.30 per call"]),
        ((), {"llm": {"models": {"m": {"usd_per_million_input": "2"}}}}, ["m: $2 per million"]),
    ],
)
async def test_a_runners_price_is_what_is_charged(seller, app, plugins, sections, prices):
    sidecar = {"app": app.url, "price": "0.125", "unit": "fixed"}
    _, operator = await seller(*plugins, sidecar=sidecar, customers={}, **sections)
    for name in ("runners", "apps"):
        (row,) = (await operator.get(name))[name]
        assert len(row["prices"]) == len(prices), row["prices"]
        assert all(map(str.__contains__, row["prices"], prices)), row["prices"]


async def test_customers_and_their_earnings_are_found_by_name_and_ordered(seller, app, http):
    url, operator = await seller(sidecar={"app": app.url, **PRICED}, customers={})
    for calls, name in enumerate(["Cy Lab", "ada lab", "Bo"], 1):
        _, key = await operator.customer(name)
        for _ in range(calls):
            await (await http.get(url, headers=key)).read()
    await operator.ask("POST", "blocks", json={"payer": "bo"})

    async def names(path, field="name", **query):
        page = await operator.get(path, **query)
        rows = page.get(path) or page["rows"]
        return [each[field] for each in rows], page["count"]

    assert await names("customers", order="name") == (["ada lab", "Bo", "Cy Lab"], 3)
    assert await names("customers", order="balance_usd", limit=2) == (["Bo", "ada lab"], 3)
    assert await names("customers", order="-spent_usd", q="LAB") == (["ada lab", "Cy Lab"], 2)
    assert await names("customers", "blocked", order="-blocked") == ([True, False, False], 3)
    by_payer = await names("earnings", "payer_name", by="payer", order="-usd", q="lab")
    assert by_payer == (["ada lab", "Cy Lab"], 2)
    assert await names("flows", "payer_name", q="Cy Lab", order="-duration_ms") == (["Cy Lab"], 1)
    assert await names("blocks", "payer_name", q="bo") == (["Bo"], 1)
    statement = await (await operator.send("GET", "customers/bo/statement.csv")).text()
    assert statement.splitlines()[-1].endswith("closing_balance,,,,,,,,,9.25")
    refusal = await operator.ask("PATCH", "customers/bo", 400, json={"priority": 5000})
    assert refusal["error"] == "priority must be a whole number, at most 1000"
