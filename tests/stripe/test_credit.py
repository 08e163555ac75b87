"""A payment is credited once, and only if it is the order's."""

import asyncio
import json
import time
from fractions import Fraction

import pytest

from tests.stripe.fake import LIVE_KEY, Pause
from tests.stripe.seller import new_key, sign
from tests.support.valkey import store_sections  # noqa: F401
from tests.support.waiting import eventually


async def test_the_return_page_credits_a_new_key_which_then_buys_a_call(seller, fake, key):
    session = await seller.session(key, "12.34")
    assert await seller.call(key) == 401
    fake.pay(session)
    assert (await seller.come_back(session)).status == 200
    assert await seller.call(key) == 200
    assert await seller.entries("credit") == [Fraction("12.34")]
    assert await seller.balance(key) == Fraction("11.34")


async def test_the_poll_credits_a_buyer_who_never_comes_back(selling, fake, key):
    seller = await selling(webhook_secret=None, poll_interval="50ms")
    fake.pay(await seller.session(key))
    fake.events.clear()
    assert await eventually(lambda: seller.balance(key)) == 10


async def test_the_page_the_poll_and_two_webhooks_at_once_credit_once(selling, fake, key):
    seller = await selling(poll_interval="50ms")
    session = await seller.session(key)
    event = fake.pay(session)
    poll = fake.fail("GET /v1/disputes", Pause())
    await poll.reached.wait()
    racing = asyncio.gather(seller.come_back(session), seller.notify(event), seller.notify(event))
    assert await eventually(lambda: seller.balance(key)) == 10
    poll.released.set()
    assert (await racing)[1:] == [200, 200]
    assert await seller.entries("credit") == [10]


async def test_two_checkouts_with_one_new_key_make_one_customer(seller, fake, key):
    sessions = [await seller.session(key, usd) for usd in (5, 7)]
    await asyncio.gather(*(seller.notify(fake.pay(each)) for each in sessions))
    assert await seller.balances() == [12]


async def test_a_payment_is_credited_though_its_key_was_revoked_meanwhile(seller, fake):
    _, ada = await seller.admin("POST", "/customers", {"name": "ada"})
    session = await seller.session(ada["key"])
    await seller.admin("DELETE", "/customers/ada")
    await seller.notify(fake.pay(session))
    assert await seller.balances() == [10]
    assert await seller.call(ada["key"]) == 401


async def test_a_slow_payment_is_credited_only_when_it_succeeds(seller, fake, key):
    session = await seller.session(key)
    assert await seller.notify(fake.pay(session, slowly=True)) == 200
    assert "not arrived" in await (await seller.come_back(session)).text()
    assert await seller.balance(key) is None
    await seller.notify(fake.end_slow_payment(session, succeeds=True))
    assert await seller.balance(key) == 10


async def test_a_slow_payment_that_fails_leaves_nothing(seller, fake, key):
    session = await seller.session(key)
    await seller.notify(fake.pay(session, slowly=True))
    assert await seller.traces() != []
    await seller.notify(fake.end_slow_payment(session, succeeds=False))
    assert await seller.traces() == []


async def test_a_session_with_nothing_due_credits_nothing(seller, fake, key):
    await seller.notify(fake.pay(await seller.session(key), payment_status="no_payment_required"))
    assert await seller.traces() == []


async def test_an_event_is_not_believed_without_stripes_own_answer(seller, fake, key):
    claim = await seller.session(key) | {"status": "complete", "payment_status": "paid"}
    assert await seller.notify(fake.emit("checkout.session.completed", claim)) == 200
    assert await seller.balance(key) is None


async def test_another_products_session_is_left_alone(seller, fake, key):
    ours = await seller.session(key)
    theirs = fake.new_session(1000, ours["client_reference_id"])
    for event in (fake.pay(theirs), fake.refund(theirs, 500), fake.emit("invoice.paid", {})):
        assert await seller.notify(event) == 200
    assert await seller.payments() == await seller.balances() == []


@pytest.mark.parametrize(
    "wrong",
    [
        {"amount_subtotal": 999},
        {"currency": "eur"},
        {"livemode": True},
        {"client_reference_id": "another"},
    ],
    ids=lambda wrong: next(iter(wrong)),
)
async def test_a_session_that_does_not_match_waits_for_a_person(seller, fake, key, wrong):
    assert await seller.notify(fake.pay(await seller.session(key), **wrong)) == 200
    assert await seller.balances() == []
    (payment,) = await seller.payments("?review=true")
    assert not payment["credited"] and payment["review"].endswith(next(iter(wrong)))


async def test_a_live_key_credits_live_sessions_only(selling, fake, key):
    seller = await selling(secret_key=LIVE_KEY)
    await seller.bought(key)
    await seller.notify(fake.pay(await seller.session(key), livemode=False))
    assert await seller.balance(key) == 10


async def test_a_webhook_needs_a_recent_signature_of_its_exact_body(seller, fake, key):
    body = json.dumps(fake.pay(await seller.session(key)))
    for signature in (
        sign(body, time=int(time.time()) - 301),
        sign(body, "whsec_other"),
        sign(body, ""),
        sign(body + " "),
        sign(body).replace("v1", "v0"),
        "t=soon,v1=é",
        f"t={int(time.time())},v1=é",
        None,
    ):
        assert await seller.webhook(body, signature) == 400
    assert await seller.webhook(b"\xff", sign(body)) == 400
    assert await seller.balance(key) is None
    assert 'livepeer_stripe_webhooks_total{outcome="bad_signature"} 9.0' in await seller.metrics()


async def test_one_of_two_signatures_is_enough(seller, fake, key):
    body, now = json.dumps(fake.pay(await seller.session(key))), int(time.time())
    both = f"{sign(body, 'whsec_old', now)},v0=00,{sign(body, time=now).partition(',')[2]}"
    assert await seller.webhook(body, both) == 200
    assert await seller.balance(key) == 10


async def test_with_no_secret_there_is_no_webhook(selling, fake, key):
    seller = await selling(webhook_secret=None)
    body = json.dumps(fake.pay(await seller.session(key)))
    assert await seller.webhook(body, sign(body, "")) == 404


async def test_a_signed_body_that_is_no_event_changes_nothing(seller):
    for body, status in {
        "[]": 200,
        '{"type": ["refund.created"]}': 200,
        '{"object": "v2.core.event", "type": "v1.billing.meter.no_meter_found"}': 200,
        '{"type": "refund.created"}': 400,
        "{": 400,
        " " * (2**20 + 1): 413,
    }.items():
        assert await seller.webhook(body.encode(), sign(body)) == status
    assert await seller.traces() == []


async def test_a_paid_buyer_is_credited_though_the_last_place_has_gone(selling, fake, key):
    seller = await selling({"customers": {"max_customers": 1}})
    session = await seller.session(key)
    await seller.admin("POST", "/customers", {"name": "ada"})
    assert (await seller.checkout(new_key())).status == 403
    await seller.notify(fake.pay(session))
    assert await seller.balance(key) == 10
