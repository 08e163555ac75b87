"""Livepeer's contracts by name, and the calldata of each transaction. No I/O."""

from ce_gateway_tickets.chain.interface import (
    Call,
    CancelUnlock,
    Fund,
    Redeem,
    Unlock,
    Withdraw,
    WithdrawFees,
)
from ce_gateway_tickets.chain.rpc import calldata
from ce_gateway_tickets.protocol.ticket import Ticket

BROKER, ROUNDS, BONDING = "TicketBroker", "RoundsManager", "BondingManager"
REDEEM = (
    "redeemWinningTicket((address,address,uint256,uint256,uint256,bytes32,bytes),bytes,uint256)"
)


def redeem_calldata(ticket: Ticket) -> bytes:
    params = ticket.params
    parties = (params.recipient, ticket.sender)
    odds = (params.face_value, params.win_prob)
    fields = (*parties, *odds, ticket.nonce, params.rand_hash, params.aux_data)
    return calldata(REDEEM, fields, ticket.signature, int.from_bytes(ticket.rand))


def encode_call(call: Call, caller: bytes) -> tuple[str, bytes, int]:
    """The contract's name, the calldata, and the wei to send with it."""
    match call:
        case Redeem(ticket):
            return BROKER, redeem_calldata(ticket), 0
        case Fund(deposit, reserve):
            data = calldata("fundDepositAndReserve(uint256,uint256)", deposit, reserve)
            return BROKER, data, deposit + reserve
        case Unlock():
            return BROKER, calldata("unlock()"), 0
        case CancelUnlock():
            return BROKER, calldata("cancelUnlock()"), 0
        case Withdraw():
            return BROKER, calldata("withdraw()"), 0
        case WithdrawFees(amount):
            return BONDING, calldata("withdrawFees(address,uint256)", caller, amount), 0
