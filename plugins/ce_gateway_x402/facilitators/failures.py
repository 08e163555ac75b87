"""Reads a facilitator's failure. Only the answers listed here prove that nothing was sent.

Facilitators also fail after they have sent a transfer, in words that no specification fixes. So
a reason is matched whole, and one that is not listed leaves the outcome unknown.
"""

import re
import time
from typing import Any

from ce_gateway_x402.facilitators.interface import Declined, NoVerdict
from ce_gateway_x402.protocol.authorization import Authorization

#: The official packages and Coinbase put these before the names below, and x402-rs does not.
_PREFIX = re.compile(r"\Ainvalid_exact_evm_(payload_)?")
#: Faults of the proof that are found before a transfer is sent, with our own name for each.
_OF_THE_PROOF = {
    "insufficient_funds": "insufficient_funds",
    "insufficient_balance": "insufficient_funds",
    "signature": "bad_signature",
    "signature_address": "bad_signature",
    "signature_format": "bad_signature",
    "invalid_signature": "bad_signature",
    "non_canonical_signature": "bad_signature",
    "failed_to_parse_signature": "bad_signature",
    "authorization_valid_before": "proof_expired",
    "invalid_payment_expired": "proof_expired",
    "undeployed_smart_wallet": "proof_refused",
    "eip6492_factory_not_allowed": "proof_refused",
    "authorization_from_address_kyt": "proof_refused",
    "kyt_risk_detected": "proof_refused",
    "self_send_not_allowed": "proof_refused",
}
#: Faults of the proof on /verify. On /settle, this very transfer may be what spoilt it.
_OF_A_SPOILT_PROOF = {
    "nonce_already_used": "authorization_used",
    "invalid_payload": "proof_refused",
    "transaction_simulation": "proof_refused",
}
#: Checks that come before a transfer is sent, and that fail through no fault of the payer's.
#: The gateway has checked the proof's times itself, so those blame the facilitator's clock.
_OF_THE_FACILITATOR = {
    *("authorization_valid_before", "invalid_payment_expired"),
    *("authorization_valid_after", "invalid_payment_early"),
    *("failed_to_check_nonce", "failed_to_get_balance", "failed_to_verify_signature"),
    *("failed_to_get_network_config", "failed_to_get_asset_info"),
    *("invalid_network", "network_mismatch", "unsupported_chain"),
    *("invalid_scheme", "unsupported_scheme", "invalid_x402_version"),
    *("invalid_request", "invalid_payment_requirements", "amount_too_low"),
    *("authorization_to_address_kyt", "request_blocked_by_location"),
}
#: These say that a transaction was mined and reverted, but are also used for other failures.
_REVERTED = ("transaction_failed", "settle_exact_failed_onchain")
#: Given only once the nonce is found unused. `insufficient_funds` may come before that check.
SHORT_AND_UNUSED = "invalid_exact_evm_insufficient_balance"
#: Coinbase's answer once an account has used up its free settlements.
_UNPAID_BILL = "payment_method_required"
#: A node's words for a transaction that it rejects because its sender cannot pay for gas.
_OUT_OF_GAS = re.compile(
    r"insufficient funds for (gas|intrinsic)|gas required exceeds allowance", re.IGNORECASE
)
#: With no receipt, these turn the gateway away before the proof is looked at.
_TURNED_AWAY = (401, 403, 404, 429)
#: Facilitators want a proof to have 6 seconds left, and their clocks may be a little ahead.
_NEARLY_EXPIRED = 15


def of_verifying(status: int, fields: dict[str, Any], signed: Authorization) -> Exception:
    said = _reason(fields, "invalidReason")
    if fields.get("isValid") is False and (
        cause := _fault_of_proof(said, signed) or _OF_A_SPOILT_PROOF.get(_name(said))
    ):
        return Declined(said, cause)
    return NoVerdict(f"it answered {status}, {said}")


def of_settling(status: int, fields: dict[str, Any], signed: Authorization) -> Exception:
    said = _reason(fields, "errorReason")
    text = f"it answered {status}, {said}"
    if fields.get("success") or _names_a_transaction(fields):
        return NoVerdict(text)
    if _OUT_OF_GAS.search(f"{said} {fields.get('errorMessage', fields.get('errorReasonDetails'))}"):
        return NoVerdict("its wallet has no gas", sent=False, lasts=True)
    if cause := _fault_of_proof(said, signed):
        return Declined(said, cause)
    if said == _UNPAID_BILL:
        return NoVerdict(text, sent=False, lasts=True)
    if status in _TURNED_AWAY and "success" not in fields:
        return NoVerdict(text, sent=False, lasts=status == 401)
    return NoVerdict(text, sent=_name(said) not in _OF_THE_FACILITATOR)


def may_have_reverted(receipt: dict[str, Any]) -> bool:
    return _names_a_transaction(receipt) and _name(_reason(receipt, "errorReason")) in _REVERTED


def _fault_of_proof(said: str, signed: Authorization) -> str | None:
    cause = _OF_THE_PROOF.get(_name(said))
    has_time_left = signed.valid_before > time.time() + _NEARLY_EXPIRED
    return None if cause == "proof_expired" and has_time_left else cause


def _names_a_transaction(fields: dict[str, Any]) -> bool:
    return any(fields.get(name) for name in ("transaction", "txHash", "transactionHash"))


def _reason(fields: dict[str, Any], name: str) -> str:
    """Fit for a log. Longer messages are left out, since they can have a node's secret URL."""
    reason = fields.get(name) or fields.get("errorType") or "with no reason"
    return re.sub(r"[^ -~]", "?", str(reason)[:120])


def _name(said: str) -> str:
    return _PREFIX.sub("", said)
