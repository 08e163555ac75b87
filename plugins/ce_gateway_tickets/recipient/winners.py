"""What the store holds for tickets: spent nonces, winners, and what each payer owes on them.

Functions that take a `Transaction` run inside one.
"""

import time
from collections.abc import Sequence
from typing import Literal

import msgspec

from ce_gateway import ConfigError, Refusal
from ce_gateway.payments import CLOCK_MARGIN, Unsettled
from ce_gateway.store import Store, Transaction
from ce_gateway_tickets.chain.interface import Head, Receipt, SignedTransaction
from ce_gateway_tickets.protocol.keys import checksummed
from ce_gateway_tickets.protocol.ticket import Params, Ticket, minimal
from ce_gateway_tickets.recipient.batch import RAIL
from ce_gateway_tickets.recipient.issuer import TOKEN_LIFETIME

FORMAT = 1
#: Of the name of the secret behind a chain's parameters.
SECRET_PREFIX = "tickets_"
KEEP_SETTLED = 30 * 86400
#: Nonces start at 1, which leaves bit 0 of a guard to say that its rand is no longer secret.
_REVEALED = 1

OPEN_STATES = ("queued", "broadcast", "submitted")
Outcome = Literal["confirmed", "reverted", "expired", "used"]


class Superseded(Exception):
    """Another process has changed the record since it was read."""


class Winner(msgspec.Struct, frozen=True):
    """A winning ticket, and how far its redemption has come.

    `broadcast` is stored before a send, and `submitted` once the node has taken it.
    """

    ticket: Ticket
    won_at: int
    state: Literal["queued", "broadcast", "submitted"] | Outcome = "queued"
    #: Who signed `attempts`. They share a nonce, so at most one of them runs.
    redeemer: bytes = b""
    attempts: tuple[SignedTransaction, ...] = ()
    signed_at: float = 0
    reverts: int = 0
    #: Why it is still queued.
    note: str = ""
    paid: int = 0
    #: Hashes of earlier transactions that showed no receipt. They may have run all the same.
    given_up: tuple[bytes, ...] = ()
    format: int = FORMAT

    def unbooked(self, receipt: Receipt | None = None) -> tuple[bytes, ...]:
        """Our transactions for it whose gas is not in the accounts, once this one's is."""
        sent = dict.fromkeys((*self.given_up, *(each.hash for each in self.attempts)))
        return tuple(each for each in sent if receipt is None or each != receipt.transaction)


def decode_winner(value: bytes) -> Winner:
    if (found := msgspec.json.decode(value)["format"]) != FORMAT:
        raise ConfigError(f"a stored winning ticket has format {found}; upgrade ce-gateway")
    return msgspec.json.decode(value, type=Winner)


def spend_nonces(tx: Transaction, params: Params, nonces: int, token_expiration: int) -> None:
    """`nonces` has a bit set for each."""
    key = _guard(params)
    spent = int.from_bytes(tx.get(key) or b"")
    if spent & nonces:
        raise Refusal(403, "a ticket has already been used", reason="replay")
    spent |= nonces
    tx.put(key, minimal(spent), token_expiration + CLOCK_MARGIN)


def is_revealed(tx: Transaction, params: Params) -> bool:
    return bool(int.from_bytes(tx.get(_guard(params)) or b"") & _REVEALED)


def reveal(tx: Transaction, params: Params) -> None:
    """Refuse further tickets on these parameters, whatever any clock says."""
    if tx.get(_guard(params)) != bytes([_REVEALED]):
        tx.put(_guard(params), bytes([_REVEALED]), int(time.time()) + TOKEN_LIFETIME + CLOCK_MARGIN)


def _guard(params: Params) -> str:
    # The rand fixes the seed's value, whose start keeps a group of commits on few pages.
    issued = int.from_bytes(params.seed) >> 192
    return f"ticket_nonces/{issued:x}:{params.rand_hash.hex()}"


class Winners:
    """One chain's winners. `open` mirrors those that are not settled, by ticket hash."""

    def __init__(self, chain_name: str) -> None:
        self.open_space = f"winner_{chain_name}"
        self.settled_space = f"settled_{chain_name}"
        self._owed_space = f"owed_{chain_name}"
        self.open: dict[str, Winner] = {}

    def changed(self, name: str, value: bytes | None) -> None:
        if value is None:
            self.open.pop(name, None)
        else:
            self.open[name] = decode_winner(value)

    def owed(self, tx: Transaction, sender: bytes, head: Head) -> int:
        """The face value of a payer's unsettled winners that have not expired."""
        by_round = self._owed(tx, sender)
        return sum(value for created, value in by_round.items() if not head.expired(created))

    def add(self, tx: Transaction, tickets: Sequence[Ticket]) -> None:
        for ticket in tickets:
            self._open(tx, Winner(ticket, int(time.time())))

    def adopt(self, tx: Transaction, winner: Winner) -> bool:
        """Take one over from another store, unless this one has had it."""
        name = winner.ticket.hash.hex()
        if any(tx.get(f"{space}/{name}") for space in (self.open_space, self.settled_space)):
            return False
        self._open(tx, winner)
        return True

    def replace(self, tx: Transaction, old: Winner, new: Winner) -> None:
        """Raises `Superseded` unless the store still holds `old`."""
        name = old.ticket.hash.hex()
        key = f"{self.open_space}/{name}"
        stored = tx.get(key)
        if stored is None or decode_winner(stored) != old:
            raise Superseded
        if new.state in OPEN_STATES:
            tx.put(key, msgspec.json.encode(new))
            return
        tx.delete(key)
        keep_until = int(time.time()) + KEEP_SETTLED
        tx.put(f"{self.settled_space}/{name}", msgspec.json.encode(new), keep_until)
        self._owe(tx, old.ticket, -old.ticket.params.face_value)

    def _open(self, tx: Transaction, winner: Winner) -> None:
        ticket = winner.ticket
        tx.put(f"{self.open_space}/{ticket.hash.hex()}", msgspec.json.encode(winner))
        self._owe(tx, ticket, ticket.params.face_value)

    def _owed(self, tx: Transaction, sender: bytes) -> dict[int, int]:
        stored = tx.get(f"{self._owed_space}/{sender.hex()}")
        return msgspec.json.decode(stored, type=dict[int, int]) if stored else {}

    def _owe(self, tx: Transaction, ticket: Ticket, change: int) -> None:
        by_round = self._owed(tx, ticket.sender)
        created = ticket.params.creation_round
        by_round[created] = by_round.get(created, 0) + change
        key = f"{self._owed_space}/{ticket.sender.hex()}"
        if left := {number: value for number, value in by_round.items() if value}:
            tx.put(key, msgspec.json.encode(left))
        else:
            tx.delete(key)


async def unsettled(store: Store, chain_name: str) -> list[Unsettled]:
    stored = (await store.scan(Winners(chain_name).open_space)).values()
    tickets = (decode_winner(each).ticket for each in stored)
    return [Unsettled(RAIL, checksummed(each.sender), each.params.face_value) for each in tickets]
