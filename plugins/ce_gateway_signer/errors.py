"""Why a payment is not made. The SDK acts on 480 and 482."""

from ce_gateway import Refusal


def invalid(message: str, reason: str = "invalid_request") -> Refusal:
    return Refusal(400, message, reason=reason)


def refresh_required(why: str) -> Refusal:
    return Refusal(480, f"{why}; refresh the payment parameters", reason="refresh_required")


def too_dear(ceiling: str) -> Refusal:
    return Refusal(481, f"the price is above {ceiling}", reason="price_too_high")


def nothing_owed() -> Refusal:
    return Refusal(482, "no tickets are needed now", reason="no_tickets_needed")
