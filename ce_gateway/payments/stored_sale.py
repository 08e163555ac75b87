"""A sale as any process can find it, to top it up or to close it. Times are service time."""

from collections.abc import Sequence
from fractions import Fraction
from math import ceil
from typing import NamedTuple

import msgspec

from ce_gateway.errors import Refusal
from ce_gateway.money import Terms
from ce_gateway.payments import ledger, proofs
from ce_gateway.payments.accounts.journal import Entry
from ce_gateway.payments.ledger import NO_CHARGE, Charge
from ce_gateway.payments.tariffs import BySecond, Served
from ce_gateway.payments.types import Payment
from ce_gateway.store import Transaction

#: Those of calls by the second, by manifest id. A reserved session has its own in its record.
OF_CALLS = "timed_sale"


class Funded(NamedTuple):
    #: What a top-up has moved into the hold, and what that holds now.
    added: int
    held: int
    balance: int
    seconds_left: int


class StoredSale(msgspec.Struct, omit_defaults=True):
    """A method that takes `tx` changes it, and its caller stores it again."""

    terms: Terms
    payer: str
    #: The key of its hold, and all that this has been given.
    hold: str
    held: int
    #: The price of one unit, as it was quoted.
    usd: str
    started_at: int
    #: The proof that may be sent again if it is never served.
    proof: str = ""
    #: Whether it is funded from its payer's balance, with no top-ups.
    draws: bool = False
    #: For how long it could not be served, and up to when that has been counted.
    unserved: int = 0
    unserved_until: int = 0

    @property
    def is_timed(self) -> bool:
        return self.terms.unit != "fixed"

    @property
    def runs_out_at(self) -> int:
        return self.started_at + self.unserved + BySecond(self.terms.price, 0).lasts(self.held)

    def elapsed(self, now: int) -> int:
        return now - self.started_at - self.unserved

    def excuse(self, since: int, until: int) -> None:
        """Leave a span out of its seconds. One that overlaps an earlier span counts once."""
        if until > (since := max(since, self.started_at, self.unserved_until)):
            self.unserved += until - since
            self.unserved_until = until

    def owes(self, now: int) -> Charge:
        """For its seconds so far."""
        elapsed = self.elapsed(now)
        if elapsed < 0 or (self.unserved and not elapsed):
            return NO_CHARGE
        return self._tariff.charge(Served.ALL, elapsed, self.held)

    def fund(self, tx: Transaction, now: int, payment: Payment | None = None) -> Funded:
        """With no payment, or with one of nothing, it draws on the balance."""
        rail = self.terms.rail
        tariff = self._tariff
        elapsed = self.elapsed(now)
        earmarked = 0
        if payment is not None:
            if (self.terms, self.payer) != (payment.terms, payment.payer):
                raise Refusal(403, "the session belongs to another payer", reason="wrong_payer")
            credit = proofs.spend(tx, payment)
            ledger.credit(tx, rail, self.payer, credit.amount, tariff.in_usd(credit.amount))
            earmarked = ceil(credit.earmarked)
        before = self.held
        if hold := ledger.extend(tx, self.hold, earmarked or tariff.lacks(elapsed, before)):
            self.held = hold.amount
        left = max(self.held // tariff.price - -(-elapsed // 1000), 0)
        balance = ledger.unbarred_balance(tx, rail, self.payer)
        return Funded(self.held - before, self.held, balance.available, left)

    def close(
        self,
        tx: Transaction,
        charge: Charge | None,
        outcome: str,
        copies: Sequence[str],
        is_unserved: bool = False,
    ) -> Entry | None:
        """With no `charge`, the one that its process last stored. None if it was closed before."""
        if (hold := tx.load(self.hold, ledger.decode_hold)) is None:
            return None
        entry = hold.entry(hold.accrued if charge is None else charge, outcome)
        ledger.charge(tx, self.hold, entry, copies)
        tx.mark_tentative(ledger.balance_key(hold.rail, hold.payer))
        if self.is_timed:
            tx.delete(f"{OF_CALLS}/{self.terms.manifest_id}")
        if is_unserved:
            proofs.leave_unserved(tx, self.terms, self.proof)
        return entry

    @property
    def _tariff(self) -> BySecond:
        return BySecond(self.terms.price, Fraction(self.usd))


decode = msgspec.json.Decoder(StoredSale).decode
