"""Refunds and disputes take credit back, and a dispute stops the keys."""

import asyncio
import time

import msgspec
import pytest

from tests.stripe.fake import Pause, answer_with, lose_the_answer
from tests.support.browser import attend
from tests.support.waiting import eventually


async def test_a_refund_that_arrives_before_its_payment_is_taken_back(seller, fake, key):
    session = await seller.session(key)
    paid = fake.pay(session)
    await seller.notify(fake.refund(session, 400))
    assert await seller.balance(key) == 6
    await seller.notify(paid)
    assert (await seller.entries("credit"), await seller.entries("debit")) == ([10], [4])


async def test_of_two_partial_refunds_the_one_that_fails_is_returned(seller, fake, key):
    session = await seller.bought(key)
    events = [fake.refund(session, 300), fake.refund(session, 200, "pending")]
    await seller.notify(events[1])
    assert await seller.balance(key) == 5
    events.append(fake.decide(fake.refunds[0], "failed"))
    for event in reversed(events * 2):
        await seller.notify(event)
    assert await seller.balance(key) == 8
    assert await seller.call(key) == 200
    assert (await seller.entries("credit"), await seller.entries("debit")) == ([10, 3], [5])
    assert await seller.payments("?review=true") == []


async def test_a_dispute_of_spent_credit_leaves_a_debt_until_it_is_won(seller, fake, key, caplog):
    session = await seller.bought(key, "5")
    assert [await seller.call(key) for _ in range(6)] == [200] * 5 + [402]
    await seller.notify(fake.dispute(session, 500))
    assert await seller.balances() == [-5]
    assert await seller.call(key) == (await seller.checkout(key)).status == 403

    (payment,) = await seller.payments("?review=true")
    assert fake.disputes[0]["id"] in payment["review"] and payment["review"] in caplog.text
    assert (await seller.status())["payments_to_review"] == 1
    (concern,) = (await seller.admin("GET", "/attention"))[1]["attention"]
    assert (concern["subject"], concern["payer"]) == (payment["id"], payment["customer"])
    assert "livepeer_stripe_payments_to_review 1.0" in await seller.metrics()

    await seller.notify(fake.decide(fake.disputes[0], "won"))
    assert await seller.balances() == [0]
    assert await seller.call(key) == 402
    assert await seller.payments("?review=true") == []


async def test_a_dispute_that_the_operator_has_dealt_with_stops_no_more_keys(seller, fake, key):
    event = fake.dispute(await seller.bought(key), 400)
    await seller.notify(event)
    (payment,) = await seller.payments()
    await seller.admin("POST", f"/customers/{payment['customer']}/resume")
    await seller.admin("POST", f"/stripe/payments/{payment['id']}/reviewed")
    await seller.notify(fake.decide(fake.disputes[0], "lost"))
    assert await seller.balance(key) == 6
    assert (await seller.status())["payments_to_review"] == 0


async def test_an_inquiry_that_becomes_a_dispute_stops_the_keys_again(seller, fake, key):
    await seller.notify(fake.dispute(await seller.bought(key), 400, "warning_needs_response"))
    await seller.notify(fake.decide(fake.disputes[0], "warning_closed"))
    assert await seller.call(key) == 200
    await seller.notify(fake.decide(fake.disputes[0], "needs_response"))
    assert await seller.call(key) == 403


async def test_a_won_dispute_lifts_only_its_own_stop(seller, fake, key):
    for session in [await seller.bought(key), await seller.bought(key)]:
        await seller.notify(fake.dispute(session, 1000))
    await seller.notify(fake.decide(fake.disputes[0], "won"))
    assert (await seller.balances(), await seller.call(key)) == ([10], 403)


@pytest.mark.parametrize(
    ("status", "more", "left"),
    [
        ("warning_needs_response", {}, 10),
        ("appeal_under_review", {}, 6),
        ("a_new_status", {}, 6),
        ("prevented", {}, 10),
        ("prevented", {"balance_transactions": [{"amount": -400}]}, 6),
        ("lost", {"amount": 1100}, 0),
        ("lost", {"currency": "eur"}, 0),
    ],
)
async def test_every_dispute_stops_the_keys_and_takes_what_has_gone(
    seller, fake, key, status, more, left
):
    await seller.notify(fake.dispute(await seller.bought(key), 400, status, **more))
    assert await seller.balances() == [left]
    assert await seller.call(key) == 403


async def test_a_refund_and_a_dispute_take_at_most_the_payment(seller, fake, key):
    await seller.bought(key, "20")
    session = await seller.bought(key)
    await seller.notify(fake.refund(session, 700))
    await seller.notify(fake.dispute(session, 1000))
    assert await seller.entries("debit") == [7, 3]


async def test_a_fraud_warning_stops_the_keys_and_moves_no_money(seller, fake, key):
    await seller.notify(fake.warn_of_fraud(await seller.bought(key)))
    assert await seller.balances() == [10]
    assert await seller.call(key) == 403
    assert "fraud warning" in (await seller.payments("?review=true"))[0]["review"]


async def test_an_older_reading_does_not_undo_a_newer_one(seller, fake, key):
    session = await seller.bought(key)
    slow = fake.fail("GET /v1/refunds", Pause())
    older = asyncio.create_task(seller.notify(fake.events[-1]))
    await slow.reached.wait()
    await seller.notify(fake.refund(session, 400))
    slow.released.set()
    assert await older == 200
    assert (await seller.payments())[0]["taken_back_usd"] == "4"
    assert (await seller.entries("credit"), await seller.entries("debit")) == ([10], [4])


async def test_every_page_of_a_payments_refunds_counts(seller, fake, key):
    session = await seller.bought(key)
    events = [fake.refund(session, 4) for _ in range(150)]
    await seller.notify(events[0])
    assert await seller.balance(key) == 4


async def test_the_poll_finds_a_refund_on_the_second_page_of_events(selling, fake, key):
    seller = await selling(poll_interval="50ms")
    fake.refund(await seller.bought(key), 400)
    for _ in range(120):
        fake.expire(fake.new_session(100))
    assert await eventually(lambda: seller.entries("debit")) == [4]

    polls, readings = fake.count("GET /v1/events"), fake.count("GET /v1/refunds")
    await eventually(lambda: fake.count("GET /v1/events") > polls + 8)
    assert fake.count("GET /v1/refunds") <= readings + 2, "each event is handled once"


async def test_the_poll_takes_up_an_event_again_after_a_failure(selling, fake, key):
    seller = await selling(poll_interval="50ms")
    session = await seller.bought(key)
    fake.fail("GET /v1/disputes", answer_with(403), times=3)
    fake.dispute(session, 1000)["created"] += 1
    fake.expire(fake.new_session(100))["created"] += 3600
    assert await eventually(lambda: seller.entries("debit")) == [10]


async def test_a_payment_that_cannot_be_read_hides_no_other_from_the_poll(selling, fake, key):
    seller = await selling(poll_interval="50ms")
    readable, odd = await seller.bought(key), await seller.bought(key)
    fake.refund(readable, 300)
    fake.refund(odd, "some")
    assert await eventually(lambda: seller.entries("debit")) == [3]


async def test_after_a_month_away_reversals_are_found_without_their_events(selling, fake, key):
    seller = await selling(poll_interval="50ms")
    old, new = await seller.bought(key), await seller.bought(key)
    await seller.notify(fake.refund(old, 300, "pending"))
    long_ago = int(time.time()) - 40 * 86400
    stall = fake.fail("GET /v1/events", Pause())
    await stall.reached.wait()
    fake.refunds[0].update(created=long_ago - 86400, status="failed")
    fake.dispute(new, 1000)
    fake.events.clear()

    async def caught_up():
        cursor = msgspec.json.encode({"polled": long_ago, "newest": long_ago})
        await seller.gateway.store.transact(lambda tx: tx.put("stripe/events", cursor))
        return await seller.entries("credit") == [10, 10, 3] and await seller.balances() == [10]

    stall.released.set()
    await eventually(caught_up)


async def test_the_operators_refund_goes_to_the_card_once(seller, fake, key):
    session = await seller.bought(key)
    fake.fail("POST /v1/refunds", lose_the_answer)
    for name in (session["id"], session["payment_intent"]):
        status, payment = await seller.refund(name, usd="2.50", reference="ticket 7")
        assert (status, payment["taken_back_usd"]) == (200, "2.5")
    await seller.refund(payment["id"], reference="the rest")
    assert [each["amount"] for each in fake.refunds] == [250, 750]
    assert await seller.balance(key) == 0


async def test_a_refund_that_cannot_be_made_says_why(seller, fake, key):
    paid, unpaid = (await seller.bought(key))["id"], (await seller.session(key))["id"]
    for name, body, status, words in (
        (paid, {"usd": "11", "reference": "a"}, 409, "greater than"),
        (paid, {"usd": "0", "reference": "a"}, 400, "usd"),
        (paid, {"amount": "1", "reference": "a"}, 400, "usd"),
        (paid, {"usd": "1"}, 400, "reference"),
        (unpaid, {"reference": "a"}, 409, "not been paid"),
        ("cs_other", {"reference": "a"}, 404, "no card payment"),
    ):
        answered, answer = await seller.refund(name, **body)
        assert answered == status and words in answer["error"]
    assert fake.refunds == []
    assert (await seller.status())["failing"] == {}


@pytest.mark.xdist_group("browser")
async def test_a_dispute_is_shown_and_marked_as_reviewed_in_the_console(seller, fake, key):
    await seller.notify(fake.dispute(await seller.bought(key, "5"), 500))
    _, result = await attend(seller.gateway, "A card payment of 5 USD", "Reviewed", "Mark as")
    assert result == "The payment is marked as reviewed."
    assert await seller.payments("?review=true") == []


async def test_the_seller_is_told_of_a_dispute_until_it_is_won(selling, fake, key, inbox):
    seller = await selling(inbox.sections)
    await seller.notify(fake.dispute(await seller.bought(key, "5"), 500))
    (payment,) = await seller.payments("?review=true")
    told = await inbox.gets(1)
    assert told.startswith(f"Broken: card {payment['id']}: A card payment of 5 USD")
    assert fake.disputes[0]["id"] in told and key not in told
    await seller.notify(fake.decide(fake.disputes[0], "won"))
    assert await inbox.gets(2) == f"Mended: card {payment['id']}"
