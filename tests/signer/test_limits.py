"""Price ceilings and ticket limits."""

from fractions import Fraction

import pytest

from ce_gateway import hookimpl
from ce_gateway_signer import Approval
from ce_gateway_tickets.chain.rate import Rate
from tests.support.signer import WEI_PER_USD, Recorder, challenge

TRILLION = 10**12


async def test_usd_ceilings_are_compared_exactly(signer):
    service = await signer(max_hourly_price="1", max_fixed_price="0.001")
    live = [challenge(WEI_PER_USD + over, TRILLION, per=3600) for over in (0, 1)]
    fixed = [challenge(WEI_PER_USD + over, TRILLION, per=1000) for over in (0, 1)]
    assert await service.statuses(*live, type="live") == [200, 481]
    assert await service.statuses(*fixed) == [200, 481]


@pytest.mark.parametrize(
    ("price", "status"),
    [(1000.5, 200), (1000.4999999, 481), (1.0005e3, 200), (1e22, 200), ("1000.5", 200), (1, 481)],
)
async def test_a_requests_ceiling_is_read_as_an_exact_decimal(signer, price, status):
    ceiling = {"Price": price, "CURRENCY": " Wei ", "unit": "Seconds"}
    answer = await (await signer()).pay(challenge(2001, per=2), "live", MAXPRICE=ceiling)
    assert answer.status == status


@pytest.mark.parametrize("whose", ["request", "signer", "plugin"])
async def test_every_ceiling_is_for_the_whole_price_though_change_pays_most_of_it(signer, whose):
    class Approves:
        @hookimpl
        def authorize_signing(self):
            return Approval(max_price=most if whose == "plugin" else None)

    most, offers = WEI_PER_USD // 1000, [challenge(price=1), challenge(price=1)]
    offers[0].full_price, offers[1].full_price = most, most + 1
    service = await signer(Approves(), max_fixed_price="0.001" if whose == "signer" else "1")
    ceiling = {"price": most, "currency": "wei", "unit": "fixed"} if whose == "request" else None
    within, above = [await service.pay(each, maxPrice=ceiling) for each in offers]
    assert (within.state["FeeWei"], within.payment.checked_full_price) == ("1", True)
    assert above.status == 481


async def test_the_price_may_fall_but_not_pass_the_sessions_first(signer):
    service = await signer()
    cheaper = await service.pay(challenge(500), after=await service.pay(challenge(1000)))
    later = challenge(3000, per=3), challenge(3001, per=3)
    assert await service.statuses(*later, after=cheaper) == [200, 481]


async def test_a_signer_on_play_money_signs_no_ticket_that_a_real_chain_would_pay(signer):
    service = await signer()
    offers = challenge(), challenge(round_hash=b"r" * 32), challenge(creation_round=8)
    assert await service.statuses(*offers) == [200, 400, 400]


async def test_the_default_ticket_limits(signer):
    service = await signer()
    tickets = challenge(ev=3 * TRILLION), challenge(ev=3 * TRILLION + 1)
    values = challenge(20 * TRILLION, TRILLION), challenge(20 * TRILLION + 1, TRILLION)
    counts = challenge(100_000, 1000), challenge(100_001, 1000)
    assert await service.statuses(*tickets, *values, *counts) == [200, 400] * 3


async def test_an_event_uses_the_rate_that_the_price_was_held_to(signer, monkeypatch):
    class RateDoubles:
        @hookimpl
        def authorize_signing(self):
            monkeypatch.setattr(Rate, "wei_per_usd", lambda rate: Fraction(2 * WEI_PER_USD))

    service = await signer(RateDoubles(), recorder := Recorder())
    await service.statuses(*[challenge(TRILLION, TRILLION)] * 2)
    assert [event["data"]["computed_fee_usd"] for event in recorder.events] == ["0.002", "0.001"]
