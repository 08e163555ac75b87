import asyncio
import gzip
import json

import pytest
from aiohttp import web

from ce_gateway import ConfigError, hookimpl
from ce_gateway.gateway import load_config
from tests.discovery.conftest import ago, entry, names, runner
from tests.support.programs import free_port
from tests.support.waiting import eventually


async def test_runners_of_real_orchestrators_are_listed_freest_first_after_the_nodes(
    orchestrator, discovery
):
    first, second = await orchestrator(), await orchestrator()
    await first.register(runner_id="a", capacity=1)
    await first.register(runner_id="b", capacity=5)
    await second.register(runner_id="c")
    service = await discovery(nodes=[first.url + "/", second.url, first.url])
    nodes, *entries = await service.shows("session", "session", "session")
    assert [node["url"] for node in nodes["nodes"]] == [first.url, second.url]
    assert all(node["queried_at"].endswith("Z") for node in nodes["nodes"])
    assert [each["address"] for each in entries] == [first.url, second.url]
    assert [r["capacity"] for r in entries[0]["runners"]] == [5, 1]


class Passive:
    @hookimpl
    def discover(self, runners):
        return runners


@pytest.mark.parametrize("plugins", [(), (Passive(),)], ids=["no hook", "hook"])
async def test_unknown_fields_and_number_text_are_kept(source, discovery, plugins):
    record = (
        '{"url":"https://o.test/a","app":"é","observed_at":"NOW","price_info":'
        '{"price":123456789012345678901234567890,"price_usd":0.0002777777777777777777777777778}'
        ',"x":[1e-05,1.10,2E+3,{"y":null}]}'
    ).replace("NOW", ago(0).replace("Z", "123+00:00"))
    body = f'[{{"address":"https://o.test","runners":[{record}]}}]'.encode()
    service = await discovery(source(body), plugins=plugins)
    await service.shows("a")
    assert record in await (await service.get()).text()


async def test_the_newest_duplicate_wins_with_its_address_and_ties_keep_the_first(
    source, discovery
):
    tie = ago(5)[:19]
    one = source(
        [
            entry(
                runner("moved", 9),
                runner("tie", observed_at=f"{tie}Z", version="first"),
                runner("fine", observed_at=f"{tie}.000000001Z"),
                address="https://one.test",
            ),
            entry(runner("lost", 9), address="https://emptied.test"),
        ]
    )
    two = source(
        [
            entry(
                runner("moved", 1),
                runner("tie", observed_at=f"{tie}.0+00:00"),
                runner("fine", observed_at=f"{tie}.000000002Z"),
                runner("lost", 1),
                address="https://two.test",
            ),
            entry(runner("more"), address="https://one.test"),
        ]
    )
    _, *entries = await (await discovery(one, two)).shows("tie", "more", "moved", "fine", "lost")
    assert [each["address"] for each in entries] == ["https://one.test", "https://two.test"]
    assert entries[0]["runners"][0]["version"] == "first"


async def test_invalid_records_and_entries_are_skipped_one_by_one(source, discovery):
    bad = [
        *(runner("t", observed_at=t) for t in (None, "", 5, ago(0)[:19], "2026-13-01T00:00:00Z")),
        *(runner("u", url=url) for url in ("/apps", "ftp://o.test/u", " https://o.test/u", 1)),
        runner("future", -120),
        runner("no-app", app=""),
        runner("typed", capacity="3"),
        runner("gpu", gpu={"name": 7}),
        runner("deep", x=json.loads("[" * 40 + "]" * 40)),
        *(runner("poison", x=mark) for mark in ("@utf8", "@digits", "@exponent")),
        None,
        7,
    ]
    entries = [
        "text",
        {"address": "https://o.test", "runners": 3},
        *(entry(runner("e"), address=a) for a in ("o.test", "https://u@o.test", "https://o?q", 5)),
        entry(*bad, runner("soon", -20), runner("good", gpu=None)),
    ]
    body = json.dumps(entries).encode().replace(b"@utf8", b"\xff")
    body = body.replace(b'"@digits"', b"9" * 5000).replace(b'"@exponent"', b"1e" + b"9" * 30)
    assert names(await (await discovery(source(body))).shows("soon", "good")) == ["soon", "good"]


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
    "huge": b"[" + b" " * (1 << 20) + b"]",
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


async def test_undated_records_are_stamped_only_on_request(source, discovery, caplog):
    legacy = source([entry({"url": "https://o.test/a", "app": "e"}, runner("b", observed_at="x"))])
    strict = await discovery(legacy)
    await legacy.polled()
    assert await strict.read() == []
    assert "go-livepeer" in caplog.text
    nodes, listed = await (await discovery(legacy, accept_undated=True)).shows("a")
    assert listed["runners"][0]["observed_at"] == nodes["nodes"][0]["queried_at"]


async def test_a_private_source_needs_a_grant(source, discovery, caplog):
    only = source([entry(runner("a"))])
    service = await discovery(only, grants=[])
    await eventually(lambda: service.metric("discovery_source_failures"))
    assert not only.requests
    assert "discovery.grants" in caplog.text
    assert (await service.http.get(f"{service.gateway.urls['admin']}/readyz")).status == 200


async def test_either_half_of_the_listing_can_be_turned_off(source, discovery):
    only, unused = source([entry(runner("a"))]), source([])
    silent = await discovery(unused, advertise_nodes=False, advertise_runners=False)
    (runners,) = await (await discovery(only, advertise_nodes=False)).shows("a")
    (nodes,) = await eventually((await discovery(only, advertise_runners=False)).read)
    assert (list(runners), list(nodes)) == (["address", "runners"], ["nodes"])
    assert (await silent.read(), unused.requests) == ([], [])


async def test_a_hook_edits_each_address_and_its_failure_hides_only_that_one(source, discovery):
    calls = []

    class Policy:
        @hookimpl
        async def discover(self, runners, address, role):
            calls.append(role)
            if address == "https://raises.test":
                raise RuntimeError
            if address == "https://junk.test":
                return [{"url": object()}]
            return [*reversed(runners[1:]), runner("added")]

    listed = [
        entry(runner("x"), address="https://raises.test"),
        entry(runner("y"), address="https://junk.test"),
        entry(runner("a"), runner("b"), runner("c")),
    ]
    service = await discovery(source(listed), plugins=[Policy()], refresh_interval="1h")
    await service.shows("c", "b", "added")
    await service.read()
    assert calls == ["discovery"] * 3


async def test_a_listing_over_one_mebibyte_is_served_with_one_warning(source, discovery, caplog):
    sources = [source([entry(runner(name, metadata="m" * 600_000))]) for name in "ab"]
    await (await discovery(*sources)).shows("a", "b")
    await sources[0].polled()
    assert caplog.text.count("over 1 MiB") == 1


@pytest.mark.parametrize(
    ("settings", "advice"),
    [
        ({"nodes": ["orch.test:8935"]}, "absolute http"),
        ({"nodes": ["https://orch.test/?key=1"]}, "no user name, query"),
        ({"nodes": [f"https://{n}.test" for n in range(1001)]}, "at most 1000"),
        ({"max_age": "1m"}, "longer than refresh_interval"),
    ],
)
def test_a_bad_setting_says_what_to_change(settings, advice):
    with pytest.raises(ConfigError, match=advice):
        load_config(None, {"discovery": settings})
