"""The dev chain's contracts: the ticket broker's rules, with its revert reasons. No I/O."""

from collections.abc import Callable

import msgspec

from ce_gateway_tickets.chain.interface import (
    Call,
    CancelUnlock,
    Fund,
    Redeem,
    Reverted,
    Unlock,
    Withdraw,
    WithdrawFees,
)
from ce_gateway_tickets.protocol.keys import keccak, recover
from ce_gateway_tickets.protocol.ticket import Ticket

ROUND_LENGTH = 6377
VALIDITY = 2
UNLOCK_PERIOD = 2
POOL_SIZE = 100
STARTING_FUNDS = 1000 * 10**18


class DevAccount(msgspec.Struct):
    """An address's money on the dev chain. Each starts rich."""

    balance: int = STARTING_FUNDS
    deposit: int = STARTING_FUNDS
    reserve: int = STARTING_FUNDS
    withdraw_round: int = 0
    fees: int = 0
    nonce: int = 0
    #: What each recipient has claimed from the reserve in the round `claimed_in`.
    claims: dict[str, int] = {}
    claimed_in: int = 0

    def claimable(self, recipient: bytes, current_round: int) -> int:
        claims = self.claims if self.claimed_in == current_round else {}
        share = (self.reserve + sum(claims.values())) // POOL_SIZE
        return max(0, min(share - claims.get(recipient.hex(), 0), self.reserve))


def round_hash(number: int) -> bytes:
    return keccak(b"ce-gateway dev round %d" % number)


def execute(
    call: Call,
    caller: bytes,
    current_round: int,
    account: Callable[[bytes], DevAccount],
    is_used: Callable[[bytes], bool],
) -> int:
    """Change the accounts, and return what a redemption paid. Raises `Reverted` before a change."""
    own = account(caller)
    match call:
        case Redeem(ticket):
            _check_ticket(ticket, current_round, is_used)
            return _pay(ticket, current_round, account)
        case Fund(deposit, reserve):
            _require(deposit + reserve <= own.balance, "insufficient funds")
            own.balance -= deposit + reserve
            own.deposit += deposit
            own.reserve += reserve
            own.withdraw_round = 0
        case Unlock():
            _require(own.deposit + own.reserve > 0, "sender deposit and reserve are zero")
            _require(not own.withdraw_round, "unlock already initiated")
            own.withdraw_round = current_round + UNLOCK_PERIOD
        case CancelUnlock():
            _require(own.withdraw_round > 0, "no unlock request in progress")
            own.withdraw_round = 0
        case Withdraw():
            _require(own.deposit + own.reserve > 0, "sender deposit and reserve are zero")
            _require(own.withdraw_round > 0, "no unlock request in progress")
            _require(own.withdraw_round <= current_round, "account is locked")
            own.balance += own.deposit + own.reserve
            own.deposit = own.reserve = 0
        case WithdrawFees(amount):
            _require(amount <= own.fees, "insufficient fees to withdraw")
            own.fees -= amount
            own.balance += amount
    return 0


def _check_ticket(ticket: Ticket, current_round: int, is_used: Callable[[bytes], bool]) -> None:
    params, ticket_hash = ticket.params, ticket.hash
    created = params.creation_round
    _require(any(params.recipient), "ticket recipient is null address")
    _require(any(ticket.sender), "ticket sender is null address")
    _require(len(params.aux_data) == 64, "invalid length for ticket auxData: must be 64 bytes")
    _require(created <= current_round, "ticket creationRound does not have a block hash")
    _require(
        params.round_hash == round_hash(created),
        "ticket creationRoundBlockHash invalid for creationRound",
    )
    _require(created + VALIDITY > current_round, "ticket is expired")
    _require(
        keccak(ticket.rand) == params.rand_hash, "recipientRand does not match recipientRandHash"
    )
    _require(not is_used(ticket_hash), "ticket is used")
    _require(
        recover(ticket_hash, ticket.signature) == ticket.sender,
        "invalid signature over ticket hash",
    )
    _require(params.wins(ticket.signature, ticket.rand), "ticket did not win")


def _pay(ticket: Ticket, current_round: int, account: Callable[[bytes], DevAccount]) -> int:
    payer = account(ticket.sender)
    recipient = ticket.params.recipient
    face_value = ticket.params.face_value
    _require(not 0 < payer.withdraw_round <= current_round, "sender is unlocked")
    _require(
        payer.deposit + payer.reserve >= face_value,
        "sender deposit and reserve insufficient to cover ticket face value",
    )
    from_deposit = min(face_value, payer.deposit)
    claimed = min(face_value - from_deposit, payer.claimable(recipient, current_round))
    if claimed:
        if payer.claimed_in != current_round:
            payer.claims, payer.claimed_in = {}, current_round
        payer.claims[recipient.hex()] = payer.claims.get(recipient.hex(), 0) + claimed
    payer.deposit -= from_deposit
    payer.reserve -= claimed
    account(recipient).fees += from_deposit + claimed
    return from_deposit + claimed


def _require(holds: bool, reason: str) -> None:
    if not holds:
        raise Reverted(reason)
