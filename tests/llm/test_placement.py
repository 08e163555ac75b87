"""That a call runs only where its model, its key and its price allow."""

import asyncio
import json

import pytest
from aiohttp import web

from tests.apps.conftest import KeepsVipOut, boxes, front, reloading  # noqa: F401
from tests.llm.prices import CHAT, PRICES
from tests.llm.test_fleet import USAGE, app_of, serve, shop  # noqa: F401
from tests.support.books import Rail, charges, paying, settled_books
from tests.support.waiting import eventually

# ruff: noqa: F811

BIG = ("user", "word " * 300_000)
ROOMY = {"max_input_tokens": 10**6}


def gated(box):
    """Chat calls wait for the returned event."""
    inner, gate = box.handler, asyncio.Event()

    async def handle(request):
        if request.path == CHAT:
            await gate.wait()
        return await inner(request)

    box.handler = handle
    return gate


def chats(box):
    return [json.loads(body)["model"] for path, body in box.seen if path == CHAT]


async def probe(seller):
    await seller.gateway.orchestrator.check_health(wait=2)
    await asyncio.sleep(0.05)


async def test_cheap_model_stays_off_the_dear_server_when_its_own_is_down_at_start(shop, boxes):
    cheap, dear = await boxes("ab")
    await cheap.kill()
    named = {"apps": ["chat"]}
    seller = await shop(
        {"chat": app_of(cheap, serve(dear, "dear"))}, {"cheap": named, "dear": named}
    )
    assert await seller.who("cheap") == "runner_down"


@pytest.mark.parametrize("status", [500, 401])
async def test_one_failed_listing_does_not_open_a_dear_server_to_every_model(shop, boxes, status):
    cheap, dear = await boxes("ab")
    seller = await shop(
        {"chat": app_of(serve(cheap, "cheap"), serve(dear, "dear"))}, {"cheap": {}, "dear": {}}
    )
    serve(dear, "dear", status=status)
    await probe(seller)
    assert await seller.all_who("cheap") == {"a"}


async def test_a_call_is_priced_by_the_app_that_serves_it(shop, boxes):
    a, b = [serve(box) for box in await boxes("ab")]
    rules = [
        {"apps": ["basic"], "paths": [CHAT], "price": "0.01", "unit": "fixed"},
        {"apps": ["premium"], "paths": [CHAT], "price": "1", "unit": "fixed"},
    ]
    seller = await shop(
        {"basic": app_of(a), "premium": app_of(b)},
        {"m": {}},
        sections={"pricing": {"rules": rules}},
    )
    await seller.all_who("m")
    await settled_books(seller)
    paid = {(e["app"], float(e["usd"])) for e in await charges(seller.gateway.store)}
    assert paid <= {("basic", 0.01), ("premium", 1.0)}


async def test_one_free_app_does_not_make_a_paid_one_free(shop, boxes):
    a, b = [serve(box) for box in await boxes("ab")]
    rules = [{"apps": ["demo"], "paths": [CHAT], "price": "0", "unit": "fixed"}]
    seller = await shop(
        {"demo": app_of(a), "paid": app_of(b)}, {"m": {}}, sections={"pricing": {"rules": rules}}
    )
    assert "b" not in await seller.all_who("m", headers={})


async def test_a_waiting_key_never_reaches_an_app_that_it_may_not(shop, boxes):
    a, b = await boxes("ab")
    apps = {"one": app_of(serve(a, "n")), "two": app_of(serve(b, "m"), capacity=1)}
    seller = await shop(apps, {"m": {}, "n": {}})
    customer = {"name": "bo", "credit_usd": "1", "limits": {"apps": ["two"]}}
    bo = {"X-Api-Key": (await seller.operator.ask("POST", "customers", json=customer))["key"]}
    gated(b)
    seller.chat("m")
    await eventually(lambda: chats(b))
    seller.chat("m", headers=bo)
    await eventually(lambda: seller.waiting)
    serve(a, "n", "m")
    await probe(seller)
    await asyncio.sleep(0.3)
    assert chats(a) == []


async def test_a_narrowed_waiter_leaves_a_runner_that_has_changed_its_model(shop, boxes):
    a, vip = await boxes(["a", "vip"])
    apps = {"chat": app_of(serve(a, "cheap"), serve(vip, "cheap"), capacity=1)}
    seller = await shop(apps, {"cheap": {}, "dear": {}}, KeepsVipOut())
    gate = gated(a)
    first = seller.chat("cheap")
    await eventually(lambda: chats(a))
    second = seller.chat("cheap")
    await eventually(lambda: seller.waiting)
    serve(a, "dear")
    await probe(seller)
    gate.set()
    await first, await second
    assert chats(a) == ["cheap"]


async def test_a_reload_that_adds_a_second_model_drops_no_call(reloading, boxes):
    a, b = await boxes("ab")
    gate = gated(serve(a, "m"))
    serve(b, "n")

    def settings(fleet, models):
        llm = {"models": dict.fromkeys(models, PRICES)}
        return {"apps": {"chat": app_of(*fleet, capacity=1)}, "customers": {}, "llm": llm}

    chat = await reloading(settings([a], "m"))
    _, ada = await chat.operator.customer()
    body = {"model": "m", "messages": [{"role": "user", "content": "Hi"}]}
    calls = [chat.send(CHAT, "POST", json=body, headers=ada) for _ in range(3)]
    await eventually(lambda: chat.waiting == 2)
    inner = a.handler

    async def lists_in_a_moment(request):
        await asyncio.sleep(0.05)
        return await inner(request)

    a.handler = lists_in_a_moment
    await chat.reload(settings([a, b], "mn"))
    await asyncio.sleep(0.3)
    gate.set()
    assert [(await each).refusal for each in calls] == [None] * 3


async def test_a_large_proof_paid_call_is_served_while_another_models_app_is_down(shop, boxes):
    a, b = [serve(box) for box in await boxes("ab")]
    models = {"x": {"apps": ["one"]}, "y": {"apps": ["two"], **ROOMY}}
    seller = await shop({"one": app_of(a), "two": app_of(b)}, models, Rail())
    assert await seller.who("y", BIG, headers=paying(1000)) == "b"
    await a.kill()
    await seller.who("x")
    assert await seller.who("y", BIG, headers=paying(1000)) == "b"


async def test_a_large_proof_paid_call_at_a_fixed_price_goes_by_its_model(shop, boxes):
    a, b = await boxes("ab")
    rules = {"pricing": {"rules": [{"paths": [CHAT], "price": "0.5", "unit": "fixed"}]}}
    apps = {"chat": app_of(serve(a, "x"), serve(b, "y"))}
    seller = await shop(apps, {"x": ROOMY, "y": ROOMY}, Rail(), sections=rules)
    assert {await seller.who("x", BIG, headers=paying(50)) for _ in range(2)} == {"a"}


async def test_a_large_free_call_is_renamed(shop, boxes):
    (a,) = await boxes("a")
    rules = {"pricing": {"rules": [{"paths": [CHAT], "price": "0", "unit": "fixed"}]}}
    models = {"acme": {"upstream_name": "org/Real", **ROOMY}}
    seller = await shop({"chat": app_of(serve(a, "org/Real"))}, models, sections=rules)
    assert "Real" not in (await seller.chat("acme", headers={})).said
    assert "Real" not in (await seller.chat("acme", BIG, headers={})).said


async def test_a_name_that_the_server_does_not_list_reaches_no_buyer(shop, boxes):
    async def handle(request):
        if request.path == "/v1/models":
            return web.json_response({"data": [{"id": "org/Real"}]})
        return web.json_response({"model": "org/Real-2026-08", "choices": [], "usage": USAGE})

    (a,) = await boxes("a")
    a.handler = handle
    seller = await shop({"chat": app_of(a)}, {"acme": {"upstream_name": "org/Real"}})
    assert "Real" not in (await seller.chat("acme")).said


async def test_the_log_names_a_runner_that_lists_nothing_on_sale_once(shop, boxes, caplog):
    right, wrong = await boxes("ab")
    seller = await shop(
        {"chat": app_of(serve(right, "cheap"), serve(wrong, "dear.gguf"))},
        {"cheap": {}, "dear": {}},
    )
    await probe(seller)
    await probe(seller)
    assert [line for line in caplog.messages if "on sale" in line] == [
        'runner "b" lists no model that is on sale; '
        "give one the upstream_name of what it lists: dear.gguf"
    ]


async def test_the_log_does_not_call_a_runner_of_priced_models_free(shop, boxes, caplog):
    caplog.set_level("INFO")
    await shop({"chat": app_of(*await boxes("a"))}, {"cheap": {}})
    assert 'runner "a" takes its price from its app, a model, a rule or a plugin' in caplog.messages
