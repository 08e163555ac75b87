"""What payment plugins are given, what they return, and their way into the accounts."""

from ce_gateway.money import Terms
from ce_gateway.payments.collection import Attempt, open_attempts, resolve_attempt
from ce_gateway.payments.journal import Entry
from ce_gateway.payments.ledger import balance_of, bar, record_credit, record_debit, record_receipt
from ce_gateway.payments.meters import Cost, Meter, Rates, Usage
from ce_gateway.payments.proofs import CLOCK_MARGIN
from ce_gateway.payments.reports import shown_entry
from ce_gateway.payments.types import (
    Challenge,
    Collected,
    Credit,
    NotCollected,
    Payment,
    Quote,
    Unsettled,
    missing,
    payment_url,
)

__all__ = [
    "CLOCK_MARGIN",
    "Attempt",
    "Challenge",
    "Collected",
    "Cost",
    "Credit",
    "Entry",
    "Meter",
    "NotCollected",
    "Payment",
    "Quote",
    "Rates",
    "Terms",
    "Unsettled",
    "Usage",
    "balance_of",
    "bar",
    "missing",
    "open_attempts",
    "payment_url",
    "record_credit",
    "record_debit",
    "record_receipt",
    "resolve_attempt",
    "shown_entry",
]
