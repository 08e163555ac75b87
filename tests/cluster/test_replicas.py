"""Replicas with no sticky routing: each step of a test goes to whichever it names."""

import asyncio
import signal
from contextlib import suppress

import aiohttp
import pytest

from ce_gateway import hookimpl
from ce_gateway.gateway import Gateway, load_config
from ce_gateway.proxy.headers import RELAY
from ce_gateway_valkey.replica import join
from ce_gateway_valkey.settings import ClusterSettings
from tests.support.admin import Operator
from tests.support.orchestrator import BOOTSTRAP, Orchestrator
from tests.support.programs import EXAMPLES, free_port
from tests.support.waiting import eventually

PREPAID = {"X-Prepaid-Key": "key"}
LIVE = {"price": "36", "unit": "hour"}


@pytest.fixture
def replica(orchestrator, valkey):
    def replica(cluster=None, **settings):
        sections = valkey.sections(**cluster or {}) | {"prepaid": {"balances": "key 100000"}}
        settings = {"heartbeat_ttl": "1h", "session_proxy_grants": ["127.0.0.1"]} | settings
        return orchestrator(EXAMPLES / "prepaid.py", sections=sections, **settings)

    return replica


@pytest.fixture
async def mortal(spawn, valkey, http, app):
    """A replica in a process of its own."""
    settings = {"listen": "127.0.0.1:0", "runner_grants": ["127.0.0.1"], "heartbeat_ttl": "1h"}
    env = {"CE_GATEWAY_ORCHESTRATOR__BOOTSTRAP_SECRET": BOOTSTRAP}
    process = await spawn(valkey.sections() | {"orchestrator": settings}, env=env)
    return Orchestrator(process.urls, http, app, process)


def via(replica, url):
    return f"{replica.url}/{url.split('/', 3)[3]}"


async def read_to_end(response):
    with suppress(aiohttp.ClientError):
        await asyncio.wait_for(response.read(), 20)


async def test_any_replica_serves_any_step_at_once(replica, http):
    a, b, c = [await replica() for _ in range(3)]
    runner = await a.register(price_info=LIVE, proxy=True)
    assert (await b.heartbeat(runner["heartbeat_secret"], price_info=LIVE)).status == 200
    session = await c.reserve(headers=PREPAID)
    assert (
        await http.post(via(a, session.control_url) + "/payment", headers=PREPAID)
    ).status == 200
    seen = (await (await http.get(via(b, session.app_url))).json())["headers"]
    made = await http.post(
        via(a, seen["Livepeer-Session-Control"]) + "/proxy",
        headers={"Livepeer-Session-Token": seen["Livepeer-Session-Token"]},
    )
    assert (await http.get(via(c, (await made.json())["url"]))).status == 200
    assert (await http.post(via(b, session.control_url) + "/stop")).status == 200
    for each in a, b, c:
        events = [await (await http.get(f"{via(each, runner['o2r']['url'])}/0")).json()]
        for index in range(1, 4):
            if "released" not in str(events):
                events += [
                    await (await http.get(f"{via(each, runner['o2r']['url'])}/{index}")).json()
                ]
        assert [event["event"] for event in events if "event" in event] == ["reserved", "released"]


async def test_a_rush_on_three_replicas_fills_the_runner_exactly(replica):
    replicas = [await replica() for _ in range(3)]
    await replicas[0].register(capacity=10, price_info=LIVE)
    answers = await asyncio.gather(*(each.try_reserve(headers=PREPAID) for each in replicas * 20))
    assert sorted(answer.status for answer in answers) == [200] * 10 + [503] * 50
    (spent,) = (await replicas[0].gateway.store.scan("prepaid")).values()
    assert int(spent) == 10 * 10 * 10**6


async def test_a_stop_on_one_replica_ends_streams_on_all(replica, http, app):
    a, b, c = [await replica() for _ in range(3)]
    await a.register()
    session = await a.reserve()
    streams = [await http.get(via(each, session.app_url) + "/events") for each in (a, b, c)]
    await http.post(via(b, session.control_url) + "/stop")
    await asyncio.gather(*map(read_to_end, streams))
    await eventually(lambda: app.open_requests == 0)


async def test_requests_on_an_open_session_need_no_answer_from_valkey(replica, valkey, http):
    a, b = await replica({"timeout": "1h"}), await replica({"timeout": "1h"})
    await a.register(price_info=LIVE)
    session = await a.reserve(headers=PREPAID)
    await http.get(via(b, session.app_url))
    valkey.process.send_signal(signal.SIGSTOP)
    try:
        for each in (a, b) * 10:
            assert (await asyncio.wait_for(http.get(via(each, session.app_url)), 10)).status == 200
    finally:
        valkey.process.send_signal(signal.SIGCONT)


async def test_a_second_is_charged_once_however_many_replicas_meter_it(replica, http):
    replicas = [await replica() for _ in range(3)]
    await replicas[0].register(price_info=LIVE)
    session = await replicas[0].reserve(headers=PREPAID)
    await http.post(via(replicas[1], session.control_url) + "/payment", headers=PREPAID)
    await asyncio.gather(*(each.skip(11) for each in replicas))
    assert await session.end_reason() is None
    await asyncio.gather(*(each.skip(11) for each in replicas))
    assert await session.end_reason() == "insufficient_funds"
    assert sum([await each.metric("session_releases_total") or 0 for each in replicas]) == 1


async def test_traffic_on_one_replica_keeps_a_session_from_idling_on_another(replica, http):
    a, b = await replica(), await replica()
    await a.register()
    session = await a.reserve()
    for _ in range(6):
        assert (await http.get(via(b, session.app_url))).status == 200
        await b.skip(300)
        await b.gateway.replicas.beat()
        await a.gateway.store.sync()
        await a.skip(0)
    await a.skip(800)
    assert await session.end_reason() == "idle"


async def test_media_is_relayed_to_its_replica_and_never_stored(replica, valkey, http):
    a, b, c = [await replica() for _ in range(3)]
    await a.register()
    url = await (await a.reserve()).channel()
    media = b"moving pictures " * 50_000
    reader = asyncio.ensure_future(http.get(f"{via(c, url)}/0"))
    assert (await http.post(f"{via(b, url)}/0", data=media)).status == 200
    assert await (await reader).read() == media
    assert [len(each.gateway.orchestrator.hub.channels) for each in (a, b, c)] == [2, 1, 1]
    stored = b"".join(file.read_bytes() for file in valkey.folder.rglob("*.aof"))
    assert url.rpartition("/")[2].encode() in stored and b"moving pictures" not in stored


async def test_a_dead_replica_s_slots_duties_and_channels_pass_on(mortal, replica, http):
    await mortal.register()
    await mortal.register(runner_id="once", mode="single-shot")
    url = await (await mortal.reserve()).channel()
    for index in range(3):
        await http.post(f"{url}/{index}", data=b"old")
    other = await replica()
    await eventually(lambda: other.gateway.store.get("duty/o2r"), within=30)
    held = await mortal.call("/events", "once")
    assert (held.status, (await other.call("", "once")).status) == (200, 503)

    await mortal.gateway.kill()
    assert await (await http.get(f"{via(other, url)}/next")).text() == "3"
    await http.post(f"{via(other, url)}/3", data=b"new")
    assert await (await http.get(f"{via(other, url)}/3")).read() == b"new"

    async def slot_is_free():
        return (await other.call("", "once")).status == 200

    await eventually(slot_is_free)
    assert await other.gateway.leads("o2r")
    assert await other.metric("session_releases_total", reason="gateway_lost") == 1


async def test_one_replica_holds_a_duty_until_it_leaves(replica):
    replicas = [(await replica()).gateway for _ in range(3)]
    leading = await asyncio.gather(*(each.leads("redeem") for each in replicas))
    assert sorted(leading) == [False, False, True]
    leader = replicas.pop(leading.index(True))
    await leader.replicas.leave()
    assert await replicas[0].leads("redeem")
    assert not await replicas[1].leads("redeem")


async def test_without_valkey_streams_go_on_and_paid_work_is_refused(replica, valkey, http):
    a, b = await replica(heartbeat_ttl="6s"), await replica(heartbeat_ttl="6s")
    await a.register(price_info=LIVE, capacity=5)
    await a.register(runner_id="once", mode="single-shot")
    session = await a.reserve(headers=PREPAID)
    streams = [await session.get("/events"), await b.call("/events", "once")]
    before = a.gateway.clock.now()
    await valkey.kill()
    await eventually(lambda: a.gateway.store.fault)
    ready = await http.get(f"{a.admin_url}/readyz")
    assert ready.status == 503 and f"Valkey at 127.0.0.1:{valkey.port}" in await ready.text()
    for headers in {}, PREPAID:
        refused = await a.try_reserve(headers=headers)
        assert (refused.status, refused.headers["Retry-After"]) == (503, "1")

    # Longer than a replica may be silent, and than the runner's TTL.
    await asyncio.sleep(6.5)
    await valkey.start()
    await eventually(lambda: not (a.gateway.store.fault or b.gateway.store.fault))
    assert a.gateway.clock.now() - before < 5000
    assert (await a.try_reserve(headers=PREPAID)).status == 200
    await asyncio.sleep(1.2)
    for stream in streams:
        stream.content.read_nowait()
        assert b"data" in await stream.content.readany()


async def test_streams_end_when_the_grace_does(replica, valkey):
    a = await replica(store_grace="1s")
    await a.register()
    session = await a.reserve()
    stream = await session.get("/events")
    await valkey.kill()
    await read_to_end(stream)
    assert (await session.get()).status == 503
    await valkey.start()
    await eventually(lambda: a.gateway.store.fault is None)
    assert (await session.get()).status == 200


async def test_a_session_that_valkey_has_lost_frees_its_slot(replica):
    a = await replica()
    await a.register()
    session = await a.reserve()

    def lose(tx):
        tx.delete(f"session/{session.session_id}")
        tx.delete("slots/runner:r1")

    await a.gateway.store.transact(lose)
    assert (await session.get()).status == 404
    await a.reserve()


async def test_no_runner_may_point_at_valkey(replica, valkey):
    a = await replica()
    await a.register(mode="single-shot", runner_url=f"http://127.0.0.1:{valkey.port}")
    assert (await a.call()).status == 502
    assert await a.metric("upstream_requests_total", outcome="denied") == 1


async def test_two_replicas_with_one_url_are_told_so(replica, caplog):
    url = f"http://127.0.0.1:{free_port()}"
    for _ in range(2):
        await replica({"replica_url": url})
    await eventually(lambda: "give each its cluster.replica_url" in caplog.text)


async def test_policy_sees_a_relayed_request_once_and_a_client_cannot_pose_as_a_replica(
    orchestrator, valkey, http
):
    seen = []

    class Policy:
        @hookimpl
        def requestheaders(self, flow):
            seen.append(flow.kind)

    a, b = [await orchestrator(Policy(), sections=valkey.sections()) for _ in range(2)]
    await a.register()
    url = await (await a.reserve()).channel()
    for target, headers in (via(b, url), {}), (url, {RELAY: "guess"}), (url, {RELAY: ""}):
        seen.clear()
        assert (await http.get(f"{target}/next", headers=headers)).status == 200
        assert seen == ["trickle"]


async def test_a_listener_on_every_address_is_announced_at_the_one_that_faces_valkey(valkey):
    config = load_config(None, valkey.sections() | {"orchestrator": {"listen": "0.0.0.0:8935"}})
    store = await join(Gateway(config), config.section(ClusterSettings))
    await store.close()
    assert store.replica_url == "http://127.0.0.1:8935"


async def test_what_the_operator_does_on_one_replica_holds_on_another(replica, http):
    first, second = await replica(), await replica()
    await second.register(capacity=5)
    session, operator = await second.reserve(), Operator.of(first.gateway, http)
    await operator.ask("POST", "runners/r1/drain")
    await second.gateway.store.sync()
    assert ((await second.try_reserve()).status, (await session.get()).status) == (404, 200)
    (listed,) = (await operator.get("sessions"))["sessions"]
    await operator.ask("DELETE", f"sessions/{listed['id']}")
    await second.gateway.store.sync()
    assert await session.end_reason() == "operator_stop"
    await operator.ask("POST", "blocks", json={"address": "127.0.0.1"})
    await second.gateway.store.sync()
    assert (await second.try_reserve()).status == 403
