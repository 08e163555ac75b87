"""One call to an app, from its price to its entry."""

import asyncio
import logging
from contextlib import suppress
from functools import partial
from typing import Any, Protocol, cast
from urllib.parse import quote

import msgspec
from multidict import CIMultiDict

from ce_gateway.addresses.target import Target
from ce_gateway.apps.runner import Runner
from ce_gateway.apps.slots import CapacityExhausted, Slot, Slots
from ce_gateway.calls.answer import Answer
from ce_gateway.errors import Refusal
from ce_gateway.flow import Flow
from ce_gateway.money import Terms
from ce_gateway.payments import challenges
from ce_gateway.payments.journal import Entry
from ce_gateway.payments.meters import Usage
from ce_gateway.payments.sale import Opening, Sale, State
from ce_gateway.payments.sales import Sales, label
from ce_gateway.payments.types import Quote
from ce_gateway.proxy import cors
from ce_gateway.proxy.exchange import Exchange
from ce_gateway.proxy.front import Front
from ce_gateway.proxy.headers import PAYER
from ce_gateway.proxy.sides import UpstreamFailed
from ce_gateway.runtime.clock import Clock
from ce_gateway.runtime.ids import request_id
from ce_gateway.runtime.tasks import to_the_end
from ce_gateway.store import StoreUnavailable, Transaction
from ce_gateway.store.backlog import Backlog
from ce_gateway.store.replicas import Replicas

log = logging.getLogger(__name__)

PROBE_SECONDS = 1
#: How long a refusal waits for its refund to reach a shared store.
REFUND_SECONDS = 2
_FOR_SHARED_CACHES = ("public", "private", "s-maxage")
_CACHE_HEADERS = ("CDN-Cache-Control", "Surrogate-Control", "X-Accel-Expires")


class Shared(Protocol):
    """`Calls`, as each call uses it."""

    backlog: Backlog
    clock: Clock
    replicas: Replicas
    slots: Slots
    sales: Sales
    front: Front
    open: set["Call"]
    accruing: set["Call"]


class Call(msgspec.Struct, eq=False):
    """A call at the root. Hooks see it as `flow.session`. Livepeer's routes have subclasses.

    It makes two transactions at most. One claims its slot and opens its sale's hold, and the other
    closes both. The second follows however the first has gone, and does nothing if that did not.
    """

    calls: Shared
    runner: Runner
    #: Set while it runs.
    flow: Exchange = cast(Exchange, None)
    slot: Slot | None = None
    sale: Sale | None = None
    answer: Answer | None = None
    serial: int = 0
    rail: str | None = None
    payer: str | None = None
    terms: Terms | None = None
    #: Why its slot was released, in the words that sessions use. Empty until then.
    reason: str = ""
    _may_be_stored: bool = False
    _has_begun: bool = False
    #: The entry, and whether its proof may be sent again.
    _closing: tuple[Entry, bool] | None = None
    _is_stored: asyncio.Event | None = None

    def __repr__(self) -> str:
        return object.__repr__(self)

    @property
    def id(self) -> str:
        return self.terms.manifest_id if self.terms else f"session_{request_id(self.serial)}"

    @property
    def mode(self) -> str:
        return self.runner.mode

    async def run(self, flow: Exchange) -> None:
        self.flow, failure = flow, None
        try:
            if flow.has_special_headers and self._is_preflight:
                return await self._preflight()
            self._screen()
            if challenges.may_charge(flow.hooks):
                await self._price()
            if not self._take_slot():
                await self._wait_for_slot()
            if self.sale is not None or self._claims_in_store:
                await self._open()
            self._begin()
            await self._serve()
        except (Exception, asyncio.CancelledError) as error:
            failure = self._failed(error)
            if self._may_be_stored:
                await to_the_end(self._settle(error))
            raise
        finally:
            self._close(failure)

    async def cut(self, reason: str) -> None:
        """End it from outside."""
        if not self.reason:
            log.info('a call to runner "%s" ended: %s', self.runner.id, reason)
            status = 402 if reason == "insufficient_funds" else 503
            self.flow.interrupt(Refusal(status, f"the call has ended: {reason}", reason=reason))

    # What costs nothing.

    @property
    def _is_preflight(self) -> bool:
        return cors.is_preflight(self.flow.client)

    async def _preflight(self) -> None:
        flow, runner = self.flow, self.runner
        self._require_runner()
        runner.check_request(flow.client.headers[cors.ASKED_METHOD], flow.request.path)
        await self.calls.front.preflight(flow, runner.endpoint.target)

    def _screen(self) -> None:
        """Refuse what its runner does not take."""

    # The price, the 402 and the proof.

    async def _price(self) -> None:
        flow, runner, sales = self.flow, self.runner, self.calls.sales
        self._require_runner()
        if not self.calls.slots.free(runner):
            await self.calls.slots.require_room(runner)  # So that nobody pays to find that out.
        if (priced := await sales.quote(flow, runner)) is None:
            return
        sale = await self._verify(*priced)
        if flow.is_partly_read:
            await flow.buffer()
            if sale.meter is not None and (meter := await flow.hooks.meter_usage.ask(flow, runner)):
                sale.meter_anew(meter, label(flow.model))

    async def _verify(self, price: Quote, meter: Usage | None) -> Sale:
        if (sale := await self.calls.sales.verify(self.flow, price, meter)) is None:
            await self._require_reachable()
            raise await challenges.challenge(self.flow, price)
        self.sale = sale
        return sale

    def _require_runner(self) -> None:
        if hindrance := self.runner.hindrance:
            raise _down(f"the app is {hindrance}")

    async def _require_reachable(self) -> None:
        endpoint = self.runner.endpoint
        if endpoint.failure == "unreachable":
            if not await self.flow.proxy.probe(endpoint.target, PROBE_SECONDS):
                raise _down("the app cannot be reached")
            endpoint.answered(self.calls.clock.now())

    # The slot and the hold.

    def _take_slot(self) -> bool:
        runner, slots = self.runner, self.calls.slots
        self._require_runner()
        if not slots.free(runner):
            return False
        self.slot = Slot(slots, runner.limits)
        return True

    async def _wait_for_slot(self) -> None:
        await self.calls.slots.require_room(self.runner)
        self._take_slot()

    @property
    def _claims_in_store(self) -> bool:
        return self.calls.slots.in_store

    async def _open(self) -> None:
        calls, sale = self.calls, self.sale
        is_timed, local = sale is not None and sale.tariff.is_timed, calls.backlog.local
        if is_timed or self._claims_in_store:
            await calls.replicas.wake()
        self.serial = self.flow.serial
        if sale and local and local.keeps_up and sale.is_from_balance and not self._claims_in_store:
            self._opened(local.apply(self._opening))
        else:
            await self._commit_opening()
        if sale is not None and sale.state is State.SHORT:
            self._may_be_stored = False
            raise await calls.sales.refuse_short(self.flow, sale)

    async def _commit_opening(self) -> None:
        def committed(commit: asyncio.Future[Opening | None]) -> None:
            if (error := commit.exception()) is None:
                self._opened(commit.result())
            elif not isinstance(error, StoreUnavailable):
                self._may_be_stored = False

        if self.calls.backlog.store.fault is not None and self.calls.slots.in_store:
            raise StoreUnavailable
        self._may_be_stored = True
        commit = asyncio.ensure_future(self.calls.backlog.store.transact(self._opening))
        commit.add_done_callback(committed)
        await asyncio.shield(commit)

    def _opening(self, tx: Transaction) -> Opening | None:
        self.calls.slots.require_claimable(tx, self.runner.limits if self.slot else {})
        opening = None if self.sale is None else self.sale.open(tx)
        if opening is None or opening.state is not State.SHORT:
            self._claim(tx, 0 if opening is None else opening.held)
        return opening

    def _claim(self, tx: Transaction, held: int) -> None:
        if self.sale is not None and self.sale.tariff.is_timed:
            self.sale.publish(tx, held, self.calls.clock.now())
        self._claim_slot(tx, held)

    def _claim_slot(self, tx: Transaction, held: int) -> None:
        calls = self.calls
        if calls.slots.in_store and self.slot is not None:
            calls.slots.lease(tx, f"{calls.replicas.id}.{self.serial}", self.slot)

    def _opened(self, opening: Opening | None) -> None:
        if not self.reason:
            self._may_be_stored = True
        if opening is not None and self.sale is not None:
            self.sale.opened(opening)

    # The request and its answer.

    def _begin(self) -> None:
        calls, flow, sale = self.calls, self.flow, self.sale
        self._has_begun, self.serial = True, flow.serial
        if sale is not None:
            # Its seconds start now, so that a slow commit is not the buyer's to pay for.
            sale.started_at = calls.clock.now()
            self.terms = terms = sale.payment.terms
            self.rail, self.payer = terms.rail, sale.payment.payer
            flow.client.header_edits += (partial(_tell_payer, sale.headers),)
            calls.sales.began(sale)
            self._watch(sale)
        self._announce()

    def _watch(self, sale: Sale) -> None:
        calls = self.calls
        if sale.tariff.is_timed:
            calls.sales.timed[sale.payment.terms.manifest_id] = sale
        if sale.tariff.accrues:
            calls.accruing.add(self)
        self.answer = Answer(self.flow, sale, calls.backlog, calls.clock)

    def _announce(self) -> None:
        flow = self.flow
        flow.session = self
        self.calls.open.add(self)
        self.runner.stats.admitted.value += 1
        if flow.hooks.session_started.implementations:
            flow.hooks.session_started.notify(self)

    @property
    def _target(self) -> Target:
        return self.runner.endpoint.target

    def _lines(self) -> str:
        """Headers for the app."""
        flow = self.flow
        if flow.payer is None:
            return ""
        who = f"{flow.rail}:{flow.payer}"
        return f"{PAYER}: {who if who.isascii() and who.isprintable() else quote(who, ':')}\r\n"

    async def _serve(self) -> None:
        flow, answer = self.flow, self.answer
        flow.tally = self.runner.stats
        response = await flow.ask(self._target, self._lines())
        self._answered()
        if answer is None:
            return await flow.relay(response)
        await answer.judge(response)
        await flow.relay(response, answer)
        answer.finished()
        if answer.is_unsecured:
            await to_the_end(answer.secure())

    def _answered(self) -> None:
        if (endpoint := self.runner.endpoint).failure:
            endpoint.answered(self.calls.clock.now())

    def _unanswered(self, outcome: str) -> None:
        self.runner.endpoint.failed(outcome, self.calls.clock.now())

    # Its end.

    def _failed(self, error: BaseException) -> str:
        """Returns how it failed, for the metrics."""
        if isinstance(error, UpstreamFailed):
            self._unanswered(error.outcome)
            return error.outcome
        is_refusal = isinstance(error, Refusal)
        if not self._has_begun and self.flow.session is None:
            outcome = "full" if isinstance(error, CapacityExhausted) else "failed"
            if isinstance(error, Refusal):
                outcome = "payment_required" if error.status == 402 else "refused"
            self.runner.stats["session_reservations_total", outcome].value += 1
        return "refused" if is_refusal else "cancelled"

    async def _settle(self, error: BaseException) -> None:
        """What a call that has failed must still wait for."""
        if self.answer is not None:
            await self.answer.broke_off(self._why(error), self._target)
            await self.answer.secure()
        if isinstance(error, Refusal) and self.sale and self.calls.slots.in_store:
            # The client may try again, on another replica too, as soon as it has this answer.
            self._is_stored = asyncio.Event()
            self._release()
            with suppress(TimeoutError):
                await asyncio.wait_for(self._is_stored.wait(), REFUND_SECONDS)

    def _why(self, error: BaseException) -> str:
        cause = self.flow.interruption or error
        if isinstance(cause, Refusal):
            return cause.reason
        return "client_left" if self.flow.client.closed else "shutdown"

    def _close(self, failure: str | None) -> None:
        flow, client = self.flow, self.flow.client
        if not self.reason:
            self._release()
        if self._has_begun:
            outcome = failure or "cancelled"
            if client.ended:
                outcome = "success" if client.status < 500 else "app_error"
            is_broken = not client.ended and bool(client.status)
            flow.result = self._target.purpose.name, outcome, is_broken, self._counted_end
        # The flow refers to this call, and a cycle would keep their bodies in memory.
        self.answer = None
        del self.flow

    @property
    def _counted_end(self) -> str:
        """The reason under which the flow's record counts it as a session, if it does."""
        return self.reason

    def _release(self) -> None:
        calls, flow, sale = self.calls, self.flow, self.sale
        entry = None
        if sale is not None and self._may_be_stored:
            answer = self.answer or Answer(flow, sale, calls.backlog, calls.clock)
            flow.entry = entry = answer.entry()
            self._closing = entry, answer.leaves_proof_unspent
            calls.accruing.discard(self)
            if calls.sales.timed.get(sale.payment.terms.manifest_id) is sale:
                del calls.sales.timed[sale.payment.terms.manifest_id]
        flow.close()
        self.reason = "completed" if flow.delivered else "reservation_failed"
        calls.open.discard(self)
        self._free_slot()
        if self._may_be_stored:
            calls.backlog.add(self._close_in_store, partial(self._closed, flow), entry)
        else:
            self._closed(flow, None)

    def _free_slot(self) -> None:
        if self.slot is not None:
            self.slot.release()

    def _close_in_store(self, tx: Transaction) -> Any:
        calls = self.calls
        if calls.slots.in_store:
            calls.slots.end_lease(tx, f"{calls.replicas.id}.{self.serial}")
        return self._close_sale(tx)

    def _close_sale(self, tx: Transaction) -> Entry | None:
        if self.sale is None or self._closing is None:
            return None
        entry, is_unserved = self._closing
        return entry if self.sale.store(tx, entry, self.calls.sales.copies, is_unserved) else None

    def _closed(self, flow: Flow, entry: Any) -> None:
        """Whatever it had to store is durable now."""
        if entry is not None:
            self.calls.sales.charged(entry)
        elif self._closing is not None and self._closing[0].amount:
            log.warning("the hold for %s had been closed already", self._closing[0])
        self.sale = None
        if self._is_stored is not None:
            self._is_stored.set()
        if flow.hooks.session_ended.implementations:
            self._tell_of_end(flow, 0 if entry is None else entry.amount)

    def _tell_of_end(self, flow: Flow, charged: int) -> None:
        if self._has_begun:
            flow.hooks.session_ended.notify(self, self.reason, charged)


def _down(text: str) -> Refusal:
    return Refusal(503, f"{text}; try again", reason="runner_down", headers={"Retry-After": "1"})


def _tell_payer(ours: dict[str, str], headers: CIMultiDict[str]) -> None:
    """The answer is one payer's, and may carry its token, so no shared cache may keep it."""
    headers.update(ours)
    if cors.ALLOW_ORIGIN in headers:
        cors.expose(headers, *ours)
    directives = "private"
    for line in headers.popall("Cache-Control", ()):
        for directive in map(str.strip, line.split(",")):
            if directive and not directive.lower().startswith(_FOR_SHARED_CACHES):
                directives += f", {directive}"
    headers.add("Cache-Control", directives)
    for name in _CACHE_HEADERS:
        headers.popall(name, None)
