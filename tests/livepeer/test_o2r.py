import asyncio

from tests.support.waiting import eventually


async def read(http, url, index):
    response = await http.get(f"{url}/{index}")
    assert (response.status, response.headers["Lp-Trickle-Seq"]) == (200, str(index))
    return await response.json()


async def events(http, url, count):
    found, index = [], 0
    while len(found) < count:
        message = await read(http, url, index)
        found += [message] if "event" in message else []
        index += 1
    return found


async def test_the_runner_hears_of_each_session_and_why_it_ended(orchestrator, http):
    orch = await orchestrator()
    url = (await orch.register())["o2r"]["url"]
    heard = asyncio.create_task(events(http, url, 2))
    session = await orch.reserve()
    token = (await (await session.get()).json())["headers"]["Livepeer-Session-Token"]
    await session.stop()
    reserved, released = await heard
    assert reserved.pop("timestamp").endswith("Z") and released.pop("timestamp").endswith("Z")
    assert reserved.pop("app_id") == released.pop("app_id") == "r1"
    assert reserved == {"event": "reserved", "session": session.session_id, "session_token": token}
    assert released == {"event": "released", "session": session.session_id, "reason": "client_stop"}


async def test_a_burst_of_500_sessions_loses_no_event(orchestrator, http):
    orch = await orchestrator(heartbeat_ttl="1h")
    url = (await orch.register(capacity=500))["o2r"]["url"]
    sessions = await asyncio.gather(*(orch.reserve() for _ in range(500)))
    await asyncio.gather(*(session.stop() for session in sessions))
    heard = await events(http, url, 1000)
    ids = sorted(session.session_id for session in sessions)
    for half, name in ((heard[:500], "reserved"), (heard[500:], "released")):
        assert sorted(each["session"] for each in half if each["event"] == name) == ids


async def test_single_shot_calls_are_announced_too(orchestrator, http):
    orch = await orchestrator()
    url = (await orch.register(mode="single-shot"))["o2r"]["url"]
    await orch.call()
    assert [each.get("reason") for each in await events(http, url, 2)] == [None, "completed"]


async def test_a_quiet_channel_is_kept_alive(orchestrator, http, monkeypatch):
    monkeypatch.setattr("ce_gateway.orchestrator.service.KEEP_ALIVE_SECONDS", 0.05)
    orch = await orchestrator()
    url = (await orch.register())["o2r"]["url"]
    assert [await read(http, url, index) for index in range(3)] == [{"keep": "alive"}] * 3


async def test_only_the_orchestrator_writes_the_channel(orchestrator, http):
    orch = await orchestrator()
    url = (await orch.register())["o2r"]["url"]
    assert (await http.post(f"{url}/0", json={"event": "reserved"})).status == 405
    assert (await http.delete(url)).status == 405


async def test_a_departing_runner_hears_of_its_sessions_and_then_the_end(orchestrator, http):
    orch = await orchestrator()
    reply = await orch.register()
    await orch.reserve()
    headers = {"Authorization": reply["heartbeat_secret"]}
    await http.post(f"{orch.url}/runners/r1/unregister", headers=headers)
    assert (await events(http, reply["o2r"]["url"], 2))[1]["reason"] == "runner_unregistered"

    async def closed():
        return (await http.get(f"{reply['o2r']['url']}/next")).status == 404

    await eventually(closed)
