"""The signer's hooks, in the order in which they fire."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

from ce_gateway import hookspec

if TYPE_CHECKING:
    from multidict import CIMultiDictProxy

    from ce_gateway_signer.approval import Approval
    from ce_gateway_signer.state import PaymentState


@hookspec
def signer_started(address: str) -> None:
    """The signer knows its account, and nothing listens yet. `ConfigError` stops start-up."""


@hookspec
def authorize_signing(
    headers: CIMultiDictProxy[str], state: PaymentState
) -> Approval | bool | None:
    """A payment is within every limit, and nothing is signed. `state` already includes it.

    Every plugin is asked. Raise `Refusal`, or return False for a 403.
    """


@hookspec
def sign_ticket(messages: Sequence[bytes]) -> Sequence[bytes] | None:
    """Return the 65-byte EIP-191 signature of each message. The first answer wins.

    One call has all of a payment: its ticket hashes, its segment and its state.
    """


@hookspec
def record_payment(event: dict[str, Any]) -> None:
    """A payment is signed and has not been returned. Raising withholds it."""
