"""The newer form of a heartbeat, which lists apps."""

import pytest

from tests.support.orchestrator import BOOTSTRAP


class Box:
    """A runner with several apps."""

    def __init__(self, orch):
        self.orch, self.secret, self.seq = orch, BOOTSTRAP, 0

    async def beat(self, *ids, runner_id="box", **fields):
        self.seq += 1
        one = {"app": "echo", "runner_url": self.orch.app.url, "price_info": {"price": 0}}
        body = {"runner_id": runner_id, "apps": [one | {"id": id} for id in ids], "seq": self.seq}
        response = await self.orch.http.post(
            f"{self.orch.url}/runners/heartbeat",
            json=body | fields,
            headers={"Authorization": self.secret},
        )
        answer = await response.json()
        self.secret = answer.get("heartbeat_secret", self.secret)
        return response.status, answer

    async def listed(self):
        return sorted(runner["url"].split("/")[-2] for runner in await self.orch.runners())


@pytest.fixture
async def box(orchestrator):
    box = Box(await orchestrator(drain_timeout="20s"))
    await box.beat("a", "b")
    assert await box.listed() == []
    await box.beat("a", "b")
    return box


async def test_each_app_has_its_own_route_and_sessions(box):
    assert await box.listed() == ["a", "b"]
    session = await box.orch.reserve("a")
    assert (await session.get()).status == 200
    _, answer = await box.beat("a", "b")
    sessions = {app["id"]: app["session_ids"] for app in answer["apps"]}
    assert sessions == {"a": [session.session_id], "b": []}


async def test_an_app_that_is_left_out_drains_until_the_timeout(box):
    session = await box.orch.reserve("a")
    _, answer = await box.beat("b")
    assert {app["id"]: app["status"] for app in answer["apps"]} == {"a": "draining", "b": "ready"}
    assert (await box.listed(), (await session.get()).status) == (["b"], 200)
    await box.orch.skip(21)
    await box.beat("b")
    await box.orch.skip(1)
    assert await session.end_reason() is not None


async def test_an_overtaken_heartbeat_changes_nothing(box):
    status, answer = await box.beat("c", seq=1)
    assert (status, answer["seq"], await box.listed()) == (409, 2, ["a", "b"])


async def test_an_id_has_one_owner(box):
    assert (await Box(box.orch).beat("a", runner_id="other"))[0] == 409
    assert (await box.orch.heartbeat(runner_id="b")).status == 409


@pytest.mark.parametrize(
    "fields", [{"apps": {}}, {"apps": [1]}, {"apps": [{"id": "a"}]}, {"app": "x"}, {"seq": -1}]
)
async def test_a_bad_heartbeat_changes_nothing(box, fields):
    assert ((await box.beat("c", **fields))[0], await box.listed()) == (400, ["a", "b"])


async def test_excluded_headers_and_cookies_never_reach_a_runner(orchestrator):
    orch = await orchestrator(excluded_headers=["X-Auth-*"], excluded_cookies=["login"])
    await orch.register(mode="single-shot")
    sent = {"x-auth-user": "a", "X-Other": "b", "Cookie": "login=1; theme=dark"}
    headers = (await (await orch.call(headers=sent)).json())["headers"]
    assert (headers["Cookie"], headers["X-Other"]) == ("theme=dark", "b")
    assert "x-auth-user" not in map(str.lower, headers)


@pytest.mark.parametrize("store_sections", [{}])
async def test_beside_a_rail_free_work_must_say_so(orchestrator):
    orch = await orchestrator(sections={"chain": {"network": "dev"}, "tickets": {}})
    refused = await orch.heartbeat(price_info=None)
    assert (refused.status, "price" in await refused.text()) == (400, True)
    assert (await orch.heartbeat(price_info={"price": 0})).status == 200
