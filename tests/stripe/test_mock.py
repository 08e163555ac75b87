"""Each kind of request, against Stripe's own description of its API."""

import asyncio
import time
from contextlib import suppress

import aiohttp
import pytest

from ce_gateway.metrics import Metrics
from ce_gateway_stripe.client import StripeApi
from ce_gateway_stripe.processor import Dispute, ProcessorFailed, Refund
from tests.support.programs import free_port, need
from tests.support.waiting import eventually


@pytest.fixture
async def mock_url(http):
    address = f"127.0.0.1:{free_port()}"
    process = await asyncio.create_subprocess_exec(
        need("stripe-mock"),
        *("-http-addr", address),
        stdout=asyncio.subprocess.DEVNULL,
    )

    async def answers():
        with suppress(aiohttp.ClientConnectionError):
            return await http.get(f"http://{address}/")

    try:
        await eventually(answers, within=30)
        yield f"http://{address}"
    finally:
        process.kill()
        await process.wait()


async def test_stripe_mock_accepts_every_request_and_its_answers_are_read(mock_url, stack):
    http = await stack.enter_async_context(aiohttp.ClientSession())
    api, now = StripeApi("sk_test_123", mock_url, http, Metrics()), int(time.time())
    page = "https://gpu.example.com/_ce/shop/"

    session = await api.create_session("ord_1", 1000, now + 2100, page, page)
    assert session.client_reference_id == "ord_1" and session.url
    assert (await api.session(session.id)).id == session.id
    assert (await api.session_of("pi_1")).startswith("cs_")
    assert await api.has_failed("pi_1")
    assert [type(each) for each in await api.refunds("pi_1")] == [Refund]
    assert [type(each) for each in await api.disputes("pi_1")] == [Dispute]
    assert [type(each) async for each in api.reversals_since(now)] == [Refund, Dispute]
    assert [each.id[:4] async for each in api.events_since(now)] == ["evt_"]
    await api.refund("pi_1", 250, "a part")
    await api.refund("pi_1", None, "the rest")
    assert api.failing == {}

    with pytest.raises(ProcessorFailed) as failure:
        await api.create_session("ord_2", 1000, "tomorrow", page, page)
    assert failure.value.answered == 400, "the mock does check what it is sent"
