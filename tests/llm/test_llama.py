"""The official clients, unmodified, on a real llama-server."""

from fractions import Fraction

import anthropic
import openai
import pytest

from tests.llm.prices import PRICES, used
from tests.support.llama import MODEL, LlamaServer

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
    assert 3 <= (await last(seller, estimated=True))[2] < 1500

    stream, texts = await create(**ASK, **ENDLESS, stream=True), []
    with pytest.raises(Exception, match=r"closed|Connection|^$"):
        async for chunk in stream:
            texts += filter(None, [chunk.choices[0].delta.content])
            if len(texts) == 3:
                await llama.kill()
    assert (await last(seller, estimated=True))[2] == len(texts)

    with pytest.raises(openai.InternalServerError):
        await create(**ASK)
    assert await last(seller) == (0, 0, 0)
    await llama.start()
    answer = await create(**ASK, max_tokens=2)
    assert await last(seller) == of_chat(answer.usage)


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
