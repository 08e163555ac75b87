"""`mode = "dev"`: a processor of play money, with its own payment page."""

import time
from typing import Literal

import msgspec
from aiohttp import web
from msgspec.structs import replace
from yarl import URL

from ce_gateway.store import Store, Transaction
from ce_gateway_stripe import pages
from ce_gateway_stripe.processor import Dispute, ProcessorFailed, Refund, Session

SPACE, PAGE = "stripe_dev", "/stripe/dev"
MAX_REFUNDS = 100


class _Purchase(msgspec.Struct, frozen=True):
    """A session and its payment, which share one id."""

    order_id: str
    cents: int
    expires: int
    success_url: str
    cancel_url: str
    is_paid: bool = False
    refunds: tuple[Refund, ...] = ()
    format: Literal[1] = 1

    @property
    def status(self) -> str:
        return "complete" if self.is_paid else "open" if time.time() < self.expires else "expired"


_decode = msgspec.json.Decoder(_Purchase).decode


class DevProcessor:
    """The `Processor` of play money. Its side is in the store, for replicas and restarts."""

    def __init__(self, store: Store, service_url: str) -> None:
        self._store, self._url = store, service_url

    async def create_session(
        self, order_id: str, cents: int, expires: int, success_url: str, cancel_url: str
    ) -> Session:
        name = f"cs_dev_{order_id}"
        stored = msgspec.json.encode(_Purchase(order_id, cents, expires, success_url, cancel_url))
        await self._store.transact(lambda tx: tx.put(f"{SPACE}/{name}", stored, expires))
        return await self.session(name)

    async def session(self, session_id: str) -> Session:
        if (purchase := await self._find(session_id)) is None:
            return Session(session_id, "expired", "unpaid", livemode=False)
        return Session(
            session_id,
            purchase.status,
            "paid" if purchase.is_paid else "unpaid",
            livemode=False,
            client_reference_id=purchase.order_id,
            currency="usd",
            amount_subtotal=purchase.cents,
            payment_intent=session_id if purchase.is_paid else None,
            url=f"{self._url}{PAGE}/{session_id}",
        )

    async def session_of(self, intent: str) -> str | None:
        return intent

    async def has_failed(self, intent: str) -> bool:
        return False

    async def refunds(self, intent: str) -> list[Refund]:
        return list((await self._store.transact(lambda tx: _paid(tx, intent))).refunds)

    async def disputes(self, intent: str) -> list[Dispute]:
        return []

    async def refund(self, intent: str, cents: int | None, idempotency_key: str) -> None:
        def refund(tx: Transaction) -> None:
            purchase = _paid(tx, intent)
            for earlier in purchase.refunds:
                if earlier.id == idempotency_key:
                    if cents not in (None, earlier.amount):
                        raise ProcessorFailed("that reference was for another amount", 400)
                    return
            left = purchase.cents - sum(each.amount for each in purchase.refunds)
            if not 0 < (cents or left) <= left:
                raise ProcessorFailed(f"only {pages.dollars(left)} is left to refund", 400)
            if len(purchase.refunds) >= MAX_REFUNDS:
                raise ProcessorFailed(f"a payment may have {MAX_REFUNDS} refunds", 400)
            refunds = (*purchase.refunds, Refund(idempotency_key, cents or left, "usd"))
            tx.save(f"{SPACE}/{intent}", replace(purchase, refunds=refunds))

        await self._store.transact(refund)

    async def show_dev_payment(self, request: web.BaseRequest, name: str) -> web.Response:
        purchase = await self._find(name)
        if purchase is None or purchase.status == "expired":
            return _expired()
        if purchase.is_paid:
            return pages.redirect(purchase.success_url)
        amount = pages.dollars(purchase.cents)
        return pages.page(
            f"Add {amount} of API credit",
            "This is play money. No card is needed, and nobody is charged.",
            button=f"Pay {amount}",
            link=("Cancel", purchase.cancel_url),
            leads_to=str(URL(purchase.cancel_url).origin()),
        )

    async def make_dev_payment(self, request: web.BaseRequest, name: str) -> web.Response:
        def pay(tx: Transaction) -> web.Response:
            purchase = tx.load(f"{SPACE}/{name}", _decode)
            if purchase is None or purchase.status == "expired":
                return _expired()
            if not purchase.is_paid:
                tx.put(f"{SPACE}/{name}", msgspec.json.encode(replace(purchase, is_paid=True)))
            return pages.redirect(purchase.success_url)

        return await self._store.transact(pay)

    async def _find(self, name: str) -> _Purchase | None:
        return await self._store.transact(lambda tx: tx.load(f"{SPACE}/{name}", _decode))


def _paid(tx: Transaction, intent: str) -> _Purchase:
    if (purchase := tx.load(f"{SPACE}/{intent}", _decode)) is None:
        raise ProcessorFailed('that payment was not made in mode = "dev"', 404)
    return purchase


def _expired() -> web.Response:
    return pages.page("This checkout has expired", "Nothing was paid. Start another.", status=404)
