"""Puts cards together in a gateway."""

import logging

from ce_gateway import ConfigError, hookimpl
from ce_gateway.gateway import Gateway
from ce_gateway.store import Transaction
from ce_gateway_stripe import dev, orders
from ce_gateway_stripe.admin import PaymentsApi, shown
from ce_gateway_stripe.checkout import CANCELLED, RETURN, Checkout
from ce_gateway_stripe.payments import Payments
from ce_gateway_stripe.poll import CheckoutPoll, EventPoll
from ce_gateway_stripe.processor import Processor
from ce_gateway_stripe.settings import StripeSettings

log = logging.getLogger(__name__)

VERSION = 1
_FORMAT = "stripe/format"
MOST_REVIEWS = 200


class Cards:
    """The plugin in a running gateway: its routes, its polls and what it tells the operator."""

    def __init__(self, gateway: Gateway, settings: StripeSettings) -> None:
        assert gateway.orchestrator is not None
        self._gateway, self._settings = gateway, settings
        self._routes, self._url = gateway.orchestrator.routes, gateway.orchestrator.service_url
        self._tick = min(1, settings.poll_interval)
        self._failing: dict[str, str] = {}
        self._to_review: set[str] = set()

    async def start(self) -> None:
        gateway, settings, store = self._gateway, self._settings, self._gateway.store
        await store.transact(_require_known_format)
        if settings.is_play:
            log.warning("stripe: card payments are play money")
        processor, payments = await self._with_stripe() if settings.secret_key else self._with_dev()
        checkout = Checkout(gateway, settings, processor, payments)
        self._routes.add("POST", "/checkout", checkout.checkout)
        self._routes.add("GET", f"{RETURN}/{{name}}", checkout.return_from_checkout)
        self._routes.add("GET", CANCELLED, checkout.cancel_checkout)
        gateway.register(checkout)
        if gateway.admin_api is not None:
            PaymentsApi(gateway.admin_api, store, processor, payments)
        self._open = CheckoutPoll(gateway, payments, settings.poll_interval)
        gateway.every(self._tick, self._open.run)
        await store.watch(orders.OPEN, self._open.changed)
        await store.watch(orders.OPEN, checkout.changed)
        await store.watch(orders.REVIEWS, self._review_changed)
        self._add_gauges()
        gateway.register(self)

    @hookimpl
    def status_fields(self) -> dict[str, object]:
        fields = {
            "play_money": self._settings.is_play,
            "open_checkouts": len(self._open),
            "payments_to_review": len(self._to_review),
            "failing": dict(self._failing),
        }
        return {"stripe": fields}

    @hookimpl
    async def needs_attention(self) -> list[dict[str, str]]:
        wanted = sorted(self._to_review)[-MOST_REVIEWS:]
        found = await self._gateway.store.transact(lambda tx: [shown(tx, each) for each in wanted])
        advice = "Answer it in Stripe's dashboard, or refund it. Then mark it as reviewed."
        concerns = [
            {"kind": "card", "subject": str(each["id"]), "payer": str(each["customer"])}
            | {"what": f"A card payment of {each['usd']} USD: {each['review']}", "advice": advice}
            for each in found
        ]
        advice = "Check the key, and the log for Stripe's own words."
        return concerns + [
            {"kind": "stripe", "subject": call, "what": why, "advice": advice}
            for call, why in self._failing.items()
        ]

    def _with_dev(self) -> tuple[Processor, Payments]:
        processor = dev.DevProcessor(self._gateway.store, self._url)
        self._routes.add("GET", f"{dev.PAGE}/{{name}}", processor.show_dev_payment)
        self._routes.add("POST", f"{dev.PAGE}/{{name}}", processor.make_dev_payment)
        return processor, self._payments(processor)

    async def _with_stripe(self) -> tuple[Processor, Payments]:
        from ce_gateway_stripe.client import StripeApi
        from ce_gateway_stripe.webhook import Webhook

        gateway, settings = self._gateway, self._settings
        assert settings.secret_key is not None
        key = settings.secret_key.get_secret_value()
        api = StripeApi(key, settings.api_url, gateway.client(), gateway.metrics)
        self._failing, payments = api.failing, self._payments(api)
        if settings.webhook_secret is not None:
            webhook = Webhook(settings.webhook_secret.get_secret_value(), payments, gateway.metrics)
            self._routes.add("POST", "/stripe/webhook", webhook.stripe_webhook)
        events = EventPoll(gateway, payments, api, settings.poll_interval)
        await events.start()
        gateway.every(self._tick, events.run)
        return api, payments

    def _payments(self, processor: Processor) -> Payments:
        gateway = self._gateway
        return Payments(gateway.store, processor, not self._settings.is_play, gateway.metrics)

    def _review_changed(self, order_id: str, why: bytes | None) -> None:
        (self._to_review.discard if why is None else self._to_review.add)(order_id)

    def _add_gauges(self) -> None:
        metrics = self._gateway.metrics
        gauges = [
            (metrics.gauge(f"stripe_{name}", text).labels(), counted)
            for name, text, counted in (
                ("open_checkouts", "Checkouts that are not paid yet.", self._open),
                ("payments_to_review", "Card payments that need a person.", self._to_review),
                ("failing", "Kinds of call to Stripe whose last one failed.", self._failing),
            )
        ]

        def refresh() -> None:
            for gauge, counted in gauges:
                gauge.value = len(counted)

        metrics.on_scrape(refresh)


def _require_known_format(tx: Transaction) -> None:
    stored = tx.get(_FORMAT) or b"%d" % VERSION
    if int(stored.split()[0]) > VERSION:
        raise ConfigError("stripe: a newer release wrote this store; upgrade")
    tx.put(_FORMAT, stored)
