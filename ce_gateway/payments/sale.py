"""One paid call or session, from its proof to its hold."""

import asyncio
from collections.abc import Mapping
from typing import NamedTuple

from ce_gateway.errors import Refusal
from ce_gateway.money import Units, dump_units
from ce_gateway.payments import holds, proofs
from ce_gateway.payments.balances import Balance, balance_of
from ce_gateway.payments.holds import Hold
from ce_gateway.payments.tariffs import Tariff
from ce_gateway.payments.types import Payment, Quote
from ce_gateway.store import Transaction


class Opening(NamedTuple):
    """`held` is None if the balance is too low. The proof is credited all the same."""

    held: Units | None
    balance: Units
    #: Whether the proof was new.
    credited: bool = False
    #: Whether the rail is yet to collect the price.
    uncollected: bool = False


class Sale:
    """`key` is where its hold is stored, and `opening` how that went."""

    __slots__ = (
        "collected",
        "collecting",
        "draws",
        "key",
        "opening",
        "payment",
        "proof",
        "quote",
        "request_id",
        "tariff",
        "token",
    )

    key: str
    token: str
    opening: Opening

    def __init__(
        self, quote: Quote, payment: Payment, tariff: Tariff, request_id: str, is_named: bool
    ) -> None:
        self.quote = quote
        self.payment = payment
        self.tariff = tariff
        #: The headers of a rail that has collected late.
        self.collected: Mapping[str, str] = {}
        self.collecting: asyncio.Task[bool] | None = None
        self.request_id = request_id
        #: A manifest that a token's holder names can be used once too.
        self.proof = proofs.digest(payment) or (payment.terms.manifest_id if is_named else "")
        #: With no manifest to post top-ups for, the session draws on the balance by itself.
        self.draws = not self.proof and tariff.is_timed

    def open(self, tx: Transaction) -> Opening:
        payment, app = self.payment, self.quote.runner.app
        terms, is_late = payment.terms, payment.collect is not None
        credit = proofs.admit(tx, payment, self.proof, app)
        balance = require_welcome(balance_of(tx, terms.rail, payment.payer))
        if credit is not None and not is_late:
            balance.paid_in += credit.amount
        available = balance.available
        held = self.tariff.opening_hold(available, credit.meant if credit else 0)
        rest = max(terms.price - int(payment.amount), 0)
        uncollected = held is None and is_late and available >= rest
        if uncollected:
            held = rest  # Or other calls could count on the same part of the balance.
        if held is None:
            if credit is not None and credit.amount:
                balance.save(tx)
            proofs.leave_open(tx, terms, self.proof)
            return Opening(None, available, credit is not None)
        balance.holds += 1
        hold = Hold(terms, payment.payer, app, self.request_id, dump_units(self.tariff.usd))
        hold.reference = payment.source
        holds.grow(tx, self.key, hold, balance, held)
        return Opening(held, available - held, credit is not None, uncollected)


def require_welcome(balance: Balance) -> Balance:
    if balance.barred:
        raise Refusal(403, "this payer is blocked", reason="payer_blocked")
    return balance


class LowBalance(Exception):
    """The proof is credited, but the balance still does not cover the hold."""
