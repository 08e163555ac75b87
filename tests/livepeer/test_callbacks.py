import logging
import re

import pytest

from tests.support.orchestrator import BOOTSTRAP


@pytest.fixture
async def session(orchestrator, app):
    orch = await orchestrator(session_proxy_grants=[app.address])
    await orch.register()
    return await orch.reserve()


async def test_channels_are_made_once_and_deleted_by_either_name(session):
    wanted = [{"name": "in", "mime_type": "video/mp2t"}, {"name": "odd name"}]
    first, odd = (await (await session.callback("channels", {"channels": wanted})).json())[
        "channels"
    ]
    assert re.fullmatch(r"channel_[a-z2-7]{16}-in", first["channel_name"])
    assert re.fullmatch(r"channel_[a-z2-7]{16}", odd["channel_name"])
    assert odd["mime_type"] == "application/octet-stream"
    again = await session.callback("channels", {"channels": [{"name": "in", "mime_type": "a/b"}]})
    assert (await again.json())["channels"] == [first]
    names = ["in", "unknown", odd["channel_name"]]
    for deleted in (["in", odd["channel_name"]], []):
        response = await session.callback("channels", {"channels": names}, "DELETE")
        assert await response.json() == {"deleted": deleted}


async def test_bad_callbacks_are_refused(session):
    for route, body in (
        ("channels", {"channels": [{"name": ""}]}),
        ("channels", {"channels": [{"name": "a", "mime_type": "a/b\r\nX: y"}]}),
        ("channels", {"channels": [{"name": str(n)} for n in range(26)]}),
        ("channels", {}),
        ("proxy", {"target_url": "/relative"}),
    ):
        assert (await session.callback(route, body)).status == 400
    token, session.seen["Livepeer-Session-Token"] = session.seen["Livepeer-Session-Token"], "x"
    assert (await session.callback("proxy", {})).status == 401
    session.seen["Livepeer-Session-Token"] = token
    await session.stop()
    assert (await session.callback("proxy", {})).status == 401


async def test_each_callback_takes_only_its_own_sessions_token(orchestrator, http):
    orch = await orchestrator()
    await orch.register(capacity=2)
    session, other = await orch.reserve(), await orch.reserve()
    kept, _ = await session.channel("kept"), await other.channel()
    for session.seen["Livepeer-Session-Token"] in "", other.seen["Livepeer-Session-Token"]:
        for method, route, body in (
            ("POST", "channels", {"channels": [{"name": "new"}]}),
            ("DELETE", "channels", {"channels": ["kept"]}),
            ("POST", "proxy", {}),
            ("POST", "stop", None),
        ):
            assert (await session.callback(route, body, method)).status == 401, (method, route)
    assert (await http.post(f"{kept}/0", data=b"frame")).status == 200
    assert await session.end_reason() is None


async def test_the_channel_quota_answers_503(orchestrator):
    orch = await orchestrator(sections={"trickle": {"max_channels": 1}})
    await orch.register()
    session = await orch.reserve()
    assert await session.channel("one") == await session.channel("one")
    assert (await session.callback("channels", {"channels": [{"name": "two"}]})).status == 503


async def test_a_generated_proxy_reaches_its_target_while_the_session_lasts(session, app, http):
    made = await (await session.callback("proxy", {"target_url": f"{app.url}/ui"})).json()
    assert made["url"] == f"{session.orchestrator.url}/run/{made['proxy_id']}"
    for url in (made["url"], made["url"].replace("/run/", "/proxy/")):
        seen = await (await http.put(f"{url}/a?b")).json()
        assert (seen["path"], seen["headers"]["Livepeer-Session-Id"]) == (
            "/ui/a?b",
            session.session_id,
        )
    assert [(await session.callback("proxy")).status for _ in range(25)] == [200] * 24 + [403]
    await session.stop()
    assert (await (await http.get(made["url"])).json())["reason"] == "client_stop"
    assert (await http.get(f"{session.orchestrator.url}/run/r1")).status == 404


async def test_a_runners_proxy_needs_its_own_grant_even_for_the_runners_url(orchestrator, http):
    orch = await orchestrator()
    await orch.register()
    session = await orch.reserve()
    url = (await (await session.callback("proxy", {})).json())["url"]
    assert [(await session.get()).status, (await http.get(url)).status] == [200, 502]


async def test_no_credential_of_a_runner_or_session_reaches_the_log(orchestrator, http, caplog):
    caplog.set_level(logging.DEBUG, "ce_gateway")
    orch = await orchestrator(sections={"log": {"access": True}})
    runner = await orch.register()
    session = await orch.reserve()
    channel, proxy = await session.channel(), await (await session.callback("proxy")).json()
    await http.post(f"{channel}/0", data=b"frame")
    assert (await http.get(proxy["url"])).status == 502
    assert (await orch.heartbeat(runner["heartbeat_secret"], runner_id="r2")).status == 401
    await session.callback("stop")
    assert "POST trickle 200" in caplog.text and "ended: runner_stop" in caplog.text
    for secret in (
        *(BOOTSTRAP, runner["heartbeat_secret"], runner["o2r"]["channel_name"]),
        *(session.session_id, session.seen["Livepeer-Session-Token"]),
        *(channel.rpartition("/")[2], proxy["proxy_id"]),
    ):
        assert secret not in caplog.text
