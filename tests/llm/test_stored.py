"""What a server stores for the Responses API is its payer's alone, and stays on its runner."""

import itertools
import json

import openai
import pytest
from aiohttp import web

from tests.apps.conftest import boxes, front  # noqa: F401
from tests.llm.test_fleet import app_of, shop  # noqa: F401
from tests.support.books import Rail, charges, paying, settled_books

NUMBERS = itertools.count()
PATH = "/v1/responses"


def storing(box):
    async def handle(request):
        if request.path != PATH:
            return web.Response(status=404)
        asked, number = await request.json(), next(NUMBERS)
        text = {"type": "output_text", "text": box.name, "annotations": []}
        item = {"id": f"msg_{number}", "type": "message", "role": "assistant", "content": [text]}
        answer = {"id": f"resp_{number}", "output": [item], "metadata": asked.get("metadata")}
        answer["usage"] = {"input_tokens": 5, "output_tokens": 2}
        if not asked.get("stream"):
            return web.json_response(answer)
        event = json.dumps({"type": "response.completed", "response": answer})
        return web.Response(text=f"data: {event}\n\n", content_type="text/event-stream")

    box.handler = handle
    return box


@pytest.fixture
async def seller(shop, boxes):  # noqa: F811
    fleet = [storing(box) for box in await boxes("abc")]
    seller = await shop({"chat": app_of(*fleet)}, {"m": {}}, Rail())

    async def respond(headers, **fields):
        body = {"model": "m", "input": f"topic {next(NUMBERS)}", "max_output_tokens": 9, **fields}
        answer = await seller.send(PATH, "POST", json=body, headers=headers)
        return answer.refusal or json.loads(answer.said)

    seller.respond = respond
    return seller


async def test_a_follow_up_goes_to_the_runner_that_has_its_response(seller):
    key = seller.ada["Authorization"].split()[1]
    async with openai.AsyncOpenAI(base_url=f"{seller.url}/v1", api_key=key) as client:
        create = client.responses.create
        (event,) = [each async for each in await create(model="m", input="Hi", stream=True)]
        turns = [event.response]
        for topic in "wxyz":
            turns.append(await create(model="m", input=topic, previous_response_id=turns[-1].id))
        reference = {"type": "item_reference", "id": turns[0].output[0].id}
        turns.append(await create(model="m", input=[reference]))
    assert len({each.output_text for each in turns}) == 1


async def test_nobody_else_can_name_it(seller):
    _, bob = await seller.operator.customer("bob")
    first = await seller.respond(seller.ada)
    unstored = await seller.respond(bob, store=False)
    await seller.respond(bob, metadata={"id": "resp_elsewhere"})
    item = first["output"][0]["id"]
    for fields in [
        *(
            {"previous_response_id": each}
            for each in (first["id"], unstored["id"], "resp_elsewhere")
        ),
        *({"conversation": each} for each in ("conv_1", {"id": first["id"]})),
        *({"input": [each]} for each in ({"type": "item_reference", "id": item}, {"id": item})),
        {"input": [{"type": "item_reference", "id": item, "role": "user"}]},
    ]:
        assert await seller.respond(bob, **fields) == "unknown_id"
    assert await seller.respond(bob, previous_response_id=[first["id"]]) == "bad_field"


async def test_a_wallet_shows_that_it_is_its_own_by_paying(seller):
    again = {"previous_response_id": (await seller.respond(paying(900)))["id"]}
    assert await seller.respond({}, **again) == "payment_required"
    assert await seller.respond(paying(900, "eve"), **again) == "unknown_id"
    assert "id" in await seller.respond(paying(900), **again)
    await settled_books(seller)
    paid = [each["payer"] for each in await charges(seller.gateway.store) if each["amount"] != "0"]
    assert paid == ["alice", "alice"]
