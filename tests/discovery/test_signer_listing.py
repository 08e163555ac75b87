import asyncio
import json

import pytest
from aiohttp import web

from ce_gateway import ConfigError, hookimpl
from tests.discovery.conftest import entry, names, runner
from tests.support.signer import Signer
from tests.support.waiting import eventually


async def test_only_known_fields_are_passed_on_and_a_missing_price_is_zero(source, finder):
    price = {"price": 2**63 - 1, "currency": "wei", "unit": "fixed"}
    priced = runner("a", price_info=price, credits={"price": "5"}, gpu={"name": "L4"})
    free = runner("b")
    extras = {"x": 1, "gpu": {"name": "L4", "x": 1}}
    (listed,) = await (await finder(source([{"nodes": []}, entry(priced | extras, free)]))).read()
    assert list(listed) == ["address", "runners", "last_seen"]
    zero = {"price": 0, "currency": "", "unit": ""}
    assert listed["runners"] == [priced, free | {"price_info": zero}]


async def test_filters_take_any_of_their_values_and_must_both_match(source, finder):
    listed = [
        entry(
            runner("a", app="x", gpu={"name": " L4 "}), runner("b", app="y", gpu={"name": "H100"})
        ),
        entry(runner("c", app="x"), runner("a", 9, app="old"), address="https://two.test"),
    ]
    only = source(listed)
    signer = await finder(only)
    for query, expected in {
        "": "abc",
        "?app=&caps=z": "abc",
        "?app=x": "ac",
        "?app=x&app=y": "abc",
        "?gpu=L4&gpu=H100": "ab",
        "?app=x&gpu=L4&gpu=H100": "a",
    }.items():
        assert names(await signer.read(query)) == list(expected), query
    for query in ("?gpu=l4", "?app=old", "?app=y&gpu=L4"):
        assert await signer.read(query) == []
    only.answer = [entry(runner("d", app="x"))]
    await signer.shows("d")
    assert names(await signer.read("?app=x")) == ["d"]


async def test_first_requests_share_one_poll_and_wait_for_no_slow_source(source, finder):
    go = asyncio.Event()

    async def late(request):
        await go.wait()
        return web.json_response([entry(runner("a"))])

    only = source(late)
    hanging = source(lambda request: asyncio.Event().wait())
    signer = await finder(hanging, only, discovery_refresh_interval="1h")
    waiting = asyncio.gather(*(signer.read() for _ in range(5)))

    async def all_wait():
        labels = {"operation": "discover_orchestrators"}
        return await signer.metric("http_requests_in_flight", **labels) == 5

    await eventually(all_wait)
    go.set()
    assert [names(listing) for listing in await waiting] == [["a"]] * 5
    assert len(only.requests) == 1
    assert await signer.metric("signer_discovery_source_failures") == 0


async def test_requests_that_wait_for_a_first_poll_leave_room_for_payments(source, finder, http):
    signer = await finder(source(lambda request: asyncio.Event().wait()))
    requests = [asyncio.create_task(signer.get()) for _ in range(80)]
    await eventually(lambda: sum(request.done() for request in requests) >= 48)
    assert (await Signer(signer.gateway, http).pay()).status == 200
    assert await signer.metric("refusals_total", reason="busy") is None
    for request in requests:
        request.cancel()


async def test_it_answers_503_exactly_while_it_has_no_inventory(source, finder):
    only = source(500)
    signer = await finder(only, discovery_max_failed_refreshes=1)
    response = await signer.get()
    assert response.status == 503 and (await response.json())["error"]["message"]
    only.answer = []
    await signer.shows()
    only.answer = 500

    await eventually(signer.unavailable)
    response = await (await finder()).get()
    assert response.status == 503 and (await response.json())["error"]["message"]


async def test_last_seen_is_that_of_the_first_source_to_list_the_address(source, finder):
    first, second = source([entry(runner("a"))]), source([entry(runner("b"))])
    signer = await finder(first, second, discovery_max_failed_refreshes=10_000)
    await signer.shows("a", "b")
    first.answer = 500
    await first.polled()
    second.answer = [entry(runner("c"))]
    (before,) = await signer.shows("a", "c")
    second.answer = [entry(runner("d"))]
    (after,) = await signer.shows("a", "d")
    assert after["last_seen"] == before["last_seen"] < after["runners"][1]["observed_at"]


@pytest.mark.parametrize(("hops", "status"), [(10, 200), (11, 503)])
async def test_ten_redirects_are_followed(source, finder, hops, status):
    async def hop(request):
        if (done := int(request.query.get("n", 0))) < hops:
            raise web.HTTPFound(f"?n={done + 1}")
        return web.json_response([])

    assert (await (await finder(source(hop))).get()).status == status


async def test_a_redirect_needs_a_grant_of_its_own(source, finder, app, orchestrator):
    other = await orchestrator()

    async def away(request):
        raise web.HTTPFound(f"{other.url}/discovery")

    assert (await (await finder(source(away), discovery_grants=[app.address])).get()).status == 503
    assert not await other.metric("http_requests_total", operation="discovery")
    assert await (await finder(source(away))).read() == []


async def test_grants_do_not_restrict_the_urls_that_are_listed(source, finder, app, orchestrator):
    ungranted = (await orchestrator()).url
    only = source([entry(runner("a", url=f"{ungranted}/a"), address=ungranted)])
    (listed,) = await (await finder(only, discovery_grants=[app.address])).read()
    assert (listed["address"], listed["runners"][0]["url"]) == (ungranted, f"{ungranted}/a")


async def test_a_webhook_supplies_keeps_and_clears_the_sources(source, finder):
    one, two = source([entry(runner("a"))]), source([entry(runner("b"))])
    listed = [{"address": f"{each.url}/discovery?key=hunter2"} for each in (one, two)]
    webhook = source([*listed, listed[0], {"address": "nonsense"}, 5])
    signer = await finder(
        orchestrator_webhook=f"{webhook.url}/discovery",
        orchestrator_webhook_headers="Authorization: Bearer t",
        orchestrator_webhook_refresh_interval="50ms",
    )
    assert names(await signer.read())
    await signer.shows("a", "b")
    assert webhook.requests[0].headers["Authorization"] == "Bearer t"
    assert (one.requests[0].query["key"], one.requests[0].headers.get("Authorization")) == (
        "hunter2",
        None,
    )
    for webhook.answer in (500, b"{}", [{"address": "nonsense"}]):
        await webhook.polled()
        assert names(await signer.read()) == ["a", "b"]
    webhook.answer = (json.dumps(listed[1:]) + "\r\n").encode("utf-8-sig")
    await signer.shows("b")
    assert await signer.metric("signer_discovery_cached_runners", source_index="0") is None
    assert await signer.metric("signer_discovery_cached_runners", source_index="1") == 1
    webhook.answer = []
    await eventually(signer.unavailable)


async def test_a_hook_sees_the_signers_role_and_filters_apply_to_its_result(source, finder):
    class Rename:
        @hookimpl
        def discover(self, runners, role):
            for record in runners:
                record["app"] = role

    signer = await finder(source([entry(runner("a"))]), plugins=[Rename()])
    assert names(await signer.read("?app=signer")) == ["a"]


async def test_unusable_webhook_settings_say_what_to_change(source, finder):
    url = source([]).url
    for settings, advice in (
        ({"orchestrator_webhook": url, "orchestrators": [url]}, "not both"),
        ({"orchestrator_webhook_headers": "A: b"}, "needs orchestrator_webhook_file"),
        ({"orchestrator_webhook": url.replace("//", "//a:b@")}, "no user name"),
    ):
        with pytest.raises(ConfigError, match=advice):
            await finder(**settings)
