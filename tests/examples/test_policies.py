import json

import pytest

from ce_gateway import ConfigError
from ce_gateway.gateway import load_config
from ce_gateway.testing import Sandbox, call
from tests.support.programs import EXAMPLES

KEYS = {"api_keys": {"keys": "\nfirst-key\r\nsecond-key\r\n"}}


def test_api_keys_refuse_strangers_and_never_reach_the_app():
    plugin = EXAMPLES / "api_keys.py"
    assert call(plugin, "GET", "/", settings=KEYS).status_code == 401
    response = call(plugin, "GET", "/", settings=KEYS, headers={"X-Api-Key": "second-key"})
    assert response.status_code == 200 and b"second-key" not in response.content


async def test_api_keys_leave_runners_their_trickle_traffic(orchestrator, http):
    orch = await orchestrator(EXAMPLES / "api_keys.py", sections=KEYS)
    o2r = (await orch.register())["o2r"]["url"]
    assert (await orch.try_reserve()).status == 401
    key = {"headers": {"X-Api-Key": "first-key"}}
    session = await orch.reserve(**key)
    assert (await session.get()).status == 401
    channel = (await (await session.get("/channel", **key)).json())["internal_url"]
    assert (await http.post(f"{channel}/0", data=b"frame")).status == 200
    assert (await (await http.get(f"{o2r}/0")).json())["event"] == "reserved"


async def test_the_rate_limit_says_when_to_come_back():
    async with Sandbox(EXAMPLES / "rate_limit.py") as sandbox:
        answers = [await sandbox.request("GET", "/") for _ in range(40)]
    assert [answer.status_code for answer in answers[:10]] == [200] * 10
    refused = [answer for answer in answers if answer.status_code == 429]
    assert {answer.headers["Retry-After"] for answer in refused} == {"1"}


def test_addresses_are_redacted_from_events():
    response = call(EXAMPLES / "redact_sse.py", "GET", "/events?data=to+ada@example.com&data=bye")
    assert response.content == b"data: to [email]\n\ndata: bye\n\n"


async def test_the_subnet_policy_decides_for_runners_alone():
    async with Sandbox(EXAMPLES / "gpu_subnet.py") as sandbox:
        assert await sandbox.allows("10.8.0.7", 9000)
        assert not await sandbox.allows("10.8.0.7", 22)
        assert not await sandbox.allows("8.8.8.8", 9000)
        assert not await sandbox.allows("10.8.0.7", 9000, purpose="session_proxy")
        assert await sandbox.allows("8.8.8.8", 443, purpose="session_proxy")


async def test_prepaid_keys_are_a_whole_rail():
    settings = {"prepaid": {"balances": "key 5\n"}, "sidecar": {"price": "0.02", "unit": "fixed"}}
    async with Sandbox(EXAMPLES / "prepaid.py", settings=settings) as sandbox:
        challenge = await sandbox.request("GET", "/")
        keys = ["wrong", "key", "key", "key"]
        answers = [await sandbox.request("GET", "/", headers={"X-Prepaid-Key": k}) for k in keys]
    assert challenge.status_code == 402
    assert json.loads(challenge.content)["prepaid"]["price"] == 2 * 10**6
    assert [answer.status_code for answer in answers] == [403, 200, 200, 402]
    assert b"Prepaid" not in answers[1].content


async def test_a_prepaid_key_funds_a_live_session(orchestrator, http):
    sections = {"prepaid": {"balances": "key 20"}}
    orch = await orchestrator(EXAMPLES / "prepaid.py", sections=sections, heartbeat_ttl="1h")
    await orch.register(price_info={"price": 36})
    key = {"headers": {"X-Prepaid-Key": "key"}}
    session = await orch.reserve(**key)
    url = f"{session.control_url}/payment"
    assert [(await http.post(url, **key)).status for _ in range(2)] == [200, 402]
    await orch.skip(12)
    assert await session.end_reason() is None
    await orch.skip(9)
    assert await session.end_reason() == "insufficient_funds"


@pytest.mark.parametrize(
    ("name", "settings", "header", "refusal"),
    [
        ("api_keys", {"keys": "# 2026\nkey"}, "X-Api-Key", 401),
        ("prepaid", {"balances": "# 2026\nkey 5"}, "X-Prepaid-Key", 403),
    ],
)
async def test_a_comment_in_a_file_of_keys_is_no_key(name, settings, header, refusal):
    price = "0.01" if name == "prepaid" else "0"
    sections = {name: settings, "sidecar": {"price": price, "unit": "fixed"}}
    async with Sandbox(EXAMPLES / f"{name}.py", settings=sections) as sandbox:
        for key, status in (("#", refusal), ("2026", refusal), ("key", 200)):
            assert (await sandbox.request("GET", "/", headers={header: key})).status_code == status


async def test_a_comment_gives_nobody_an_auth_id(start, app, http):
    edge = {"listen": "127.0.0.1:0", "routes": [{"upstream": app.url}]}
    sections = {"edge": edge, "signer_auth": {"keys": "# staff\nann key-a"}}
    url = (await start(sections, [EXAMPLES / "signer_auth.py"])).urls["edge"]
    for key in ("staff", "key-a"):
        await http.get(url, headers={"X-Api-Key": key})
    assert [request.headers.get("Signer-Auth-Id") for request in app.requests] == [None, "ann"]


@pytest.mark.parametrize(
    ("name", "settings", "advice"),
    [
        ("api_keys", None, "add an"),
        ("api_keys", {"keys": "first\nsecond  # ann"}, "line 2"),
        ("key_process", None, "add a"),
        ("prepaid", None, "add a"),
        ("prepaid", {"balances": "key 5\nkey 7"}, "line 2"),
        ("prepaid", {"balances": "key 0.5"}, "whole cents"),
    ],
)
def test_an_examples_bad_settings_are_found_before_it_starts(name, settings, advice):
    with pytest.raises(ConfigError, match=advice):
        load_config(None, {name: settings} if settings else {}, [EXAMPLES / f"{name}.py"])
