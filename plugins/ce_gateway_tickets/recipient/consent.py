"""Which fixed prices a payer's change may go towards.

A signer holds its ceilings against what a challenge asks. If that were only what the balance
lacks, the change would pay for a price that the signer would have refused.
"""

import msgspec

from ce_gateway.payments import Terms
from ce_gateway.store import Store, Transaction
from ce_gateway_tickets.protocol import wire_pb2 as pb


class Consent(msgspec.Struct, frozen=True):
    """What one payer has agreed to pay."""

    #: The highest fixed price that the payer has signed for, in wei.
    highest: int = 0
    #: Whether its last payment came from a signer that sees the whole of every price.
    checks_full_price: bool = False


_decode = msgspec.json.Decoder(Consent).decode


class Consents:
    """Each payer's `Consent`, in the store."""

    def __init__(self, store: Store, chain_name: str) -> None:
        self._store = store
        self._space = f"consent_{chain_name}"

    async def allow_change(self, terms: Terms) -> bool:
        """Whether a challenge may take the holder's balance off the price."""
        if terms.unit != "fixed" or not (stored := await self._store.get(self._key(terms))):
            return False
        consent = _decode(stored)
        return consent.checks_full_price or terms.price <= consent.highest

    async def confirm(self, terms: Terms, payment: pb.Payment) -> bool:
        """False if the payer's key has moved to a signer that saw only a part of a new price."""
        if _agreed_price(terms, payment) == terms.price:
            return True
        # The next challenge then asks for the whole price.
        consent = await self._store.transact(lambda tx: self.note(tx, terms, payment))
        return terms.price <= consent.highest

    def note(self, tx: Transaction, terms: Terms, payment: pb.Payment) -> Consent:
        old = tx.load(self._key(terms), _decode) or Consent()
        new = Consent(max(old.highest, _agreed_price(terms, payment)), payment.checked_full_price)
        if new != old:
            tx.save(self._key(terms), new)
        return new

    def _key(self, terms: Terms) -> str:
        return f"{self._space}/{terms.holder}"


def _agreed_price(terms: Terms, payment: pb.Payment) -> int:
    return terms.price if payment.checked_full_price else payment.expected_price.pricePerUnit
