"""The buyer's routes: starting a checkout, and coming back from it."""

import ipaddress
import time
from collections import Counter
from contextlib import suppress

from aiohttp import web
from msgspec.structs import replace

from ce_gateway import Refusal, hookimpl
from ce_gateway.gateway import Gateway
from ce_gateway.money import decimal_text, exact
from ce_gateway.routing import json_response, parse_json, read_body, shielded
from ce_gateway.store import Transaction
from ce_gateway_customers import accounts
from ce_gateway_customers.settings import CustomerSettings
from ce_gateway_stripe import orders, pages
from ce_gateway_stripe.orders import Order
from ce_gateway_stripe.payments import Payments
from ce_gateway_stripe.processor import Processor, ProcessorFailed
from ce_gateway_stripe.settings import StripeSettings

RETURN, CANCELLED = "/stripe/return", "/stripe/cancelled"
#: Stripe's least is 30 minutes, by its own clock.
LIFETIME = 35 * 60
MAX_BODY = 4096
#: How often the return page may read one open checkout from Stripe, which rations reads.
MAX_READINGS = 20


class Checkout:
    """The routes that send a buyer to the card page, and receive it back."""

    def __init__(
        self, gateway: Gateway, settings: StripeSettings, processor: Processor, payments: Payments
    ) -> None:
        customers = gateway.config.section(CustomerSettings)
        assert gateway.orchestrator is not None and customers is not None
        self._orchestrator, self._max_customers = gateway.orchestrator, customers.max_customers
        self._store, self._url = gateway.store, gateway.orchestrator.service_url
        self._front = gateway.front(gateway.orchestrator.routes)
        self._settings, self._processor, self._payments = settings, processor, payments
        self._readings = Counter[str]()

    @hookimpl
    def ways_to_pay(self) -> dict[str, dict[str, object]]:
        settings = self._settings
        way: dict[str, object] = {
            "url": f"{self._url}/checkout",
            "min_usd": decimal_text(settings.min_usd, 2),
            "max_first_usd": decimal_text(min(settings.max_first_usd, settings.max_usd), 2),
            "max_usd": decimal_text(settings.max_usd, 2),
            "play_money": settings.is_play,
        }
        return {"stripe": way}

    def changed(self, order_id: str, stored: bytes | None) -> None:
        if stored is None:
            del self._readings[order_id]

    async def checkout(self, request: web.BaseRequest) -> web.Response:
        address = _network_of(self._front.open(request, "payment", "", "/").client_ip)
        body = parse_json(await read_body(request, MAX_BODY))
        if not isinstance(body, dict):
            raise Refusal(400, 'send JSON, such as {"usd": "10"}', reason="bad_json")
        is_new = request.query.get("new") == "true" or body.get("new") is True
        key = accounts.sent_key(request.headers, is_new)
        cents = cents_in(body.get("usd"))
        order_id = orders.new_id(now := int(time.time()))

        def place(tx: Transaction) -> Order:
            buyer = accounts.find_buyer(tx, key, is_new, self._max_customers)
            order = Order(order_id, buyer, cents, now, now + LIFETIME, address)
            self._require_allowed_amount(tx, order)
            orders.add(tx, order, self._settings)
            return order

        url = await shielded(self._open(await self._store.transact(place)))
        return json_response({"url": url}, headers=pages.PRIVATE)

    async def return_from_checkout(self, request: web.BaseRequest, name: str) -> web.Response:
        order = await self._store.transact(lambda tx: orders.find(tx, name))
        if order and order.state == "open" and self._readings[order.id] < MAX_READINGS:
            self._readings[order.id] += 1
            with suppress(ProcessorFailed):
                order = await shielded(self._payments.reconcile(order.id))
        return self._outcome(order)

    async def cancel_checkout(self, request: web.BaseRequest) -> web.Response:
        return pages.page("Payment cancelled", "Nothing was charged. You can close this page.")

    async def _open(self, order: Order) -> str:
        """Returns the payment page's URL, once the session's id is stored."""
        shop = self._orchestrator.shop_url
        back = f"{self._url}{RETURN}/{order.id}"
        cancelled = f"{shop}#/credit" if shop else self._url + CANCELLED
        try:
            session = await self._processor.create_session(
                order.id, order.cents, order.expires, back, cancelled
            )
            if not session.url:
                raise ProcessorFailed("the session has no page")
        except ProcessorFailed:
            await self._store.transact(lambda tx: orders.remove_open(tx, order.id))
            raise

        def attach(tx: Transaction) -> None:
            if orders.find(tx, order.id) is None:
                raise ProcessorFailed("the session took too long")
            orders.save(tx, replace(order, session=session.id, revision=1))

        await self._store.transact(attach)
        return session.url

    def _require_allowed_amount(self, tx: Transaction, order: Order) -> None:
        settings = self._settings
        least, most, which = settings.min_usd, settings.max_usd, "a"
        is_first = tx.get(f"{orders.BUYERS}/{order.buyer.customer_id}") is None
        if is_first and settings.max_first_usd < most:
            most, which = settings.max_first_usd, "a first"
        if not least * 100 <= order.cents <= most * 100:
            span = " to ".join(pages.dollars(int(usd * 100)) for usd in (least, most))
            raise Refusal(400, f"{which} card payment is from {span}", reason="bad_amount")

    def _outcome(self, order: Order | None) -> web.Response:
        shop = self._orchestrator.shop_url
        if shop and order and order.state != "not_credited":
            return pages.redirect(f"{shop}#/paid")  # The shop waits for the balance by itself.
        link = ("Back to the shop", shop) if shop else None
        if order is None:
            text = "It has expired, or the payment failed. Nothing was charged."
            return pages.page("This checkout is over", text, link=link, status=404)
        amount = pages.dollars(order.cents)
        if order.state == "credited":
            return pages.page("Payment received", f"{amount} was added to your key's balance.")
        if order.state == "open":
            text = f"If you have paid, {amount} will reach your balance soon. Do not pay again."
            return pages.page("The payment has not arrived yet", text, link=("Check again", ""))
        text = f"It was not credited. Write to the seller, and quote {order.id}."
        return pages.page("The seller must check this payment", text, link=link)


def cents_in(usd: object) -> int:
    try:
        cents = exact(usd) * 100
    except ValueError as error:
        raise Refusal(400, f"usd {error}", reason="bad_amount") from None
    if cents.denominator != 1 or not 0 < cents < 10**8:
        text = "usd must be whole cents, more than zero and under a million"
        raise Refusal(400, text, reason="bad_amount")
    return int(cents)


def _network_of(client_ip: str) -> str:
    """One IPv6 subscriber has a whole /64."""
    with suppress(ValueError):
        address = ipaddress.IPv6Address(client_ip)
        return str(address.ipv4_mapped or ipaddress.IPv6Address(int(address) >> 64 << 64))
    return client_ip
