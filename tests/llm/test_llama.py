"""The official clients, unmodified, on a real llama-server."""

import json
from fractions import Fraction

import anthropic
import openai
import pytest

from ce_gateway_llm.guesses import guess_tokens
from tests.llm.events import asking
from tests.llm.prices import CHAT, PRICES, used
from tests.support.llama import MODEL, LlamaServer
from tests.support.programs import ROOT

pytestmark = pytest.mark.filterwarnings("ignore:deprecated")

ASK = {"model": MODEL, "messages": [{"role": "user", "content": "Tell me a long story."}]}
ENDLESS = {"extra_body": {"ignore_eos": True}}


@pytest.fixture
async def seller(selling, llama, stack):
    seller = await selling(url=llama.url, models={MODEL: PRICES | {"max_output_tokens": 12}})
    return await with_clients(seller, stack)


async def with_clients(seller, stack):
    options = {"api_key": seller.secret, "max_retries": 0}
    for name, client in (
        ("openai", openai.AsyncOpenAI(base_url=f"{seller.url}/v1", **options)),
        ("anthropic", anthropic.AsyncAnthropic(base_url=seller.url, **options)),
    ):
        setattr(seller, name, await stack.enter_async_context(client))
    return seller


async def last(seller, estimated=False):
    entry = (await seller.charges())[-1]
    assert entry["estimated"] is estimated
    return used(entry)


def of_chat(usage):
    cached = usage.prompt_tokens_details.cached_tokens
    return usage.prompt_tokens - cached, cached, usage.completion_tokens


async def test_each_charge_is_the_servers_own_usage_times_the_price(seller):
    client = seller.openai
    whole = await client.chat.completions.create(**ASK, max_completion_tokens=3)
    assert await last(seller) == of_chat(whole.usage) == (whole.usage.prompt_tokens, 0, 3)

    asked = {"stream": True, "stream_options": {"include_usage": True}, "max_tokens": 4}
    chunks = [each async for each in await client.chat.completions.create(**ASK, **asked)]
    assert await last(seller) == of_chat(chunks[-1].usage)

    greedy = {"extra_body": {"ignore_eos": True, "n_predict": 500}, "stream": True}
    chunks = [each async for each in await client.chat.completions.create(**ASK, **greedy)]
    assert all(each.choices and each.usage is None for each in chunks)
    plain, cached, output = await last(seller)
    assert (plain + cached, output) == (whole.usage.prompt_tokens, 12)

    text = {"model": MODEL, "prompt": "Once upon a", "max_tokens": 3}
    answer = await client.completions.create(**text)
    assert await last(seller) == of_chat(answer.usage)
    chunks = [each async for each in await client.completions.create(**text, stream=True)]
    assert await last(seller) == of_chat(chunks[-1].usage)

    def of_response(usage):
        cached = usage.input_tokens_details.cached_tokens
        return usage.input_tokens - cached, cached, usage.output_tokens

    story = {"model": MODEL, "input": "Tell me a long story."}
    answer = await client.responses.create(**story, **ENDLESS)
    assert (await last(seller), answer.usage.output_tokens) == (of_response(answer.usage), 12)
    stream = await client.responses.create(**story, max_output_tokens=2, stream=True)
    events = [each async for each in stream]
    assert await last(seller) == of_response(events[-1].response.usage)

    def of_message(usage):
        return usage.input_tokens, usage.cache_read_input_tokens, usage.output_tokens

    message = await seller.anthropic.messages.create(**ASK, max_tokens=3)
    assert await last(seller) == of_message(message.usage)
    async with seller.anthropic.messages.stream(**ASK, max_tokens=4) as stream:
        message = await stream.get_final_message()
    assert await last(seller) == of_message(message.usage)

    for stream in (b"false", b"true"):
        body = b'{"prompt": [504, 3575], "n_predict": -1, "ignore_eos": true, "stream": %s}'
        assert (
            b'"tokens_predicted":12'
            in await (await seller.post("/completion", body % stream)).read()
        )
        plain, cached, output = await last(seller)
        assert (plain + cached, output) == (2, 12)

    spent = sum(Fraction(each["usd"]) for each in await seller.charges())
    assert await seller.balance(seller.secret) == 10 - spent
    assert [each.id async for each in client.models.list()] == [MODEL]
    assert [each.id async for each in seller.anthropic.models.list()] == [MODEL]


async def test_failures_are_free_and_a_broken_stream_costs_what_arrived(selling, llama, stack):
    models = {MODEL: PRICES | {"max_output_tokens": 1500}}
    seller = await with_clients(await selling(url=llama.url, models=models), stack)
    create = seller.openai.chat.completions.create
    with pytest.raises(openai.BadRequestError, match="context"):
        await create(model=MODEL, messages=[{"role": "user", "content": "a b " * 3000}])
    assert await last(seller) == (0, 0, 0)

    async with await create(**ASK, **ENDLESS, stream=True) as stream:
        for _ in range(4):
            await anext(stream)
    assert 3 <= (await last(seller))[2] < 1500

    stream, texts = await create(**ASK, **ENDLESS, stream=True), []
    with pytest.raises(Exception, match=r"closed|Connection|^$"):
        async for chunk in stream:
            texts += filter(None, [chunk.choices[0].delta.content])
            if len(texts) == 3:
                await llama.kill()
    assert len(texts) <= (await last(seller))[2] <= len(texts) + 2

    before = await seller.balance(seller.secret)
    with pytest.raises(openai.InternalServerError):
        await create(**ASK)
    await seller.charges()
    assert await seller.balance(seller.secret) == before
    await llama.start()
    answer = await seller.openai.with_options(max_retries=2).chat.completions.create(
        **ASK, max_tokens=2
    )
    assert await last(seller) == of_chat(answer.usage)


async def test_stopping_on_a_cached_prompt_is_exact_and_cheaper_than_finishing(
    selling, llama, stack
):
    seller = await with_clients(await selling(url=llama.url, models={MODEL: PRICES}), stack)
    ask = asking("Tell me a story. " * 30, model=MODEL, max_tokens=60, **ENDLESS)
    create = seller.openai.chat.completions.create
    await create(**ask | {"max_tokens": 1})
    plain, cached, output = of_chat((await create(**ask)).usage)
    async with await create(**ask, stream=True) as stream:
        for _ in range(6):
            await anext(stream)
    *prompt, stopped = await last(seller)
    assert (prompt, 5 <= stopped < output, cached > 150) == ([plain, cached], True, True)


@pytest.mark.parametrize("path", [CHAT, "/v1/completions", "/completion"])
async def test_a_stream_has_the_events_and_fields_that_it_has_directly(seller, llama, http, path):
    async def shapes(answer):
        lines = (await answer.read()).splitlines()
        events = [json.loads(line[5:]) for line in lines if line.startswith(b"data: {")]
        return [(sorted(each), each.get("choices") or each.get("content")) for each in events]

    for more in ({}, {"stream_options": {"include_usage": True}}, {"timings_per_token": True}):
        ask = ASK | more | {"prompt": "Once", "stream": True, "temperature": 0, "max_tokens": 6}
        direct = await shapes(await http.post(llama.url + path, json=ask))
        assert await shapes(await seller.post(path, ask)) == direct
        assert (await last(seller))[2] == 6


@pytest.mark.parametrize("stream", [False, True])
async def test_an_answer_that_the_server_fails_to_parse_is_not_given_away(
    seller, llama, http, stream
):
    # The token is a byte that is not UTF-8 by itself.
    ask = ASK | {"logit_bias": {"119": 100}, "max_tokens": 9, "stream": stream}
    assert "\ufffd" * 9 in await (await http.post(llama.url + CHAT, json=ask)).text()
    text = await (await seller.post(CHAT, ask)).text()
    assert ("\ufffd" in text, "the seller's log" in text) == (False, True)
    assert await last(seller) == (0, 0, 0)


async def test_the_server_is_asked_for_its_context_and_counts_tokens_free(selling, llama, stack):
    prices = {name: each for name, each in PRICES.items() if name != "max_input_tokens"}
    seller = await with_clients(await selling(url=llama.url, models={MODEL: prices}), stack)
    counted = await seller.anthropic.messages.count_tokens(**ASK)
    assert await last(seller) == (0, 0, 0)
    assert (await seller.anthropic.models.retrieve(MODEL)).max_input_tokens == 2048
    await seller.anthropic.messages.create(**ASK, max_tokens=0)
    assert sum((await last(seller))[:2]) == counted.input_tokens


async def test_a_guess_is_a_little_under_the_tokenizers_count(llama, http):
    for file in ("README.md", "ce_gateway/money.py", "biome.json"):
        text = (ROOT / file).read_text()
        answer = await http.post(f"{llama.url}/tokenize", json={"content": text})
        assert 0.6 < guess_tokens(text) / len((await answer.json())["tokens"]) <= 1


async def test_a_reranking_costs_its_pairs(selling, stack, tmp_path):
    server = LlamaServer(tmp_path / "llama", "--reranking")
    stack.push_async_callback(server.kill)
    seller = await selling(url=(await server.start()).url, models={MODEL: PRICES})
    ask = {"model": MODEL, "query": "a cat", "documents": ["a dog", "a small cat"]}
    usage = (await (await seller.post("/v1/rerank", ask)).json())["usage"]
    assert await last(seller) == (usage["prompt_tokens"], 0, 0) > (8, 0, 0)


async def test_embeddings_cost_their_input(selling, stack, tmp_path):
    server = LlamaServer(tmp_path / "llama", "--embeddings", "--pooling", "mean")
    stack.push_async_callback(server.kill)
    models = {MODEL: {"usd_per_million_input": PRICES["usd_per_million_input"]}}
    seller = await with_clients(await selling(url=(await server.start()).url, models=models), stack)
    answer = await seller.openai.embeddings.create(model=MODEL, input=["one two", "three"] * 3)
    assert await last(seller) == (answer.usage.prompt_tokens, 0, 0) == (9, 0, 0)
    with pytest.raises(openai.BadRequestError, match="only for embeddings"):
        await seller.openai.chat.completions.create(**ASK)


async def test_a_call_that_times_out_in_the_servers_queue_costs_nothing(selling, stack, tmp_path):
    llama = LlamaServer(tmp_path / "one slot", "--parallel", 1)
    stack.push_async_callback(llama.kill)
    await llama.start()
    models = {MODEL: PRICES | {"max_output_tokens": 1500}}
    seller = await with_clients(await selling(url=llama.url, models=models), stack)
    busy = await seller.openai.chat.completions.create(**ASK, **ENDLESS, stream=True)
    with pytest.raises(openai.APITimeoutError):
        impatient = seller.openai.with_options(timeout=0.2, max_retries=2)
        await impatient.chat.completions.create(**ASK)
    await busy.close()
    charged = [entry["usd"] != "0" for entry in await seller.charges()]
    assert sorted(charged) == [False, False, False, True]


@pytest.mark.parametrize("path", ["/v1/completions", "/completion"])
@pytest.mark.parametrize("stream", [False, True])
async def test_each_prompt_of_a_list_is_paid_for(selling, llama, path, stream):
    """The server's answer may count only one of them."""
    seller = await selling(url=llama.url, models={MODEL: PRICES | {"max_choices": 3}})
    prompts = [" one" * 10, " two" * 20, " ten" * 30]
    ask = {"model": MODEL, "prompt": prompts, "max_tokens": 2, "stream": stream}
    await (await seller.post(path, ask)).read()
    plain, cached, _ = used((await seller.charges())[-1])
    assert 55 <= plain + cached <= 60
