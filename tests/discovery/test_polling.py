"""Sources that fail, hang, empty and age."""

import asyncio
import gzip
from datetime import UTC, datetime

import pytest
from aiohttp import web

from tests.discovery.conftest import entry, names, runner
from tests.support.programs import free_port
from tests.support.waiting import eventually


async def redirect(request):
    raise web.HTTPFound("/source0/discovery")


async def bomb(request):
    body = gzip.compress(b"[" + b" " * (20 << 20) + b"]")
    return web.Response(body=body, headers={"Content-Encoding": "gzip"})


FAILURES = {
    "status": 500,
    "not json": b"<html>",
    "not an array": {"address": "https://o.test"},
    "no address": [{"runners": []}],
    "no valid runner": [entry({"url": "https://o.test/x", "app": "echo"})],
    "huge": b"[" + b" " * (8 << 20) + b"]",
    "huge when inflated": bomb,
    "too many": [entry(*[0] * 20_001, runner("x"))],
    "deep": b"[" * 100_000,
    "redirect": redirect,
}


@pytest.mark.parametrize("failure", FAILURES)
async def test_a_failing_source_keeps_its_inventory_and_leaves_the_others_alone(
    source, discovery, failure
):
    good, bad = source([entry(runner("a"))]), source([entry(runner("b"))])
    service = await discovery(good, bad, max_failed_refreshes=10_000)
    await service.shows("a", "b")
    bad.answer = FAILURES[failure]
    await eventually(lambda: service.metric("discovery_source_state", state="retained"))
    good.answer = [entry(runner("c"))]
    before = await service.shows("c", "b")
    await bad.polled()
    assert (await service.read())[0]["nodes"][1] == before[0]["nodes"][1]
    assert await service.metric("discovery_source_failures", source_index="0") == 0


@pytest.mark.parametrize("limit", [0, 3])
async def test_a_source_is_evicted_at_the_limit_and_may_return(source, discovery, limit):
    answers = asyncio.Queue()
    only = source([entry(runner("a"))])
    service = await discovery(only, max_failed_refreshes=limit)
    await service.shows("a")
    only.answer = lambda request: answers.get()
    for failures in range(1, max(limit, 1) + 1):
        assert names(await service.read()) == ["a"]
        answers.put_nowait(web.Response(status=500))

        async def counted(failures=failures):
            return await service.metric("discovery_source_failures") == failures

        await eventually(counted)
    assert await service.metric("discovery_source_state", state="evicted") == 1
    assert await service.shows() == []
    answers.put_nowait(web.json_response([entry(runner("b"))]))
    await service.shows("b")


@pytest.mark.parametrize("empty", [[], [entry()], [{"nodes": [{"url": "https://n.test"}]}]])
async def test_an_empty_answer_replaces_the_inventory(source, discovery, empty):
    only = source([entry(runner("a"))])
    service = await discovery(only, max_failed_refreshes=10_000)
    await service.shows("a")
    only.answer = empty
    (nodes,) = await service.shows()
    assert [node["url"] for node in nodes["nodes"]] == [only.url]


async def test_sources_that_hang_delay_nobody(source, discovery):
    hanging = [source(lambda request: asyncio.Event().wait()) for _ in range(30)]
    service = await discovery(*hanging, source([entry(runner("a"))]), refresh_interval="1h")
    await service.shows("a")
    assert await service.metric("discovery_refreshes_total", outcome="error") == 0
    await eventually(lambda: service.metric("discovery_refreshes_total", outcome="error"))


@pytest.mark.parametrize("nothing", [503, [entry()]], ids=["down", "empty"])
async def test_it_retries_quickly_only_while_it_has_nothing(source, discovery, nothing):
    only = source(nothing)
    service = await discovery(only, refresh_interval="1h")
    await only.polled()
    only.answer = [entry(runner("a"))]
    await service.shows("a")
    polls = len(only.requests)
    for _ in range(20):
        await service.read()
        await asyncio.sleep(0.06)
    assert len(only.requests) == polls


async def test_collectors_that_poll_each_other_drop_a_dead_runner(source, discovery):
    async def alive(request):
        return web.json_response([entry(runner("a"))])

    origin, port = source(alive), free_port()
    second = await discovery(nodes=[f"http://127.0.0.1:{port}"], max_age="2s")
    nodes = [origin.url, second.url.removesuffix("/discovery")]
    first = await discovery(nodes=nodes, listen=f"127.0.0.1:{port}", max_age="2s")
    await second.shows("a")
    origin.answer = [entry()]
    assert len((await first.shows())[0]["nodes"]) == 2
    await second.shows()


async def test_a_record_ages_out_between_polls(source, discovery):
    only = source([entry(runner("old", 7197), runner("new"))])
    service = await discovery(only, refresh_interval="1h", max_age="2h")
    await service.shows("old", "new")
    await service.shows("new")
    assert len(only.requests) == 1


async def test_a_private_source_needs_a_grant(source, discovery, caplog):
    only = source([entry(runner("a"))])
    service = await discovery(only, grants=[])
    await eventually(lambda: service.metric("discovery_source_failures"))
    assert not only.requests
    assert "discovery.grants" in caplog.text
    assert (await service.http.get(f"{service.gateway.urls['admin']}/readyz")).status == 200


async def test_a_listing_dates_each_source_by_its_last_good_poll(source, discovery, finder):
    only, began = source([entry(runner("a", 100))]), datetime.now(UTC)
    service, signer = await discovery(only, source(500)), await finder(only)
    for name in "ab":
        only.answer = [entry(runner(name, 100))]
        (node,) = (await service.shows(name))[0]["nodes"]
        (listed,) = await signer.shows(name)
        for stamp in node["queried_at"], listed["last_seen"]:
            assert stamp.endswith("Z")
            assert began <= datetime.fromisoformat(stamp) <= datetime.now(UTC)
        began = datetime.now(UTC)
