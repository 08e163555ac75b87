import asyncio
import hashlib
import tracemalloc

from aiohttp import web

from ce_gateway import hookimpl
from tests.payer.money import earned, paid_out
from tests.support.credits import payouts
from tests.support.programs import free_port
from tests.support.waiting import eventually


async def test_http_sse_and_websocket_are_each_paid_for_once(rail, http, app):
    seller = await rail.seller()
    proxy = await rail.proxy(seller.runner_url, max_price=rail.fees(1))
    own = {"Authorization": "Bearer k", "CE-Cumulative": "1", "Livepeer-Payment": "x"}
    seen = await (await http.post(f"{proxy.url}/a%2Fb?c=d", data="hi", headers=own)).json()
    assert (seen["path"], seen["body"]) == ("/a%2Fb?c=d", "hi")
    assert own.keys() & seen["headers"].keys() == set()
    async with http.get(f"{proxy.url}/events") as stream:
        assert await stream.content.readuntil(b"\n\n") == b"data: 1\n\n"
    async with http.ws_connect(f"{proxy.url}/ws") as socket:
        await socket.send_str("hi")
        assert await socket.receive_str() == "HI"
    assert (await http.head(proxy.url)).status == 200
    assert [request.method for request in app.requests] == ["POST", "GET", "GET", "HEAD"]
    assert int(proxy.budget.spent) == 4 * rail.fee
    assert await earned(seller) == 4 * rail.fee


async def test_the_signer_is_told_the_app_of_a_runner_given_by_its_url(tickets, start, http):
    class Policy:
        @hookimpl
        def authorize_signing(self, state):
            apps.append(state.app)

    apps, sections = [], {"chain": {"network": "dev"}, "signer": {"listen": "127.0.0.1:0"}}
    signer = (await start(sections, [Policy()])).urls["signer"]
    proxy = await tickets.proxy((await tickets.seller()).runner_url, signer=signer)
    assert [(await http.get(proxy.url)).status for _ in range(2)] == [200, 200]
    assert apps == ["echo", "echo"]


async def test_a_large_upload_survives_the_402_and_is_not_held_in_memory(rail, http, app):
    async def digest(request):
        found = hashlib.sha256()
        async for chunk in request.content.iter_any():
            found.update(chunk)
        return web.Response(text=found.hexdigest())

    async def chunks():
        for index in range(1024):
            sent.update(chunk := index.to_bytes(4) * 16384)
            yield chunk

    app.handlers["/upload"] = digest
    proxy = await rail.proxy((await rail.seller()).runner_url)
    for headers in ({}, {"Content-Length": str(64 << 20), "Expect": "100-continue"}):
        sent = hashlib.sha256()
        tracemalloc.start()
        try:
            answer = await http.post(f"{proxy.url}/upload", data=chunks(), headers=headers)
            assert await answer.text() == sent.hexdigest()
            assert tracemalloc.get_traced_memory()[1] < 24 << 20
        finally:
            tracemalloc.stop()
    assert int(proxy.budget.spent) == 2 * rail.fee


async def test_concurrent_calls_stop_exactly_at_the_budget(rail, http, app):
    proxy = await rail.proxy((await rail.seller()).runner_url, budget=rail.fees(12))
    answers = await asyncio.gather(*(http.get(proxy.url) for _ in range(40)))
    assert sorted(answer.status for answer in answers) == [200] * 12 + [402] * 28
    assert "budget" in (await (await http.get(proxy.url)).json())["error"]["message"]
    assert (len(app.requests), int(proxy.budget.spent)) == (12, 12 * rail.fee)
    if rail.name == "credits":
        await paid_out(rail.host, 12 * rail.fee)
    else:
        metrics = (await rail.signer.metrics.render()).decode()
        assert 'livepeer_signer_tickets_total{type="fixed"} 12.0' in metrics


async def test_a_price_above_the_ceiling_is_not_paid(rail, http):
    proxy = await rail.proxy((await rail.seller()).runner_url, max_price=f"{rail.fee - 1}e-18")
    answer = await http.get(proxy.url)
    assert (answer.status, proxy.budget.spent) == (402, 0)
    assert "--max-price" in (await answer.json())["error"]["message"]


async def test_it_passes_over_runners_that_are_down_or_full(rail, http, listing):
    full, good = await rail.seller(capacity=1), await rail.seller()
    records = [*await full.runners(), *await good.runners()]
    down = records[0] | {"url": f"http://127.0.0.1:{free_port()}/apps/r1/app"}
    gone = records[1] | {"url": f"{good.url}/apps/gone/app"}
    other = records[1] | {"app": "other", "url": f"{full.url}/apps/r1/app/"}
    proxy = await rail.proxy(**await listing(other, down, gone, *records))
    async with http.get(f"{proxy.url}/events") as stream:
        assert stream.status == 200
        assert (await (await http.post(proxy.url, data="kept")).json())["body"] == "kept"
    for seller in (full, good):
        assert await earned(seller) == rail.fee


async def test_it_does_not_try_another_runner_once_it_has_paid(rail, http, listing, app):
    broken = await rail.seller(runner_url=f"http://127.0.0.1:{free_port()}")
    good = await rail.seller()
    proxy = await rail.proxy(**await listing(*await broken.runners(), *await good.runners()))
    assert (await http.get(proxy.url)).status == 502
    assert (int(proxy.budget.spent), app.requests) == (rail.fee, [])


async def test_an_apps_own_answers_pass_through_unpaid(tickets, http, app):
    async def answer(request):
        headers = {"Location": request.headers["X-Forwarded-Prefix"] + "/next"}
        status = int(request.query["status"])
        return web.json_response({"error": "mine"}, status=status, headers=headers)

    app.handlers["/"] = answer
    proxy = await tickets.proxy((await tickets.seller(unit="free")).runner_url)
    for status in (307, 402, 404, 503):
        got = await http.get(f"{proxy.url}/?status={status}", allow_redirects=False)
        assert (got.status, await got.json()) == (status, {"error": "mine"})
        assert got.headers["Location"] == "/next"
    assert (proxy.budget.spent, len(app.requests)) == (0, 4)


async def test_a_channel_is_reused_and_replaced_once_its_host_has_closed_it(credits, http):
    credits.sections["credits"] |= {"idle_timeout": "2s"}
    seller = await credits.seller()
    proxy = await credits.proxy(seller.runner_url)
    answers = await asyncio.gather(*(http.get(proxy.url) for _ in range(3)))
    assert [answer.status for answer in answers] == [200] * 3
    assert await eventually(lambda: payouts(credits.host)) == [3 * credits.fee]
    assert (await http.get(proxy.url)).status == 200
    assert proxy.budget.spent == 4 * credits.fee


async def test_it_reclaims_an_earlier_runs_expired_channel_and_no_other(
    credits, restartable, http, monkeypatch, caplog
):
    async def listed():
        return [channel["channel_id"] for channel in await credits.buyer.get("/channels")]

    async def only_the_other():
        return await listed() == [other]

    brief = {"POLL_SECONDS": 0.5, "MIN_BLOCKS": -(10**6), "LIFETIME_BLOCKS": 30, "MARK_BLOCKS": 1}
    for name, value in brief.items():
        monkeypatch.setattr(f"ce_gateway_credits.wallet.channels.{name}", value)
    # Its host may still hold a receipt, which is good until the channel is reclaimed.
    body = {"host": credits.host.id, "capacity": "5", "expiry_height": 1}
    other = (await credits.buyer.post("/channels/open", body))["channel_id"]
    await eventually(listed)
    url = (await credits.seller()).runner_url
    proxy = await restartable(credits, url)
    await http.get(proxy.url)
    await proxy.stop()
    assert (len(await listed()), proxy.budget.spent) == (2, credits.fee)
    caplog.clear()
    await restartable(credits, url)
    await eventually(only_the_other)
    assert caplog.text.count(f"/channels/{other}/expire") == 1


async def test_a_web_page_cannot_spend(tickets, http, app):
    proxy = await tickets.proxy((await tickets.seller()).runner_url)
    for headers in (
        {"Host": "shop.example"},
        {"Host": "127.0.0.1.shop.example:80"},
        {"Origin": "https://shop.example"},
        {"Origin": "http://127.0.0.1:1"},
        {"Origin": "null"},
        {"Sec-Fetch-Site": "cross-site"},
        {"Host": "[::ffff:7f00:1]:8940"},
        {"Referer": "https://shop.example/"},
        {"Referer": f"{proxy.url}0/"},
        {"Sec-Fetch-Site": "none", "Sec-Purpose": "prefetch"},
    ):
        assert (await http.get(proxy.url, headers=headers)).status == 403
    assert (proxy.budget.spent, app.requests) == (0, [])
    for headers in (
        {"Origin": proxy.url, "Referer": f"{proxy.url}/a"},
        {"Host": "LocalHost:1"},
        {"Host": "[::1]:1"},
    ):
        assert (await http.get(proxy.url, headers=headers)).status == 200
