"""Calls on Livepeer's routes. Each differs from a `Call` at the root by its session."""

import asyncio
from collections.abc import Awaitable, Coroutine
from functools import partial
from typing import Any

from ce_gateway.apps.fleet import runner_down, unknown_runner
from ce_gateway.apps.runner import UNPROVEN
from ce_gateway.apps.slots import caller_at
from ce_gateway.calls.call import Call, tell_payer
from ce_gateway.errors import Refusal
from ce_gateway.flow import Flow, Response
from ce_gateway.livepeer.session import Session, SessionEnded, SessionRecord
from ce_gateway.livepeer.sessions import Sessions
from ce_gateway.money import Price, fraction
from ce_gateway.payments.accounts.journal import Entry
from ce_gateway.payments.challenges import may_charge
from ce_gateway.payments.sale import Sale
from ce_gateway.payments.tariffs import Served
from ce_gateway.payments.types import Payment, Quote, Repriced
from ce_gateway.proxy.cors import is_preflight
from ce_gateway.proxy.exchange import Exchange
from ce_gateway.proxy.sides import UpstreamFailed
from ce_gateway.routing import encode_json
from ce_gateway.runtime.tasks import to_the_end
from ce_gateway.store import StoreUnavailable, Transaction

#: A reservation whose commit takes longer than this does not pay for the wait.
SLOW_COMMIT_MS = 250
_SERVES_SESSIONS = (*UNPROVEN, "draining")


class _OpensSession(Call, kw_only=True):
    sessions: Sessions
    session: Any = None

    def _may_be_unservable(self) -> bool:
        return not self.runner.is_available

    async def _require_servable(self) -> None:
        runner = self.runner
        if not runner.is_listed:
            raise unknown_runner()
        if not runner.has_room:
            await self.calls.slots.require_room(runner.counts)

    async def _challenge(self, quote: Quote) -> Refusal:
        if self.runner.outage:
            await self.calls.fleet.recheck([self.runner])
        if self.runner.outage:
            return runner_down("the app cannot be reached")
        return await super()._challenge(quote)

    async def _wait_for_slot(self) -> None:
        """Livepeer's clients go to another orchestrator, so these routes have no queue."""
        await self.calls.slots.require_room(self.runner.counts)
        self._take_slot()

    def _take_slot(self) -> bool:
        flow, runner = self.flow, self.runner
        if not runner.is_listed:
            raise unknown_runner()
        if not runner.has_room:
            return False
        self.slot = self.calls.slots.take(runner.counts, flow.payer or caller_at(flow.client_ip))
        sale = None if self.sale is None else self.sale.stored(0, self.calls.clock.now())
        self.session = self.sessions.new(self.runner, self.slot, sale)
        self.session.client_ip = self.flow.client_ip
        return True

    def _reprice(self, payment: Payment) -> None:
        super()._reprice(payment)
        self.session.record.sale = self.sale and self.sale.stored(0, self.calls.clock.now())

    def _claim_slot(self, tx: Transaction, held: int) -> None:
        if self.session.stored:
            self.sessions.write(tx, self.session, held)

    def _begin(self) -> str:
        if self.sale is not None:
            self._begin_sale(self.sale)
        self._has_begun = True
        self.flow.session = self.session
        self.runner.stats.admitted.value += 1
        self.sessions.announce(self.session)
        return ""

    def _free_slot(self) -> None:
        if self.session is not None:
            self.sessions.abandon(self.session)

    def _close_in_store(self, tx: Transaction) -> tuple[Entry | None, SessionRecord | None]:
        session = self.session
        entry = super()._close_in_store(tx)
        record = session.stored_record(tx) if session.stored else None
        if record is None or record.reason or self._outlives_request(record):
            return entry, None
        return entry, self.sessions.write_end(tx, session, record, self.reason, entry)

    def _outlives_request(self, record: SessionRecord) -> bool:
        return False

    def _closed(self, flow: Flow, result: Any) -> None:
        entry, record = result or (None, None)
        if record is not None and self._has_begun:
            self.sessions.ended(self.session, record)
        super()._closed(flow, entry)


class SingleShot(_OpensSession):
    """A call in a session of its own, which ends with it."""

    async def cut(self, reason: str) -> None:
        try:
            await self.sessions.release(self.session, reason)
        except StoreUnavailable:
            await super().cut(reason)

    def run(self, flow: Exchange) -> Coroutine[Any, Any, None]:
        if not (flow.has_special_headers and is_preflight(flow.client)):
            self.runner.check_request(flow.request.method, flow.request.path)
        return super().run(flow)

    async def _price(self) -> None:
        if self.runner.is_starting:
            await self.calls.fleet.recheck([self.runner])
        await super()._price()
        self.calls.fleet.require_model(self.runner, self.flow)

    async def _require_servable(self) -> None:
        self.calls.fleet.require_model(self.runner, self.flow)
        await super()._require_servable()

    def _may_be_unservable(self) -> bool:
        return self.flow.model is not None or not self.runner.is_available

    def _begin(self) -> str:
        super()._begin()
        self.calls.open.add(self)
        self.session.streams.add(self.flow)
        if self.session.record.reason:
            raise SessionEnded(self.session.record.reason)
        self.flow.tally = self.runner.stats
        return self.sessions.urls.session_headers(self.session)

    def _free_slot(self) -> None:
        super()._free_slot()
        if self._has_begun:
            self.calls.open.discard(self)
            self.session.streams.discard(self.flow)
            self.session.slot.release()
            if not self.session.stored:
                self.sessions.end_in_memory(self.session, self.reason)

    def _tell_of_end(self, flow: Flow, charged: int) -> None:
        # A replica that took this one for dead has told its own plugins.
        if self._has_begun and (reason := self.session.record.reason) != "gateway_lost":
            flow.hooks.session_ended.notify(self.session, reason or self.reason, charged)


class Reservation(_OpensSession, kw_only=True):
    """Opens a session, and leaves it its slot and its sale."""

    _is_kept: bool = False
    _ends_session: bool = False

    async def run(self, flow: Exchange) -> None:
        self.flow = flow
        try:
            if may_charge(flow.hooks):
                await self._price()
            if not self._take_slot():
                await self._wait_for_slot()
            try:
                await self._open()
            except Repriced as changed:
                self._reprice(changed.payment)
                await self._open()
            self._begin()
            if self.sale is not None and self.session.record.pending:
                await self.sale.collect(self.calls.backlog)
                await to_the_end(self._confirm(self.sale))
            self._is_kept = True
            body = encode_json(self.sessions.urls.reservation(self.session))
            flow.answer(Response.make(200, body, {"Content-Type": "application/json"}))
        except (Exception, asyncio.CancelledError) as error:
            await self._failed(error)
            raise
        finally:
            self._close("")

    def _claim(self, tx: Transaction, held: int) -> None:
        self._claim_slot(tx, held)

    def _begin_sale(self, sale: Sale) -> None:
        self.flow.client.header_edits += (partial(tell_payer, sale.headers),)
        self.calls.sales.began(sale)
        stored = self.session.record.hourly
        now = self.calls.clock.now()
        if stored is not None and now - stored.started_at > SLOW_COMMIT_MS:
            self.sessions.excuse(self.session, stored.started_at, now)

    async def _confirm(self, sale: Sale) -> None:
        """A reservation at a fixed price has been served once its client can be told of it."""
        sales = self.calls.sales
        entry = sale.close(sale.charge(Served.ALL, 0), "reserved")

        def charge(tx: Transaction, record: SessionRecord) -> None:
            if not sale.store(tx, entry, sales.copies, is_unserved=False):
                raise SessionEnded("reservation_failed")
            record.pending, record.charged = False, entry.amount

        await self.sessions.change(self.session, charge)
        self._is_kept, self.flow.entry = True, entry
        sales.charged(entry)

    def _release(self) -> None:
        if not self._is_kept:
            super()._release()

    def _outlives_request(self, record: SessionRecord) -> bool:
        """Its fee was charged although the commit reported a fault, so it stays its payer's."""
        return record.sale is not None and not (record.hourly or record.pending)

    def _closed(self, flow: Flow, result: Any) -> None:
        self._ends_session = self._has_begun and result is not None and result[1] is not None
        super()._closed(flow, result)

    def _tell_of_end(self, flow: Flow, charged: int) -> None:
        if self._ends_session:
            flow.hooks.session_ended.notify(self.session, self.reason, charged)


class SessionCall(Call, kw_only=True):
    """A call on a reserved session. It needs no slot, and has a sale only if a plugin meters it."""

    sessions: Sessions
    session: Session

    def run(self, flow: Exchange) -> Coroutine[Any, Any, None]:
        session, runner = self.session, self.runner
        if runner.hindrance not in _SERVES_SESSIONS and not session.record.reason:
            raise unknown_runner("the runner is not ready")
        if self.calls.backlog.store.fault is not None and self.sessions.is_cut_off(session):
            raise StoreUnavailable
        if runner.static is not None and (self.target.headers or self._is_to_its_app):
            runner.check_request(flow.request.method, flow.request.path)
        return Call.run(self, flow)

    @property
    def _is_to_its_app(self) -> bool:
        """A generated proxy may lead elsewhere."""
        return self.target.purpose.name == "runner"

    @property
    def _is_preflight(self) -> bool:
        return False  # The session's URL is its credential, so the app may see this as it is.

    async def _price(self) -> None:
        flow, sales, hook = self.flow, self.calls.sales, self.flow.hooks.meter_session_call
        if hook.implementations and (meter := await hook.ask(flow, self.session)) and meter.ceiling:
            price = Price(fraction(meter.ceiling), "fixed")
            quote = await sales.quote_at(flow, self.runner, price, by_usage=True)
            if (sale := await sales.verify(flow, quote, meter)) is None:
                raise await self._challenge(quote)
            self.sale = sale

    def _gathered(self) -> int:
        return 0

    def _take_slot(self) -> bool:
        return True

    def _open_at_once(self) -> bool:
        return self.sale is None or super()._open_at_once()

    def _begin(self) -> str:
        session, flow = self.session, self.flow
        if session.record.reason:
            raise SessionEnded(session.record.reason)
        if self.sale is not None:
            self._begin_sale(self.sale)
        session.streams.add(flow)
        flow.tally = self.runner.stats
        if not session.headers:
            session.headers = self.sessions.urls.session_headers(session)
        return session.headers

    def _ask(self, extra: str) -> Awaitable[Response]:
        asking = self.flow.ask(self.target, extra)
        return self._timed(asking) if self.session.is_hourly and self._is_to_its_app else asking

    async def _timed(self, asking: Awaitable[Response]) -> Response:
        response = await asking
        session = self.session
        session.failed_at = None
        session.served_at = now = self.calls.clock.now()
        session.endpoint.answered(now)
        return response

    def _unanswered(self, failure: UpstreamFailed) -> None:
        if self._is_to_its_app:
            session = self.session
            now = self.calls.clock.now()
            session.failed_at = now if session.failed_at is None else session.failed_at
            session.endpoint.failed(failure.outcome, now)
            if session.endpoint is self.runner.endpoint:
                super()._unanswered(failure)

    def _free_slot(self) -> None:
        session, flow = self.session, self.flow
        session.streams.discard(flow)
        session.active_at = self.calls.clock.now()
        if session.is_hourly and flow.client.ended and flow.headers_at and self._is_to_its_app:
            session.served_at = session.active_at

    def _tell_of_end(self, flow: Flow, charged: int) -> None:
        """The session goes on."""
