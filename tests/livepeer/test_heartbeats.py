import asyncio
import re
import sys
from datetime import UTC, datetime, timedelta

import pytest

from tests.support.orchestrator import BOOTSTRAP
from tests.support.waiting import eventually


async def test_a_first_heartbeat_registers_and_hands_out_credentials(orchestrator):
    orch = await orchestrator(heartbeat_interval="1500ms", heartbeat_ttl="1m")
    reply = await orch.register(runner_id=None)
    runner_id, o2r = reply["runner_id"], reply["o2r"]
    assert re.fullmatch(r"runner_[a-z2-7]{8}", runner_id)
    assert re.fullmatch(r"[a-z2-7]{52}", reply["heartbeat_secret"])
    assert re.fullmatch(rf"{runner_id}-[a-z2-7]{{16}}-o2r", o2r["channel_name"])
    assert o2r["url"] == f"{orch.url}/ai/trickle/{o2r['channel_name']}"
    assert (o2r["name"], o2r["mime_type"]) == ("o2r", "application/json")
    assert (reply["heartbeat_interval"], reply["heartbeat_ttl"]) == ("1500ms", "60s")
    assert (reply["orchestrator"], reply["session_ids"]) == (orch.url, [])


async def test_a_later_heartbeat_replaces_the_registration_and_lists_sessions(orchestrator):
    orch = await orchestrator()
    secret = (await orch.register(version="1", capacity=2))["heartbeat_secret"]
    session = await orch.reserve()
    reply = await orch.register(secret=secret, app="other", session_ids=["ignored"])
    assert reply["session_ids"] == [session.session_id]
    assert not reply.keys() & {"heartbeat_secret", "o2r"}
    (listed,) = await orch.runners()
    assert (listed["app"], listed["capacity"], "version" in listed) == ("other", 1, False)


async def test_only_a_runners_own_secret_updates_it(orchestrator):
    orch = await orchestrator()
    await orch.register()
    other = (await orch.register(runner_id="r2"))["heartbeat_secret"]
    for secret in (BOOTSTRAP, other, "", f"Bearer {BOOTSTRAP}"):
        assert (await orch.heartbeat(secret)).status == 401
    assert (await orch.heartbeat(other, runner_id="new")).status == 401


async def test_a_stranger_is_refused_before_the_body_is_parsed(orchestrator, http):
    orch = await orchestrator()
    assert (await http.post(f"{orch.url}/runners/heartbeat", data=b"{")).status == 401


async def test_without_a_bootstrap_secret_nobody_registers(orchestrator):
    orch = await orchestrator(bootstrap_secret=None)
    assert (await orch.heartbeat("")).status == 401


async def test_an_expired_runner_loses_its_sessions_and_registers_anew(orchestrator):
    orch = await orchestrator()
    secret = (await orch.register())["heartbeat_secret"]
    session = await orch.reserve()
    await orch.skip(20)
    assert len(await orch.runners()) == 1
    await orch.skip(11)
    assert await orch.runners() == []
    assert await eventually(session.end_reason) == "runner_expired"
    assert (await orch.heartbeat(secret)).status == 401
    assert (await orch.register())["heartbeat_secret"] != secret
    await orch.reserve()


async def test_unregistering_takes_the_runners_own_secret(orchestrator, http):
    orch = await orchestrator()
    secret = (await orch.register())["heartbeat_secret"]
    session = await orch.reserve()
    assert await orch.metric("runner_registered", runner_id="r1") == 1

    async def unregister(credential):
        url = f"{orch.url}/runners/r1/unregister"
        return (await http.post(url, headers={"Authorization": credential})).status

    other = (await orch.register(runner_id="r2"))["heartbeat_secret"]
    assert [await unregister(each) for each in (BOOTSTRAP, other, "")] == [401] * 3
    assert [await unregister(secret) for _ in range(2)] == [200, 404]
    assert await session.end_reason() == "runner_unregistered"
    assert await orch.metric("session_releases_total", reason="runner_unregistered") == 1
    assert 'runner_id="r1"' not in await (await http.get(f"{orch.admin_url}/metrics")).text()


async def test_the_runner_limit_answers_503(orchestrator):
    orch = await orchestrator(max_runners=2)
    answers = await asyncio.gather(*(orch.heartbeat(runner_id=f"r{n}") for n in range(4)))
    assert sorted(answer.status for answer in answers) == [200, 200, 503, 503]


BAD_FIELDS = [
    ({"runner_id": "a/b"}, "runner_id"),
    ({"runner_id": 7}, "runner_id"),
    ({"runner_url": None}, "runner_url"),
    ({"runner_url": "ftp://host"}, "runner_url"),
    ({"runner_url": "http://host/a b"}, "runner_url"),
    ({"runner_url": "http://host:99999"}, "runner_url"),
    ({"runner_url": "http://[::1]@/a"}, "runner_url"),
    ({"app": " "}, "app"),
    ({"app": "a\nb"}, "app"),
    ({"mode": "batch"}, "mode"),
    ({"capacity": 10001}, "capacity"),
    ({"capacity": -1}, "capacity"),
    ({"capacity": "2"}, "capacity"),
    ({"gpu": -1}, "gpu"),
    ({"gpu": {"vram_mb": -1}}, "vram_mb"),
    ({"pool": "nowhere"}, "pool"),
    ({"price_info": {"price": -1}}, "price"),
    ({"price_info": {"price": "NaN"}}, "price"),
    ({"price_info": {"price": "1e999999"}}, "price"),
    ({"price_info": {"price": True}}, "price"),
    ({"price_info": {"price": 1, "unit": "720p"}}, "unit"),
    ({"price_info": {"price": 1, "currency": "eur"}}, "currency"),
]


async def test_a_bad_field_gets_a_400_that_names_it(orchestrator):
    orch = await orchestrator()
    for fields, named in BAD_FIELDS:
        response = await orch.heartbeat(**fields)
        assert (response.status, named in (await response.json())["error"]) == (400, True), fields
    assert await orch.runners() == []


@pytest.mark.parametrize(
    ("body", "cause"),
    [
        (b"{", "JSON"),
        (b"{} {}", "JSON"),
        (b'{"app": "\xff"}', "JSON"),
        (b'{"x": 1e99999999999999999999}', "JSON"),
        (b"[]", "object"),
        (b'{"x":' + b"[" * 100_000, "nested"),
        (b" " * (1 << 20) + b"{}", "larger"),
    ],
    ids=["cut", "two", "bytes", "exponent", "list", "deep", "huge"],
)
async def test_a_bad_body_gets_a_400_that_names_the_cause(orchestrator, http, body, cause):
    orch = await orchestrator()

    async def pieces():
        yield body

    url, headers = f"{orch.url}/runners/heartbeat", {"Authorization": BOOTSTRAP}
    response = await http.post(url, data=pieces(), headers=headers)
    assert (response.status, cause in await response.text()) == (400, True)


async def test_discovery_describes_runners_and_lists_the_freest_first(orchestrator, http):
    orch = await orchestrator()
    assert await (await http.get(f"{orch.url}/discovery?app=x")).json() == [
        {"address": orch.url, "runners": []}
    ]
    price = {"price": 1e-05, "currency": " USD ", "unit": "Fixed"}
    await orch.register(runner_id="a", capacity=0, gpu=3, metadata="m", price_info=price)
    await orch.register(runner_id="b", capacity=3, mode="single_shot", gpu={"name": "L4"})
    await orch.register(runner_id="c", capacity=9, status="warming")
    await orch.reserve("a")
    b, a = await orch.runners()
    assert re.fullmatch(r"\d{4}-\d\d-\d\dT[\d:.]+Z", a.pop("observed_at"))
    assert a == {
        "url": f"{orch.url}/apps/a/session",
        "app": "echo",
        "mode": "persistent",
        "capacity": 1,
        "capacity_used": 1,
        "capacity_available": 0,
        "metadata": "m",
        "gpu": {"id": "3"},
    }
    assert (b["url"], b["gpu"]) == (f"{orch.url}/apps/b/app", {"name": "L4"})


async def test_discovery_stamps_a_runner_at_the_time_of_each_answer(orchestrator):
    orch = await orchestrator()
    await orch.register()
    for _ in range(2):
        await asyncio.sleep(0.01)
        asked = datetime.now(UTC) - timedelta(milliseconds=1)
        (runner,) = await orch.runners()
        assert asked <= datetime.fromisoformat(runner["observed_at"]) <= datetime.now(UTC)


async def test_deep_json_is_refused_after_a_library_raises_the_recursion_limit(orchestrator, http):
    orch = await orchestrator()
    sys.setrecursionlimit(1_000_000)
    url, headers = f"{orch.url}/runners/heartbeat", {"Authorization": BOOTSTRAP}
    assert (await http.post(url, data=b"[" * 500_000, headers=headers)).status == 400
