"""Money that moves outside a call: top-ups, a look at a balance, and plugins' own sales."""

from collections.abc import Callable
from dataclasses import dataclass
from fractions import Fraction
from typing import TypeVar

from aiohttp import web

from ce_gateway.errors import Refusal
from ce_gateway.flow import Flow
from ce_gateway.money import Price
from ce_gateway.orchestrator.control import OK
from ce_gateway.payments import collection
from ce_gateway.payments.billing import SECONDS_LEFT, Billing, told
from ce_gateway.payments.cashier import Cashier, Verdict
from ce_gateway.payments.sale import LowBalance, Sale
from ce_gateway.payments.tariffs import SECONDS_AHEAD, Served
from ce_gateway.proxy.front import Front
from ce_gateway.routing import Router, json_response
from ce_gateway.runtime.tasks import shielded
from ce_gateway.sessions.funding import Funding
from ce_gateway.sessions.index import SessionIndex
from ce_gateway.store import Store, StoreUnavailable, Transaction

T = TypeVar("T")

_PRIVATE = {"Cache-Control": "no-store"}


@dataclass
class _Goods:
    """Stands where a runner does. It lists no price, so a manifest holds for one price alone."""

    id: str
    app: str
    mode: str = "single-shot"
    price: Price = Price(Fraction(0), "fixed")  # noqa: RUF009
    metadata: str = ""


class Paying:
    def __init__(
        self,
        router: Router,
        front: Front,
        store: Store,
        index: SessionIndex,
        funding: Funding,
        billing: Billing,
        cashier: Cashier,
    ) -> None:
        self._front = front
        self._store = store
        self._index = index
        self._funding = funding
        self._billing = billing
        self._cashier = cashier
        router.add("POST", "/apps/{runner_id}/session/{session_id}/payment", self.payment)
        router.add("GET", "/balance", self.balance)

    async def payment(
        self, request: web.BaseRequest, runner_id: str, session_id: str
    ) -> web.Response:
        flow = self._flow(request)
        flow.session = session = await self._index.find(runner_id, session_id)
        flow.runner = session.runner
        payment = await self._billing.verify_top_up(flow, session)
        funded = await self._funding.top_up(session, payment)
        token = await self._billing.token(flow.hooks, payment)
        headers = told(funded.balance, funded.held, token) | _PRIVATE
        headers[SECONDS_LEFT] = str(funded.seconds_left)
        if not (payment.proof or funded.added) and funded.seconds_left < SECONDS_AHEAD - 1:
            raise Refusal(402, "the balance is used up", reason="underpaid", headers=headers)
        return json_response(payment.reply or OK, headers=headers)

    async def balance(self, request: web.BaseRequest) -> web.Response:
        return json_response(await self._billing.balance(self._flow(request)), headers=_PRIVATE)

    async def sell(
        self,
        request: web.BaseRequest,
        name: str,
        usd: Fraction,
        deliver: Callable[[Transaction], T],
    ) -> tuple[T, dict[str, str]]:
        flow = self._flow(request)
        flow.runner = goods = _Goods(name, name)
        quote = await self._billing.at(goods, Price(usd, "fixed"))
        if (sale := await self._billing.verify(flow, quote)) is None:
            raise await self._billing.challenge(flow, quote)
        try:
            delivered = await shielded(self._exchange(sale, deliver))
        except LowBalance:
            raise await self._billing.challenge(flow, quote, sale) from None
        return delivered, {**self._billing.headers(sale), **sale.collected, **_PRIVATE}

    async def _exchange(self, sale: Sale, deliver: Callable[[Transaction], T]) -> T:
        def close(tx: Transaction, served: Served, outcome: str) -> bool:
            entry = self._cashier.close(tx, sale.key, Verdict(served, outcome), "transfer")
            return entry is not None and entry.amount == sale.tariff.price

        def complete(tx: Transaction) -> T:
            if not close(tx, Served.ALL, "served"):
                raise StoreUnavailable
            return deliver(tx)

        sale.key = self._cashier.new_key()
        try:
            sale.opening = await self._store.transact(sale.open)
            self._cashier.opened(sale)
            if sale.opening.held is None:
                raise LowBalance
            await collection.collect(self._store, sale)
            return await self._store.transact(complete)
        except LowBalance:
            raise
        except Exception:
            self._cashier.give_up(sale.key)
            raise

    def _flow(self, request: web.BaseRequest) -> Flow:
        flow = self._front.open(request, "payment", "", "/").flow
        if not flow.hooks.accept_payment.implementations:
            raise Refusal(404, "this orchestrator takes no payments", reason="payments_off")
        return flow
