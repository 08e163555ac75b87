"""Whether a signer with default limits can pay a price. No I/O."""

from fractions import Fraction
from math import ceil

from ce_gateway.money import Unit
from ce_gateway_tickets.protocol.signer_api import (
    DEFAULT_MAX_BATCH_EV,
    DEFAULT_MAX_TICKET_EV,
    OPENING_SECONDS,
)
from ce_gateway_tickets.protocol.ticket import MAX_BATCH, win_prob_for, worth
from ce_gateway_tickets.settings import TicketSettings


def advice_for(settings: TicketSettings, wei: int, unit: Unit) -> str | None:
    """What each side must change before the first payment can be made, if anything."""
    face_value = settings.face_value
    ev = worth(face_value, win_prob_for(face_value, settings.ticket_ev, wei, unit))
    first = wei * (OPENING_SECONDS if unit == "seconds" else 1)
    count = ceil(first / ev)
    least = ceil(Fraction(first, MAX_BATCH)) + 1
    changes = []
    if count > MAX_BATCH:
        changes.append(f"raise tickets.ticket_ev to {least}")
        if least > face_value:
            changes.append("raise tickets.face_value above that")
        if least > DEFAULT_MAX_TICKET_EV:
            changes.append("have payers raise signer.max_ticket_ev to match")
    elif ev > DEFAULT_MAX_TICKET_EV:
        if least <= DEFAULT_MAX_TICKET_EV:
            changes.append(f"lower tickets.ticket_ev to {DEFAULT_MAX_TICKET_EV}")
        else:
            changes.append(f"have payers raise signer.max_ticket_ev to {ceil(ev)}")
    if count * ev > DEFAULT_MAX_BATCH_EV:
        changes.append(f"have payers raise signer.max_batch_ev to {ceil(count * ev)}")
    if not changes:
        return None
    return (
        "a signer with default limits cannot make its first payment, "
        f"{count} tickets for {first} wei; {', and '.join(changes)}"
    )
