"""What sellers and buyers may assume of a remote signer."""

#: What the first payment of a session by the second is for.
OPENING_SECONDS = 10
#: Wei of expected value in a ticket and in a payment, unless its operator allows more.
DEFAULT_MAX_TICKET_EV = 3 * 10**12
DEFAULT_MAX_BATCH_EV = 20 * 10**12
#: The two statuses that Livepeer's SDK acts on.
REFRESH, NOTHING_OWED = 480, 482
