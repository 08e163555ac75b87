"""Finds payments, refunds and disputes with no webhook. One replica does it."""

import time
from contextlib import suppress
from typing import TYPE_CHECKING, Literal

import msgspec

from ce_gateway.gateway import Gateway
from ce_gateway_stripe import orders
from ce_gateway_stripe.payments import Payments
from ce_gateway_stripe.processor import ProcessorFailed

if TYPE_CHECKING:
    from ce_gateway_stripe.client import StripeApi

DUTY = "stripe"
FIRST_WAIT, RETRY_WAIT = 5, 60
#: How long before the newest event a poll starts, since Stripe may list an event late.
OVERLAP = 300
#: Stripe keeps events for 30 days.
LONGEST_GAP = 29 * 86400
MAX_REMEMBERED = 1000
MAX_FAILURES = 10
PAGE = 200
CURSOR = "stripe/events"


class CheckoutPoll:
    """Reads each open checkout's session ever less often, since Stripe rations reads."""

    def __init__(self, gateway: Gateway, payments: Payments, longest_wait: float) -> None:
        self._gateway, self._payments, self._longest_wait = gateway, payments, longest_wait
        #: For each open order: when it was made, and the monotonic time of its next reading.
        self._open: dict[str, tuple[int, float]] = {}
        self._resumes_at = 0.0

    def __len__(self) -> int:
        return len(self._open)

    def changed(self, order_id: str, stored: bytes | None) -> None:
        if stored is None:
            self._open.pop(order_id, None)
        else:
            created = orders.decode(stored).created
            is_old = time.time() - created > FIRST_WAIT
            self._open[order_id] = created, 0 if is_old else self._next_reading(created)

    async def run(self) -> None:
        now = time.monotonic()
        due = sorted((at, order_id) for order_id, (_, at) in self._open.items() if at <= now)
        if not due or now < self._resumes_at or not await self._gateway.leads(DUTY):
            return
        for _, order_id in due:
            if order_id not in self._open:
                continue
            created, _ = self._open[order_id]
            self._open[order_id] = created, self._next_reading(created)
            try:
                await self._payments.reconcile(order_id)
            except ProcessorFailed as failure:
                if failure.answered != 404:  # The other checkouts would meet the same fault.
                    self._resumes_at = time.monotonic() + min(FIRST_WAIT, self._longest_wait)
                    return

    def _next_reading(self, created: int) -> float:
        wait = max((time.time() - created) / 2, FIRST_WAIT)
        return time.monotonic() + min(wait, self._longest_wait)


class _Cursor(msgspec.Struct, frozen=True):
    #: When the last whole poll began, by our clock.
    polled: int
    #: When the newest event was made, by Stripe's.
    newest: int
    #: The events in the overlap that have been handled.
    handled: tuple[str, ...] = ()
    format: Literal[1] = 1


class EventPoll:
    """Reads Stripe's events. The cursor moves only when all since it have been handled."""

    def __init__(
        self, gateway: Gateway, payments: Payments, api: "StripeApi", interval: float
    ) -> None:
        self._gateway, self._store = gateway, gateway.store
        self._payments, self._api, self._interval = payments, api, interval
        self._due = 0.0

    async def start(self) -> None:
        """A store's first cursor is older than its first payment."""
        now = int(time.time())
        first = msgspec.json.encode(_Cursor(now, now - 3600))
        await self._store.transact(lambda tx: tx.put(CURSOR, tx.get(CURSOR) or first))

    async def run(self) -> None:
        if time.monotonic() < self._due or not await self._gateway.leads(DUTY):
            return
        self._due = time.monotonic() + min(RETRY_WAIT, self._interval)
        with suppress(ProcessorFailed):
            await self._poll()
            self._due = time.monotonic() + self._interval

    async def _poll(self) -> None:
        began = int(time.time())
        cursor = msgspec.json.decode(await self._store.get(CURSOR) or b"", type=_Cursor)
        if began - cursor.polled > LONGEST_GAP:
            await self._catch_up(cursor.polled - OVERLAP)
        newest = cursor.newest
        handled = list[str]()
        failures = list[ProcessorFailed]()
        async for event in self._api.events_since(cursor.newest - OVERLAP):
            newest = max(newest, event.created)
            if event.created >= newest - OVERLAP and len(handled) < MAX_REMEMBERED:
                handled.append(event.id)
            try:
                if event.id not in cursor.handled:
                    await self._payments.handle(event)
            except ProcessorFailed as failure:
                # One payment that cannot be read must not hide the others.
                failures.append(failure)
                if len(failures) == MAX_FAILURES:
                    break
        if failures:
            raise failures[0]
        moved = _Cursor(began, newest, tuple(handled))
        await self._store.transact(lambda tx: tx.save(CURSOR, moved))

    async def _catch_up(self, since: int) -> None:
        """Events have been lost, so read the new reversals, and the old ones that may change."""
        async for reversal in self._api.reversals_since(since):
            if reversal.payment_intent:
                await self._payments.reconcile(reversal.payment_intent)
        first = ""
        while rows := await self._store.page(orders.PAYMENTS, first, "~", PAGE):
            for order_id, stored in rows:
                if orders.decode(stored).has_reversals:
                    await self._payments.reconcile(order_id)
            first = f"{rows[-1][0]} "
