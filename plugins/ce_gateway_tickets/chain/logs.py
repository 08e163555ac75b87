"""The ticket broker's logs, which alone say what a redemption paid."""

from collections.abc import Iterable

import msgspec
from eth_abi import abi

from ce_gateway_tickets.chain.interface import ChainUnavailable
from ce_gateway_tickets.chain.rpc import Data, RpcNode, to_hex
from ce_gateway_tickets.protocol.keys import keccak
from ce_gateway_tickets.protocol.ticket import Ticket

TRANSFER = keccak(b"WinningTicketTransfer(address,address,uint256)")
REDEEMED = keccak(b"WinningTicketRedeemed(address,address,uint256,uint256,uint256,uint256,bytes)")
#: Blocks in one query. Each provider has its own limit, and its own way to refuse more.
SPANS = (10_000, 1000, 100, 10, 1)
MAX_QUERIES = 50


class Log(msgspec.Struct, rename="camel"):
    """An event that a contract has emitted."""

    address: Data
    topics: list[Data]
    data: Data
    transaction_hash: Data

    def redeems(self, ticket: Ticket) -> bool:
        """The log has no ticket hash, but it has all that the hash is made of."""
        params = ticket.params
        values = params.face_value, params.win_prob, ticket.nonce, int.from_bytes(ticket.rand)
        data = abi.encode(["uint256"] * 4 + ["bytes"], (*values, params.aux_data))
        return self.topics == _topics(ticket) and self.data == data


def payouts(logs: Iterable[Log], broker: bytes) -> list[tuple[Log, int]]:
    """Each redemption in a transaction, and what it paid. One that paid nothing has no transfer."""
    found, paid = [], 0
    for log in logs:
        if (log.address, log.topics[:1]) == (broker, [TRANSFER]):
            paid = int.from_bytes(log.data)
        elif (log.address, log.topics[:1]) == (broker, [REDEEMED]):
            found.append((log, paid))
            paid = 0
    return found


class LogSearch:
    """Looks for redemptions from the newest block back, in spans that the node allows."""

    def __init__(self, node: RpcNode) -> None:
        self._node = node
        self._narrowed = 0

    async def back_from(self, block: int, broker: bytes, ticket: Ticket) -> bytes | int:
        """The hash of the transaction, or else the block from which to go on."""
        wanted = {"address": to_hex(broker), "topics": list(map(to_hex, _topics(ticket)))}
        for _ in range(MAX_QUERIES):
            first = max(block - SPANS[self._narrowed] + 1, 0)
            span = {"fromBlock": hex(first), "toBlock": hex(block)}
            try:
                logs = await self._node.ask(list[Log], "eth_getLogs", wanted | span)
            except ChainUnavailable:
                self._narrowed = (self._narrowed + 1) % len(SPANS)
                if not self._narrowed:
                    raise
                continue
            if found := next((log for log in logs if log.redeems(ticket)), None):
                return bytes(found.transaction_hash)
            if (block := first - 1) < 0:
                return block
        # A passing fault may be all that narrowed the span.
        self._narrowed = max(self._narrowed - 1, 0)
        return block


def _topics(ticket: Ticket) -> list[bytes]:
    return [REDEEMED, ticket.sender.rjust(32, b"\0"), ticket.params.recipient.rjust(32, b"\0")]
