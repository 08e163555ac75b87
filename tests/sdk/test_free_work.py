"""The official SDK, unmodified, as runner and as client."""

import json

import pytest

from tests.support.orchestrator import BOOTSTRAP
from tests.support.programs import free_port
from tests.support.sdk import sdk_script
from tests.support.waiting import eventually


@pytest.fixture
def runner(stack):
    async def runner(url, **options):
        script = sdk_script("runner", orchestrator=url, secret=BOOTSTRAP, app="sdk/demo", **options)
        started = await stack.enter_async_context(script)
        started.registered = await started.next()
        return started

    return runner


async def client(url, scene, app="sdk/demo"):
    async with sdk_script("client", orchestrator=url, app=app, scene=scene) as script:
        return await script.next()


async def test_real_video_makes_the_round_trip_through_trickle(orchestrator, runner):
    address = f"127.0.0.1:{free_port()}"
    url = f"http://{address}/lp"
    orch = await orchestrator(
        listen=address,
        service_url=url,
        session_proxy_grants=["127.0.0.1"],
        sections={"trickle": {"segments": 50}},
    )
    app = await runner(url)
    seen = await client(url, "video")

    # The SDK's publisher drops frames when it lags or closes, so not all 90 come back.
    brightness = seen["brightness"]
    assert len(brightness) >= 20 and abs(brightness[0] - (255 - 30)) <= 3
    assert brightness == sorted(brightness, reverse=True) and brightness[-1] < brightness[0] - 35
    assert (seen["deleted"], seen["proxied"]["path"]) == (["spare"], "/ui")
    assert await app.next() == {"reserved": seen["session"]}
    assert await app.next() == {"released": seen["session"], "reason": "client_stop"}
    assert await orch.metric("trickle_missed_segments_total") is None


async def test_a_session_that_the_runner_stopped_closes_without_an_error(orchestrator, runner):
    orch = await orchestrator()
    app = await runner(orch.url, proxy=True)
    seen = await client(orch.url, "stopped_by_runner")
    assert seen["answers"] == [{"path": "/", "got": {"n": 1}}, {"stopped": True}]
    assert [(await app.next()).get("reason") for _ in range(2)] == [None, "runner_stop"]


async def test_a_single_shot_runner_recovers_from_expiry_and_unregisters(orchestrator, runner):
    orch = await orchestrator(heartbeat_interval="250ms")
    app = await runner(orch.url, mode="single-shot")
    assert app.registered["interval"] == 0.25
    await orch.skip(60)
    await eventually(orch.runners)
    seen = await client(orch.url, "single_shot")
    assert seen == {
        "answer": {"path": "/", "got": {"prompt": "hi"}},
        "events": ["data: 0", "data: 1", "data: 2"],
    }
    app.proceed()
    assert (await app.next(), await orch.runners()) == ({"unregistered": True}, [])


async def test_the_sdk_finds_and_calls_an_app_behind_a_sidecar(start, app):
    gateway = await start({"sidecar": {"app": app.url}, "orchestrator": {"listen": "127.0.0.1:0"}})
    seen = await client(gateway.urls["orchestrator"], "single_shot", app="app")
    assert (json.loads(seen["answer"]["body"]), seen["events"]) == ({"prompt": "hi"}, ["data: 0"])
