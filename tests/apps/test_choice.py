"""Which runner gets a call."""

import json

import pytest

from ce_gateway import hookimpl
from tests.payments.test_billing import FIXED
from tests.support.books import Rail, charges, paying, settled_books
from tests.support.orchestrator import BOOTSTRAP
from tests.support.waiting import eventually

TAKES_HEARTBEATS = {"bootstrap_secret": BOOTSTRAP, "runner_grants": ["127.0.0.1"]}


class ByHeader:
    @hookimpl
    def requestheaders(self, flow):
        flow.affinity = flow.request.headers.get("Conversation")


async def hold(chat, fleet, count, **options):
    calls = []
    for _ in range(count):
        before = sum(len(box.held) for box in fleet)
        calls.append(chat.send("/hold", **options))
        await eventually(lambda n=before: sum(len(box.held) for box in fleet) > n)
    return calls


async def test_idle_runners_take_turns(front, boxes):
    chat = await front([box.listed() for box in await boxes("abc")])
    assert [(await chat.send()).said for _ in range(6)] == list("abcabc")


async def test_the_least_busy_runner_is_that_with_the_smallest_share_in_use(front, boxes):
    fleet = small, large = await boxes("ab")
    await hold(await front([small.listed(2), large.listed(6)]), fleet, 4)
    assert (len(small.held), len(large.held)) == (1, 3)


async def test_a_conversation_returns_to_its_runner_unless_that_is_much_busier(front, boxes):
    fleet = a, b = await boxes("ab")
    chat, ours = await front([a.listed(4), b.listed(4)], ByHeader()), {"Conversation": "1"}
    assert await chat.served_by(4, headers=ours) == {"a": 4}
    await hold(chat, fleet, 4, headers=ours)
    assert (len(a.held), len(b.held)) == (3, 1)
    a.let_go()
    assert await chat.served_by(2, headers=ours) == {"b": 2}


async def test_a_conversation_leaves_a_runner_that_is_full(front, boxes):
    fleet = await boxes("ab")
    chat = await front([box.listed() for box in fleet], ByHeader())
    await hold(chat, fleet, 2, headers={"Conversation": "1"})
    assert [len(box.held) for box in fleet] == [1, 1]


async def test_a_plugin_orders_and_narrows_the_runners(front, boxes):
    class Prefers:
        @hookimpl
        async def choose_runners(self, flow, runners):
            wanted = flow.request.headers.get("Want")
            by_id = {each.id: each for each in runners}
            return wanted and [by_id[name] for name in wanted if name in by_id]

    fleet = _, b, _ = await boxes("abc")
    chat = await front([box.listed() for box in fleet], Prefers())
    assert await chat.served_by(3) == {"a": 1, "b": 1, "c": 1}
    assert await chat.served_by(3, headers={"Want": "cb"}) == {"c": 3}
    await hold(chat, fleet, 2, headers={"Want": "cb"})
    third = await chat.queued(headers={"Want": "cb"})
    assert (await chat.send()).said == "a"
    b.let_go()
    assert (await third).said == "b"
    assert (await chat.send(headers={"Want": "z"})).refusal == "runner_down"


async def test_a_pool_bounds_its_runners_together(front, boxes):
    fleet = a, b, c = await boxes("abc")
    pools = {"pools": {"gpu": {"capacity": 1, "runners": ["a", "b"]}}}
    chat = await front([box.listed() for box in fleet], orchestrator=pools)
    await hold(chat, fleet, 2)
    waiting = await chat.queued()
    assert (len(a.held), len(b.held), len(c.held)) == (1, 0, 1)
    a.let_go()
    assert (await waiting).said in ("a", "b")


async def test_file_and_heartbeat_runners_join_their_app_at_its_price(front, boxes, http, tmp_path):
    listed, filed, beating = await boxes("abc")
    shared = {"app": "chat", "mode": "single-shot"}
    entry = {"label": "b", "routing": "label", "runner_url": filed.url, "paths": ["/v1"], **shared}
    (file := tmp_path / "runners.json").write_text(json.dumps({"runners": [entry]}))
    settings = TAKES_HEARTBEATS | {"runners_file": file}
    chat = await front([listed.listed()], Rail(), orchestrator=settings, **FIXED)
    beat = {"runner_id": "c", "runner_url": beating.url, **shared}
    url = f"{chat.url}/_ce/runners/heartbeat"
    assert (await http.post(url, json=beat, headers={"Authorization": BOOTSTRAP})).status == 200
    for path, names in (("/v1/x", "abc"), ("/other", "aacc")):
        said = [(await chat.send(path, headers=paying(100))).said for _ in names]
        assert "".join(sorted(said)) == names
    assert (await chat.send("/_ce/apps/c/app")).status == 402
    await settled_books(chat)
    entries = await charges(chat.gateway.store)
    assert {(each["app"], each["amount"]) for each in entries} == {("chat", "100")}
    assert sorted(each["runner"] for each in entries) == list("aaabccc")


async def test_an_app_may_wait_for_its_first_heartbeat(front):
    chat = await front([], orchestrator=TAKES_HEARTBEATS)
    assert ((answer := await chat.send()).status, answer.refusal) == (503, "runner_down")
    ready = await chat.http.get(f"{chat.gateway.urls['admin']}/readyz")
    assert (ready.status, (await ready.json())["failing"]) == (
        200,
        {"app chat": "no runner has registered"},
    )


@pytest.mark.parametrize("dead", "ab")
async def test_a_challenge_is_good_on_any_runner(front, boxes, dead):
    fleet = {box.name: box for box in await boxes("ab")}
    chat = await front([box.listed() for box in fleet.values()], Rail(), **FIXED)
    manifest = json.loads((await chat.send()).said)["manifest"]
    await fleet.pop(dead).kill()
    assert (await chat.send(headers=paying(100, manifest=manifest))).said == min(fleet)
