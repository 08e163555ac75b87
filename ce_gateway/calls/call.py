"""One call to an app, from its price to its entry."""

import asyncio
import logging
from collections.abc import Awaitable
from contextlib import suppress
from dataclasses import dataclass, field
from functools import partial
from typing import Any, cast
from urllib.parse import quote

import msgspec
from multidict import CIMultiDict

from ce_gateway.addresses.target import Target
from ce_gateway.apps.fleet import Fleet, runner_down
from ce_gateway.apps.runner import Runner
from ce_gateway.apps.slots import Slot, Slots
from ce_gateway.apps.spec import PERSISTENT
from ce_gateway.calls.answer import Answer
from ce_gateway.errors import Refusal
from ce_gateway.flow import Flow, Response, RunnerView
from ce_gateway.money import Terms
from ce_gateway.payments import challenges
from ce_gateway.payments.accounts.journal import Entry
from ce_gateway.payments.ledger import balance_key
from ce_gateway.payments.sale import Opening, Sale, State
from ce_gateway.payments.sales import Sales, label
from ce_gateway.payments.types import Payment, Quote, Repriced
from ce_gateway.proxy import cors
from ce_gateway.proxy.exchange import Exchange
from ce_gateway.proxy.front import Front
from ce_gateway.proxy.headers import PAYER
from ce_gateway.proxy.sides import UpstreamFailed
from ce_gateway.runtime.clock import Clock
from ce_gateway.runtime.ids import request_id
from ce_gateway.runtime.tasks import next_stage, shielded, to_the_end
from ce_gateway.store import StoreUnavailable, Transaction
from ce_gateway.store.backlog import Backlog
from ce_gateway.store.replicas import Replicas

log = logging.getLogger(__name__)

#: A body up to this size must have come before its call takes a slot.
SMALL_BODY = 256 << 10
#: How long a refusal waits for its refund to reach a shared store.
REFUND_SECONDS = 2
_FOR_WANT_OF_A_SLOT = ("capacity_exhausted", "queue_full", "queue_timeout")
_FOR_SHARED_CACHES = ("public", "private", "s-maxage")
_CACHE_HEADERS = ("CDN-Cache-Control", "Surrogate-Control", "X-Accel-Expires")


@dataclass(eq=False)
class Shared:
    """What the calls of one process share."""

    front: Front
    backlog: Backlog
    clock: Clock
    replicas: Replicas
    fleet: Fleet
    slots: Slots
    sales: Sales
    #: Those that have a slot of their own, and those whose charge grows as they go.
    open: set["Call"] = field(default_factory=set)
    accruing: set["Call"] = field(default_factory=set)
    #: Those whose price is collected only once their app has answered.
    promised: set["Call"] = field(default_factory=set)


class Call(msgspec.Struct, eq=False):
    """A call to one runner. Subclasses choose that runner, or give the call a session.

    It makes two transactions at most. One claims its slot and opens its sale's hold, and the other
    closes both. The second follows however the first has gone, and does nothing if that did not.
    """

    calls: Shared
    #: At the root, these are None until it has a slot.
    runner: Runner = cast(Runner, None)
    target: Target = cast(Target, None)
    #: Set while it runs.
    flow: Exchange = cast(Exchange, None)
    slot: Slot | None = None
    sale: Sale | None = None
    answer: Answer | None = None
    #: Its flow's, from when it has begun or may be stored.
    serial: int = 0
    rail: str | None = None
    payer: str | None = None
    terms: Terms | None = None
    #: Why its slot was released, in the words that sessions use. Empty until then.
    reason: str = ""
    _may_be_stored: bool = False
    _has_begun: bool = False
    #: How many slots it has given back in the store, to move to another runner.
    _moves: int = 0
    #: Its entry, and whether its proof may be sent again.
    _entry: Entry | None = None
    _is_unserved: bool = False
    _is_stored: asyncio.Event | None = None

    __repr__ = object.__repr__

    @property
    def id(self) -> str:
        return self.terms.manifest_id if self.terms else f"session_{request_id(self.serial)}"

    @property
    def mode(self) -> str:
        return self.runner.mode

    async def run(self, flow: Exchange) -> None:
        self.flow = flow
        failure = "cancelled"
        try:
            if flow.has_special_headers and self._is_preflight:
                return await self._preflight()
            if challenges.may_charge(flow.hooks):
                await self._price()
            if flow.client.has_body and (pending := flow.gather(self._gathered())):
                await pending
            if not self._take_slot():
                await self._wait_for_slot()
            try:
                if (self.sale or self.calls.slots.in_store) and not self._open_at_once():
                    await self._open()
            except Repriced as changed:
                self._reprice(changed.payment)
                await self._open()
            response = await self._ask(self._begin())
            if (answer := self.answer) is None:
                return await flow.relay(response)
            if not answer.judge(response):
                await answer.judge_error(response)
            await flow.relay(response, answer)
            await next_stage()
            if not answer.finished():
                await to_the_end(answer.secure())
        except (Exception, asyncio.CancelledError) as error:
            failure = await self._failed(error)
            if self._is_all_down(error):
                raise runner_down("no runner is up") from None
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
        runner.check_request(flow.client.headers[cors.ASKED_METHOD], flow.request.path)
        await self.calls.front.preflight(flow, runner.endpoint.target)

    # The price, the 402 and the proof.

    @property
    def _offer(self) -> RunnerView:
        return self.runner

    async def _price(self) -> None:
        flow, offer, sales = self.flow, self._offer, self.calls.sales
        await next_stage()
        if (priced := await sales.quote(flow, offer)) is not None:
            if self._may_be_unservable():
                await self._require_servable()  # So that nobody pays to find that out.
            await next_stage()
            if (sale := await sales.verify(flow, *priced)) is None:
                raise await self._challenge(priced[0])
            self.sale = sale
            await next_stage()
        if flow.is_partly_read:
            await self._read_rest()

    async def _read_rest(self) -> None:
        """Of a body that was too large to be read before its payer was known."""
        flow, sale = self.flow, self.sale
        await flow.buffer()
        if sale is None or sale.meter is None:
            return
        if meter := await flow.hooks.meter_usage.ask(flow, self._offer):
            sale.meter_anew(meter, label(flow.model))

    async def _challenge(self, quote: Quote) -> Refusal:
        return await challenges.challenge(self.flow, quote)

    def _may_be_unservable(self) -> bool:
        raise NotImplementedError

    async def _require_servable(self) -> None:
        raise NotImplementedError

    # The slot and the hold.

    def _gathered(self) -> int:
        return SMALL_BODY

    def _take_slot(self) -> bool:
        """If False, await `_wait_for_slot`."""
        raise NotImplementedError

    async def _wait_for_slot(self) -> None:
        raise NotImplementedError

    def _open_at_once(self) -> bool:
        """A crash would only release a hold on a balance, so that need not wait for the disk."""
        sale, local = self.sale, self.calls.backlog.local
        if sale is None or local is None or sale.tariff.is_timed or not sale.is_from_balance:
            return False
        if not local.can_apply(balance_key(sale.hold.rail, sale.hold.payer)):
            return False
        sale.assign(self.runner)
        sale.opened(local.apply(sale.open))
        self._may_be_stored = sale.state is State.HELD
        return self._may_be_stored

    async def _open(self) -> None:
        calls, sale = self.calls, self.sale
        if calls.slots.in_store or self.mode == PERSISTENT or (sale and sale.tariff.is_timed):
            await calls.replicas.wake()
        self.serial = self.flow.serial
        if sale is not None:
            sale.assign(self.runner)
        if sale is None or sale.state is State.VERIFIED:
            await self._commit_opening()
        if sale is not None and sale.state not in (State.HELD, State.PROMISED):
            self._may_be_stored = False
            raise await calls.sales.refuse_short(self.flow, sale)

    def _reprice(self, payment: Payment) -> None:
        assert self.sale is not None
        self.sale.reprice(payment)

    async def _commit_opening(self) -> None:
        store, sale = self.calls.backlog.store, self.sale
        if store.fault is not None and store.shared:
            raise StoreUnavailable

        # Given to the store at once, so that the closing follows it even if the client leaves now.
        committing = store.transact(self._opening)

        async def commit() -> None:
            opening = await committing
            if opening is not None and sale is not None:
                sale.opened(opening)

        self._may_be_stored = True
        try:
            await shielded(commit())
        except Exception as error:
            self._may_be_stored = isinstance(error, StoreUnavailable)
            raise

    def _opening(self, tx: Transaction) -> Opening | None:
        if self.slot is not None and self.calls.slots.in_store:
            self.calls.slots.require_claimable(tx, self.slot)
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
            calls.slots.lease(tx, self._lease, self.slot)

    @property
    def _lease(self) -> str:
        return f"{self.calls.replicas.id}.{self.serial}.{self._moves}"

    # The request and its answer.

    def _begin(self) -> str:
        """Returns the headers that tell the app about it."""
        flow, stats = self.flow, self.runner.stats
        if self.sale is not None:
            self._begin_sale(self.sale)
        self._has_begun = True
        self.serial = flow.serial
        flow.session = self
        flow.tally = stats
        stats.admitted.value += 1
        self.calls.open.add(self)
        if flow.hooks.session_started.implementations:
            flow.hooks.session_started.notify(self)
        if flow.payer is None:
            return ""
        who = f"{flow.rail}:{flow.payer}"
        return f"{PAYER}: {who if who.isascii() and who.isprintable() else quote(who, ':')}\r\n"

    def _begin_sale(self, sale: Sale) -> None:
        calls, flow, tariff = self.calls, self.flow, sale.tariff
        self.terms = terms = sale.payment.terms
        self.rail, self.payer = terms.rail, sale.payment.payer
        flow.client.header_edits += (partial(tell_payer, sale.headers),)
        calls.sales.began(sale)
        if tariff.is_timed:
            # Its seconds start now, so that a slow commit is not the buyer's to pay for.
            sale.started_at = calls.clock.now()
            calls.sales.timed[terms.manifest_id] = sale
        if tariff.accrues:
            calls.accruing.add(self)
        elif sale.state is State.PROMISED:
            calls.promised.add(self)
        self.answer = Answer(flow, sale, calls.backlog, calls.clock)

    def _ask(self, extra: str) -> Awaitable[Response]:
        flow = self.flow
        if flow.hooks.runner_chosen.implementations and (
            pending := flow.hooks.runner_chosen.edit(flow)
        ):
            return self._ask_after(pending, extra)
        return flow.ask(self.target, extra)

    async def _ask_after(self, pending: Awaitable[None], extra: str) -> Response:
        await pending
        return await self.flow.ask(self.target, extra)

    def _unanswered(self, failure: UpstreamFailed) -> None:
        self.calls.fleet.failed(self.runner, failure)

    # Its end.

    async def _failed(self, error: BaseException) -> str:
        """Returns how it failed, for the metrics."""
        failure = "refused" if isinstance(error, Refusal) else "cancelled"
        if isinstance(error, UpstreamFailed):
            failure = error.outcome
            self._unanswered(error)
        elif self.flow.session is None and isinstance(runner := self.flow.runner, Runner):
            outcome = "failed"
            if isinstance(error, Refusal):
                outcome = "payment_required" if error.status == 402 else "refused"
                outcome = "full" if error.reason in _FOR_WANT_OF_A_SLOT else outcome
            runner.stats["session_reservations_total", outcome].value += 1
        if self._may_be_stored:
            await to_the_end(self._settle(error))
        return failure

    def _is_all_down(self, error: BaseException) -> bool:
        return False

    async def _settle(self, error: BaseException) -> None:
        """What a call that has failed must still wait for, in a task that nobody cancels."""
        if self.answer is not None:
            await self.answer.broke_off(self._why(error), self.target)
            await self.answer.secure()
        if isinstance(error, Refusal) and self.sale and self.calls.slots.in_store:
            # The client may try again, on another replica too, as soon as it has this answer.
            self._is_stored = asyncio.Event()
            self._release()
            with suppress(TimeoutError):
                async with asyncio.timeout(REFUND_SECONDS):
                    await self._is_stored.wait()

    def _why(self, error: BaseException) -> str:
        cause = self.flow.interruption or error
        if isinstance(cause, Refusal):
            return cause.ending
        return "client_left" if self.flow.client.closed else "shutdown"

    def _close(self, failure: str) -> None:
        if not self.reason:
            self._release()
        flow, client = self.flow, self.flow.client
        if client.ended:
            failure = "success" if client.status < 500 else "app_error"
        # A session counts its own end.
        reason = self.reason if flow.session is self else ""
        purpose = self.target.purpose.name if self.target else "runner"
        flow.result = purpose, failure, not client.ended and client.status, reason
        # The flow refers to this call, and a cycle would keep their bodies in memory.
        del self.flow

    def _release(self) -> None:
        flow = self.flow
        if self._may_be_stored and self.sale is not None:
            self._end_sale(self.sale)
        self.reason = "completed" if flow.close() else "reservation_failed"
        self._free_slot()
        if self._may_be_stored:
            self.calls.backlog.add(self._close_in_store, partial(self._closed, flow), self._entry)
        elif flow.hooks.session_ended.implementations:
            self._tell_of_end(flow, 0)

    def _end_sale(self, sale: Sale) -> None:
        calls = self.calls
        answer = self.answer
        self.answer = None
        answer = answer or Answer(self.flow, sale, calls.backlog, calls.clock)
        self.flow.entry = self._entry = answer.entry()
        self._is_unserved = bool(sale.proof) and answer.leaves_proof_unspent
        calls.accruing.discard(self)
        calls.promised.discard(self)
        if sale.tariff.is_timed and calls.sales.timed.get(sale.payment.terms.manifest_id) is sale:
            del calls.sales.timed[sale.payment.terms.manifest_id]

    def _free_slot(self) -> None:
        self.calls.open.discard(self)
        if self.slot is not None:
            self.slot.release()

    def _close_in_store(self, tx: Transaction) -> Any:
        """Returns its entry, unless the hold had been closed."""
        calls, sale, entry = self.calls, self.sale, self._entry
        if calls.slots.in_store:
            calls.slots.end_lease(tx, self._lease)
        if sale is None or entry is None:
            return None
        return entry if sale.store(tx, entry, calls.sales.copies, self._is_unserved) else None

    def _closed(self, flow: Flow, entry: Any) -> None:
        """Whatever it had to store is durable now."""
        if entry is not None:
            self.calls.sales.charged(entry)
        elif self._entry is not None and self._entry.amount:
            log.warning("the hold for %s had been closed already", self._entry)
        self.sale = None
        if self._is_stored is not None:
            self._is_stored.set()
        if flow.hooks.session_ended.implementations:
            self._tell_of_end(flow, 0 if entry is None else entry.amount)

    def _tell_of_end(self, flow: Flow, charged: int) -> None:
        if self._has_begun:
            flow.hooks.session_ended.notify(self, self.reason, charged)


def tell_payer(ours: dict[str, str], headers: CIMultiDict[str]) -> None:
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
