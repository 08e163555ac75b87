"""The calls that this process is serving, and what must be done for them as time passes."""

from contextlib import suppress

from ce_gateway.apps.runner import Runner
from ce_gateway.apps.slots import Slots
from ce_gateway.calls.call import Call
from ce_gateway.errors import Refusal
from ce_gateway.payments.ledger import NO_CHARGE, Charge
from ce_gateway.payments.sale import Sale
from ce_gateway.payments.sales import Sales
from ce_gateway.proxy.front import Front
from ce_gateway.runtime.clock import Clock
from ce_gateway.runtime.tasks import all_of, until
from ce_gateway.store import StoreUnavailable
from ce_gateway.store.backlog import Backlog
from ce_gateway.store.replicas import Replicas

#: How long a shutdown waits for the calls that it has cut, such as one whose payment is settling.
LAST_CALLS_SECONDS = 3


class Calls:
    def __init__(
        self,
        front: Front,
        backlog: Backlog,
        clock: Clock,
        replicas: Replicas,
        slots: Slots,
        sales: Sales,
    ) -> None:
        self.front = front
        self.backlog = backlog
        self.clock = clock
        self.replicas = replicas
        self.slots = slots
        self.sales = sales
        #: Those that have a slot of their own, and those whose charge grows as they go.
        self.open: set[Call] = set()
        self.accruing: set[Call] = set()
        self._noted: dict[str, Charge] = {}

    async def review(self) -> None:
        """Keep holds ahead of what is used, and end the calls whose money has run out."""
        now, work = self.clock.now(), []
        for call in self.accruing:
            assert call.sale is not None and call.answer is not None
            call.answer.note_progress()
            if call.sale.tariff.is_timed or call.sale.draws:
                with suppress(Exception):  # A meter's failure is logged when its call ends.
                    if (lacking := call.sale.lacks(now)) > 0 or call.sale.is_used_up(now):
                        work.append(self._fund(call, call.sale, lacking))
        await all_of(work)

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

    async def finish(self) -> None:
        """At shutdown, once they have been cut."""
        await until(lambda: not self.open, LAST_CALLS_SECONDS)

    async def _fund(self, call: Call, sale: Sale, lacking: int) -> None:
        store = self.backlog.store
        with suppress(Refusal):
            if lacking > 0:
                sale.funded(await store.transact(lambda tx: sale.draw(tx, lacking)))
            else:
                await store.sync()  # Another replica may have taken a top-up a moment ago.
        if call in self.accruing and sale.is_used_up(self.clock.now()):
            await call.cut("insufficient_funds")
