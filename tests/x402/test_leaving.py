"""A client that leaves before the app's answer."""

import asyncio
import logging
import re
from fractions import Fraction

import pytest
from aiohttp import web

from ce_gateway import hookimpl
from ce_gateway.money import usd_text
from tests.support.admin import Operator
from tests.support.books import charges, settled_books
from tests.support.orchestrator import metric
from tests.support.valkey import store_sections  # noqa: F401
from tests.support.waiting import eventually
from tests.x402.parties import PRICE, REFUSED, refusal


class ErrorHook:
    def __init__(self):
        self.charges = []

    @hookimpl
    def error(self, flow):
        self.charges.append(flow.charge_usd)


@pytest.fixture
async def shop(start, selling, store_sections, caplog):  # noqa: F811
    caplog.set_level(logging.INFO)
    hook, sections = ErrorHook(), {"log": {"access": True}, **store_sections}
    gateway = await start(selling(sections=sections, failures_to_bar=1), [hook])
    gateway.url, gateway.error_hook = gateway.urls["orchestrator"], hook
    return gateway


@pytest.fixture
def leave(shop, app, payer, http):
    """Hang up while the app works. Returns the call's entry."""

    async def leave(app_answers):
        async def works(request):
            await may_answer.wait()
            return web.Response(text="started")

        app.handlers["/job"], may_answer = works, asyncio.Event()
        asking = asyncio.ensure_future(http.get(f"{shop.url}/job", headers=payer.headers()))
        await eventually(lambda: app.open_requests)
        asking.cancel()
        if app_answers:
            await asyncio.sleep(0.5)
            may_answer.set()
        (entry,) = await eventually(lambda: charges(shop.store))
        may_answer.set()
        return entry

    return leave


async def figures(shop, entry, http, caplog):
    """The call's charge in USD, from each place that shows it."""
    flow = await Operator.of(shop, http).get(f"flows/{entry['request_id']}")
    (logged,) = await eventually(lambda: re.findall(r"rail=x402 .*usd=(\S+)", caplog.text))
    (hooked,) = await eventually(lambda: shop.error_hook.charges)
    usd = await metric(http, shop.urls["admin"], "revenue_usd_total", rail="x402")
    units = await metric(http, shop.urls["admin"], "revenue_total", rail="x402")
    return {
        "entry": Fraction(entry["usd"]),
        "access log": Fraction(logged),
        "admin API": Fraction(flow["charge_usd"]),
        "error hook": Fraction(usd_text(hooked)),
        "revenue in USD": Fraction(str(usd)),
        "revenue in units": Fraction(units) / 10**6,
    }


async def test_a_client_that_leaves_just_before_a_good_answer_pays_and_every_record_agrees(
    shop, leave, facilitator, payer, http, caplog
):
    entry = await leave(app_answers=True)
    assert (entry["outcome"], [entry["reference"]]) == ("client_left", facilitator.transactions)
    shown = await figures(shop, entry, http, caplog)
    assert shown == dict.fromkeys(shown, Fraction("0.01"))
    balance = (await settled_books(shop))["x402", payer.address.lower()]
    assert balance.paid_in == balance.charged == PRICE


async def test_a_client_that_leaves_a_frozen_app_is_not_settled(
    shop, leave, facilitator, payer, http, caplog
):
    entry = await leave(app_answers=False)
    shown = await figures(shop, entry, http, caplog)
    assert (entry["outcome"], shown) == ("client_left", dict.fromkeys(shown, 0))
    assert (await settled_books(shop))["x402", payer.address.lower()].paid_in == 0
    assert facilitator.asked["settle"] == []


async def test_a_client_that_leaves_and_cannot_pay_is_charged_nothing_and_barred(
    shop, leave, facilitator, payer, http, caplog
):
    facilitator.settle = REFUSED
    shown = await figures(shop, await leave(app_answers=True), http, caplog)
    assert shown == dict.fromkeys(shown, 0)
    assert refusal(await http.get(shop.url, headers=payer.headers())) == (403, "payer_barred")
