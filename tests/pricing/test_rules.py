import logging
import re

import pytest
from aiohttp import web
from yarl import URL

from ce_gateway import ConfigError, hookimpl
from ce_gateway.gateway import load_config
from tests.support.books import Rail, charges, paying, settled_books

IMAGES = {"paths": ["/v1/images", "/vidéo"], "price": "0.02", "unit": "fixed"}
HEALTH = {"paths": ["/health"], "price": "0"}
SIDECAR = {"sidecar": {"app": "http://127.0.0.1:9"}}


def fixed(usd, **rule):
    return {"price": usd, "unit": "fixed", **rule}


@pytest.fixture
def priced(orchestrator, http):
    async def priced(*rules, own=None, mode="single-shot", **pricing):
        orch = await orchestrator(Rail(), sections={"pricing": {"rules": rules, **pricing}})
        await orch.register(mode=mode, capacity=10, **({"price_info": own} if own else {}))

        async def asks(path, method="GET", **headers):
            url = URL(f"{orch.url}/apps/r1/app{path}", encoded=True)
            answer = await http.request(method, url, headers=headers)
            if answer.status == 402 and method != "HEAD":
                return (await answer.json())["price_usd"]
            return "0" if answer.status == 200 else answer.status

        orch.asks = asks
        return orch

    return priced


async def test_the_first_rule_that_matches_wins_and_then_the_runners_price(priced):
    other = fixed("9", apps=["another"])
    posts = fixed("0.05", paths=["/v1"], methods=["post"], apps=["echo"])
    orch = await priced(other, HEALTH, IMAGES, posts, own=fixed("0.01"))
    seen = [
        await orch.asks(*each)
        for each in (
            ("/health/deep?x=1",),
            ("/v1/images/edit", "POST"),
            ("/v1/imagesque", "POST"),
            ("/v1/imagesque",),
            ("/healthy",),
        )
    ]
    assert seen == ["0", "0.02", "0.05", "0.01", "0.01"]
    assert (await orch.call("/v1/images", headers=paying(2))).status == 200
    await settled_books(orch)
    assert [each["usd"] for each in await charges(orch.gateway.store)] == ["0.02"]


async def test_no_spelling_of_a_priced_path_is_free(priced):
    orch = await priced(IMAGES)
    text = r"""
        /v1/images/ //v1///images /V1/Images /v1/%69mages /v1%2Fimages /v1%252fimages /v1/./images
        /v1/%2e/images /v1/images;a=b /v1;a/images /v1;a%2Fb/images /v1/images%3Ba /v1\images
        /v1%5Cimages /v1/images. /v1/images%20 /v1/images%00.png /v1/images%3Fa /v1/images%23a
        /v1/im%09ages /v1/%u0069mages /v1%c0%afimages /v1/%EF%BD%89mages /v1/%C4%B1mages
        /v1/image%C5%BF //host/v1/images /;/v1/images /vid%C3%A9o /vide%CC%81o /VID%C3%89O
    """
    spellings = text.split()
    assert {path: await orch.asks(path) for path in spellings} == dict.fromkeys(spellings, "0.02")
    assert await orch.asks("/", **{"X-Original-URL": "/v1/images?a"}) == "0.02"
    assert await orch.asks("/health/../v1/images") == 400
    assert [await orch.asks(p) for p in ("/v1", "/v1/images2", "/a%20b/v1/images")] == ["0"] * 3


async def test_when_spellings_disagree_the_dearer_is_asked(priced):
    free, dear = fixed("0", paths=["/a/free"]), fixed("0.5", paths=["/a"])
    orch = await priced(HEALTH, free, dear, own=fixed("0.01"))
    paths = ("/%68ealth/", "/HEALTH", "/health;x", "/health%2Fx", "/a/free", "/A/free;x")
    assert [await orch.asks(p) for p in paths] == ["0", "0.01", "0.01", "0.01", "0", "0.5"]


async def test_a_spelling_between_two_units_is_refused(priced):
    orch = await priced(IMAGES, own={"price": "36", "unit": "hour"})
    assert [await orch.asks(p) for p in ("/v1/images", "/a", "/V1/images")] == ["0.02", "0.01", 400]


async def test_no_spelling_of_a_priced_method_is_free(priced):
    orch = await priced(fixed("1", methods=["GET"], paths=["/a"]), fixed("2", methods=["PUT"]))
    assert (await orch.asks("/a", "HEAD"), await orch.asks("/a", "POST")) == (402, "0")
    assert await orch.asks("/a?_method=put", "POST") == "2"
    for name in ("X-HTTP-Method-Override", "x-http-method", "X_Method_Override"):
        assert await orch.asks("/a", **{name: "put"}) == "2"
        assert await orch.asks("/a", "PUT", **{name: "OPTIONS"}) == "2"


@pytest.mark.parametrize(
    ("rules", "cents"),
    [
        ([HEALTH], 5),
        ([IMAGES, fixed("0.3", methods=["PUT"]), fixed("9", apps=["another"])], 30),
        ([IMAGES, fixed("0.01"), fixed("9", paths=["/never"])], 2),
        ([fixed("0")], None),
    ],
)
async def test_discovery_lists_the_most_that_can_be_asked(priced, rules, cents):
    orch = await priced(*rules, own=fixed("0.05"))
    assert (await orch.runners())[0].get("cents") == cents


async def test_a_rule_without_paths_prices_a_reservation_which_covers_its_calls(priced):
    orch = await priced(IMAGES, fixed("0.07", apps=["echo"]), mode="persistent")
    assert (await orch.runners())[0]["cents"] == 7
    assert (await (await orch.try_reserve()).json())["price_usd"] == "0.07"
    assert (await (await orch.reserve(headers=paying(7))).get("/v1/images")).status == 200


async def test_a_free_session_cannot_reach_a_priced_path(priced):
    session = await (await priced(IMAGES, mode="persistent")).reserve()
    assert (await session.get("/other")).status == 200
    refused = await session.get("/V1//images")
    assert (refused.status, refused.headers["Gateway-Refusal"]) == (403, "priced_path")


async def test_only_the_listed_errors_are_charged(priced, app):
    async def status(request):
        return web.Response(status=int(request.query["is"]))

    app.handlers["/status"] = status
    orch = await priced(fixed("0.01"), charge_statuses=[422])
    for code in (422, 500):
        assert (await orch.call(f"/status?is={code}", headers=paying(1))).status == code
    assert (await settled_books(orch))["test", "alice"].charged == 1


async def test_the_log_says_the_rules_in_words(priced, caplog):
    caplog.set_level(logging.INFO)
    await priced(
        HEALTH, IMAGES | {"methods": ["POST"]}, {"price": "3", "unit": "hour", "apps": ["a"]}
    )
    assert [line for line in caplog.messages if line.startswith("price rule")] == [
        "price rule 1: a call to /health is free",
        "price rule 2: a POST call to /v1/images or /vidéo costs 0.02 USD",
        "price rule 3: a call or a reservation of the app a costs 3 USD an hour, by the second",
    ]


async def test_a_price_with_no_rail_stops_check_and_start_up(start):
    class NoRail:
        @hookimpl
        def response(self):
            pass

    settings = SIDECAR | {"orchestrator": {"listen": "127.0.0.1:0"}}
    with pytest.raises(ConfigError, match="no payment rail"):
        load_config(None, settings | {"pricing": {"rules": [IMAGES]}})
    with pytest.raises(ConfigError, match="no payment rail"):
        await start(settings | {"pricing": {"rules": [IMAGES]}}, [NoRail()])
    assert "orchestrator" in (await start(settings | {"pricing": {"rules": [HEALTH]}})).urls


@pytest.mark.parametrize(
    ("rule", "advice"),
    [
        ({"paths": ["/a"]}, "price: is required"),
        *((fixed("1", paths=[p]), "decoded path") for p in ("a", "/a/*", "/a%20", "/a/../b")),
        (fixed("1", paths=[]), "leave it out"),
        (fixed("1", path=["/a"]), 'did you mean "paths"'),
        (fixed("-1"), "negative"),
        (fixed("1", methods=["GET POST"]), "HTTP method"),
    ],
)
def test_a_bad_rule_says_what_to_change(rule, advice):
    with pytest.raises(ConfigError, match=re.escape(advice)):
        load_config(None, SIDECAR | {"customers": {}, "pricing": {"rules": [rule]}})
