"""Turns winners into money.

    queued -> broadcast -> submitted -> confirmed
       |          ^------------|  outbid, when stuck
       |<----------------------|  reverted, never taken, or its nonce went to another
       +-> expired, used (by someone else), reverted (too often)

Signed bytes are stored before they are sent, and each step is a transaction that checks the step
before. So a crash, or a leader that stalls and wakes, can only send the same bytes again.
"""

import logging
import time
from collections import Counter
from collections.abc import Callable
from functools import partial
from time import monotonic

from ce_gateway.gateway import Gateway
from ce_gateway.store import Transaction
from ce_gateway_tickets.chain.interface import (
    Chain,
    ChainUnavailable,
    Head,
    Receipt,
    Redeem,
    Reverted,
)
from ce_gateway_tickets.protocol.keys import Sender
from ce_gateway_tickets.recipient.settler import Settler, label, receipt_of
from ce_gateway_tickets.recipient.winners import Superseded, Winner, Winners, reveal
from ce_gateway_tickets.settings import TicketSettings

log = logging.getLogger(__name__)

MAX_REVERTS = 5
MAX_GIVEN_UP = 32
#: In periods of `fee_bump_after`.
ABANDONED_AFTER = 10


class Redeemer(Settler):
    """The `Settler` that sends redemptions itself, with one key."""

    def __init__(
        self,
        gateway: Gateway,
        settings: TicketSettings,
        chain: Chain,
        key: Sender,
        winners: Winners,
    ) -> None:
        duty = f"redeem_{chain.name}_{key.address.hex()}"
        super().__init__(gateway, chain, winners, duty, settings.fee_bump_after)
        self._key = key
        self._at_a_loss = settings.redeem_at_a_loss
        #: Holds the hash of the key's newest redemption, so that two cannot take one nonce.
        self._newest = f"redeemer_{chain.name}/{key.address.hex()}"
        self._bumps = gateway.metrics.counter(
            "ticket_fee_bumps_total", "Stuck redemptions outbid."
        ).labels()

    async def _pass(self) -> None:
        newest = await self._store.get(self._newest)
        await self._store.sync()
        head = self._chain.head()
        unmined = False
        # First, so that no transaction that is stuck can keep a loss out of the accounts.
        for winner in self._due(head):
            if head.expired(winner.ticket.params.creation_round):
                await self._is_over(winner, head)
        sent = [winner for winner in self._winners.open.values() if winner.state != "queued"]
        sent.sort(key=lambda winner: winner.attempts[0].nonce)
        next_nonce = 0
        for redeemer in {winner.redeemer for winner in sent}:
            own = [winner for winner in sent if winner.redeemer == redeemer]
            pending = await self._follow(redeemer, own, head)
            if redeemer == self._key.address:
                unmined = pending
                next_nonce = own[-1].attempts[0].nonce + 1
        if not unmined:
            await self._redeem_due(head, next_nonce, newest)

    async def _follow(self, redeemer: bytes, sent: list[Winner], head: Head) -> bool:
        """See one key's transactions through. Returns whether any is not in a block yet."""
        mined = await self._chain.nonce(redeemer)
        for winner in sent:
            if winner.attempts[0].nonce >= mined or not await self._conclude(winner):
                break
        unmined = [winner for winner in sent if winner.attempts[0].nonce >= mined]
        for place, winner in enumerate(unmined):
            if head.expired(winner.ticket.params.creation_round):
                await self._is_over(winner, head)
            elif redeemer == self._key.address:
                await self._push(winner, unmined[place + 1 :])
            elif time.time() - winner.signed_at >= ABANDONED_AFTER * self._retry_after:
                # Its key is gone, or whoever holds it would have sent or outbid it by now.
                await self._requeue(winner)
        return bool(unmined)

    async def _conclude(self, winner: Winner) -> bool:
        """For a winner whose nonce is spent. False if no later one can be final yet."""
        for attempt in reversed(winner.attempts):
            if (receipt := await self._chain.receipt(attempt.hash)) is None:
                continue
            self._look_again.pop(winner.ticket.signature, None)
            if not receipt.final:
                return False
            if receipt.succeeded:
                await self._end(winner, "confirmed", receipt, attempts=(attempt,))
            elif winner.reverts + 1 < MAX_REVERTS or await self._chain.is_used(winner.ticket.hash):
                await self._requeue(winner, receipt)
            else:
                await self._end(winner, "reverted", receipt)
            return True
        # A node can count a transaction a little before it shows the receipt.
        if self._has_waited(winner):
            await self._requeue(winner)
        return True

    async def _push(self, winner: Winner, behind: list[Winner]) -> None:
        """Send an unmined transaction again, at a higher fee if it has been stuck for long."""
        is_stuck = time.time() - winner.signed_at >= self._retry_after
        attempts = winner.attempts
        # There is nothing to outbid while the node holds no transaction with this nonce.
        is_held = is_stuck and (
            await self._chain.nonce(self._key.address, "pending") > attempts[0].nonce
            or await self._chain.holds(attempts[-1])
        )
        if is_held:
            budget = self._budget(await self._worth(winner))
            if higher := await self._chain.outbid(
                self._key, Redeem(winner.ticket), attempts[-1], budget
            ):
                winner = await self._change(
                    winner, state="broadcast", attempts=(*attempts, higher), signed_at=time.time()
                )
                self._bumps.value += 1
        try:
            await self._send(winner)
        except ChainUnavailable:
            if is_stuck and not is_held:
                # The next transaction takes this nonce, so at most one of the two can run.
                for each in (winner, *behind):
                    await self._requeue(each)
            raise

    async def _redeem_due(self, head: Head, next_nonce: int, newest: bytes | None) -> None:
        claimed: Counter[bytes] = Counter()
        for winner in self._due(head):
            ticket = winner.ticket
            try:
                if await self._is_over(winner, head):
                    continue
                worth = await self._check_payable(winner, head, claimed[ticket.sender])
                await self._store.transact(partial(reveal, params=ticket.params))
                nonce = max(next_nonce, await self._chain.nonce(self._key.address, "pending"))
                signed = await self._chain.prepare(
                    self._key, Redeem(ticket), nonce, self._budget(worth)
                )
            except Reverted as reason:
                await self._hold(winner, str(reason))
                continue
            winner = await self._change(
                winner,
                self._claim(newest, signed.hash),
                state="broadcast",
                redeemer=self._key.address,
                attempts=(signed,),
                signed_at=time.time(),
                note="",
            )
            self._look_again.pop(ticket.signature, None)
            await self._send(winner)
            newest = signed.hash
            next_nonce = nonce + 1
            claimed[ticket.sender] += ticket.params.face_value

    async def _check_payable(self, winner: Winner, head: Head, claimed: int) -> int:
        """Returns what it would pay. `claimed` is what this pass has asked of the same payer."""
        params = winner.ticket.params
        if head.paused:
            raise Reverted("system is paused")
        if not head.initialized:
            raise Reverted("current round is not initialized")
        worth = await self._worth(winner, claimed)
        # A redemption uses the ticket up however little it pays, so take a part only at the end.
        last_chance = params.creation_round + head.validity <= head.current_round + 1
        if worth < (1 if last_chance else params.face_value):
            raise Reverted("the payer's deposit and claimable reserve do not cover it")
        return worth

    async def _worth(self, winner: Winner, claimed: int = 0) -> int:
        params = winner.ticket.params
        funds = await self._chain.read_funds(winner.ticket.sender, params.recipient)
        return min(params.face_value, funds.deposit + funds.claimable - claimed)

    def _budget(self, worth: int) -> int | None:
        return None if self._at_a_loss else worth

    def _claim(self, previous: bytes | None, newest: bytes) -> Callable[[Transaction], None]:
        def claim(tx: Transaction) -> None:
            if tx.get(self._newest) != previous:
                raise Superseded
            tx.put(self._newest, newest)

        return claim

    def _has_waited(self, winner: Winner) -> bool:
        now = monotonic()
        return now >= self._look_again.setdefault(winner.ticket.signature, now + self._retry_after)

    async def _send(self, winner: Winner) -> None:
        await self._chain.send(winner.attempts[-1])
        if winner.state != "submitted":
            await self._change(winner, state="submitted")

    async def _requeue(self, winner: Winner, reverted: Receipt | None = None) -> None:
        log.warning(
            "%s is not shown as redeemed by its transaction, and is queued again", label(winner)
        )
        await self._change(
            winner,
            receipt_of(winner, 0, 0 if reverted is None else reverted.gas_cost),
            state="queued",
            attempts=(),
            given_up=winner.unbooked(reverted)[-MAX_GIVEN_UP:],
            reverts=winner.reverts + (reverted is not None),
        )
