"""Several LLM servers and several models behind one address."""

import asyncio
import itertools
import json
import random
from collections import Counter

import anthropic
import openai
import pytest
from aiohttp import web

from ce_gateway import hookimpl
from ce_gateway_llm.names import Renamer, _names
from tests.apps.conftest import boxes, front  # noqa: F401
from tests.llm.prices import CHAT, PRICES, used
from tests.support.books import charges, settled_books
from tests.support.llama import LlamaServer
from tests.support.waiting import eventually

TOPICS = map(str, itertools.count())
USAGE = {"prompt_tokens": 5, "completion_tokens": 2}


def serve(box, *models, status=200):
    """Like llama.cpp, it answers to any name, as its first model."""

    async def handle(request):
        if request.path == "/v1/models":
            listed = {"data": [{"id": name} for name in models]}
            return web.json_response(listed, status=status if models else 404)
        if request.path != CHAT:
            return web.Response(text=box.name)
        choice = {"index": 0, "message": {"role": "assistant", "content": box.name}}
        return web.json_response({"model": (*models, "-")[0], "choices": [choice], "usage": USAGE})

    box.handler = handle
    return box


@pytest.fixture
def shop(front):  # noqa: F811
    async def shop(apps, models, *plugins, sections=(), **llm):
        priced = {name: PRICES | keys for name, keys in models.items()}
        ours = {"apps": apps, "customers": {}, "llm": {"models": priced, **llm}}
        seller = await front([], *plugins, sections=ours | dict(sections))
        _, seller.ada = await seller.operator.customer()

        def chat(model, *turns, headers=seller.ada, path=CHAT, **fields):
            messages = [{"role": role, "content": text} for role, text in turns or [("user", "Hi")]]
            body = {"model": model, "messages": messages, **fields}
            return seller.send(path, "POST", json=body, headers=headers)

        async def who(model, *turns, **options):
            answer = await chat(model, *turns, **options)
            return answer.refusal or json.loads(answer.said)["choices"][0]["message"]["content"]

        async def all_who(model, count=4, **options):
            return {await who(model, ("user", next(TOPICS)), **options) for _ in range(count)}

        seller.chat, seller.who, seller.all_who = chat, who, all_who
        return seller

    return shop


def app_of(*fleet, capacity=4, **keys):
    return {"runners": [box.listed(capacity) for box in fleet], **keys}


async def test_a_call_goes_to_the_apps_that_its_model_names(shop, boxes):  # noqa: F811
    a, b, c, art = [serve(box) for box in await boxes(["a", "b", "c", "art"])]
    apps = {"one": app_of(a), "two": app_of(b), "three": app_of(c), "art": app_of(art, price="0")}
    seller = await shop(apps, {"small": {"apps": ["one"]}, "big": {"apps": ["two", "three"]}})
    assert [await seller.all_who(name) for name in ("small", "big")] == [{"a"}, {"b", "c"}]
    assert await seller.who("other") == "model_not_found"
    await b.kill()
    assert await seller.all_who("big") == {"c"}
    listed = json.loads((await seller.send("/v1/models")).said)["data"]
    assert [each["id"] for each in listed] == ["small", "big"]
    assert (await seller.send("/paint", "POST")).said == "art"
    await settled_books(seller)
    entries = await charges(seller.gateway.store)
    assert {(each["model"], each["app"], each["runner"]) for each in entries} == {
        ("small", "one", "a"),
        ("big", "two", "b"),
        ("big", "three", "c"),
    }


async def test_an_app_with_paths_of_its_own_gets_no_model(shop, boxes):  # noqa: F811
    llm, speech = [serve(box) for box in await boxes("ab")]
    apps = {"chat": app_of(llm), "speech": app_of(speech, paths=["/v1/audio"], price="0")}
    seller = await shop(apps, {"m": {}})
    assert await seller.all_who("m") == {"a"}
    assert (await seller.send("/v1/audio/speech", "POST")).said == "b"


@pytest.mark.parametrize("named", [{}, {"apps": ["chat"]}], ids=["by lists", "named too"])
async def test_a_cheap_model_never_reaches_a_dear_ones_server(shop, boxes, named):  # noqa: F811
    cheap, dear = await boxes("ab")
    apps = {"chat": app_of(serve(cheap, "cheap:latest"), serve(dear, "dear"))}
    seller = await shop(apps, {"cheap": named, "dear": named})
    assert [await seller.all_who(name) for name in ("cheap", "dear")] == [{"a"}, {"b"}]
    assert await seller.who("cheap", path=f"/_ce/apps/b/app{CHAT}") == "model_not_found"
    await cheap.kill()
    assert await seller.all_who("cheap") == {"runner_down"}

    # It comes back with the other model, which takes a while to load.
    await serve(cheap, "dear", status=503).start()
    assert await seller.who("cheap") == "runner_down"
    serve(cheap, "dear")
    await seller.becomes("a", "ready")
    assert await seller.all_who("dear") == {"a", "b"}
    assert await seller.who("cheap") == "runner_down"


async def test_a_lone_server_gets_only_the_models_on_its_list(shop, boxes):  # noqa: F811
    (box,) = await boxes("a")
    seller = await shop({"chat": app_of(serve(box, "dear"))}, {"cheap": {}, "dear": {}})
    assert [await seller.who(name) for name in ("cheap", "dear")] == ["runner_down", "a"]
    assert await seller.who("cheap", headers={}) == "runner_down"


async def test_a_server_that_lists_other_names_gets_the_models_that_name_its_app(shop, boxes):  # noqa: F811
    one, two = [serve(box, "weights.gguf") for box in await boxes("ab")]
    models = {"x": {"apps": ["one"]}, "y": {"apps": ["two"]}}
    seller = await shop({"one": app_of(one), "two": app_of(two)}, models)
    assert [await seller.all_who(name) for name in "xy"] == [{"a"}, {"b"}]


async def test_a_key_for_one_app_is_served_by_that_app_alone(shop, boxes):  # noqa: F811
    a, b = [serve(box) for box in await boxes("ab")]
    models = {"m": {}, "n": {"apps": ["one"]}}
    seller = await shop({"one": app_of(a), "two": app_of(b)}, models)
    customer = {"name": "bo", "credit_usd": "1", "limits": {"apps": ["two"]}}
    bo = {"X-Api-Key": (await seller.operator.ask("POST", "customers", json=customer))["key"]}
    assert await seller.all_who("m", headers=bo) == {"b"}
    assert await seller.who("n", headers=bo) == "app_not_allowed"
    await b.kill()
    assert await seller.all_who("m", headers=bo) == {"runner_down"}


async def test_a_model_at_a_fixed_price_is_routed_and_renamed_too(shop, boxes):  # noqa: F811
    a, b = await boxes("ab")
    rules = {"pricing": {"rules": [{"paths": [CHAT], "price": "0.5", "unit": "fixed"}]}}
    apps = {"chat": app_of(serve(a, "x"), serve(b, "org/Y"))}
    seller = await shop(apps, {"x": {}, "y": {"upstream_name": "org/Y"}}, sections=rules)
    assert [await seller.all_who(name) for name in ("x", "y")] == [{"a"}, {"b"}]
    assert json.loads(b.seen[-1][1])["model"] == "org/Y"
    assert json.loads((await seller.chat("y")).said)["model"] == "y"
    assert await seller.who("org/Y") == "model_not_found"


@pytest.mark.parametrize("affinity", [True, False])
async def test_each_conversation_stays_with_its_runner(shop, boxes, affinity):  # noqa: F811
    fleet = [serve(box) for box in await boxes("abc")]
    seller, homes = await shop({"chat": app_of(*fleet)}, {"m": {}}, affinity=affinity), {}
    for turn in range(3):
        for topic in "xy":
            turns = [
                ("system", "Be brief."),
                ("user", topic),
                *[("assistant", "So."), ("user", "?")] * turn,
            ]
            homes.setdefault(topic, set()).add(await seller.who("m", *turns))
    assert homes == (
        {"x": {"a"}, "y": {"b"}} if affinity else {topic: set("abc") for topic in "xy"}
    )


async def test_a_large_request_moves_whole(shop, boxes):  # noqa: F811
    async def is_loading(request):
        return web.Response(status=503)

    first, twin = [serve(box) for box in await boxes("ab")]
    seller = await shop({"chat": app_of(first, twin)}, {"m": {"max_input_tokens": 10**6}})
    first.handler = is_loading
    assert await seller.who("m", ("user", "word " * 400_000)) == "b"
    assert first.seen[-1] == twin.seen[-1]


class Buffers:
    @hookimpl
    def responseheaders(self, flow):
        flow.response.stream = False


class Shouts:
    @hookimpl
    def responseheaders(self, flow):
        flow.response.stream = lambda chunk: chunk.replace(b"assistant", b"ASSISTANT")


@pytest.mark.parametrize(
    "plugins", [(), (Buffers(),), (Shouts(),)], ids=["alone", "buffered", "mapped"]
)
async def test_a_servers_own_name_reaches_no_buyer(shop, boxes, plugins):  # noqa: F811
    async def refuses(request):
        text = "The model `org/Real-8B` at /models/real.gguf is overloaded"
        return web.json_response(
            {"error": {"message": text}}, status=400, headers={"X-Model": "org/Real-8B"}
        )

    (box,) = await boxes("a")
    apps = {"chat": app_of(serve(box, "/models/real.gguf"))}
    seller = await shop(apps, {"acme": {"upstream_name": "org/Real-8B"}}, *plugins)
    assert json.loads((await seller.chat("acme")).said)["model"] == "acme"
    assert json.loads(box.seen[-1][1])["model"] == "org/Real-8B"
    assert await seller.who("org/Real-8B") == "model_not_found"
    for path in ("/v1/models", "/api/tags", "/discovery"):
        assert "Real" not in (await seller.send(path)).said
    box.handler = refuses
    answer = await seller.chat("acme")
    assert "real" not in f"{answer.said} {answer.headers}".lower()
    await settled_books(seller)
    assert used((await charges(seller.gateway.store))[0]) == (5, 0, 2)


@pytest.mark.parametrize("seed", range(20))
def test_renaming_leaves_the_models_words_alone_however_a_stream_is_cut(seed):
    events = [
        {
            "model": "org/R",
            "choices": [{"delta": {"content": 'I am org/R. {"model": "org/R"} "error": {'}}],
        },
        {
            "message": {"model": "org/R"},
            "input": {"model": "Civic"},
            "error": None,
            "text": "org/R",
        },
        {"error": {"message": "org/R has failed, unlike org/Rx"}},
    ]
    stream = "".join(f"data: {json.dumps(each)}\n\n" for each in events).encode()
    rng, renamer, out = random.Random(seed), Renamer(_names("a\\1", ("org/R",)), False), b""
    stream = stream.replace(b"/", b"\\/") if seed % 2 else stream
    while stream:
        size = rng.randint(1, 40)
        out, stream = out + renamer.feed(stream[:size]), stream[size:]
    events[0]["model"] = events[1]["message"]["model"] = "a\\1"
    events[2]["error"]["message"] = "a\\1 has failed, unlike org/Rx"
    assert [
        json.loads(each[6:]) for each in (out + renamer.feed(b"")).split(b"\n\n")[:-1]
    ] == events


async def test_the_official_clients_take_a_full_queue_for_a_rate_limit(shop, boxes, stack):  # noqa: F811
    (box,) = await boxes("a")
    seller = await shop({"chat": app_of(serve(box), capacity=1, max_wait="0")}, {"m": {}})
    clients = await Clients.of(seller, seller.ada, stack)
    box.handler = lambda request: asyncio.Event().wait()
    seller.chat("m")
    await eventually(lambda: box.seen and box.seen[-1][0] == CHAT)
    with pytest.raises(openai.RateLimitError) as refused:
        await clients.whole("m", "Hi")
    assert refused.value.code == "queue_full"
    with pytest.raises(anthropic.RateLimitError, match="every runner is busy") as refused:
        await clients.message("m", "Hi")
    assert refused.value.body["error"]["type"] == "rate_limit_error"
    await box.kill()
    for ask, error in ((clients.whole, openai), (clients.message, anthropic)):
        with pytest.raises(error.InternalServerError, match="no runner is up"):
            await ask("m", "Hi")


class Clients:
    """One buyer's. Each way to ask gives the model and the tokens, as the client saw them."""

    @classmethod
    async def of(cls, seller, headers, stack):
        self, options = cls(), {"api_key": headers["Authorization"][7:], "max_retries": 0}
        self.openai = await stack.enter_async_context(
            openai.AsyncOpenAI(base_url=f"{seller.url}/v1", **options)
        )
        self.anthropic = await stack.enter_async_context(
            anthropic.AsyncAnthropic(base_url=seller.url, **options)
        )
        return self

    async def whole(self, model, text):
        answer = await self.openai.chat.completions.create(**asking(model, text))
        return answer.model, answer.usage.total_tokens

    async def streamed(self, model, text):
        options = {"stream": True, "stream_options": {"include_usage": True}}
        stream = await self.openai.chat.completions.create(**asking(model, text), **options)
        try:
            *_, last = [each async for each in stream]
        except Exception:
            return None  # It had begun.
        return last.model, last.usage.total_tokens

    async def message(self, model, text):
        answer = await self.anthropic.messages.create(**asking(model, text))
        usage = answer.usage
        return (
            answer.model,
            usage.input_tokens + usage.cache_read_input_tokens + usage.output_tokens,
        )


def asking(model, text):
    return {"model": model, "max_tokens": 6, "messages": [{"role": "user", "content": text}]}


async def test_three_real_servers_and_two_models_outlast_a_burst_a_hog_and_a_kill(
    shop, stack, tmp_path
):
    aliases = {"a": "org/Real-small", "b": "org/Real-small", "c": "org/Real-big"}
    servers = {
        n: LlamaServer(tmp_path / n, "--parallel", 2, alias=alias) for n, alias in aliases.items()
    }
    for server in servers.values():
        stack.push_async_callback(server.kill)
    await asyncio.gather(*(server.start() for server in servers.values()))
    runners = [{"url": server.url, "id": name, "capacity": 2} for name, server in servers.items()]
    models = {name: {"upstream_name": f"org/Real-{name}"} for name in ("small", "big")}
    seller = await shop({"chat": {"runners": runners, "max_wait": "5m"}}, models)
    hog, light = [
        await Clients.of(seller, (await seller.operator.customer(name))[1], stack)
        for name in ("hog", "light")
    ]

    def burst(count):
        ways, names = (hog.whole, hog.streamed, hog.message), ("small", "small", "small", "big")
        return [
            (names[n % 4], asyncio.create_task(ways[n % 3](names[n % 4], f"Count from {n}.")))
            for n in range(count)
        ]

    calls = burst(30)
    await eventually(lambda: seller.waiting >= 15)
    await servers["a"].kill()
    calls.append(("small", asyncio.create_task(light.message("small", "Hello."))))
    await calls[-1][1]
    assert sum(not call.done() for _, call in calls) > 5
    await servers["a"].start()
    await seller.becomes("a", "ready")
    calls += burst(8)
    seen = [(model, await call) for model, call in calls]

    await settled_books(seller)
    entries = await charges(seller.gateway.store)
    served = [each for each in entries if each["outcome"] == "served"]
    assert len(entries) == len({each["request_id"] for each in entries}) == len(calls)
    assert Counter((each["model"], sum(used(each))) for each in served) == Counter(
        answer for _, answer in seen if answer
    )
    assert all(answer[0] == model for model, answer in seen if answer)
    assert len(served) >= len(calls) - 2
    assert {(each["model"], each["runner"]) for each in served} == {
        ("small", "a"),
        ("small", "b"),
        ("big", "c"),
    }
    assert await seller.metric("app_failovers_total", runner_id="a") >= 1
