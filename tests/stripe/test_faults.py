"""Stripe fails, the gateway is killed, and replicas race."""

import asyncio
import logging

import aiohttp
import pytest
from aiohttp import web

from ce_gateway_stripe import payments
from tests.stripe.fake import TEST_KEY, Pause, answer_with, lose_the_answer
from tests.stripe.seller import Seller, new_key
from tests.support.waiting import eventually

CREATE = "POST /v1/checkout/sessions"
NO_RETRY = {"Stripe-Should-Retry": "false"}


async def test_a_lost_answer_to_the_create_makes_one_session(seller, fake, key):
    fake.fail(CREATE, lose_the_answer)
    await seller.bought(key)
    assert (fake.count(CREATE), len(fake.sessions)) == (2, 1)
    assert await seller.balance(key) == 10


@pytest.mark.parametrize("status", [429, 500])
async def test_a_passing_fault_is_retried(seller, fake, key, status):
    fake.fail(CREATE, answer_with(status), times=2)
    assert (await seller.checkout(key)).status == 200
    assert fake.count(CREATE) == 3


@pytest.mark.parametrize("status", [429, 500])
async def test_a_fault_that_stripe_calls_final_leaves_no_order(seller, fake, key, status):
    fake.fail(CREATE, answer_with(status, **NO_RETRY))
    answer = await seller.checkout(key)
    assert (answer.status, answer.headers["Gateway-Refusal"]) == (503, "stripe_unavailable")
    assert fake.count(CREATE) == 1
    assert await seller.traces() == []


@pytest.mark.parametrize("body", ["<html>", "[]", '{"id": 5}', '{"error": 5}'])
@pytest.mark.parametrize("status", [200, 400])
async def test_an_answer_that_makes_no_sense_is_a_failure(seller, fake, key, body, status):
    async def nonsense(request, serve):
        return web.Response(text=body, status=status)

    fake.fail(CREATE, nonsense)
    assert (await seller.checkout(key)).status == 503
    assert await seller.traces() == []


async def test_a_webhook_is_refused_until_its_work_is_stored(seller, fake, key):
    session = await seller.session(key)
    event = fake.pay(session)
    fake.fail("GET /v1/refunds", answer_with(500, **NO_RETRY), times=2)
    assert await seller.notify(event) == 503
    assert "not arrived" in await (await seller.come_back(session)).text()
    assert await seller.balance(key) is None
    assert await seller.notify(event) == 200
    assert await seller.balance(key) == 10


async def test_the_operator_sees_failing_calls_and_never_a_key(seller, fake, key, caplog):
    caplog.set_level(logging.DEBUG, "ce_gateway_stripe")
    await eventually(lambda: fake.count("GET /v1/events"))
    fake.keys.clear()
    answer = await seller.checkout(key)
    assert (await seller.status())["failing"]["create_session"] == "status 401"
    metrics = await seller.metrics()
    assert 'livepeer_stripe_calls_total{operation="create_session",outcome="failed"} 1.0' in metrics
    assert "livepeer_stripe_failing 1.0" in metrics
    assert "status 401, request req_7. Invalid API Key" in caplog.text
    assert TEST_KEY not in caplog.text + await answer.text() and key not in caplog.text

    fake.keys.add(TEST_KEY)
    await seller.session(key)
    assert "create_session" not in (await seller.status())["failing"]


async def test_a_session_that_stripe_has_lost_waits_for_a_person(seller, fake, key, monkeypatch):
    session = await seller.session(key)
    event = fake.pay(session)
    del fake.sessions[session["id"]]
    assert await seller.notify(event) == 503
    monkeypatch.setattr(payments, "now", lambda: 2**33)
    assert await seller.notify(event) == 200
    (payment,) = await seller.payments("?review=true")

    fake.sessions[session["id"]] = session
    _, payment = await seller.admin("POST", f"/stripe/payments/{payment['id']}/check")
    assert (payment["credited"], payment["review"]) == (True, None)
    assert await seller.balance(key) == 10


@pytest.fixture
def as_process(spawn, sections, http, fake):
    async def as_process(**more):
        process = await spawn(sections() | {"data_dir": "data"} | more)

        async def restart():
            await process.kill()
            await process.start()
            return seller()

        def seller():
            return Seller(http, process.urls, process.folder / "data", fake)

        return seller(), restart, process

    return as_process


async def test_a_kill_before_and_after_the_credit_credits_once(as_process, fake, key):
    seller, restart, process = await as_process()
    session = await seller.session(key)
    event = fake.pay(session)
    last_reading = fake.fail("GET /v1/disputes", Pause())
    webhook = asyncio.create_task(seller.notify(event))
    await last_reading.reached.wait()
    seller = await restart()
    last_reading.released.set()
    with pytest.raises(aiohttp.ClientError):
        await webhook
    assert await eventually(lambda: seller.balance(key)) == 10

    await seller.notify(fake.refund(session, 400))
    fake.fail("GET", answer_with(403), times=100)
    seller = await restart()
    assert await seller.balance(key) == 6, "the refund was stored before its 200"
    fake.mend()
    assert [await seller.notify(each) for each in fake.events] == [200, 200]
    await seller.come_back(session)
    assert await seller.balance(key) == 6
    assert key not in process.log and TEST_KEY not in process.log


async def test_an_order_whose_gateway_died_in_the_create_is_dropped(
    as_process, selling, fake, key, monkeypatch
):
    seller, _, process = await as_process()
    create = fake.fail(CREATE, Pause())
    checkout = asyncio.create_task(seller.checkout(key))
    await create.reached.wait()
    await process.kill()
    create.released.set()
    with pytest.raises(aiohttp.ClientError):
        await checkout

    seller = await selling({"data_dir": str(seller.data_dir)}, poll_interval="50ms")
    assert (await seller.status())["open_checkouts"] == 1
    monkeypatch.setattr(payments, "now", lambda: 2**33)
    await eventually(lambda: _is_empty(seller))


async def _is_empty(seller):
    return await seller.traces() == []


async def test_replicas_that_race_credit_and_take_back_once(selling, valkey, fake, key):
    replicas = [await selling(valkey.sections(), poll_interval="50ms") for _ in range(3)]
    sessions = [await each.session(key) for each in replicas * 2]
    events = [fake.pay(each) for each in sessions] + [fake.refund(each, 100) for each in sessions]
    webhooks = [each.notify(event) for each in replicas for event in events]
    returns = [each.come_back(session) for each in replicas for session in sessions]
    answers = await asyncio.gather(*webhooks, *returns)
    assert set(answers[: len(webhooks)]) == {200}
    assert await replicas[0].entries("credit") == [10] * 6
    assert await replicas[0].entries("debit") == [1] * 6

    await replicas[1].notify(fake.dispute(sessions[0], 1000))
    assert [await each.call(key) for each in replicas] == [403] * 3


async def test_a_webhook_that_meets_a_dead_store_is_refused_and_then_credited_once(
    selling, valkey, fake, key
):
    seller = await selling(valkey.sections())
    event = fake.pay(await seller.session(key))
    last_reading = fake.fail("GET /v1/disputes", Pause())
    webhook = asyncio.create_task(seller.notify(event))
    await last_reading.reached.wait()
    await valkey.kill()
    last_reading.released.set()
    assert await webhook == 503
    await valkey.start()

    async def is_accepted():
        return await seller.notify(event) == 200

    await eventually(is_accepted, within=30)
    assert await seller.entries("credit") == [10]


async def test_replicas_share_the_limit_on_checkouts(selling, valkey):
    replicas = [await selling(valkey.sections(), max_checkouts_per_address=3) for _ in range(2)]
    answers = await asyncio.gather(*(each.checkout(new_key()) for each in replicas * 5))
    assert sorted(each.status for each in answers) == [200] * 3 + [429] * 7


async def test_another_replica_credits_the_buyer_of_one_that_was_killed(
    as_process, selling, valkey, fake, key
):
    first, _, process = await as_process(**valkey.sections())
    await eventually(lambda: fake.count("GET /v1/events"))
    second = await selling(valkey.sections(), poll_interval="100ms")
    session = await first.session(key)
    assert fake.count("GET /v1/events") == 1, "only one replica polls"
    await process.kill()
    fake.pay(session)
    assert await eventually(lambda: second.balance(key), within=30) == 10
