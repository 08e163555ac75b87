"""Keeps an answer within a hold that grows from the balance."""

from ce_gateway.errors import Refusal
from ce_gateway.payments.ledger import NO_CHARGE, Charge
from ce_gateway.payments.sale import Sale
from ce_gateway.payments.tariffs import Served
from ce_gateway.proxy.relays import Tap
from ce_gateway.store import Store


class GrowingHold:
    """A sale's hold, as the chunks of its answer use it up. Each is metered before it is sent."""

    __slots__ = ("_is_empty", "_sale", "_store", "_tap", "covered", "size")

    def __init__(self, sale: Sale, store: Store, tap: Tap | None) -> None:
        self._sale = sale
        self._store = store
        self._tap = tap
        #: Whether the last chunk has nothing for the client.
        self._is_empty = False
        #: The bytes that have been metered, and the cost of those that the hold has covered.
        self.size = 0
        self.covered = NO_CHARGE

    def tap(self, chunk: bytes) -> bytes:
        passed = chunk if self._tap is None else self._tap(chunk)
        self.size += len(passed)
        self._is_empty = not passed
        return passed

    async def cover(self, owed: Charge) -> None:
        """Raises the `Refusal` that ends the call, if the balance has too little."""
        if owed.amount > self._sale.held:
            try:
                await self._grow_to(owed.amount)
            except Refusal:
                # Late counts, as of hidden reasoning, price what the client has already had.
                if self._is_empty or (self.covered.estimated and not owed.estimated):
                    self.covered = self._sale.charge(Served.ALL, 0)
                raise
        self.covered = owed

    async def _grow_to(self, amount: int) -> None:
        sale = self._sale
        lacking = sale.lacks(0)
        sale.is_drawing = True
        try:
            sale.funded(await self._store.transact(lambda tx: sale.draw(tx, lacking)))
        finally:
            sale.is_drawing = False
        if amount > sale.held:
            raise Refusal(402, "the balance has run out", reason="insufficient_funds")
