"""The `openai` client buys tokens of a real server through the paying proxy."""

from fractions import Fraction
from math import ceil

import openai
import pytest

from tests.llm.prices import PRICES, used
from tests.payer.conftest import credits, rail, state_folder, tickets  # noqa: F401
from tests.support.books import charges, settled_books
from tests.support.llama import MODEL
from tests.support.node import network  # noqa: F401

ASK = {"model": MODEL, "messages": [{"role": "user", "content": "Hi"}], "max_tokens": 3}


async def test_tokens_are_paid_for_on_each_rail(rail, llama, stack, http):  # noqa: F811
    rail.sections |= {"llm": {"models": {MODEL: PRICES}}, "customers": {}}
    seller = await rail.seller(unit="free", runner_url=llama.url)
    proxy = await rail.proxy(seller.runner_url)
    client = openai.AsyncOpenAI(base_url=f"{proxy.url}/v1", api_key="unused", max_retries=0)
    await stack.enter_async_context(client)
    usages = [(await client.chat.completions.create(**ASK)).usage for _ in range(2)]
    assert all(
        [each.choices async for each in await client.chat.completions.create(**ASK, stream=True)]
    )
    with pytest.raises(openai.NotFoundError):
        await client.chat.completions.create(**ASK | {"model": "other"})
    assert [each.id async for each in client.models.list()] == [MODEL]

    (balance,) = (await settled_books(seller)).values()
    entries = await charges(seller.gateway.store)
    assert [sum(used(each)) for each in entries[:2]] == [each.total_tokens for each in usages]
    assert [(each["rail"], each["estimated"]) for each in entries] == [(rail.name, False)] * 3
    for entry in entries:
        exact = ceil(Fraction(entry["usd"]) * rail.fee * 1000)
        assert int(entry["amount"]) - exact in (0, 1)
    assert balance.charged < balance.paid_in


@pytest.mark.parametrize("path", ["/v1/chat/completions", "/v1/messages", "/api/chat"])
async def test_a_livepeer_payer_gets_a_challenge_with_no_error(tickets, script, http, path):  # noqa: F811
    tickets.sections |= {"llm": {"models": {MODEL: PRICES | {"server": "ollama"}}}, "customers": {}}
    seller = await tickets.seller(unit="free", runner_url=script.url)
    named = {"Livepeer-Payer-Address": "0x" + "11" * 20}
    for headers in (named, {}):
        answer = await http.post(seller.runner_url + path, json=ASK, headers=headers)
        body = await answer.json()
        assert answer.status == 402
        assert ("payment_params" in body, "error" in body) == (bool(headers), not headers)
