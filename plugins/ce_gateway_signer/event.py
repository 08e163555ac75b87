"""The accounting event of one payment, in the form that Livepeer's clearinghouses read."""

import os
import uuid
from datetime import UTC, datetime, timedelta
from decimal import Decimal
from fractions import Fraction
from typing import Any

from ce_gateway_signer.fees import rounded
from ce_gateway_signer.order import PaymentOrder
from ce_gateway_signer.state import PaymentState
from ce_gateway_tickets.protocol.keys import checksummed
from ce_gateway_tickets.protocol.signer_api import OPENING_SECONDS

EPOCH = datetime.fromtimestamp(0, UTC)
MILLISECOND = timedelta(milliseconds=1)


def payment_event(
    order: PaymentOrder,
    state: PaymentState,
    payer: bytes,
    previous: datetime,
    tickets: int,
    balance: Fraction,
) -> dict[str, Any]:
    now = state.last_update
    seconds: Decimal | int = OPENING_SECONDS if order.kind == "live" else 0
    if state.sequence_number:
        seconds = Decimal((now - previous) // timedelta.resolution).scaleb(-6)
    random = os.urandom(32)
    now_ms = (now - EPOCH) // MILLISECOND
    now_text = _rfc3339(now)
    return {
        "id": str(uuid.UUID(bytes=random[:16], version=4)),
        "type": "create_signed_ticket",
        "timestamp": str(now_ms),
        "gateway": "",
        "data": {
            "session_id": state.state_id,
            "session_status": "continuing" if state.sequence_number else "new",
            "app": state.app,
            "manifest_id": state.manifest_id,
            "pm_session_id": state.pm_session_id,
            "auth_id": state.auth_id,
            "pipeline": state.type,
            "request_id": random[16:].hex(),
            "payer_address": checksummed(payer),
            "orch_address": checksummed(order.params.recipient),
            "orch_url": order.info.transcoder,
            "current_time": now_text,
            "current_time_unix": now_ms,
            "previous_time": now_text if previous == now else _rfc3339(previous),
            "previous_time_unix": now_ms if previous == now else (previous - EPOCH) // MILLISECOND,
            "billable_secs": seconds,
            "pixels": 0,
            "session_balance": str(rounded(balance)),
            "computed_fee": state.fee_wei,
            "computed_fee_usd": state.fee_usd,
            "cost": "{}.{:010d}".format(*divmod(rounded(order.price, 10**10), 10**10)),
            "sequence_number": state.sequence_number,
            "num_tickets": tickets,
        },
    }


def _rfc3339(moment: datetime) -> str:
    return moment.astimezone(UTC).isoformat().replace("+00:00", "Z")
