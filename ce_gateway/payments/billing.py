"""Asks plugins for prices, challenges and verdicts on proofs. It knows no rail."""

import time
from collections.abc import Iterable, Mapping

from ce_gateway.errors import Refusal
from ce_gateway.flow import Flow, RunnerView, SessionView
from ce_gateway.money import Price
from ce_gateway.payments import Payment, Quote, Terms, ledger
from ce_gateway.payments.manifests import Manifests
from ce_gateway.plugins.dispatch import Hook, Hooks
from ce_gateway.store import Store, StoreUnavailable


class Billing:
    _manifests: Manifests

    def __init__(self, service_url: str, store: Store, hooks: Hooks) -> None:
        self._service_url = service_url
        self._store = store
        self._hooks = hooks
        self.enabled = False

    async def start(self) -> None:
        self.enabled = bool(self._hooks.accept_payment.implementations)
        if self.enabled:
            self._manifests = Manifests(await self._store.secret("manifests"))

    async def verify(self, flow: Flow, runner: RunnerView) -> Payment | None:
        """The first payment for new work, or None if it is free. Raises the 402."""
        quoting = flow.hooks.quote_price.implementations
        price = await self._price(flow, runner) if quoting else runner.price
        if not price.usd:
            return None
        if self._store.fault is not None:
            raise StoreUnavailable  # Before the 402, so that nobody pays to find that out.
        quote = Quote(runner, price, self._service_url, self._manifests)
        payment = await self._accept(flow, quote)
        if payment is None:
            fields = await _merged(flow.hooks.payment_challenge, flow, quote)
            raise Refusal(402, "payment required", reason="payment_required", fields=fields)
        return payment

    async def verify_top_up(self, flow: Flow, session: SessionView) -> Payment:
        if session.terms is None:
            raise Refusal(409, "this session is free", reason="not_metered")
        if session.terms.unit == "fixed":
            raise Refusal(409, "a fixed price is paid only once", reason="not_metered")
        runner = session.runner
        quote = Quote(runner, runner.price, self._service_url, self._manifests, session)
        payment = await self._accept(flow, quote)
        if payment is None:
            raise Refusal(402, "the request carries no payment", reason="payment_missing")
        return payment

    async def advertised(self, flow: Flow, runner: RunnerView) -> Mapping[str, object]:
        """Each rail's price fields. Raises `Refusal` if no rail can price it now."""
        price = await self._price(flow, runner)
        return await _merged(flow.hooks.advertise_price, price) if price.usd else {}

    async def unspent_terms(
        self, rail: str, manifest_id: str, holder: str, runners: Iterable[str]
    ) -> Terms | None:
        """The terms of a manifest that can still open a session on one of `runners`."""
        terms = self._manifests.read(rail, manifest_id, holder, runners)
        if terms is None or time.time() > terms.expires_at:
            return None
        spent = await self._store.transact(lambda tx: ledger.is_spent(tx, terms))
        return None if spent else terms

    async def _price(self, flow: Flow, runner: RunnerView) -> Price:
        quoted = await flow.hooks.quote_price.first(flow=flow, runner=runner)
        if quoted is not None and not isinstance(quoted, Price):
            raise TypeError("quote_price must return a Price or None")
        return runner.price if quoted is None else quoted

    async def _accept(self, flow: Flow, quote: Quote) -> Payment | None:
        payment = await flow.hooks.accept_payment.first(flow=flow, quote=quote)
        if payment is not None and not isinstance(payment, Payment):
            raise TypeError("accept_payment must return a Payment or None")
        return payment


async def _merged(hook: Hook, *values: object) -> dict[str, object]:
    """Every rail's fields. One rail's fault is the answer only if no other offers anything."""
    fields: dict[str, object] = {}
    fault = None
    for implementation in hook.implementations:
        try:
            fields.update(await implementation.call(*values) or {})
        except Refusal as refusal:
            fault = fault or refusal
    if fault is not None and not fields.keys() - {"error"}:
        raise fault
    return fields
