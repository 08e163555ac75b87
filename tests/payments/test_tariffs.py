import random
from fractions import Fraction

import pytest

from ce_gateway import Price
from ce_gateway.money import decimal_text, exact
from ce_gateway.payments.tariffs import BySecond, Served


def test_a_price_by_the_second_agrees_with_debiting_each_as_it_begins():
    chance = random.Random(1)
    for _ in range(500):
        price, elapsed = chance.randint(1, 50), chance.randint(1, 200_000)
        held = chance.randint(0, 5000)
        left, second = held, 0
        while second * 1000 < elapsed and left >= price:
            left, second = left - price, second + 1
        tariff = BySecond(price, Fraction(1, 4))
        charge = tariff.charge(Served.ALL, elapsed, held)
        assert (charge.amount, charge.usd) == (held - left, second * 10**18 // 4)
        assert (tariff.lasts(held) <= elapsed) == ((second + 1) * 1000 <= elapsed)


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
