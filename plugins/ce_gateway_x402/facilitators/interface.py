"""What the rail asks of a facilitator, and the ways in which that fails."""

from typing import NamedTuple, Protocol

from ce_gateway_x402.protocol.wire import PresentedProof


class ProofRequest(NamedTuple):
    """A proof, and the body that asks a facilitator about it."""

    proof: PresentedProof
    body: bytes


class Declined(Exception):
    """The proof is at fault, and no money moved. `cause` is our name for what was `said`."""

    def __init__(self, said: str, cause: str) -> None:
        super().__init__(said)
        self.said, self.cause = said, cause


class NoVerdict(Exception):
    """Any other failure.

    `sent` says that a transfer may have gone out all the same, and `lasts` that every settlement
    will fail like this until someone mends the cause.
    """

    def __init__(self, text: str, sent: bool = True, lasts: bool = False) -> None:
        super().__init__(text)
        self.sent, self.lasts = sent, lasts


class Facilitator(Protocol):
    """Whoever verifies and settles a proof. Both steps raise `Declined` or `NoVerdict`."""

    async def verify(self, request: ProofRequest) -> None: ...

    async def settle(self, request: ProofRequest) -> str:
        """The transaction's hash."""
