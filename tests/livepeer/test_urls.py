"""The URLs that an orchestrator hands out and answers at."""

import re

import pytest

from ce_gateway import ConfigError


async def test_proxy_runners_are_reached_by_generated_urls(orchestrator, http):
    orch = await orchestrator()
    await orch.register(proxy=True)
    await orch.register(runner_id="once", proxy=True, mode="single-shot")
    session = await orch.reserve()
    assert re.fullmatch(rf"{orch.url}/run/[a-z2-7]{{16}}", session.app_url)
    assert (await session.get("/x")).status == 200
    assert (await orch.runners())[0]["url"] == f"{orch.url}/run/once"
    assert (await (await http.get(f"{orch.url}/run/once/x")).json())["path"] == "/x"


async def test_a_host_template_matches_the_real_host_only(orchestrator, http):
    orch = await orchestrator(proxy_url_template="https://{proxy}.gw.example:8443")
    assert (await orch.heartbeat(runner_id="A_b", proxy=True, mode="single-shot")).status == 400
    runner_id = (await orch.register(runner_id="", proxy=True, mode="single-shot"))["runner_id"]
    host = f"{runner_id}.gw.example:8443"
    assert (await orch.runners())[0]["url"] == f"https://{host}"
    seen = await (await http.get(f"{orch.url}/discovery", headers={"Host": host.upper()})).json()
    assert seen["path"] == "/discovery"
    for headers in ({"X-Forwarded-Host": host}, {"Host": host.removesuffix(":8443")}):
        assert (await http.get(f"{orch.url}/x", headers=headers)).status == 404


async def test_a_path_template_is_matched_before_the_base_path(orchestrator, http):
    orch = await orchestrator(
        proxy_url_template="https://gw.example/p/{proxy}", service_url="https://gw.example/lp"
    )
    root, orch.url = orch.url, f"{orch.url}/lp"
    await orch.register(proxy=True)
    path = (await orch.reserve()).app_url.removeprefix("https://gw.example")
    seen = await (await http.get(f"{root}{path}/x", headers={"Host": "gw.example"})).json()
    assert (seen["path"], seen["headers"]["X-Forwarded-Prefix"]) == ("/x", path)


@pytest.mark.parametrize(
    "template",
    [
        "https://gw",
        "https://a{proxy}.gw",
        "https://{proxy}.gw/p",
        "https://gw/{proxy}/x",
        "{proxy}",
    ],
)
async def test_a_bad_template_stops_start_up(orchestrator, template):
    with pytest.raises(ConfigError, match="proxy_url_template"):
        await orchestrator(proxy_url_template=template)


async def test_clients_get_the_public_url_and_runners_the_internal_one(orchestrator, http):
    public, internal = "https://gw.example/lp", "http://inside.example/lp/run-side"
    orch = await orchestrator(service_url=public, runner_service_url=internal)
    root = orch.url
    for path in ("/discovery", "/lpx/discovery"):
        assert (await http.get(root + path)).status == 404
    orch.url = f"{root}/lp/run-side"
    reply = await orch.register()
    assert reply["orchestrator"] == internal and reply["o2r"]["url"].startswith(internal)
    orch.url = f"{root}/lp"
    session = await orch.reserve()
    session.app_url = session.app_url.replace(public, orch.url)
    session.seen = (await (await session.get()).json())["headers"]
    control = session.seen["Livepeer-Session-Control"]
    assert control.startswith(f"{internal}/runner/r1/")
    session.seen["Livepeer-Session-Control"] = control.replace("http://inside.example", root)
    response = await session.callback("channels", {"channels": [{"name": "a"}]})
    (channel,) = (await response.json())["channels"]
    assert channel["url"] == f"{public}/ai/trickle/{channel['channel_name']}"
    assert channel["internal_url"] == f"{internal}/ai/trickle/{channel['channel_name']}"


async def test_unprefixed_routes_work_if_one_url_has_no_path(orchestrator, http):
    orch = await orchestrator(service_url="https://gw.example/lp", runner_service_url="http://in")
    for path in ("/discovery", "/lp/discovery"):
        assert (await http.get(orch.url + path)).status == 200
