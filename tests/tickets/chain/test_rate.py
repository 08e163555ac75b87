"""The ETH/USD feed."""

import time
from fractions import Fraction

import pytest

from ce_gateway_tickets.chain.interface import ChainUnavailable
from ce_gateway_tickets.chain.rate import FeedRate, Observation, RateUnavailable
from tests.support.anvil import BY_HAND
from tests.support.waiting import eventually


async def test_only_a_sound_observation_of_the_feed_is_a_rate(ethereum):
    await ethereum.open(chain=BY_HAND)
    anvil, observe, now = ethereum.anvil, ethereum.chain.observe_rate, int(time.time())
    await anvil.set_feed(7, 3123_45678901, now - 5, 7)
    assert await observe() == (Fraction(10**26, 3123_45678901), now - 5)
    for unsound in ((0, 1, now, 0), (7, 0, now, 7), (7, -1, now, 7), (7, 1, 0, 7), (7, 1, now, 6)):
        await anvil.set_feed(*unsound)
        with pytest.raises(ChainUnavailable):
            await observe()
    for updated_at, description in ((now + 3600, "ETH/USD"), (now, "BTC / USD")):
        await anvil.set_feed(7, 1, updated_at, 7)
        await anvil.send("Feed", "setDescription(string)", description)
        with pytest.raises(ChainUnavailable):
            await observe()


async def test_a_stale_rate_hides_priced_runners_until_the_feed_moves(ethereum):
    await ethereum.anvil.set_feed(2, 2000 * 10**8, int(time.time()) - 7300, 2)
    orch = await ethereum.open()
    assert await orch.runners() == []
    assert (await ethereum.ask(ethereum.payer.headers)).status == 503
    assert "eth_usd_max_age" in await ethereum.readiness()
    await ethereum.anvil.set_feed(3, 4000 * 10**8, int(time.time()), 3)
    assert (await eventually(orch.runners))[0]["price_info"]["price"] == 5 * 10**10


async def test_the_feed_is_read_hourly_and_a_rate_lasts_two_hours_from_its_update():
    now, reads, down = 10_000, [], False

    async def observe():
        reads.append(now)
        if down:
            raise ChainUnavailable("down")
        return Observation(Fraction(len(reads)), now)

    rate = FeedRate(observe, 7200, lambda: now)
    for now, expected in ((10_000, 1), (13_599, 1), (13_600, 2)):
        await rate.refresh()
        assert rate.wei_per_usd() == expected, now
    now, down = 13_600 + 7200, True
    await rate.refresh()
    assert rate.wei_per_usd() == 2
    now += 1
    with pytest.raises(RateUnavailable):
        rate.wei_per_usd()
