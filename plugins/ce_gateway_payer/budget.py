"""The limits on spending. Amounts are in the rail's smallest unit."""

from fractions import Fraction

from ce_gateway import Refusal
from ce_gateway.money import decimal_text
from ce_gateway_payer.settings import WHOLE, PaySettings


class Unsuitable(Refusal):
    """This runner will not do, and nothing was signed for it, so another may be tried."""


class Budget:
    """A ticket's value has a fraction of a wei, which nobody can be paid: limits ignore it."""

    def __init__(self, settings: PaySettings) -> None:
        self._money = "ETH" if settings.signer else "credits"
        self._limit = int(settings.budget * WHOLE)
        self._ceiling = settings.max_price and int(settings.max_price * WHOLE)
        #: What has been signed, and the most that signing under way can add.
        self.spent: Fraction | int = 0

    @property
    def left(self) -> int:
        return self._limit - int(self.spent)

    def check_price(self, amount: Fraction | int, what: str = "the price", times: int = 1) -> None:
        if self._ceiling and int(amount) > self._ceiling * times:
            text = f"{what}, {self.text(amount)}, is too much for --max-price"
            raise Unsuitable(402, f"{text} {self.text(self._ceiling)}", reason="too_dear")

    def check_room(self, amount: Fraction | int) -> None:
        if int(self.spent + amount) > self._limit:
            text = f"the budget cannot cover {self.text(amount)} more: {self}"
            raise Unsuitable(402, text, reason="budget_spent")

    def take(self, amount: Fraction | int) -> None:
        """Call it before anything is signed."""
        self.check_room(amount)
        self.spent += amount

    def give_back(self, amount: Fraction | int) -> None:
        self.spent -= amount

    def text(self, amount: Fraction | int) -> str:
        return f"{decimal_text(Fraction(int(amount), WHOLE), 18)} {self._money}"

    def __str__(self) -> str:
        return f"spent {self.text(self.spent)} of {self.text(self._limit)}"
