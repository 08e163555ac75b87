"""Apps at the gateway's root."""

import pytest

from ce_gateway import ConfigError, hookimpl
from ce_gateway.gateway import load_config
from ce_gateway.testing import serving
from tests.payments.test_billing import FIXED, LIVE
from tests.support.apps import App
from tests.support.books import Rail, charges, paying, settled_books
from tests.support.valkey import store_sections, valkey  # noqa: F401
from tests.support.waiting import eventually


@pytest.fixture
def root(start, store_sections):  # noqa: F811
    async def root(apps, *plugins):
        listener = {"orchestrator": {"listen": "127.0.0.1:0"}}
        gateway = await start({**store_sections, **listener, "apps": apps}, plugins)
        return gateway, gateway.urls["orchestrator"]

    return root


def served_by(app, **keys):
    return {"runners": [{"url": app.url, "id": f"box{app.address.rpartition(':')[2]}"}], **keys}


def box_of(app):
    return served_by(app)["runners"][0]["id"]


async def test_a_request_goes_by_host_then_by_the_longest_path_then_to_the_rest(root, stack, http):
    apps = {name: App() for name in ("host", "images", "edits", "rest")}
    for each in apps.values():
        each.url = await stack.enter_async_context(serving(each.application))
    _, url = await root(
        {
            "host": served_by(apps["host"], hosts=["*.Example.test"]),
            "images": served_by(apps["images"], paths=["/v1/images"]),
            "edits": served_by(apps["edits"], paths=["/v1/images/edits"]),
            "rest": served_by(apps["rest"]),
        }
    )
    for host, path, name in (
        ("a.example.test:443", "/v1/images", "host"),
        ("other", "/v1/images/7?x=/v1/images/edits", "images"),
        ("other", "/v1/images/edits", "edits"),
        ("example.test", "/v1/images2", "rest"),
    ):
        assert (await http.get(url + path, headers={"Host": host})).status == 200
        assert apps[name].requests.pop().path_qs == path


async def test_a_path_that_no_app_has_is_404_and_the_api_stays_under_its_base(root, app, http):
    _, url = await root({"images": served_by(app, paths=["/prompt"])})
    answer = await http.get(f"{url}/other")
    assert (answer.status, answer.headers["Gateway-Refusal"]) == (404, "no_route")
    (listing,) = await (await http.get(f"{url}/discovery")).json()
    assert [each["url"] for each in listing["runners"]] == [f"{url}/_ce/apps/{box_of(app)}/app"]


async def test_the_app_learns_the_payer_and_nothing_of_sessions(root, app, http):
    _, url = await root({"chat": served_by(app, **FIXED)}, Rail())
    forged = {"Gateway-Payer": "test:root", "gateway_payer": "test:root"}
    for payer, told in (("alice", "test:alice"), ("zoë", "test:zo%C3%AB")):
        assert (await http.get(url, headers=paying(100, payer) | forged)).status == 200
        names = [name for name in app.requests[-1].headers if "payer" in name.lower()]
        assert (names, app.requests[-1].headers["Gateway-Payer"]) == (
            ["Payer", "Gateway-Payer"],
            told,
        )
        assert not [name for name in app.requests[-1].headers if name.startswith("Livepeer")]
    await http.get(f"{url}/_ce/apps/{box_of(app)}/app", headers=paying(100))
    assert "Livepeer-Session-Id" in app.requests[-1].headers


async def test_session_hooks_see_a_call_at_the_root(root, app, http):
    class Watcher:
        @hookimpl
        def session_started(self, session):
            seen.append((session.runner.id, session.mode, session.payer, session.terms.price))

        @hookimpl
        def session_ended(self, session, reason, charged):
            seen.append((session.id[:8], session.rail, reason, charged))

    (_, url), seen = await root({"chat": served_by(app, **FIXED)}, Rail(), Watcher()), []
    await http.get(url, headers=paying(100))
    await eventually(lambda: len(seen) == 2)
    assert seen == [
        (box_of(app), "single-shot", "alice", 100),
        ("session_", "test", "completed", 100),
    ]


async def test_both_ways_in_share_the_capacity_and_a_slot_comes_back(root, app, http):
    gateway, url = await root(
        {"chat": {"runners": [{"url": app.url, "capacity": 2, "id": "chat"}], "max_wait": "0"}}
    )
    streams = [await http.get(f"{url}{way}/events") for way in ("", "/_ce/apps/chat/app")]
    assert [(await http.get(url + way)).status for way in ("", "/_ce/apps/chat/app")] == [429, 503]
    streams[0].close()
    await eventually(lambda: gateway.orchestrator.fleet.runners["chat"].free)
    assert (await http.get(url)).status == 200


async def test_a_call_by_the_hour_takes_top_ups_at_its_payment_url(root, app, http):
    gateway, url = await root({"live": served_by(app, **LIVE)}, Rail())
    gateway.clock.now = lambda: now
    now, manifest = 0, (await (await http.get(url)).json())["manifest"]
    stream = await http.get(f"{url}/events", headers=paying(600, manifest=manifest))
    payment = f"{url}/_ce/apps/~live/session/{manifest}/payment"
    top_up = await http.post(payment, headers=paying(1000, manifest=manifest))
    assert top_up.headers["Gateway-Seconds-Left"] == "16"
    now = 15_000
    await gateway.orchestrator.calls.review()
    await stream.content.readuntil(b"\n\n")
    assert not await charges(gateway.store)
    now = 17_000
    (entry,) = await eventually(lambda: charges(gateway.store))
    assert (entry["outcome"], entry["amount"]) == ("insufficient_funds", "1600")
    assert (await http.post(payment, headers=paying(1, manifest=manifest))).status == 404
    await settled_books(gateway)


async def test_a_runners_own_key_goes_to_it_alone(root, app, http, tmp_path):
    (file := tmp_path / "box.headers").write_bytes(
        b"\xef\xbb\xbfAuthorization: Bearer ours\r\n\r\n"
    )
    _, url = await root({"chat": {"runners": [{"url": app.url, "headers_file": file}]}})
    await http.get(url, headers={"Authorization": "Bearer theirs"})
    assert app.requests[-1].headers.getall("Authorization") == ["Bearer ours"]


ONE = [{"url": "http://127.0.0.1:1"}]


@pytest.mark.parametrize(
    ("apps", "says"),
    [
        ({"a": {"runners": ONE, "price": "0.01"}}, 'price = "0.01" needs a unit'),
        ({"a": {"runners": []}}, "the app has no runner"),
        ({"a": {"runners": ONE}, "b": {"runners": ONE}}, r"apps.b: \[apps.a\] gets every request"),
        ({"a": {"runners": ONE, "paths": ["/_ce/x"]}}, "the gateway's own"),
        ({"a b": {"runners": ONE}}, "goes into URLs"),
        ({"a": {"runners": [{"url": "ftp://x"}]}}, "url"),
    ],
)
def test_a_bad_section_says_what_to_change(apps, says):
    with pytest.raises(ConfigError, match=says):
        load_config(None, {"apps": apps})
