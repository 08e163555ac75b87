"""At 5e14 wei to the dollar, which both test chains give."""

FEE = 5 * 10**11
FIXED = {"price": "0.001", "unit": "fixed"}
PER_SECOND = 10**11
LIVE = {"price": "0.72", "unit": "hour"}
#: With `LIVE`, a ticket loses once in 2^256.
FACE = 2 * PER_SECOND
CERTAIN = {"face_value": FACE, "ticket_ev": FACE}
