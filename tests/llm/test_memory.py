"""A body goes when its call ends, with no help from the garbage collector."""

import asyncio
import gc
import io
import json
from contextlib import suppress

import aiohttp
import pytest

from ce_gateway.proxy.exchange import Exchange
from ce_gateway_llm.answers.readers import Reader
from tests.customers.shop import bearer
from tests.support.waiting import eventually

CHAT, JSON = "/v1/chat/completions", "application/json"
IMAGE = {"image_url": {"url": "data:image/png;base64," + "A" * 2_000_000}}
LARGE = json.dumps({"model": "m", "messages": [{"content": [IMAGE]}]}).encode()


def alive():
    return [each for each in gc.get_objects() if isinstance(each, Exchange | Reader)]


@pytest.fixture
def no_collector():
    gc.collect()
    gc.disable()
    yield
    gc.enable()


@pytest.mark.parametrize("kind", [JSON, "text/event-stream"])
@pytest.mark.parametrize(
    "ending", ["end", "break", "hang", "no answer", "no money", "no key", "bad"]
)
async def test_nothing_of_a_call_outlives_it(selling, script, no_collector, kind, ending):
    script.answers(
        kind, *[b'{"a": "'] * (ending != "no answer"), then=ending.replace("no answer", "hang")
    )
    seller = await selling(usd="0.000001" if ending == "no money" else "10")
    headers = {} if ending == "no key" else bearer(seller.secret)
    with suppress(aiohttp.ClientError, TimeoutError):
        async with asyncio.timeout(0.3):
            body = io.BytesIO(LARGE[: -1 if ending == "bad" else None])
            await (await seller.post(CHAT, body, headers)).read()
    await eventually(lambda: not seller.gateway.proxy.streams)
    await seller.charges()
    await eventually(lambda: not alive(), within=2)


async def test_a_request_goes_once_the_app_has_it(selling, script):
    script.answers(JSON, then="hang")
    seller = await selling(proxy={"max_buffered_total": "5MB"})
    calls = []
    for count in range(1, 11):
        calls.append(asyncio.ensure_future(seller.post(CHAT, io.BytesIO(LARGE))))
        await eventually(lambda count=count: len(script.requests) == count)
    assert [flow.request.content for flow in seller.gateway.proxy.recent.open.values()] == [
        None
    ] * 10
    assert all(call.cancel() for call in calls)


async def test_answers_that_are_kept_to_be_read_share_the_budget(selling, script):
    script.answers(JSON, b'{"a": "', *[bytes(1 << 20)] * 3, then="hang")
    seller = await selling(proxy={"max_buffered_total": "8MiB"})

    async def read():
        await (await seller.post(CHAT, {})).read()

    calls = [asyncio.ensure_future(read()) for _ in range(6)]
    await eventually(lambda: sum(call.done() for call in calls) >= 4)
    cut = [call.exception() for call in calls if not call.cancel()]
    assert {type(error) for error in cut} == {aiohttp.ClientPayloadError}
    assert "buffers_full" in {entry["outcome"] for entry in await seller.charges()}


@pytest.mark.parametrize("values", [b"[]," * 200_001, b'"",' * 100_001, b"0," * 10**6], ids=len)
async def test_a_large_body_of_too_many_values_is_refused_unparsed(selling, script, values):
    body = b'{"model": "m", "messages": [%b0]}' % values
    answer = await (await selling()).post(CHAT, io.BytesIO(body))
    assert (answer.status, script.requests) == (400, [])
    assert "200000 brackets" in (await answer.json())["error"]["message"]
