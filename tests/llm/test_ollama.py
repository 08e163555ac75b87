"""A real Ollama behind the gateway, and its own client in front."""

import json

import pytest

from tests.llm.events import asking
from tests.llm.prices import PRICES, used
from tests.llm.test_llama import ASK, last, with_clients
from tests.payer.conftest import credits, state_folder  # noqa: F401
from tests.support.books import charges, settled_books
from tests.support.llama import MODEL
from tests.support.node import network  # noqa: F401

pytestmark = pytest.mark.filterwarnings("ignore:deprecated")


@pytest.fixture
async def seller(selling, ollama, stack):
    seller = await selling(url=ollama.url, models={MODEL: PRICES | {"max_output_tokens": 12}})
    return await with_clients(seller, stack)


async def test_each_charge_is_ollamas_own_count(seller):
    client = seller.openai
    usage = (await client.chat.completions.create(**ASK, max_completion_tokens=3)).usage
    prompt = usage.prompt_tokens
    assert await last(seller) == (prompt, 0, 3)
    chunks = [each async for each in await client.chat.completions.create(**ASK, stream=True)]
    assert await last(seller) == (prompt, 0, len(chunks) - 1)
    usage = (await client.completions.create(model=MODEL, prompt="Once", max_tokens=0)).usage
    assert await last(seller) == (usage.prompt_tokens, 0, 1)

    story = {"model": MODEL, "input": "Tell me a long story.", "max_output_tokens": 4}
    events = [each async for each in await client.responses.create(**story, stream=True)]
    assert await last(seller) == (prompt, 0, events[-1].response.usage.output_tokens)
    async with seller.anthropic.messages.stream(**ASK, max_tokens=5) as stream:
        message = await stream.get_final_message()
    assert await last(seller) == (prompt, 0, message.usage.output_tokens)

    done = json.loads((await (await seller.post("/api/chat", ASK)).read()).splitlines()[-1])
    assert await last(seller) == (prompt, 0, done["eval_count"])


async def test_stopping_is_never_dearer_than_finishing(selling, ollama, stack):
    prices = PRICES | {"max_output_tokens": 200}
    seller = await with_clients(await selling(url=ollama.url, models={MODEL: prices}), stack)
    ask = asking("Write a very long story about a dog. " * 20, model=MODEL, temperature=0)
    create = seller.openai.chat.completions.create
    usage = (await create(**ask)).usage
    async with await create(**ask, stream=True) as stream:
        for _ in range(5):
            await anext(stream)
    plain, cached, output = await last(seller, estimated=True)
    assert (plain, 0.8 < cached / usage.prompt_tokens <= 1) == (0, True)
    assert 5 <= output < usage.completion_tokens


async def test_a_buyer_can_neither_unload_nor_reload_the_model(seller, ollama, http):
    async def loaded():
        models = (await (await http.get(f"{ollama.url}/api/ps")).json())["models"]
        return [(each["context_length"], int(each["expires_at"][:4]) < 2200) for each in models]

    for steering in (
        {},
        {"keep_alive": 0},
        {"messages": [], "Keep_Alive": 0},
        {"keep_alive": -1, "options": {"num_ctx": 512, "num_gpu": 0, "temperature": 0}},
    ):
        answer = await seller.post("/api/chat", ASK | steering)
        assert b'"done":true' in await answer.read()
        assert await loaded() == [(2048, True)]
    assert answer.headers["Gateway-Dropped"] == "keep_alive, options.num_ctx, options.num_gpu"


async def test_show_tells_what_the_model_can_do_and_not_where_it_is(seller, tmp_path):
    answer = await seller.post("/api/show", json.dumps({"name": MODEL, "verbose": True}).encode())
    assert "completion" in (await answer.json())["capabilities"]
    assert str(tmp_path) not in await answer.text()


async def test_ollama_run_buys_through_the_paying_proxy(credits, ollama):  # noqa: F811
    credits.sections |= {"llm": {"models": {MODEL: PRICES | {"max_output_tokens": 8}}}}
    seller = await credits.seller(unit="free", runner_url=ollama.url)
    url = (await credits.proxy(seller.runner_url)).url
    status, story = await ollama.command(url, "run", MODEL, "Tell me a long story.")
    assert (status, len(story.split()) > 2) == (0, True), story
    for command in (["list"], ["ps"], ["show", MODEL]):
        status, output = await ollama.command(url, *command)
        assert (status, MODEL in output or "llama" in output) == (0, True), output
    status, output = await ollama.command(url, "rm", MODEL)
    assert (status, "not for sale" in output) == (1, True)
    await settled_books(seller)
    paid = [each for each in await charges(seller.gateway.store) if each["usd"] != "0"]
    assert [(used(each)[2], each["estimated"]) for each in paid] == [(8, False)]
