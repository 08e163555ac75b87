"""Starting a checkout: what is sent, and what is refused."""

import time
from types import SimpleNamespace

import pytest

from ce_gateway_stripe import checkout, orders, poll
from tests.stripe.seller import bearer, new_key
from tests.support.waiting import eventually

BEHIND_A_PROXY = {"proxy": {"trusted_proxies": ["127.0.0.1"]}}


async def test_stripe_is_asked_for_a_card_payment_and_told_nothing_of_the_key(seller, fake, key):
    form = fake.forms[(await seller.session(key, 19.99))["id"]]
    order = form["client_reference_id"]
    assert form["line_items[0][price_data][unit_amount]"] == "1999"
    assert form["metadata[order]"] == form["payment_intent_data[metadata][order]"] == order
    assert form["allowed_payment_method_types[0]"] == "card"
    assert form["adaptive_pricing[enabled]"] == "false"
    assert 1800 < int(form["expires_at"]) - time.time() < 3600
    (headers,) = (headers for line, headers in fake.requests if line.startswith("POST"))
    assert (headers["Idempotency-Key"], headers["Stripe-Version"]) == (order, "2026-12-16.endive")
    assert "telemetry" not in str(fake.requests).lower()
    stored = await seller.gateway.store.scan("stripe_checkout")
    assert key[6:] not in f"{form} {headers} {stored}"


@pytest.mark.parametrize(
    "usd", ["4.99", "100.01", "10.001", "-10", "NaN", "1e99", "", None, True, [10]], ids=str
)
async def test_an_amount_that_is_not_for_sale_is_refused(seller, fake, key, usd):
    answer = await seller.checkout(key, usd)
    assert (answer.status, answer.headers["Gateway-Refusal"]) == (400, "bad_amount")
    assert fake.sessions == {}


async def test_a_first_payment_is_smaller_than_later_ones(seller, key):
    assert "$5.00 to $100.00" in await (await seller.checkout(key, "500")).text()
    await seller.bought(key, "100")
    assert [(await seller.checkout(key, usd)).status for usd in (1000, "1000.01")] == [200, 400]


async def test_a_checkout_needs_a_customers_key_or_a_well_formed_new_one(seller, http, key):
    url = f"{seller.url}/_ce/checkout"
    assert (await http.post(url, json={"usd": 10})).status == 401
    assert (await seller.checkout(key, new=False)).status == 401
    assert (await seller.checkout("sk-ce-password")).status == 400
    for body in (b"", b"[]", b" " * 5000):
        assert (await http.post(f"{url}?new=true", data=body, headers=bearer(key))).status == 400
    assert await seller.traces() == []
    await seller.bought(key)
    assert (await seller.checkout(key, new=False)).status == 200


async def test_new_may_be_in_the_body(seller, http, key):
    body = {"usd": 10, "new": True}
    answer = await http.post(f"{seller.url}/_ce/checkout", json=body, headers=bearer(key))
    assert answer.status == 200


async def test_an_abandoned_checkout_leaves_no_record(selling, fake, key):
    seller = await selling(poll_interval="50ms")
    session = await seller.session(key)
    assert await seller.balances() == [] and (await seller.status())["open_checkouts"] == 1
    fake.expire(session)
    fake.events.clear()

    async def is_gone():
        return await seller.traces() == []

    await eventually(is_gone)
    assert (await seller.come_back(session)).status == 404


async def test_an_unpaid_checkout_is_read_ever_less_often(selling, fake, key, monkeypatch):
    seller = await selling()
    await seller.session(key)
    ((order_id, stored),) = (await seller.gateway.store.scan("stripe_checkout")).items()
    began, age, readings = orders.decode(stored).created, 0, []

    async def reconcile(name):
        readings.append(age)

    clock = SimpleNamespace(time=lambda: began + age, monotonic=lambda: age)
    monkeypatch.setattr(poll, "time", clock)
    reader = poll.CheckoutPoll(seller.gateway, SimpleNamespace(reconcile=reconcile), 900)
    reader.changed(order_id, stored)
    while (age := age + 1) < checkout.LIFETIME:
        await reader.run()
    assert (readings[:4], len(readings)) == ([5, 10, 15, 23], 15)


async def test_open_checkouts_are_limited_by_address_and_in_all(selling, fake):
    seller = await selling(BEHIND_A_PROXY, max_checkouts_per_address=2, max_checkouts=5)

    async def statuses(*addresses):
        asked = (seller.checkout(new_key(), **{"X-Forwarded-For": each}) for each in addresses)
        return [(await each).status for each in asked]

    assert await statuses("192.0.2.1", "192.0.2.1", "::ffff:192.0.2.1") == [200, 200, 429]
    assert await statuses("2001:db8::1", "2001:db8::2", "2001:db8::3") == [200, 200, 429]
    assert await statuses("192.0.2.2", "192.0.2.3") == [200, 429]
    first, second, *_ = fake.sessions.values()
    await seller.notify(fake.expire(first))
    await seller.notify(fake.pay(second))
    assert await statuses("192.0.2.1", "192.0.2.1", "192.0.2.3") == [200, 200, 429]


async def test_a_forwarded_address_counts_only_from_a_trusted_proxy(selling):
    seller = await selling({"proxy": {"trusted_proxies": []}}, max_checkouts_per_address=1)
    assert (await seller.checkout(new_key())).status == 200
    assert (await seller.checkout(new_key(), **{"X-Forwarded-For": "192.0.2.1"})).status == 429


async def test_the_return_page_cannot_use_up_stripes_reads(seller, fake, http, key):
    unpaid, paid = await seller.session(key), await seller.bought(key)
    before = fake.count("GET /v1/checkout") + fake.count("GET /v1/refunds")
    for _ in range(40):
        await seller.come_back(unpaid)
        await seller.come_back(paid)
        assert (await http.get(f"{seller.url}/_ce/stripe/return/cs_other")).status == 404
    assert 20 <= fake.count("GET /v1/checkout") + fake.count("GET /v1/refunds") - before <= 22


async def test_the_list_of_payments_has_pages(selling, key):
    seller = await selling()
    sessions = {(await seller.bought(key))["id"] for _ in range(102)}
    _, first = await seller.admin("GET", "/stripe/payments")
    rest = await seller.payments(f"?next={first['next']}")
    assert (len(first["payments"]), len(rest)) == (100, 2)
    assert {each["session"] for each in first["payments"] + rest} == sessions


async def test_the_price_list_says_how_to_pay_by_card(selling, http):
    seller = await selling(max_usd="50")
    ways = (await (await http.get(f"{seller.url}/_ce/prices")).json())["ways_to_pay"]
    assert ways["stripe"] == {
        "url": f"{seller.url}/_ce/checkout",
        "min_usd": "5",
        "max_first_usd": "50",
        "max_usd": "50",
        "play_money": True,
    }


async def test_the_buyer_comes_back_to_the_shop_if_there_is_one(seller, fake, http, key):
    cancelled = fake.forms[(await seller.session(key))["id"]]["cancel_url"]
    assert "Nothing was charged" in await (await http.get(cancelled)).text()

    seller.gateway.orchestrator.open_shop(shop := f"{seller.url}/_ce/shop/", False)
    fake.pay(session := await seller.session(key))
    assert fake.forms[session["id"]]["cancel_url"] == f"{shop}#/credit"
    assert (await seller.come_back(session)).headers["Location"] == f"{shop}#/paid"
    assert await seller.balance(key) == 10
