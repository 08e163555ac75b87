"""Stripe's API, through its official package."""

import asyncio
import logging
import re
from collections.abc import AsyncIterator, Awaitable, Callable, Mapping
from functools import partial
from typing import Any, Generic, TypeVar

import aiohttp
import msgspec
import stripe

from ce_gateway.metrics import Metrics
from ce_gateway.routing import read_answer
from ce_gateway_stripe.processor import (
    EVENT_TYPES,
    Dispute,
    Event,
    ProcessorFailed,
    Refund,
    Session,
    Subject,
)

log = logging.getLogger(__name__)

T = TypeVar("T")
Item = TypeVar("Item", Refund, Dispute, Event)

#: The version whose fields `processor.py` reads, whichever the installed package prefers.
API_VERSION = "2026-12-16.endive"
TRY_SECONDS, CALL_SECONDS = 10, 30
RETRIES = 2
CALLS_AT_ONCE = 16
MAX_ANSWER = 8 << 20
_API_KEY = re.compile(r"[a-z]k_(?:test|live)_\S*")


class _Page(msgspec.Struct, Generic[T]):
    data: list[T]
    has_more: bool


class _Intent(msgspec.Struct):
    status: str


class _Transport(stripe.AIOHTTPClient):
    """The package's transport, with a limit on answers, no redirects, and a retry of a cut body."""

    def __init__(self, http: aiohttp.ClientSession) -> None:
        super().__init__(session=http)
        self._http = http

    async def request_async(
        self, method: str, url: str, headers: Mapping[str, str], post_data: Any = None
    ) -> tuple[bytes, int, Mapping[str, str]]:
        try:
            async with (
                asyncio.timeout(TRY_SECONDS),
                self._http.request(
                    method, url, headers=headers, data=post_data, allow_redirects=False
                ) as answer,
            ):
                return await read_answer(answer, MAX_ANSWER), answer.status, answer.headers
        except (aiohttp.ClientError, TimeoutError, ValueError) as error:
            raise stripe.APIConnectionError(type(error).__name__, should_retry=True) from None  # type: ignore[no-untyped-call]


class StripeApi:
    """The `Processor` that is Stripe. It keeps which of its calls are failing, for the operator."""

    def __init__(self, key: str, url: str, http: aiohttp.ClientSession, metrics: Metrics) -> None:
        stripe.enable_telemetry = False
        api = stripe.StripeClient(
            key,
            stripe_version=API_VERSION,
            base_addresses={"api": url},
            max_network_retries=RETRIES,
            http_client=_Transport(http),
        ).v1
        # The package imports each service at first use, which must not stall a request.
        self._sessions, self._intents = api.checkout.sessions, api.payment_intents
        self._refunds, self._disputes, self._events = api.refunds, api.disputes, api.events
        self._turns = asyncio.Semaphore(CALLS_AT_ONCE)
        self._calls = metrics.counter(
            "stripe_calls_total", "Calls to Stripe, with their retries.", ("operation", "outcome")
        )
        #: Why the last call of each operation failed, until one succeeds.
        self.failing: dict[str, str] = {}

    async def create_session(
        self, order_id: str, cents: int, expires: int, success_url: str, cancel_url: str
    ) -> Session:
        create = partial(
            self._sessions.create_async,
            {
                "mode": "payment",
                "line_items": [
                    {
                        "quantity": 1,
                        "price_data": {
                            "currency": "usd",
                            "unit_amount": cents,
                            "product_data": {"name": "API credit"},
                        },
                    }
                ],
                "success_url": success_url,
                "cancel_url": cancel_url,
                "client_reference_id": order_id,
                "metadata": {"order": order_id},
                "payment_intent_data": {"metadata": {"order": order_id}},
                "expires_at": expires,
                "allowed_payment_method_types": ["card"],
                "adaptive_pricing": {"enabled": False},
            },
            {"idempotency_key": order_id},
        )
        return await self._call("create_session", create, Session)

    async def session(self, session_id: str) -> Session:
        read = partial(self._sessions.retrieve_async, session_id)
        return await self._call("read_session", read, Session)

    async def session_of(self, intent: str) -> str | None:
        find = partial(self._sessions.list_async, {"payment_intent": intent})
        found = (await self._call("find_session", find, _Page[Subject])).data
        return found[0].id if found else None

    async def has_failed(self, intent: str) -> bool:
        read = partial(self._intents.retrieve_async, intent)
        status = (await self._call("read_payment", read, _Intent)).status
        return status in ("requires_payment_method", "canceled")

    async def refunds(self, intent: str) -> list[Refund]:
        listed = self._list("refunds", self._refunds.list_async, Refund, payment_intent=intent)
        return [each async for each in listed]

    async def disputes(self, intent: str) -> list[Dispute]:
        listed = self._list("disputes", self._disputes.list_async, Dispute, payment_intent=intent)
        return [each async for each in listed]

    async def refund(self, intent: str, cents: int | None, idempotency_key: str) -> None:
        asked: Any = {"payment_intent": intent} | ({"amount": cents} if cents else {})
        create = partial(self._refunds.create_async, asked, {"idempotency_key": idempotency_key})
        await self._call("refund", create, Subject)

    def events_since(self, time: int) -> AsyncIterator[Event]:
        """Newest first."""
        query = {"created": {"gte": time}, "types": list(EVENT_TYPES)}
        return self._list("events", self._events.list_async, Event, **query)

    async def reversals_since(self, time: int) -> AsyncIterator[Refund | Dispute]:
        since = {"gte": time}
        async for refund in self._list("refunds", self._refunds.list_async, Refund, created=since):
            yield refund
        async for each in self._list("disputes", self._disputes.list_async, Dispute, created=since):
            yield each

    async def _list(
        self, name: str, ask: Callable[[Any], Awaitable[Any]], item: type[Item], **query: object
    ) -> AsyncIterator[Item]:
        query["limit"] = 100
        while True:
            page = await self._call(f"list_{name}", partial(ask, query), _Page[item])  # type: ignore[valid-type]
            each: Item
            for each in page.data:
                yield each
            if not (page.has_more and page.data):
                return
            query["starting_after"] = each.id

    async def _call(self, operation: str, ask: Callable[[], Awaitable[Any]], shape: type[T]) -> T:
        try:
            async with asyncio.timeout(CALL_SECONDS), self._turns:
                answer = await _backing_off(ask)
            result = msgspec.json.decode(answer.last_response.body, type=shape)
        except Exception as error:  # The package raises more than its own errors at odd answers.
            raise self._failed(operation, error) from None
        self._calls.labels(operation, "ok").value += 1
        if self.failing.pop(operation, None):
            log.info("stripe: %s works again", operation)
        return result

    def _failed(self, operation: str, error: Exception) -> ProcessorFailed:
        status, words, request_id = None, "", None
        if not isinstance(error, stripe.StripeError):
            cause = "no answer in time" if isinstance(error, TimeoutError) else "unreadable answer"
        elif (status := error.http_status) is None:
            cause = f"no answer ({error.user_message})"
        else:
            cause = f"status {status}"
            request_id = error.request_id
            # Stripe's words may quote a part of the key, or a whole body that is not JSON.
            words = _API_KEY.sub("[key]", str(error.user_message or ""))[:300]
        self._calls.labels(operation, "failed").value += 1
        # A refund that Stripe refuses is the answer to the operator who asked, and no outage.
        if self.failing.get(operation) != cause and (operation, status) != ("refund", 400):
            log.error("stripe: %s failed: %s, request %s. %s", operation, cause, request_id, words)
            self.failing[operation] = cause
        return ProcessorFailed(f"{cause}. {words}".strip(), status)


async def _backing_off(ask: Callable[[], Awaitable[T]]) -> T:
    """The package retries lost connections and 5xx, but a 429 only if Stripe says to."""
    for tries in range(RETRIES):
        try:
            return await ask()
        except stripe.RateLimitError as error:
            if "Stripe-Should-Retry" in (error.headers or {}):
                raise
        await asyncio.sleep(2**tries / 2)
    return await ask()


def is_signed(body: bytes, signature: str | None, secret: str) -> bool:
    """Whether Stripe has signed a webhook's body in the last five minutes."""
    try:
        return bool(stripe.WebhookSignature.verify_header(body, signature, secret, tolerance=300))
    except (stripe.SignatureVerificationError, ValueError, TypeError):
        return False
