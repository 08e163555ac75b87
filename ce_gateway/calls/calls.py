"""The calls that this process is serving, and what must be done for them as time passes."""

import time
from collections.abc import Mapping
from contextlib import suppress

from ce_gateway.apps.runner import Runner
from ce_gateway.calls.call import Call, Shared
from ce_gateway.errors import Refusal
from ce_gateway.payments.ledger import NO_CHARGE, Charge
from ce_gateway.payments.sale import Sale
from ce_gateway.proxy.exchange import Exchange
from ce_gateway.runtime.tasks import all_of, detached, until
from ce_gateway.store import StoreUnavailable

#: How long a shutdown waits for the calls that it has cut, such as one whose payment is settling.
LAST_CALLS_SECONDS = 3
#: A promised price is collected this long before its proof expires, even with no answer yet.
COLLECT_AHEAD = 9
#: While other calls need its slot, an upload keeps that only if it sends so much in so long.
MIN_UPLOAD, UPLOAD_SECONDS = 5 << 10, 5


class Calls(Shared):
    _noted: Mapping[str, Charge] = {}
    #: When each unanswered upload last made enough progress, and how much it had sent by then.
    _uploads: Mapping[int, tuple[float, int]] = {}

    async def review(self) -> None:
        """Keep holds ahead of what is used, and end the calls whose money has run out."""
        now = self.clock.now()
        work = []
        for call in self.accruing:
            assert call.sale is not None and call.answer is not None
            call.answer.note_progress()
            if call.sale.tariff.is_timed or call.sale.draws:
                with suppress(Exception):  # A meter's failure is logged when its call ends.
                    if (lacking := call.sale.lacks(now)) > 0 or call.sale.is_used_up(now):
                        work.append(self._fund(call, call.sale, lacking))
        await all_of(work)

    async def collect_expiring(self) -> None:
        """An app may work for longer than a proof lasts, and that work must not go unpaid."""
        soon = time.time() + COLLECT_AHEAD
        for call in [each for each in self.promised if each.sale and each.sale.expires_at < soon]:
            self.promised.remove(call)
            assert call.sale is not None
            detached(self._collect(call.sale, call.flow))

    async def evict_stalled(self) -> None:
        """A client that promises a body and sends none pays nothing, so it must not keep a slot."""
        queue = self.fleet.queue
        before = self._uploads
        now = time.monotonic()
        turned_away = queue.turned_away
        queue.turned_away = set()
        wanted = {runner for each in (*queue.lines, *turned_away) for runner in each.runners}
        self._uploads = uploads = dict[int, tuple[float, int]]()
        for call in [each for each in self.open if each.flow.awaits_body]:
            flow = call.flow
            holds = self.slots.held[call.slot.caller] if call.slot else 0
            since, sent = before.get(flow.serial, (now, flow.uploaded))
            # A body of no stated length may be a live feed. One such sets its own pace.
            if flow.uploaded - sent >= (MIN_UPLOAD if flow.client.length or holds > 1 else 1):
                since, sent = now, flow.uploaded
            uploads[flow.serial] = since, sent
            if now - since >= UPLOAD_SECONDS and call.runner in wanted:
                text = "the body came too slowly, while other calls needed its slot"
                flow.interrupt(Refusal(408, text, reason="body_timeout"))

    async def note_progress(self) -> None:
        so_far = {c.sale.key: c.answer.so_far() for c in self.accruing if c.sale and c.answer}
        news = {key: now for key, now in so_far.items() if now != self._noted.get(key, NO_CHARGE)}
        if news:
            await self.sales.note_progress(news)
        self._noted = so_far

    def cut_unmetered(self) -> None:
        """The store has been away too long for calls that depend on it to go on."""
        for call in list(self.open):
            if self.slots.in_store or (call.sale is not None and call.sale.tariff.is_timed):
                call.flow.interrupt(StoreUnavailable())

    async def cut(self, reason: str, runner: Runner | None = None) -> None:
        await all_of([call.cut(reason) for call in self.open if runner in (None, call.runner)])

    async def cut_expired(self) -> None:
        """Calls on a runner whose heartbeats have stopped. One that unregisters may finish them."""
        if self.fleet.expired:
            self.fleet.expired &= {call.runner for call in self.open}
        for runner in list(self.fleet.expired):
            await self.cut("runner_expired", runner)

    async def finish(self) -> None:
        """At shutdown, once they have been cut."""
        await until(lambda: not self.open, LAST_CALLS_SECONDS)

    async def _collect(self, sale: Sale, flow: Exchange) -> None:
        try:
            await sale.collect(self.backlog)
        except Refusal as refusal:
            flow.interrupt(refusal)

    async def _fund(self, call: Call, sale: Sale, lacking: int) -> None:
        store = self.backlog.store
        with suppress(Refusal):
            if lacking > 0:
                sale.funded(await store.transact(lambda tx: sale.draw(tx, lacking)))
            else:
                await store.sync()  # Another replica may have taken a top-up a moment ago.
        if call in self.accruing and sale.is_used_up(self.clock.now()):
            await call.cut("insufficient_funds")
