"""What payment plugins are given, what they return, and their way into the accounts."""

from ce_gateway.money import Terms
from ce_gateway.payments.accounts.journal import Entry
from ce_gateway.payments.accounts.reports import Selection, shown_entry
from ce_gateway.payments.accounts.reports import entries as read_entries
from ce_gateway.payments.accounts.reports import totals as read_totals
from ce_gateway.payments.accounts.spreadsheets import statement
from ce_gateway.payments.collection import Attempt, open_attempts, resolve_attempt
from ce_gateway.payments.ledger import (
    Balance,
    all_balances,
    balance_of,
    bar,
    budget_of,
    record_credit,
    record_debit,
    record_receipt,
    retire,
    set_budget,
    set_credit_limit,
)
from ce_gateway.payments.meters import Cost, Meter, Rates, Usage
from ce_gateway.payments.proofs import CLOCK_MARGIN
from ce_gateway.payments.types import (
    Challenge,
    Collected,
    Credit,
    NotCollected,
    Payment,
    PriceLine,
    Quote,
    Repriced,
    Unsettled,
    missing,
    payment_url,
)

__all__ = [
    "CLOCK_MARGIN",
    "Attempt",
    "Balance",
    "Challenge",
    "Collected",
    "Cost",
    "Credit",
    "Entry",
    "Meter",
    "NotCollected",
    "Payment",
    "PriceLine",
    "Quote",
    "Rates",
    "Repriced",
    "Selection",
    "Terms",
    "Unsettled",
    "Usage",
    "all_balances",
    "balance_of",
    "bar",
    "budget_of",
    "missing",
    "open_attempts",
    "payment_url",
    "read_entries",
    "read_totals",
    "record_credit",
    "record_debit",
    "record_receipt",
    "resolve_attempt",
    "retire",
    "set_budget",
    "set_credit_limit",
    "shown_entry",
    "statement",
]
