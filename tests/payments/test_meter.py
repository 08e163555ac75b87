import random
from fractions import Fraction

import pytest

from ce_gateway import Price
from ce_gateway.money import decimal_text, exact
from ce_gateway.payments import meter


def test_the_meter_agrees_with_debiting_each_second():
    chance = random.Random(1)
    for _ in range(500):
        price, start = chance.randint(1, 50), chance.randint(0, 10**6)
        credited = Fraction(chance.randint(0, 5000), chance.randint(1, 7))
        now = start + chance.randint(0, 200_000)
        balance, second = credited, 0
        while start + (second + 1) * 1000 <= now and balance >= price:
            balance, second = balance - price, second + 1
        assert meter.charged(start, now, credited, price) == credited - balance
        ran_out = start + (second + 1) * 1000 <= now
        assert (meter.runs_out_at(start, credited, price) <= now) == ran_out


def test_prices_are_exact_and_round_up_after_dividing():
    assert Price.of("0.1", "fixed").convert(3) == 1
    assert Price.of("0.36").convert(10**18) == 10**14
    assert Price.of("1e-05").convert(Fraction(10**18, 3)) == 925925926
    assert [decimal_text(n, 2) for n in (Fraction(1, 8), 100, 0)] == ["0.13", "100", "0"]
    assert decimal_text(Fraction(201, 2), 0) == "101"


@pytest.mark.parametrize("value", [0.1, True, "NaN", "-1", "Infinity", "1e999999", "1,5", ""])
def test_inexact_and_absurd_amounts_are_refused(value):
    with pytest.raises(ValueError, match="must"):
        exact(value)
