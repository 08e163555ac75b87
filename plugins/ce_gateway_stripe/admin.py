"""Card payments, over the admin API."""

import hashlib
from datetime import UTC, datetime
from fractions import Fraction

import msgspec
from aiohttp import web

from ce_gateway import Refusal
from ce_gateway.money import decimal_text
from ce_gateway.routing import Router, json_response, parse_json, read_body, shielded
from ce_gateway.store import Store, Transaction
from ce_gateway_stripe import orders
from ce_gateway_stripe.checkout import cents_in
from ce_gateway_stripe.orders import Order
from ce_gateway_stripe.payments import Payments
from ce_gateway_stripe.processor import Processor, ProcessorFailed

PAGE = 100
MAX_REFERENCE = 200


class PaymentsApi:
    """The admin routes under `/api/stripe/payments`."""

    def __init__(self, api: Router, store: Store, processor: Processor, payments: Payments) -> None:
        self._store, self._processor, self._payments = store, processor, payments
        api.add("GET", "/api/stripe/payments", self.list_card_payments)
        api.add("GET", "/api/stripe/payments/{name}", self.show_card_payment)
        api.add("POST", "/api/stripe/payments/{name}/refund", self.refund_card_payment)
        api.add("POST", "/api/stripe/payments/{name}/check", self.check_card_payment)
        api.add("POST", "/api/stripe/payments/{name}/reviewed", self.review_card_payment)

    async def list_card_payments(self, request: web.BaseRequest) -> web.Response:
        space = orders.REVIEWS if request.query.get("review") == "true" else orders.PAYMENTS
        past = request.query.get("next") or "~"
        ids = [name for name, _ in await self._store.page(space, "", past, PAGE + 1, True)]
        found = await self._store.transact(lambda tx: [shown(tx, each) for each in ids[:PAGE]])
        return json_response({"payments": found, "next": ids[-2] if len(ids) > PAGE else None})

    async def show_card_payment(self, request: web.BaseRequest, name: str) -> web.Response:
        return json_response(await self._store.transact(lambda tx: shown(tx, name)))

    async def refund_card_payment(self, request: web.BaseRequest, name: str) -> web.Response:
        cents, reference = _refund_asked(parse_json(await read_body(request)))
        order = await self._store.transact(lambda tx: _existing(tx, name))
        if not order.intent:
            raise Refusal(409, "that checkout has not been paid", reason="not_paid")
        once = hashlib.sha256(msgspec.json.encode((order.id, reference))).hexdigest()

        async def refund() -> web.Response:
            try:
                await self._processor.refund(order.intent, cents, once)
            except ProcessorFailed as failure:
                if failure.answered == 400:
                    text = f"the refund was refused: {failure.cause}"
                    raise Refusal(409, text, reason="refund_refused") from None
                raise _explained(failure, "repeat it with the same reference") from None
            return await self._check(name, "the refund was made, and a poll will take it back")

        return await shielded(refund())

    async def check_card_payment(self, request: web.BaseRequest, name: str) -> web.Response:
        return await self._check(name, "try again")

    async def review_card_payment(self, request: web.BaseRequest, name: str) -> web.Response:
        def clear(tx: Transaction) -> dict[str, object]:
            tx.delete(f"{orders.REVIEWS}/{_existing(tx, name).id}")
            return shown(tx, name)

        return json_response(await self._store.transact(clear))

    async def _check(self, name: str, advice: str) -> web.Response:
        try:
            await self._payments.reconcile(name)
        except ProcessorFailed as failure:
            raise _explained(failure, advice) from None
        return json_response(await self._store.transact(lambda tx: shown(tx, name)))


def _refund_asked(body: object) -> tuple[int | None, str]:
    # A misspelt "usd" must not refund everything.
    if not isinstance(body, dict) or body.keys() - {"usd", "reference"}:
        raise Refusal(400, 'send {"reference"}, and "usd" to refund a part', reason="bad_json")
    reference = body.get("reference")
    if not (isinstance(reference, str) and 0 < len(reference) <= MAX_REFERENCE):
        text = f"give a reference of up to {MAX_REFERENCE} characters, so that a repeat is safe"
        raise Refusal(400, text, reason="bad_reference")
    return None if body.get("usd") is None else cents_in(body["usd"]), reference


def _explained(failure: ProcessorFailed, advice: str) -> Refusal:
    return Refusal(503, f"Stripe failed ({failure.cause}); {advice}", reason=failure.reason)


def _existing(tx: Transaction, name: str) -> Order:
    if (order := orders.find(tx, name)) is None:
        raise Refusal(404, "no card payment has that id", reason="unknown_payment")
    return order


def shown(tx: Transaction, name: str) -> dict[str, object]:
    order = _existing(tx, name)
    review = tx.get(f"{orders.REVIEWS}/{order.id}")
    return {
        "id": order.id,
        "created": datetime.fromtimestamp(order.created, UTC).strftime("%Y-%m-%dT%H:%M:%SZ"),
        "customer": order.buyer.customer_id,
        "usd": decimal_text(Fraction(order.cents, 100), 2),
        "taken_back_usd": decimal_text(Fraction(order.taken_back, 100), 2),
        "credited": order.state == "credited",
        "review": review.decode() if review else None,
        "session": order.session or None,
        "payment_intent": order.intent or None,
    }
