"""Watches one paid call, to tell what was served."""

import asyncio
from collections.abc import Awaitable
from functools import partial

from multidict import MultiMapping

from ce_gateway.errors import Refusal
from ce_gateway.flow import Response
from ce_gateway.payments import collection, tariffs
from ce_gateway.payments.cashier import Cashier, Verdict
from ce_gateway.payments.sale import Sale
from ce_gateway.payments.tariffs import Served
from ce_gateway.proxy.exchange import Exchange
from ce_gateway.proxy.relays import Gate, Tap
from ce_gateway.proxy.rewriting import REDIRECTS
from ce_gateway.runtime.clock import Clock
from ce_gateway.sessions.deadlines import Deadlines
from ce_gateway.sessions.funding import Funding
from ce_gateway.sessions.session import Session
from ce_gateway.store import Store

_DEADLINE_EXCEEDED = "4"
#: The ends of a call's session that are the client's own doing.
_BY_CLIENT = ("client_stop", "insufficient_funds")


class PaidCall:
    """The `Toll` of a single-shot call."""

    def __init__(
        self,
        store: Store,
        clock: Clock,
        deadlines: Deadlines,
        funding: Funding,
        cashier: Cashier,
        exchange: Exchange,
        session: Session,
        sale: Sale,
    ) -> None:
        self._store = store
        self._clock = clock
        self._deadlines = deadlines
        self._funding = funding
        self._cashier = cashier
        self._exchange = exchange
        self._session = session
        self._sale = sale
        #: The app's own status, and why its answer is free, if it is.
        self._status, self._failure = 0, ""
        self._carried = self._moved_at = 0
        #: Whether the client was still sending when the answer began.
        self._client_steers = False
        self.gate: Gate | None = None
        self.tap: Tap | None = None

    async def answered(self, response: Response) -> None:
        """The app's head is in, and no plugin has seen it."""
        flow, tariff = self._exchange.flow, self._sale.tariff
        self._status = status = response.status_code
        if status >= 400 or _has_grpc_error(response.headers):
            self._failure = "app_error"
        elif status in REDIRECTS and not self._exchange.leads_away:
            self._failure = "redirect"
        if self._failure and await flow.hooks.charges_status.first(flow=flow, status=status):
            self._failure = ""
        if self._failure:
            return
        self.tap = tariff.reader(response)
        self._client_steers = not self._exchange.received_whole
        if tariff.is_timed:
            # Its leave to overdraw starts to run out.
            self._session.headers_at = self._clock.now()
            self._deadlines.hasten(self._session)
            self.gate = self._paid_up
        if tariff.accrues:
            self._cashier.accruing[self._sale.key] = self._so_far

    def before_answer(self, response: Response) -> Awaitable[None] | None:
        if self._is_overruled(response.status_code):
            self._failure = "refused"
        if self._failure or not self._sale.opening.uncollected:
            return None
        return collection.collect(self._store, self._sale)

    def verdict(self, error: BaseException | None) -> Verdict:
        """Ask once, as the call ends, with what ended it."""
        exchange, client, sale = self._exchange, self._exchange.client, self._sale
        self._cashier.accruing.pop(sale.key, None)
        outcome = self._failure or ("refused" if self._is_overruled(client.status) else "")
        if outcome:
            # A promise that was not collected is still good, as change would be.
            unspent = sale.proof if sale.opening.uncollected else ""
            return Verdict(Served.NOTHING, outcome, unserved_proof=unspent)
        if client.ended or client.status == 101:
            if (trailers := exchange.trailers) and _has_grpc_error(trailers):
                # With a deadline or a bad message, a client could spoil hours of stream at will.
                steers = self._client_steers or client.sent_several_messages
                if steers or trailers["grpc-status"].strip() == _DEADLINE_EXCEEDED:
                    return self._so_far("app_error")
                return Verdict(Served.NOTHING, "app_error")
            return self._served(Served.ALL, "served")
        hung_up = client.closed and isinstance(error, asyncio.CancelledError | ConnectionError)
        if client.carried and isinstance(error, Refusal) and error.reason == "bad_framing":
            hung_up = True  # It has cut the answer short by spoiling its own upload.
        reason = self._session.record.reason
        if reason in _BY_CLIENT or (hung_up and exchange.interruption is None):
            outcome = reason or "client_left"
            if self._status or exchange.received_whole:
                sale.tariff.client_left()
                collect = partial(collection.collect, self._store, sale)
                return self._served(Served.ALL, outcome)._replace(collect=collect)
        else:
            cause = exchange.interruption or error
            outcome = reason or (cause.reason if isinstance(cause, Refusal) else "shutdown")
            if client.carried:
                return self._so_far(outcome)
        return Verdict(
            Served.NOTHING, outcome, unserved_proof="" if exchange.delivered else sale.proof
        )

    def _so_far(self, outcome: str = "") -> Verdict:
        """Time counts up to the last bytes, not through the silence after them."""
        client = self._exchange.client
        if client.carried != self._carried or client.status == 101:
            self._carried, self._moved_at = client.carried, self._clock.now()
        if not (self._carried or client.status == 101) or self._failure:
            return Verdict(Served.NOTHING, outcome)
        return self._served(Served.PART, outcome, self._moved_at)

    def _served(self, served: Served, outcome: str, until: int | None = None) -> Verdict:
        until = self._clock.now() if until is None else until
        elapsed = until - self._session.record.started_at
        return Verdict(served, outcome, elapsed, self._sale.tariff)

    def _is_overruled(self, status: int) -> bool:
        return status >= 400 and status != self._status and self._status != 0

    async def _paid_up(self) -> bool:
        session = self._session
        for_good = await self._funding.paid_up(session)
        if self._exchange.protocol == "websocket":
            # A tunnel cannot be held again, so it may not overdraw again.
            session.headers_at = -tariffs.FUNDING_DELAY_MS
            self._deadlines.hasten(session)
        return for_good


def _has_grpc_error(fields: MultiMapping[str]) -> bool:
    return fields.get("grpc-status", "0").strip() != "0"
