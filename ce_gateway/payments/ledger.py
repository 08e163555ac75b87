"""The ledger: the only code that changes a balance. Each function runs inside a transaction.

Amounts are whole units of a rail. Every write checks that all a payer has paid in was taken back,
charged, is held or is in its balance, and money in or out is always an entry in the journal.
"""

from collections.abc import AsyncIterator, Sequence
from fractions import Fraction
from functools import lru_cache

import msgspec
from msgspec.structs import replace

from ce_gateway.errors import Refusal
from ce_gateway.money import Exact, fraction, usd_parts
from ce_gateway.payments.accounts import journal
from ce_gateway.payments.accounts.journal import Entry, Kind, folded, now_ms
from ce_gateway.store import Store, Transaction

BALANCES = "sorted_balance"
#: Keyed by the process that must close them, so that a dead one's can be found.
OF_CALLS = "hold"
#: Closed with their sessions, by any process.
OF_SESSIONS = "session_hold"
RETIRED = "retired_holder"
BUDGETS = "budget"
#: The shares of charges that have been given back.
REFUNDED = "refunded"


class Balance(msgspec.Struct, frozen=True, omit_defaults=True, gc=False):
    """One payer's money on one rail. `holds` counts the calls and sessions that share `held`."""

    paid_in: int = 0
    taken_back: int = 0
    charged: int = 0
    held: int = 0
    #: Below zero, it is a debt.
    available: int = 0
    holds: int = 0
    barred: bool = False
    #: The part of a unit that it has paid beyond `paid_in`, since a ticket's worth is a fraction.
    remainder: str = "0"
    #: How far below zero its holds may take `available`.
    credit_limit: int = 0


class Budget(msgspec.Struct, frozen=True, omit_defaults=True, gc=False):
    """How much of its payer's balance one key may use, and until which Unix time."""

    limit: int | None = None
    expires: int | None = None
    charged: int = 0
    held: int = 0


class Charge(msgspec.Struct, frozen=True, omit_defaults=True):
    """`amount` is in the rail's unit, and `usd` in parts of a dollar."""

    amount: int = 0
    usd: int = 0
    usage: dict[str, int] | None = None
    estimated: bool = False


NO_CHARGE, _NO_BALANCE = Charge(), Balance()


class Hold(msgspec.Struct, frozen=True, omit_defaults=True):
    """Money that is set aside for one call or session, until its charge is known."""

    rail: str
    payer: str
    amount: int
    request_id: str
    app: str
    runner: str
    model: str = ""
    key: str = ""
    #: What the money came through, such as a channel or a transaction.
    reference: str = ""
    #: What it is charged if its process dies.
    accrued: Charge = NO_CHARGE
    #: Whether it counts against the budget of its key.
    budgeted: bool = False
    #: The `holder` in the terms of a key's payment, if the hold may grow.
    holder: str = ""

    def entry(self, charge: Charge, outcome: str, kind: Kind = "charge") -> Entry:
        return Entry(
            kind,
            now_ms(),
            self.rail,
            self.payer,
            charge.amount,
            charge.usd,
            self.request_id,
            self.app,
            self.runner,
            outcome,
            charge.usage,
            charge.estimated,
            self.reference,
            0,
            self.model,
            self.key,
        )


class Unbalanced(Exception):
    """A change would have made money appear or vanish, so its transaction is not written."""


decode_balance = msgspec.json.Decoder(Balance).decode
decode_hold = msgspec.json.Decoder(Hold).decode
_decode_budget = msgspec.json.Decoder(Budget).decode


@lru_cache(4096)
def balance_key(rail: str, payer: str) -> str:
    return f"{BALANCES}/{folded(payer)}\t{rail}\t{payer}"


def balance_of(tx: Transaction, rail: str, payer: str) -> Balance:
    return tx.load(balance_key(rail, payer), decode_balance) or _NO_BALANCE


async def all_balances(
    store: Store, rail: str, first: str = "", last: str = "\U0010ffff"
) -> AsyncIterator[tuple[str, Balance]]:
    """Each payer's from `first` to `last`, in any letter case, read a page at a time."""
    first = folded(first)
    past = f"{folded(last)}\n"
    while page := await store.page(BALANCES, first, past, 2000):
        for name, stored in page:
            _, its_rail, payer = name.split("\t", 2)
            if its_rail == rail:
                yield payer, decode_balance(stored)
        first = f"{page[-1][0]}\x01"


async def balances(store: Store, payer: str) -> dict[str, list[Balance]]:
    """A payer's, in any letter case, by rail."""
    found = dict[str, list[Balance]]()
    first = folded(payer)
    for name, stored in await store.page(BALANCES, f"{first}\t", f"{first}\n", 1000):
        found.setdefault(name.split("\t")[1], []).append(decode_balance(stored))
    return found


def bar(tx: Transaction, rail: str, payer: str, barred: bool = True) -> None:
    """A barred payer keeps its balance, but can start nothing with it and prolong nothing."""
    tx.save(balance_key(rail, payer), replace(balance_of(tx, rail, payer), barred=barred))


def set_credit_limit(tx: Transaction, rail: str, payer: str, limit: int) -> None:
    """Let a payer's balance go this far below zero. Open holds stay."""
    tx.save(
        key := balance_key(rail, payer), replace(balance_of(tx, rail, payer), credit_limit=limit)
    )
    tx.mark_tentative(key)


def budget_of(tx: Transaction, rail: str, payer: str, key: str) -> Budget:
    return tx.load(_budget_key(rail, payer, key), _decode_budget) or Budget()


def set_budget(
    tx: Transaction, rail: str, payer: str, key: str, limit: int | None, expires: int | None = None
) -> None:
    """Bound a key's `budgeted` payments. A limit of 0 also stops its open holds from growing."""
    budget = replace(budget_of(tx, rail, payer, key), limit=limit, expires=expires)
    tx.save(_budget_key(rail, payer, key), budget)


def retire(tx: Transaction, rail: str, holder: str) -> None:
    """A key's secret has been replaced, so no hold that it opened may grow."""
    tx.put(f"{RETIRED}/{rail}\t{holder}", b"")


def unbarred_balance(tx: Transaction, rail: str, payer: str) -> Balance:
    """Refuses a payer that is barred."""
    balance = tx.load(balance_key(rail, payer), decode_balance) or _NO_BALANCE
    if balance.barred:
        raise Refusal(403, "this payer is blocked", reason="payer_blocked")
    return balance


def within_budget(tx: Transaction, hold: Hold, amount: int, once_idle: bool = False) -> int:
    """As much of `amount` as the hold's key has left, now or once its other calls have ended."""
    budget = budget_of(tx, hold.rail, hold.payer, hold.key)
    if budget.expires is not None and now_ms() >= budget.expires * 1000:
        return 0
    if budget.limit is None:
        return amount
    return min(amount, budget.limit - budget.charged - (0 if once_idle else budget.held))


def credit(tx: Transaction, rail: str, payer: str, amount: Exact, usd: int) -> None:
    """Add what a proof is worth. `usd` is in parts."""
    if (units := _whole_units(tx, rail, payer, amount)) < 0:
        raise Unbalanced(f"a proof cannot be worth {amount}")
    if units:
        _move(tx, rail, payer, paid_in=units)
        journal.write(tx, Entry("payment", now_ms(), rail, payer, units, usd))


def record_credit(
    tx: Transaction, rail: str, payer: str, amount: Exact, usd: Exact, reference: str = ""
) -> None:
    """Add to a balance with no proof, as an operator does for a customer. Guard against repeats."""
    if fraction(amount) <= 0:
        raise ValueError("a credit must be more than zero")
    units = _whole_units(tx, rail, payer, amount)
    parts = usd_parts(fraction(usd))
    _move(tx, rail, payer, paid_in=units)
    journal.write(tx, Entry("credit", now_ms(), rail, payer, units, parts, reference=reference))


def record_debit(
    tx: Transaction, rail: str, payer: str, amount: Exact, usd: Exact, reference: str = ""
) -> None:
    """Take money back, which may leave a debt. Open holds stay. Guard against repeats."""
    if (units := int(fraction(amount))) <= 0 or units != fraction(amount):
        raise ValueError("a debit must be a whole number of units, and more than zero")
    _move(tx, rail, payer, taken_back=units)
    parts = usd_parts(fraction(usd))
    journal.write(tx, Entry("debit", now_ms(), rail, payer, units, parts, reference=reference))


def record_receipt(
    tx: Transaction, rail: str, payer: str, amount: Exact, costs: Exact = 0, reference: str = ""
) -> None:
    """Settlement has paid `amount`, of which `costs` went on gas, fees or a burn."""
    units, spent = int(fraction(amount)), int(fraction(costs))
    entry = Entry("receipt", now_ms(), rail, payer, units, reference=reference, costs=spent)
    journal.write(tx, entry)


def bring_forward(
    tx: Transaction, rail: str, payer: str, paid_in: Exact, charged: int, explained: int
) -> None:
    """Add a balance from older accounts. What their entries do not explain is an opening entry."""
    units = _whole_units(tx, rail, payer, paid_in)
    _move(tx, rail, payer, paid_in=units, charged=charged)
    if opening := units - charged - explained:
        journal.write(tx, Entry("opening", now_ms(), rail, payer, opening))


def hold(tx: Transaction, key: str, new: Hold) -> None:
    """Set money aside. The caller has seen that the payer can spend it."""
    _set_aside(tx, new, new.amount, 1)
    tx.save(key, new)


def extend(tx: Transaction, key: str, wanted: int) -> Hold | None:
    """Add as much of `wanted` to a hold as the balance has. None if the hold has been closed."""
    if (old := tx.load(key, decode_hold)) is None:
        return None
    balance = unbarred_balance(tx, old.rail, old.payer)
    added = min(wanted, balance.available + balance.credit_limit)
    if old.key:
        added = within_budget(tx, old, added)
    if added <= 0 or (old.holder and tx.get(f"{RETIRED}/{old.rail}\t{old.holder}") is not None):
        return old
    _set_aside(tx, old, added, 0)
    tx.save(key, new := replace(old, amount=old.amount + added))
    return new


def annotate(tx: Transaction, key: str, **fields: Charge | str) -> None:
    """Set a hold's fields other than its amount, if it is still open."""
    if (old := tx.load(key, decode_hold)) is not None and (new := replace(old, **fields)) != old:
        tx.save(key, new)


def charge(tx: Transaction, key: str, entry: Entry, copies: Sequence[str] = ()) -> bool:
    """Close a hold with this entry, and give the rest back. False if it was closed before."""
    if not _close(tx, key, entry.amount):
        return False
    journal.write(tx, entry, copies)
    return True


def refund(
    tx: Transaction, charged: Entry, share: int, shares: int, copies: Sequence[str] = ()
) -> Entry | None:
    """Give back one of a charge's equal shares, counted from 0. None if that was done before."""
    if not 0 <= share < shares:
        raise Unbalanced(f"a charge has no share {share} of {shares}")
    amount, usd = (
        whole * (share + 1) // shares - whole * share // shares
        for whole in (charged.amount, charged.usd)
    )
    if not amount or tx.get(guard := f"{REFUNDED}/{charged.request_id}\t{share}") is not None:
        return None
    # Kept for longer than the charge's entry, without which there is no refund.
    tx.put(guard, b"", charged.time // 1000 + 2 * journal.KEEP_ENTRIES)
    _move(tx, charged.rail, charged.payer, charged=-amount)
    if counted := min(amount, budget_of(tx, charged.rail, charged.payer, charged.key).charged):
        _add_to_budget(tx, charged, 0, -counted)
    entry = replace(charged, kind="refund", time=now_ms(), amount=amount, usd=usd)
    journal.write(tx, entry := replace(entry, outcome="job_failed", usage=None), copies)
    return entry


def release(tx: Transaction, key: str) -> None:
    """Give all of a hold back. No money moves, so there is no entry."""
    _close(tx, key, 0)


def _close(tx: Transaction, key: str, charged: int) -> bool:
    if (hold := tx.load(key, decode_hold)) is None:
        return False
    if not 0 <= charged <= hold.amount:
        raise Unbalanced(f"a charge of {charged} is not within its hold of {hold.amount}")
    old = tx.load(whose := balance_key(hold.rail, hold.payer), decode_balance) or _NO_BALANCE
    new = replace(
        old,
        charged=old.charged + charged,
        held=old.held - hold.amount,
        available=old.available + hold.amount - charged,
        holds=old.holds - 1,
    )
    _write(tx, whose, new)
    if hold.budgeted:
        _add_to_budget(tx, hold, -hold.amount, charged)
    tx.delete(key)
    return True


def _whole_units(tx: Transaction, rail: str, payer: str, amount: Exact) -> int:
    if (exact := fraction(amount)).denominator == 1:
        return exact.numerator
    balance = balance_of(tx, rail, payer)
    units, remainder = divmod(exact + Fraction(balance.remainder), 1)
    tx.save(balance_key(rail, payer), replace(balance, remainder=str(remainder)))
    return units


def _move(
    tx: Transaction, rail: str, payer: str, paid_in: int = 0, taken_back: int = 0, charged: int = 0
) -> None:
    old = balance_of(tx, rail, payer)
    new = replace(
        old,
        paid_in=old.paid_in + paid_in,
        taken_back=old.taken_back + taken_back,
        charged=old.charged + charged,
        available=old.available + paid_in - taken_back - charged,
    )
    _write(tx, key := balance_key(rail, payer), new)
    tx.mark_tentative(key)


def _set_aside(tx: Transaction, hold: Hold, amount: int, holds: int) -> None:
    old = tx.load(key := balance_key(hold.rail, hold.payer), decode_balance) or _NO_BALANCE
    if not 0 <= amount <= max(old.available + old.credit_limit, 0):
        raise Unbalanced(f"a hold of {amount} is not within a balance of {old.available}")
    available = old.available - amount
    _write(
        tx, key, replace(old, held=old.held + amount, available=available, holds=old.holds + holds)
    )
    if hold.budgeted:
        _add_to_budget(tx, hold, amount, 0)


def _budget_key(rail: str, payer: str, key: str) -> str:
    return f"{BUDGETS}/{rail}\t{payer}\t{key}"


def _add_to_budget(tx: Transaction, of: Hold | Entry, held: int, charged: int) -> None:
    old = budget_of(tx, of.rail, of.payer, of.key)
    new = replace(old, held=old.held + held, charged=old.charged + charged)
    tx.save(_budget_key(of.rail, of.payer, of.key), new)


def _write(tx: Transaction, key: str, new: Balance) -> None:
    adds_up = new.paid_in == new.taken_back + new.charged + new.held + new.available
    if not adds_up or new.held < 0 or new.holds < 0:
        raise Unbalanced(f"{key} would be {new}")
    tx.save(key, new)
