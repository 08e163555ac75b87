"""What a payment rail is given, and what it returns."""

from ce_gateway.money import Terms
from ce_gateway.payments.types import Payment, Quote, payment_url

__all__ = ["Payment", "Quote", "Terms", "payment_url"]
