"""What each ending of a call costs."""

import asyncio
import itertools
from contextlib import suppress

import aiohttp
import pytest
from aiohttp import web
from yarl import URL

from ce_gateway import Price, Refusal, Response, hookimpl
from ce_gateway.payments import Challenge, record_credit
from tests.payments.test_billing import FIXED, LIVE
from tests.support.books import charges, paying, settled_books, token_of
from tests.support.programs import free_port
from tests.support.waiting import eventually


async def only_charge(orch):
    await eventually(lambda: charges(orch.gateway.store))
    balance = (await settled_books(orch))["test", "alice"]
    (entry,) = await charges(orch.gateway.store)
    assert balance.available == balance.paid_in - int(entry["amount"])
    return entry["outcome"], int(entry["amount"])


@pytest.mark.parametrize(
    ("path", "expected"),
    [
        ("/", ("served", 100)),
        ("/status?is=304", ("served", 100)),
        ("/status?is=302&Location=https://cdn.example/result", ("served", 100)),
        ("/status?is=307&Location=/items/", ("redirect", 0)),
        ("/status?is=307&Location={app}/items/", ("redirect", 0)),
        ("/status?is=308&Location={gateway}/apps/r1/app/items/", ("redirect", 0)),
        ("/status?is=429", ("app_error", 0)),
        ("/status?is=500", ("app_error", 0)),
        ("/status?is=200&grpc-status=13", ("app_error", 0)),
        ("/breaks?after=half", ("upstream_broken", 0)),
    ],
)
async def test_a_fixed_fee_is_kept_only_for_a_whole_good_answer(paid, app, path, expected):
    orch = await paid(FIXED, "single-shot")
    path = path.format(app=app.url, gateway=orch.url)
    with suppress(aiohttp.ClientPayloadError):
        await (await orch.call(path, headers=paying(100), allow_redirects=False)).read()
    assert await only_charge(orch) == expected


@pytest.mark.parametrize(
    ("cdn", "trusted"), [("cdn.example", []), ("cdn.example", ["127.0.0.1"]), ("192.0.2.1", [])]
)
@pytest.mark.parametrize(
    ("location", "expected"),
    [
        ("/result", ("served", 100)),
        ("/apps/r1/app/result", ("served", 100)),
        ("/apps/r1/app/status/?a=b", ("redirect", 0)),
        ("/status/", ("redirect", 0)),
    ],
)
async def test_naming_the_results_host_as_ours_does_not_make_it_free(
    orchestrator, rail, cdn, trusted, location, expected
):
    orch = await orchestrator(rail, sections={"proxy": {"trusted_proxies": trusted}})
    await orch.register(price_info=FIXED, mode="single-shot")
    host = {"Host": cdn}
    path = f"/status?is=302&Location=https://{cdn}{location}"
    await orch.call(path, headers=paying(100) | host, allow_redirects=False)
    assert await only_charge(orch) == expected


@pytest.mark.parametrize("price", [FIXED, LIVE])
async def test_a_silent_app_costs_nothing(orchestrator, rail, price):
    orch = await orchestrator(rail, sections={"proxy": {"response_header_timeout": "100ms"}})
    await orch.register(price_info=price, mode="single-shot")
    answer = await orch.call("/silent", headers=paying(1000))
    assert answer.headers["Gateway-Refusal"] == "upstream_timeout"
    assert await only_charge(orch) == ("upstream_timeout", 0)


async def test_a_dead_app_takes_one_payment_which_buys_the_call_after(paid):
    orch = await paid(FIXED, "single-shot", runner_url=f"http://127.0.0.1:{free_port()}")
    token = token_of(await orch.call(headers=paying(100)))
    assert [(await orch.call(headers=token)).status for _ in range(3)] == [502] * 3
    down = await orch.call()
    assert (down.status, down.headers["Gateway-Refusal"]) == (503, "runner_down")
    secret = orch.registration["heartbeat_secret"]
    await orch.register(secret=secret, price_info=FIXED, mode="single-shot", capacity=10)
    assert (await orch.call(headers={"Payer": "bob"})).status == 402
    assert [(await orch.call(headers=token)).status for _ in range(2)] == [200, 402]


async def test_an_upload_that_was_never_finished_costs_nothing(paid, app):
    async def endless():
        yield b"start"
        await asyncio.Event().wait()

    orch = await paid(FIXED, "single-shot")
    call = asyncio.ensure_future(orch.call(method="POST", data=endless(), headers=paying(100)))
    await eventually(lambda: app.open_requests)
    call.cancel()
    assert await only_charge(orch) == ("client_left", 0)


async def test_breaking_ones_own_upload_does_not_make_the_answer_free(paid, app):
    async def answers_as_it_reads(request):
        await (response := web.StreamResponse()).prepare(request)
        await response.write(b"the result")
        await asyncio.Event().wait()

    orch, app.handlers["/duplex"] = await paid(FIXED, "single-shot"), answers_as_it_reads
    reader, writer = await asyncio.open_connection(URL(orch.url).host, URL(orch.url).port)
    head = f"Host: localhost\r\nPay: {paying(100)['Pay']}\r\nTransfer-Encoding: chunked\r\n"
    writer.write(f"POST /apps/r1/app/duplex HTTP/1.1\r\n{head}\r\n2\r\nhi\r\n".encode())
    await reader.readuntil(b"the result")
    writer.write(b"not a chunk\r\n")
    try:
        assert await only_charge(orch) == ("client_left", 100)
    finally:
        writer.close()


async def test_stopping_ones_own_call_does_not_make_it_free(paid, http):
    orch = await paid(FIXED, "single-shot")
    manifest = (await (await orch.call()).json())["manifest"]
    stream = await orch.call("/events", headers=paying(100, manifest=manifest))
    await stream.content.readany()
    await http.post(f"{orch.url}/apps/r1/session/{manifest}/stop")
    assert await only_charge(orch) == ("client_stop", 100)


async def test_an_opened_websocket_is_charged(paid, http):
    orch = await paid(FIXED, "single-shot")
    async with http.ws_connect(f"{orch.url}/apps/r1/app/ws", headers=paying(100)) as socket:
        assert "Gateway-Balance-Token" in socket._response.headers
    assert await only_charge(orch) == ("served", 100)


@pytest.mark.parametrize("how", ["raises", "status", "answer", "buffered"])
async def test_a_plugins_refusal_costs_nothing(paid, how):
    class Censor:
        @hookimpl
        def responseheaders(self, flow):
            if how == "raises":
                raise Refusal(451, "no", reason="refused")
            if how == "answer":
                flow.response = Response.make(451)
            flow.response.status_code = 200 if how == "buffered" else 451
            flow.response.stream = how != "buffered"

        @hookimpl
        def response(self, flow):
            flow.response = Response.make(451)

    orch = await paid(FIXED, "single-shot", Censor())
    answer = await orch.call(headers=paying(100))
    assert (answer.status, "Gateway-Balance-Token" in answer.headers) == (451, True)
    assert await only_charge(orch) == ("refused", 0)


async def test_a_plugin_can_charge_for_a_status(paid):
    class NotFoundIsAnAnswer:
        @hookimpl
        def charges_status(self, status):
            return status == 404

    orch = await paid(FIXED, "single-shot", NotFoundIsAnAnswer())
    await orch.call("/status?is=404", headers=paying(100))
    assert await only_charge(orch) == ("served", 100)


async def test_a_short_call_by_the_second_costs_one_and_the_rest_serves_the_next(paid):
    orch = await paid(LIVE, "single-shot")
    orch.gateway.clock.now = lambda: 1
    token = token_of(await orch.call(headers=paying(1000)))
    assert await only_charge(orch) == ("served", 100)
    for _ in range(9):
        assert (await orch.call(headers=token)).status == 200
        await settled_books(orch)
    assert [(each["outcome"], each["amount"]) for each in await charges(orch.gateway.store)] == [
        ("served", "100")
    ] * 10
    assert (await orch.call(headers=token)).status == 402


@pytest.mark.parametrize(("sent", "amount"), [(b"", 0), (b"some", 400)])
async def test_seconds_count_up_to_the_last_bytes_of_an_answer_that_breaks(paid, app, sent, amount):
    async def stalls(request):
        nonlocal now
        await (response := web.StreamResponse()).prepare(request)
        now += 3500
        await response.write(sent)
        await breaking.wait()
        request.transport.abort()
        return response

    now, breaking, app.handlers["/stalls"] = 1, asyncio.Event(), stalls
    orch = await paid(LIVE, "single-shot")
    orch.gateway.clock.now = lambda: now
    answer = await orch.call("/stalls", headers=paying(10_000))
    assert await answer.content.readexactly(len(sent)) == sent
    await orch.gateway.orchestrator.calls.note_progress()
    now += 20_000
    breaking.set()
    assert await only_charge(orch) == ("upstream_broken", amount)


@pytest.mark.parametrize(
    ("price", "body", "amount"), [(LIVE, b"a", 400), (LIVE, b"", 0), (FIXED, b"a", 0)]
)
async def test_a_grpc_error_after_a_stream_leaves_its_seconds_charged(
    paid, app, price, body, amount
):
    async def fails_at_last(request):
        await (response := web.StreamResponse()).prepare(request)
        await starting.wait()
        await response.write(body)
        await ending.wait()
        request.transport.write(b"0\r\ngrpc-status: 4\r\n\r\n")
        await asyncio.Event().wait()

    now, ending, app.handlers["/rpc"] = 0, asyncio.Event(), fails_at_last
    orch, starting = await paid(price, "single-shot"), asyncio.Event()
    orch.gateway.clock.now = lambda: now
    answer = await orch.call("/rpc", headers=paying(10_000))
    now += 3500
    starting.set()
    assert await answer.content.readexactly(len(body)) == body
    ending.set()
    assert await only_charge(orch) == ("app_error", amount)


async def test_seconds_count_for_a_large_answer_of_known_length_that_breaks(paid, app):
    async def download(request):
        await (response := web.StreamResponse(headers={"Content-Length": "9999999"})).prepare(
            request
        )
        for _ in range(2):
            await steps.get()
            await response.write(bytes(1 << 20))
        await steps.get()
        request.transport.abort()
        return response

    now, steps, app.handlers["/download"] = 0, asyncio.Queue(), download
    orch = await paid(LIVE, "single-shot")
    orch.gateway.clock.now = lambda: now
    answer = await orch.call("/download", headers=paying(10_000))
    for now in (6500, 9500):  # noqa: B007
        steps.put_nowait(None)
        await answer.content.readexactly(1 << 20)
        await orch.gateway.orchestrator.calls.note_progress()
    steps.put_nowait(None)
    assert await only_charge(orch) == ("upstream_broken", 1000)


async def test_an_empty_balance_ends_its_session_however_slow_the_sweep(paid):
    orch = await paid(LIVE, "persistent")
    token = token_of(await orch.try_reserve(headers=paying(50)))
    await orch.gateway.store.transact(lambda tx: record_credit(tx, "test", "alice", 150, 1))
    await orch.reserve(headers=token)
    orch.gateway.clock.now = itertools.count(orch.gateway.clock.now(), 1000).__next__
    assert await only_charge(orch) == ("insufficient_funds", 200)


async def test_the_time_taken_to_miss_a_dead_runner_is_not_charged(orchestrator, rail):
    orch, now = await orchestrator(rail), 1
    orch.gateway.clock.now = lambda: now
    secret = (await orch.register(price_info=LIVE))["heartbeat_secret"]
    await orch.reserve(headers=paying(10_000))
    now += 5000
    await orch.register(secret=secret, price_info=LIVE)
    now += 31_000
    await orch.skip(0)
    assert await only_charge(orch) == ("runner_expired", 500)


async def test_a_challenge_has_every_rails_headers_and_says_its_unit(paid):
    class Gives:
        @hookimpl
        def payment_challenge(self):
            return Challenge({"gives": 1}, {"WWW-Authenticate": "A", "Payment-Required": "x"})

    class Raises:
        @hookimpl
        def payment_challenge(self):
            raise Refusal(402, "pay", headers={"www-authenticate": "B"}, fields={"raises": 1})

    answer = await (await paid(LIVE, "single-shot", Gives(), Raises())).call()
    fields, headers = await answer.json(), answer.headers
    assert {"manifest", "gives", "raises"} <= fields.keys()
    assert (fields["unit"], fields["price_usd"]) == ("seconds", "1")
    assert (headers["WWW-Authenticate"], headers["Payment-Required"]) == ("A, B", "x")
    assert (headers["Cache-Control"], headers["Gateway-Refusal"]) == (
        "no-store",
        "payment_required",
    )


async def test_a_plugins_price_with_no_rail_is_refused(orchestrator, app):
    class Dear:
        @hookimpl
        def quote_price(self):
            return Price.of("1", "fixed")

    orch = await orchestrator(Dear())
    await orch.register(mode="single-shot")
    answer = await orch.call()
    assert (answer.status, answer.headers["Gateway-Refusal"], app.requests) == (503, "no_rail", [])


async def test_a_price_that_is_no_price_is_the_fault_of_its_plugin(orchestrator, app, caplog):
    class Careless:
        @hookimpl
        def quote_price(self):
            return 0.01

    orch = await orchestrator(Careless())
    await orch.register(mode="single-shot")
    answer = await orch.call()
    assert (answer.status, answer.headers["Gateway-Refusal"]) == (500, "plugin_error")
    assert ("failed in quote_price" in caplog.text, app.requests) == (True, [])
