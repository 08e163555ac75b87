"""A session's state. The client keeps it, signed, so any replica with the key can continue it."""

from datetime import datetime
from typing import Annotated, Literal

import msgspec
from msgspec import Meta, field

from ce_gateway_signer.errors import invalid
from ce_gateway_tickets.protocol.keys import recover

VERSION = 1
Kind = Literal["live", "fixed"]


class PaymentState(msgspec.Struct, rename="pascal", kw_only=True):
    """What a session has paid so far.

    The JSON names are the Livepeer node's, and webhooks read them.
    """

    version: int = VERSION
    state_id: str = field(name="StateID")
    pm_session_id: str = field(name="PMSessionID")
    last_update: Annotated[datetime, Meta(tz=True)]
    orchestrator_address: str
    app: str = ""
    type: Kind
    manifest_id: str = field(name="ManifestID")
    sender_nonce: int = 0
    #: Wei that tickets have paid for and fees have not used: `n` or `n/d`.
    balance: str = "0"
    #: Time that was billed when a fee was rounded up to whole seconds, and is not yet used.
    prepaid_micros: int = 0
    initial_price_per_unit: int
    initial_pixels_per_unit: int
    sequence_number: int = 0
    auth_id: str = field(name="AuthID", default="")
    auth_expiry: int = 0
    auth_policy: str = ""
    auth_max_price: str = ""
    #: The `Signer-Auth-Id` that the webhook saw, which its own `auth_id` may have replaced.
    auth_claim: str = ""
    fee_wei: str = "0"
    fee_usd: str | None = field(name="FeeUSD", default=None)


_decode = msgspec.json.Decoder(PaymentState).decode


def open_state(signed: bytes, signature: bytes, signer: bytes) -> PaymentState:
    if recover(signed, signature) != signer:
        raise invalid("the state is not signed by this signer; pass it unchanged", "bad_state")
    try:
        state = _decode(signed)
    except (ValueError, msgspec.MsgspecError):
        raise invalid("the state cannot be read; pass it unchanged", "bad_state") from None
    if state.version > VERSION:
        raise invalid("the state is from a newer signer; upgrade this one", "bad_state")
    return state
