"""Whether tickets that are taken now could be collected, and at what face value."""

from collections.abc import Callable
from contextlib import suppress

from ce_gateway import Refusal
from ce_gateway_tickets.chain.interface import Chain, ChainUnavailable, Head
from ce_gateway_tickets.protocol.keys import checksummed
from ce_gateway_tickets.recipient.winners import Winners
from ce_gateway_tickets.settings import TicketSettings

#: The face value rises until gas takes at most one part in this many.
GAS_SHARE = 20
#: A transaction offers up to three times the gas that it is expected to cost.
GAS_MARGIN = 3
#: A raised face value leaves the payer's deposit good for this many winners.
WINNERS_COVERED = 4
#: A winner waits for its parameters to expire, and then has at least this long to be redeemed.
REDEMPTION_BLOCKS = 25
#: A signer takes no parameters with fewer blocks left.
SHORTEST_PARAMS = 3


class CannotCollect(Refusal):
    """The refusal while our own redemption is at fault. `cause` is for the operator alone."""

    def __init__(self, reason: str, cause: str) -> None:
        text = "tickets cannot be redeemed just now; try again"
        super().__init__(503, text, reason=reason)
        self.cause = cause


class TicketOffer:
    """The face value and the expiry that we can offer now, if we can take tickets at all."""

    def __init__(
        self,
        settings: TicketSettings,
        chain: Chain,
        recipient: bytes,
        winners: Winners,
        settler_fault: Callable[[], str | None],
    ) -> None:
        self._settings = settings
        self._chain = chain
        self._recipient = recipient
        self._winners = winners
        self._settler_fault = settler_fault

    def require_collectable(self, unpaid: int = 503) -> Head:
        """The head, or a `Refusal`, whose status is `unpaid` if the recipient is the cause."""
        chain = self._chain
        head = chain.head()
        if chain.stall:
            raise ChainUnavailable(chain.stall)
        if self._recipient not in head.active:
            text = "the ticket recipient is not in the active set"
            raise Refusal(unpaid, text, reason="recipient_inactive")
        if self._recipient in head.unregistered:
            text = "the ticket recipient is not registered: it has no stake bonded to itself"
            raise Refusal(unpaid, text, reason="recipient_unregistered")
        if head.paused:
            raise Refusal(503, "the protocol is paused; try again", reason="chain_paused")
        if head.expired(head.round):
            text = "the current round is not initialized; try again"
            raise Refusal(503, text, reason="round_uninitialized")
        if chain.redeemer and chain.gas_money < (needed := GAS_MARGIN * chain.redemption_cost):
            cause = f"the redeeming key has no gas money; send {checksummed(chain.redeemer)} ETH"
            raise CannotCollect("no_gas", f"{cause} (one redemption needs {needed} wei)")
        if fault := self._settler_fault():
            raise CannotCollect("redemption_failing", fault)
        if len(self._winners.open) >= self._settings.max_winners:
            raise CannotCollect("winners_full", "tickets.max_winners winners await redemption")
        return head

    def expiration_block(self, head: Head) -> int:
        """That of new parameters, or a `Refusal` if their winners would have no time left."""
        last = head.deadline - REDEMPTION_BLOCKS
        if last < head.block + SHORTEST_PARAMS:
            text = "new tickets would expire with this round; try again in the next"
            raise Refusal(503, text, reason="round_ending")
        return min(head.block + self._settings.params_lifetime_blocks, last)

    def fault(self) -> str | None:
        try:
            # The chain has a check of its own.
            with suppress(ChainUnavailable):
                self.expiration_block(self.require_collectable())
        except Refusal as refusal:
            return refusal.cause if isinstance(refusal, CannotCollect) else refusal.message
        return None

    async def face_value(self, payer: bytes) -> int:
        """The payer's funds are read only while gas is too dear for the usual one."""
        usual, cost = self._settings.face_value, self._chain.redemption_cost
        if usual >= GAS_SHARE * cost or self._settings.redeem_at_a_loss:
            return usual
        # By doubling, so that it holds still while the price of gas wobbles.
        wanted = usual << ((GAS_SHARE * cost - 1) // usual).bit_length()
        funds = await self._chain.funds(payer, self._recipient)
        face_value = max(usual, min(wanted, funds.claimable, funds.deposit // WINNERS_COVERED))
        if face_value < GAS_MARGIN * cost:
            text = (
                "gas is too dear for a ticket that this payer's funds could cover; try again, or "
                f"have a deposit of {WINNERS_COVERED * GAS_MARGIN * cost} wei and a claimable "
                f"reserve of {GAS_MARGIN * cost}"
            )
            raise Refusal(503, text, reason="gas_too_dear")
        return face_value
