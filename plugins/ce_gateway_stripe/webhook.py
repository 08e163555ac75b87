"""`POST /stripe/webhook`. An event says only which payment to read again."""

import logging

from aiohttp import web

from ce_gateway import Refusal
from ce_gateway.metrics import Metrics
from ce_gateway.routing import json_response, parse_json, read_body
from ce_gateway_stripe.client import is_signed
from ce_gateway_stripe.payments import Payments
from ce_gateway_stripe.processor import EVENT_TYPES, Event

log = logging.getLogger(__name__)

MAX_BODY = 1 << 20


class Webhook:
    """The route that Stripe posts its signed events to."""

    def __init__(self, secret: str, payments: Payments, metrics: Metrics) -> None:
        self._secret, self._payments = secret, payments
        self._outcomes = metrics.counter("stripe_webhooks_total", "Webhooks.", ("outcome",))
        self._has_warned = False

    async def stripe_webhook(self, request: web.BaseRequest) -> web.Response:
        body = await read_body(request, MAX_BODY, too_large=413)
        if not is_signed(body, request.headers.get("Stripe-Signature"), self._secret):
            raise self._unsigned()
        event = parse_json(body)
        if isinstance(event, dict) and event.get("type") in EVENT_TYPES:
            try:
                await self._payments.handle(parse_json(body, Event))
            except Refusal:
                self._outcomes.labels("failed").value += 1
                raise
        self._outcomes.labels("accepted").value += 1
        return json_response({"received": True})

    def _unsigned(self) -> Refusal:
        self._outcomes.labels("bad_signature").value += 1
        if not self._has_warned:  # Once, since anyone can send these.
            self._has_warned = True
            log.warning("stripe: a webhook was refused; check webhook_secret_file and the clock")
        return Refusal(400, "the signature is wrong, or too old", reason="bad_signature")
