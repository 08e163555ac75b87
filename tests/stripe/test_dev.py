"""`mode = "dev"`: the built-in payment page, and the operator's commands."""

import json
from pathlib import Path

import pytest

from ce_gateway_stripe import checkout, pages
from tests.stripe.seller import Seller
from tests.support.browser import in_browser
from tests.support.process import run_command
from tests.support.programs import free_port
from tests.support.valkey import store_sections  # noqa: F401
from tests.support.waiting import eventually


@pytest.fixture
async def seller(selling):
    return await selling(mode="dev", poll_interval="50ms")


async def test_the_page_pays_once_and_the_operator_refunds(seller, http, key):
    url = await seller.page_of(key, "7.50")
    assert "Pay $7.50" in await (await http.get(url)).text()
    assert await seller.balance(key) is None
    for _ in range(2):
        assert "Payment received" in await (await http.post(url)).text()
    assert await seller.entries("credit") == [7.5]

    (payment,) = await seller.payments()
    for _ in range(2):
        assert (await seller.refund(payment["id"], usd="2", reference="a"))[0] == 200
    assert (await seller.refund(payment["id"], usd="3", reference="a"))[0] == 409
    assert (await seller.refund(payment["id"], usd="6", reference="b"))[0] == 409
    assert (await seller.refund(payment["id"], reference="c"))[0] == 200
    assert await seller.entries("debit") == [2, 5.5]


async def test_the_poll_credits_a_buyer_who_leaves_after_paying(seller, http, key):
    await http.post(await seller.page_of(key), allow_redirects=False)
    assert await eventually(lambda: seller.balance(key)) == 10


async def test_an_expired_page_takes_no_payment(seller, http, key, monkeypatch):
    monkeypatch.setattr(checkout, "LIFETIME", 2)
    url = await seller.page_of(key)

    async def is_gone():
        return await seller.traces() == []

    await eventually(is_gone)
    assert (await http.get(url)).status == (await http.post(url)).status == 404
    assert await seller.balance(key) is None


async def test_with_stripe_there_is_no_built_in_page(selling, http, key):
    seller = await selling()
    session = await seller.session(key)
    assert (await http.post(f"{seller.url}/_ce/stripe/dev/{session['id']}")).status == 404


def test_text_on_a_page_stays_text():
    odd = '"><img src=x>'
    assert "<img" not in pages.page(odd, odd, button=odd, link=(odd, odd)).text


@pytest.mark.parametrize("store_sections", [{}], ids=["local"])
async def test_a_phone_pays_by_keyboard_under_a_strict_policy(seller, http, key, tmp_path):
    url = await seller.page_of(key, "25")
    policy = (await http.get(url)).headers["Content-Security-Policy"]
    assert "default-src 'none'" in policy and "unsafe" not in policy
    seen = await in_browser(Path(__file__).with_name("pay_in_browser.py"), url, tmp_path)
    assert seen == {
        "focused": "Pay $25.00",
        "fits": True,
        "is_easy_to_tap": True,
        "ending": "Payment received",
        "errors": [],
    }
    assert await seller.balance(key) == 25


@pytest.mark.parametrize("store_sections", [{}], ids=["local"])
async def test_the_page_may_lead_to_a_shop_on_a_host_of_its_own(seller, key, tmp_path):
    shop = seller.url.replace("127.0.0.1", "shop.localhost")
    seller.gateway.orchestrator.open_shop(f"{shop}/_ce/shop/", True)
    seller.gateway.orchestrator.routes.add("GET", "/shop/", a_shop)
    url = await seller.page_of(key)
    seen = await in_browser(Path(__file__).with_name("pay_in_browser.py"), url, tmp_path)
    assert (seen["ending"], seen["errors"]) == ("The shop", [])
    assert await seller.balance(key) == 10


async def a_shop(request):
    return pages.page("The shop", "")


async def test_a_checkout_outlives_a_kill_and_the_commands_refund_it(spawn, sections, http, key):
    listeners = {name: {"listen": f"127.0.0.1:{free_port()}"} for name in ("admin", "orchestrator")}
    process = await spawn(sections(mode="dev") | listeners | {"data_dir": "data"})
    seller = Seller(http, process.urls, process.folder / "data")
    url = await seller.page_of(key)
    await process.kill()
    await process.start()
    await http.post(url)

    async def card(*words):
        status, out, errors = await run_command("card", *words, "--config", process.file)
        assert status == 0, errors
        return out

    (payment,) = json.loads(await card("list", "--json"))["payments"]
    assert payment["customer"] in await card("refund", payment["id"], "4")
    assert await seller.balance(key) == 6
    assert json.loads(await card("check", payment["id"], "--json"))["taken_back_usd"] == "4"
    assert json.loads(await card("reviewed", payment["id"], "--json"))["review"] is None
    assert "none" in await card("list", "--review")


async def test_a_refund_with_no_reference_says_how_to_repeat_it_safely(spawn, sections, http, key):
    admin = {"admin": {"listen": f"127.0.0.1:{free_port()}"}}
    process = await spawn(sections(mode="dev") | admin | {"data_dir": "data"})
    seller = Seller(http, process.urls, process.folder / "data")
    await http.post(await seller.page_of(key))
    _, listed, _ = await run_command("card", "list", "--json", "--config", process.file)
    (payment,) = json.loads(listed)["payments"]
    refund = ("card", "refund", payment["id"], "4", "--config", process.file)

    _, _, advice = await run_command(*refund)
    assert "--reference" in advice
    status, _, _ = await run_command(*refund, "--reference", advice.split()[-1])

    assert status == 0
    assert await seller.balance(key) == 6
