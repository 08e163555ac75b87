"""Watches the answer to a paid call, and records how the call ended when that happens."""

import asyncio
import logging
from collections.abc import Awaitable
from contextlib import suppress
from functools import partial

import msgspec
from aiohttp.hdrs import CONTENT_TYPE
from multidict import MultiMapping

from ce_gateway.addresses.target import Target
from ce_gateway.calls import grpc_web
from ce_gateway.calls.endings import (
    BY_CLIENT,
    CHARGED_FOR,
    GRACE_SECONDS,
    GRPC_DEADLINE_EXCEEDED,
    Ending,
    grpc_error,
)
from ce_gateway.calls.growing_hold import GrowingHold
from ce_gateway.errors import Refusal
from ce_gateway.flow import Response
from ce_gateway.payments.accounts.journal import Entry
from ce_gateway.payments.ledger import NO_CHARGE, Charge
from ce_gateway.payments.meters import Usage
from ce_gateway.payments.sale import Sale, State
from ce_gateway.payments.tariffs import FUNDING_DELAY_MS, Served
from ce_gateway.proxy.bodies import apply_whole, chained
from ce_gateway.proxy.exchange import Exchange
from ce_gateway.proxy.relays import Tap, WaitForFunds
from ce_gateway.proxy.rewriting import REDIRECTS
from ce_gateway.runtime.clock import Clock
from ce_gateway.store.backlog import Backlog

log = logging.getLogger(__name__)

#: How long, and how far, an answer is read on for its counts after its client has left.
LAST_COUNTS_SECONDS, LAST_COUNTS_BYTES = 0.5, 1 << 20


class Answer(msgspec.Struct, eq=False):
    """The flow's `Watcher`. The first ending that is recorded stands."""

    _flow: Exchange
    _sale: Sale
    _backlog: Backlog
    _clock: Clock
    ending: Ending | None = None
    #: The ending as its entry names it.
    outcome: str = "reservation_failed"
    tap: Tap | None = None
    wait_for_funds: WaitForFunds | None = None
    _meter: Usage | None = None
    _grpc_web: grpc_web.GrpcWebReader | None = None
    _growing: GrowingHold | None = None
    #: What it costs if its balance has run out, since its meter has seen a chunk too many.
    _last_charge: Charge | None = None
    #: The app's own status, once it has answered well.
    _status: int = 0
    #: How much had reached the client when that last changed, and the time up to which it pays.
    _carried: int = 0
    _until: int = 0

    def __post_init__(self) -> None:
        self._meter = meter = self._sale.meter
        if meter is not None:
            self._flow.on_upload = getattr(meter, "read_upload", None)
            self._flow.on_message = getattr(meter, "read_message", None)

    # As the answer passes.

    def judge(self, response: Response) -> bool:
        """The app's head is in, and no plugin has seen it. If False, await `judge_error`."""
        status, headers = response.status_code, response.headers
        if status >= 300 or ("grpc-status" in headers and grpc_error(headers)):
            return False
        self._accept(response)
        return True

    async def judge_error(self, response: Response) -> None:
        flow, status = self._flow, response.status_code
        fault = "app_error" if status >= 400 or grpc_error(response.headers) else ""
        if status in REDIRECTS and not flow.leads_away:
            fault = "redirect"
        if fault and not await flow.hooks.charges_status.ask(flow, status):
            if status >= 400 and callable(tap := self._tell_meter("read_error", response)):
                self.tap = tap
            return self._end(Ending.REFUSED, fault)
        self._accept(response)

    def _accept(self, response: Response) -> None:
        self._status = response.status_code
        if self._sale.tariff.is_timed:
            # The SDK pays only after it has the response headers, so its grace period starts now.
            self._sale.answered_at = self._clock.now()
            self.wait_for_funds = partial(_paid_up, self._sale, self._clock, self._status == 101)
        if self._meter is not None:
            try:
                self.tap = self._meter.read(response)
            except Exception as error:
                self._meter_failed()
                raise Refusal(500, "the call's meter failed", reason="meter_failed") from error
            if self._sale.draws and self._status != 101:
                self._growing = GrowingHold(self._sale, self._backlog.store, self.tap)
                self.tap, self.wait_for_funds = self._growing.tap, self._cover_chunk
        if (kind := response.headers.get(CONTENT_TYPE, ""))[:20].lower() == grpc_web.TYPE:
            self._grpc_web = reader = grpc_web.GrpcWebReader(kind)
            self.tap = chained(reader.feed, self.tap) if self.tap else reader.feed

    def before_answer(self, response: Response) -> Awaitable[None] | None:
        if response.status_code != self._status:
            self._note_overruling(response.status_code)
        if self.ending is None and self._sale.state is State.PROMISED:
            return self._sale.collect(self._backlog)
        return None

    async def _cover_chunk(self) -> bool:
        """The meter has seen a chunk that the client has not. True once the hold is whole."""
        sale, growing = self._sale, self._growing
        assert growing is not None
        self._tell_meter("count_bytes", self._flow.uploaded, growing.size)
        try:
            await growing.cover(sale.owed(0))
        except Refusal as refusal:
            self._last_charge = growing.covered
            self._end(Ending.CUT_BY_CLIENT, refusal.ending)
            self._send_last_words(refusal)
            raise
        except Exception:
            self._meter_failed()
            return True
        return sale.held >= sale.tariff.price

    def _send_last_words(self, refusal: Refusal) -> None:
        flow = self._flow
        # A body that a plugin has buffered has a length, which these words would not have.
        is_streamed = flow.response is not None and flow.response.stream is not False
        if is_streamed and isinstance(words := self._tell_meter("last_words", refusal), bytes):
            flow.client.write([words])
            flow.client.end()

    def note_progress(self) -> None:
        """Time counts up to the last bytes of an answer that breaks, not through the silence."""
        client = self._flow.client
        self._count_bytes()
        if self.ending is None and (client.carried != self._carried or client.status == 101):
            self._carried, self._until = client.carried, self._clock.now()

    def so_far(self) -> Charge:
        """What it would cost if it broke off now."""
        self.note_progress()
        return self._charge(Served.PART) if self.ending is None else NO_CHARGE

    # How it ended.

    def finished(self) -> bool:
        """All of the answer has gone. If False, its hold may be short: await `secure`."""
        flow, sale = self._flow, self._sale
        if flow.client.status != self._status:
            self._note_overruling(flow.client.status)
        if not (trailers := flow.trailers if self._grpc_web is None else self._grpc_web.trailers):
            self._end(Ending.SERVED, "served")
        else:
            self._end_with(trailers)
        return not (sale.draws or sale.state is State.PROMISED)

    def _end_with(self, trailers: MultiMapping[str]) -> None:
        if self.ending is None:
            self._tell_meter("read_trailers", trailers)
        if status := grpc_error(trailers):
            self._end(self._after_grpc_error(status), "app_error")
        else:
            self._end(Ending.SERVED, "served")

    async def broke_off(self, why: str, target: Target) -> None:
        """`why` is the reason of what has ended it."""
        client = self._flow.client
        if client.ended or client.status == 101:
            self.finished()
            return
        self._note_overruling(client.status)
        if why == "bad_framing":
            why = "client_left"  # It has spoilt its own upload.
        elif why.startswith("upstream_") and client.carried and self._flow.client_has_stalled:
            why = "client_stalled"
        if why not in (*BY_CLIENT, "client_stalled"):
            self._end(Ending.BROKEN if client.carried else Ending.REFUSED, why)
        elif self._status or (self.ending is None and await self._is_owed_for(target)):
            self._end(Ending.CUT_BY_CLIENT, why)
            await self._read_last_counts()
        else:
            self._end(Ending.ABANDONED, why)

    async def _read_last_counts(self) -> None:
        """Clients leave at an answer's last word, and its counts come a moment after that."""
        if self.tap is not None and not self._last_charge and self._tell_meter("awaits_counts"):
            with suppress(Refusal, TimeoutError):
                async with asyncio.timeout(LAST_COUNTS_SECONDS):
                    apply_whole(self.tap, await self._flow.read(LAST_COUNTS_BYTES))

    async def secure(self) -> None:
        """Bring that into the hold. If this fails, it is charged what the hold has."""
        sale = self._sale
        if self.ending is None or CHARGED_FOR[self.ending] is Served.NOTHING or self._last_charge:
            return
        self._count_bytes()
        with suppress(Exception):
            await sale.collect(self._backlog)
            if (lacking := sale.shortfall(self._until)) > 0:
                sale.funded(await self._backlog.store.transact(lambda tx: sale.draw(tx, lacking)))

    def entry(self) -> Entry:
        """Close the sale. Ask once."""
        charge = self._last_charge or self._charge(CHARGED_FOR[self.ending or Ending.ABANDONED])
        if getattr(self._meter, "app_failed", False) and self.outcome == "served":
            self.outcome = "app_error"
        if self.outcome == "meter_failed" and self._flow.error is None:
            self._flow.error = Refusal(500, "the call's meter failed", reason="meter_failed")
        return self._sale.close(charge, self.outcome)

    @property
    def leaves_proof_unspent(self) -> bool:
        """So it is if the app never had the request, or a promise was not collected."""
        was_refused = self.ending is Ending.REFUSED and self._flow.headers_at
        return not self._flow.delivered or bool(was_refused and self._sale.payment.collect)

    def _end(self, ending: Ending, outcome: str) -> None:
        if self.ending is not None:
            return
        if ending is Ending.BROKEN:
            self.note_progress()
        elif self._sale.tariff.is_timed:
            self._until = self._clock.now()
        self.ending = ending
        self.wait_for_funds = None
        if self.outcome != "meter_failed":
            self.outcome = outcome
        if ending is Ending.CUT_BY_CLIENT:
            self._tell_meter("client_left")

    def _after_grpc_error(self, status: str) -> Ending:
        """With a deadline or a bad message, a client could spoil hours of good answers at will."""
        flow, client = self._flow, self._flow.client
        if not (client.carried if self._grpc_web is None else self._grpc_web.has_messages):
            return Ending.REFUSED
        if self._grpc_web is None and (flow.is_uploading or client.sent_several_messages):
            return Ending.CUT_BY_CLIENT
        if status != GRPC_DEADLINE_EXCEEDED:
            return Ending.REFUSED
        return Ending.CUT_BY_CLIENT if "grpc-timeout" in client.headers else Ending.BROKEN

    def _note_overruling(self, status: int) -> None:
        if status >= 400 and status != self._status and self._status:
            self._end(Ending.REFUSED, "refused")

    async def _is_owed_for(self, target: Target) -> bool:
        """The client has left before any answer. No job may be started free that way."""
        flow = self._flow
        if not flow.delivered:
            return False
        with suppress(Refusal):
            if not flow.is_uploading and await flow.hooks.charges_abandoned.ask(flow):
                return True
            if self._sale.tariff.accrues:
                return False
            if (response := await flow.answer_within(GRACE_SECONDS, target)) is not None:
                await self.judge_error(response)
        return bool(self._status)

    def _charge(self, served: Served) -> Charge:
        flow = self._flow
        if served is Served.PART and not (self._carried or flow.client.status == 101):
            return NO_CHARGE
        self._count_bytes()
        if self.outcome == "meter_failed":
            return NO_CHARGE
        try:
            return self._sale.charge(served, self._until)
        except Exception:
            self._meter_failed()
            return NO_CHARGE

    def _count_bytes(self) -> None:
        if hasattr(self._meter, "count_bytes"):
            self._tell_meter("count_bytes", self._flow.uploaded, self._flow.client.carried)

    def _tell_meter(self, member: str, *arguments: object) -> object:
        if (function := getattr(self._meter, member, None)) is not None:
            try:
                return function(*arguments)
            except Exception:
                self._meter_failed()
        return None

    def _meter_failed(self) -> None:
        """Its bug must not keep the payer's money held, nor pass for a call that was served."""
        if self.outcome != "meter_failed":
            self.outcome = "meter_failed"
            log.exception("a meter has failed")


async def _paid_up(sale: Sale, clock: Clock, is_tunnel: bool) -> bool:
    """Hold the body back while the call is overdrawn. True once it may no longer be."""
    while sale.runs_out_at <= clock.now():
        await sale.next_funding()
    if is_tunnel:
        sale.answered_at = -FUNDING_DELAY_MS  # A tunnel cannot be held back again.
    return clock.now() >= (sale.answered_at or 0) + FUNDING_DELAY_MS
