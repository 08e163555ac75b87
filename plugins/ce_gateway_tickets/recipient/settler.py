"""What every way of settling winners has in common."""

import logging
from abc import ABC, abstractmethod
from collections.abc import Callable
from time import monotonic
from typing import Any, get_args

from msgspec.structs import replace

from ce_gateway import hookimpl
from ce_gateway.gateway import Gateway
from ce_gateway.payments import record_receipt
from ce_gateway.store import Transaction
from ce_gateway_tickets.chain.interface import Chain, ChainUnavailable, Head, Receipt
from ce_gateway_tickets.protocol.keys import checksummed
from ce_gateway_tickets.recipient.batch import RAIL
from ce_gateway_tickets.recipient.winners import Outcome, Superseded, Winner, Winners

log = logging.getLogger(__name__)

MAX_TRIES_PER_PASS = 64
#: In periods of `fee_bump_after`. When every pass has failed for so long, the rail stops selling.
FAILING_AFTER = 10


class Settler(ABC):
    """A way to turn winners into money.

    One replica at a time holds `duty`. A winner that must wait does so for `retry_after`.
    """

    #: Whether the gas of a redemption that this process did not sign is the operator's too.
    pays_all_gas = False

    def __init__(
        self, gateway: Gateway, chain: Chain, winners: Winners, duty: str, retry_after: float
    ) -> None:
        self._gateway = gateway
        self._store = gateway.store
        self._chain = chain
        self._winners = winners
        self._duty = duty
        self._retry_after = retry_after
        #: When to look again at a winner that is waiting for something, by its signature.
        self._look_again: dict[bytes, float] = {}
        self._fault: str | None = None
        self._failing_since = 0.0
        counter = gateway.metrics.counter
        outcomes = counter("ticket_redemptions_total", "Winners settled.", ("outcome",))
        self._outcomes = {outcome: outcomes.labels(outcome) for outcome in get_args(Outcome)}
        self._paid = counter("ticket_redeemed_value_total", "Wei paid for winners.").labels()
        self._lost = counter("ticket_lost_value_total", "Face value that was never paid.").labels()
        self._failures = counter(
            "ticket_redemption_failures_total", "Passes of redemption that the chain cut short."
        ).labels()

    @property
    def fault(self) -> str | None:
        if self._fault and monotonic() - self._failing_since > FAILING_AFTER * self._retry_after:
            return f"winners cannot be redeemed: {self._fault}"
        return None

    @hookimpl
    async def settle(self) -> None:
        if not self._winners.open or not await self._gateway.leads(self._duty):
            self._fault = None
            return
        waiting = {winner.ticket.signature for winner in self._winners.open.values()}
        self._look_again = {name: at for name, at in self._look_again.items() if name in waiting}
        try:
            await self._pass()
        except Superseded:
            return
        except ChainUnavailable as error:
            self._failures.value += 1
            if error.cause != self._fault:
                log.warning("redemption will be tried again: %s", error.cause)
            if self._fault is None:
                self._failing_since = monotonic()
            self._fault = error.cause
        else:
            self._fault = None

    @abstractmethod
    async def _pass(self) -> None: ...

    def _due(self, head: Head) -> list[Winner]:
        now = monotonic()
        due = [
            winner
            for winner in self._winners.open.values()
            if winner.state == "queued"
            # Redeeming reveals the rand, so wait until no payer can still use it.
            and head.block >= winner.ticket.params.expiration_block
            and self._look_again.get(winner.ticket.signature, 0) <= now
        ]
        due.sort(key=lambda winner: (winner.ticket.params.creation_round, winner.won_at))
        return due[:MAX_TRIES_PER_PASS]

    async def _hold(self, winner: Winner, reason: str, level: int = logging.WARNING) -> None:
        self._look_again[winner.ticket.signature] = monotonic() + self._retry_after
        if reason != winner.note:
            log.log(level, "%s waits: %s", label(winner), reason)
            await self._change(winner, note=reason)

    async def _is_over(self, winner: Winner, head: Head) -> bool:
        """Whether it is past redeeming. If so, it is settled as soon as its result is known."""
        if await self._chain.is_used(winner.ticket.hash):
            await self._follow_redemption(winner)
            return True
        if expired := head.expired(winner.ticket.params.creation_round):
            await self._end(winner, "expired")
        return expired

    async def _follow_redemption(self, winner: Winner) -> None:
        """The contract pays us whoever sends a ticket, but only what its payer still has."""
        try:
            receipt = await self._chain.redemption(winner.ticket)
        except ChainUnavailable as error:
            # A node that searches no logs must not hold up the other winners.
            return await self._hold(winner, f"it is redeemed, but {error.cause}")
        if receipt is None:
            await self._hold(winner, "it is redeemed, but the node has not shown what it paid")
        elif not receipt.final:
            await self._hold(winner, "its redemption is not final yet", logging.INFO)
        elif receipt.transaction in winner.unbooked():
            await self._end(winner, "confirmed", receipt)
        else:
            own = receipt if self.pays_all_gas else receipt._replace(gas_cost=0)
            await self._end(winner, "used", own)

    async def _end(
        self, winner: Winner, outcome: Outcome, receipt: Receipt | None = None, **fields: Any
    ) -> None:
        face_value = winner.ticket.params.face_value
        paid, gas = (0, 0) if receipt is None else (receipt.paid, receipt.gas_cost)
        for transaction in winner.unbooked(receipt):
            if (late := await self._chain.receipt(transaction)) is not None:
                gas += late.gas_cost
        lost = face_value - paid
        receipts = receipt_of(winner, paid, gas, lost)
        winner = await self._change(winner, receipts, state=outcome, paid=paid, note="", **fields)
        self._chain.forget_funds()
        self._outcomes[outcome].value += 1
        self._paid.value += winner.paid
        self._lost.value += lost
        level = logging.INFO if winner.paid == face_value else logging.WARNING
        log.log(level, "%s is %s: %d of %d wei", label(winner), outcome, winner.paid, face_value)

    async def _change(
        self, winner: Winner, also: Callable[[Transaction], None] | None = None, **fields: object
    ) -> Winner:
        changed = replace(winner, **fields)

        def write(tx: Transaction) -> None:
            self._winners.replace(tx, winner, changed)
            if also is not None:
                also(tx)

        await self._store.transact(write)
        return changed


def label(winner: Winner) -> str:
    return f"winner 0x{winner.ticket.hash.hex()[:16]} from {checksummed(winner.ticket.sender)}"


def receipt_of(winner: Winner, paid: int, gas: int, lost: int = 0) -> Callable[[Transaction], None]:
    """What puts a result into the accounts. A loss is a receipt that went wholly on costs."""
    payer = checksummed(winner.ticket.sender)
    reference = f"0x{winner.ticket.hash.hex()}"

    def record(tx: Transaction) -> None:
        if paid or gas:
            record_receipt(tx, RAIL, payer, paid, gas, reference)
        if lost:
            record_receipt(tx, RAIL, payer, lost, lost, f"lost:{reference}")

    return record
