"""The limit on one run's spending. Amounts are in the rail's smallest unit."""

from decimal import Decimal
from fractions import Fraction
from typing import NamedTuple

from ce_gateway import Refusal
from ce_gateway.money import Units, decimal_text


class Unsuitable(Refusal):
    """This runner will not do, and nothing was signed for it, so another may be tried."""


class Currency(NamedTuple):
    """What the user's amounts are in. One of it is `10 ** decimals` of the rail's unit."""

    name: str
    decimals: int

    def units(self, amount: Fraction | Decimal) -> int:
        return int(amount * 10**self.decimals)

    def text(self, units: Units) -> str:
        whole = Fraction(int(units), 10**self.decimals)
        return f"{decimal_text(whole, self.decimals or 1)} {self.name}"


class Budget:
    """What one run may spend, and has spent.

    A ticket's value has a fraction of a wei, which nobody can be paid: limits ignore it.
    """

    def __init__(self, currency: Currency, limit: int) -> None:
        self.text = currency.text
        self.limit = limit
        #: What has been signed, and the most that signing under way can add.
        self.spent: Units = 0

    @property
    def left(self) -> int:
        return self.limit - int(self.spent)

    def check_price(self, amount: Units, ceiling: Units, what: str = "the price") -> None:
        if int(amount) > ceiling:
            text = f"{what}, {self.text(amount)}, is above the ceiling of {self.text(ceiling)}"
            raise Unsuitable(402, f"{text}; to pay it, set --max-price", reason="too_dear")

    def check_room(self, amount: Units) -> None:
        if int(self.spent + amount) > self.limit:
            text = f"the budget cannot cover {self.text(amount)} more: {self}"
            raise Unsuitable(402, text, reason="budget_spent")

    def take(self, amount: Units) -> None:
        """Call it before anything is signed."""
        self.check_room(amount)
        self.spent += amount

    def give_back(self, amount: Units) -> None:
        self.spent -= amount

    def __str__(self) -> str:
        return f"spent {self.text(self.spent)} of {self.text(self.limit)}"
