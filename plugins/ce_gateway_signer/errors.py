"""Why a payment is not made."""

from ce_gateway import Refusal
from ce_gateway_tickets.protocol.signer_api import NOTHING_OWED, REFRESH


def invalid(message: str, reason: str = "invalid_request") -> Refusal:
    return Refusal(400, message, reason=reason)


def refresh_required(why: str) -> Refusal:
    return Refusal(REFRESH, f"{why}; refresh the payment parameters", reason="refresh_required")


def too_dear(ceiling: str) -> Refusal:
    return Refusal(481, f"the price is above {ceiling}", reason="price_too_high")


def nothing_owed() -> Refusal:
    return Refusal(NOTHING_OWED, "no tickets are needed now", reason="no_tickets_needed")
