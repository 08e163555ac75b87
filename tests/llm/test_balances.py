"""A small balance buys as much as it is worth, of a real server."""

import json
from fractions import Fraction

import anthropic
import openai
import pytest

from tests.llm.events import SSE, USAGE, asking, delta, wire
from tests.llm.prices import CHAT, PRICES, used
from tests.llm.test_llama import ENDLESS, with_clients
from tests.support.llama import MODEL

#: A cent for each token of output, and so $15 for the longest answer.
DEAR = {"usd_per_million_input": 0, "usd_per_million_output": 10_000, "max_output_tokens": 1500}
ASK = asking("Count.", model=MODEL, max_tokens=1500, stream=True, **ENDLESS)


async def test_a_stream_ends_with_its_apis_error_when_the_money_does(selling, llama, stack):
    seller = await with_clients(
        await selling(url=llama.url, models={MODEL: DEAR}, usd="2.7"), stack
    )
    texts = []
    with pytest.raises(openai.APIError, match="the balance has run out") as ended:
        async for chunk in await seller.openai.chat.completions.create(**ASK):
            texts += filter(None, [chunk.choices[0].delta.content])
    (entry,) = await seller.charges()
    assert (ended.value.type, entry["outcome"]) == ("insufficient_quota", "insufficient_funds")
    assert 200 < len(texts) <= entry["usage"]["output_tokens"] <= 270
    assert await seller.balance(seller.secret) == Fraction("2.7") - Fraction(entry["usd"]) < 0.1


def typed(kind, **more):
    return b"event: %b\n" % kind.encode() + wire(SSE, {"type": kind, **more})


async def test_no_burst_of_events_overdraws_in_any_api(selling, script, stack):
    seller = await with_clients(await selling(models={"m": DEAR}, usd="3"), stack)
    script.answers(SSE, *[typed("content_block_delta", delta={"text": " a" * 70})] * 9)
    seen = []
    with pytest.raises(anthropic.APIStatusError, match="billing_error"):
        ask = asking("a", model="m", max_tokens=1500, stream=True)
        async for event in await seller.anthropic.messages.create(**ask):
            seen.append(event)
    assert await seller.balance(seller.secret) == 3 - len(seen) * Fraction("0.7")

    seller.openai.api_key = key = await seller.key("3", name="bob")
    script.answers(SSE, *[typed("response.output_text.delta", delta=" a" * 70)] * 9)
    seen.clear()
    with pytest.raises(openai.APIError, match="the balance has run out"):
        async for event in await seller.openai.responses.create(model="m", input="a", stream=True):
            seen.append(event)
    await seller.charges()
    assert await seller.balance(key) == 3 - len(seen) * Fraction("0.7")


async def test_a_stream_holds_its_input_and_a_little_output(selling, script):
    script.answers(SSE, wire(SSE, delta("a")), wire(SSE, USAGE))
    seller = await selling(models={"m": PRICES | {"max_output_tokens": 100_000}}, usd="0.001")
    body = b'{"model": "m", "stream": true}'
    answer = await seller.post(CHAT, body)
    assert int(answer.headers["Gateway-Hold"]) == ((len(body) + 512) * 13 + 256 * 41) * 10**10
    await answer.read()
    assert used((await seller.charges())[0]) == (6, 4, 7)


async def test_a_402_does_not_read_as_a_failed_login(selling):
    answer = await (await selling(usd="0.000001")).post("/v1/messages", {})
    text = (await answer.text()).lower()
    assert (answer.status, "x-api-key" in text, "authorization" in text) == (402, False, False)


async def test_a_402_names_the_balance_that_would_do(selling, script):
    script.answers(SSE, wire(SSE, delta("a")), wire(SSE, USAGE))
    seller = await selling(models={"m": DEAR}, usd="1")
    ask = {"model": "m", "stream": True}
    refusal = await (await seller.post(CHAT, ask)).json()
    assert "this needs 2.56 USD, and the balance is 1 USD" in refusal["error"]["message"]
    seller.secret = await seller.key("2.56", name="bob")
    assert (await seller.post(CHAT, ask)).status == 200


@pytest.mark.parametrize("usd", ["3", "9"], ids=["short", "enough"])
@pytest.mark.parametrize("is_shown", [False, True])
async def test_last_counts_that_pass_the_balance_take_all_of_it(selling, script, usd, is_shown):
    """Hidden reasoning shows only in the counts, when the client has had the whole answer."""
    counts = {"choices": [], "usage": {"prompt_tokens": 5, "completion_tokens": 900}}
    script.answers(SSE, wire(SSE, delta("42")), 0.1, wire(SSE, counts))
    seller = await selling(models={"m": DEAR}, usd=usd)
    ask = {"stream": True, "stream_options": {"include_usage": is_shown}}
    assert b'"42"' in await (await seller.post(CHAT, ask)).read()
    (entry,) = await seller.charges()
    assert (entry["usd"], entry["estimated"]) == (usd, False)
    assert await seller.balance(seller.secret) == 0


@pytest.mark.parametrize("text", ["42", ""])
async def test_a_whole_answer_whose_counts_pass_the_balance_takes_all_of_it(selling, script, text):
    """The first hold is for a usual context, and this server has not said that it has more."""
    counts = {"prompt_tokens": 400_000, "completion_tokens": 1}
    script.answers("application/json", json.dumps({"text": text, "usage": counts}).encode())
    prices = {"usd_per_million_input": 10, "usd_per_million_output": 0}
    seller = await selling(models={"m": prices}, usd="3")
    answer = await seller.post(CHAT, asking("a" * 500_000))
    assert (await answer.content.readuntil(b"}}")).endswith(b"}}")
    assert [each["usd"] for each in await seller.charges()] == ["3"]
