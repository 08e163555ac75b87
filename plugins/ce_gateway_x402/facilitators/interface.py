"""What the rail asks of a facilitator, and the ways in which that fails."""

from typing import NamedTuple, Protocol

from ce_gateway_x402.protocol.wire import PresentedProof

#: Facilitators word their reasons differently. A part of theirs gives ours, which is a label.
_CAUSES = {
    # First, since "insufficient funds for gas" is about the facilitator's own wallet.
    "gas": "transaction_failed",
    "insufficient": "insufficient_funds",
    "already_used": "authorization_used",
    "signature": "bad_signature",
    "valid_before": "proof_expired",
    "transaction_failed": "transaction_failed",
}
OTHER_CAUSE = "proof_refused"


class Request(NamedTuple):
    """A proof, and the body that asks a facilitator about it."""

    proof: PresentedProof
    body: bytes


class Declined(Exception):
    """The facilitator's verdict is no, and no money has moved."""

    def __init__(self, said: str) -> None:
        super().__init__(said)
        self.said = said
        self.cause = next((ours for part, ours in _CAUSES.items() if part in said), OTHER_CAUSE)

    @property
    def blames_the_proof(self) -> bool:
        return self.cause not in ("transaction_failed", OTHER_CAUSE)


class NoVerdict(Exception):
    """`sent` says whether the facilitator may have acted all the same."""

    def __init__(self, text: str, sent: bool = True) -> None:
        super().__init__(text)
        self.sent = sent


class Facilitator(Protocol):
    """Both raise `Declined` or `NoVerdict`."""

    async def verify(self, request: Request) -> None: ...

    async def settle(self, request: Request) -> str:
        """The transaction's hash."""
