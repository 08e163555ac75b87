"""A call at the root: it is given a runner, waits for one, and moves if that one fails."""

import asyncio
import time
from collections.abc import Awaitable
from contextlib import suppress
from functools import partial
from time import perf_counter

from ce_gateway.apps.app import App
from ce_gateway.apps.choice import Candidates, Choice, Narrowed, is_any_up
from ce_gateway.apps.queue import Waiter
from ce_gateway.apps.runner import Runner
from ce_gateway.apps.slots import RELEASE_LAG, CapacityExhausted, Slot, caller_at
from ce_gateway.calls.call import Call, runner_down
from ce_gateway.errors import Refusal
from ce_gateway.flow import Response
from ce_gateway.payments.sale import Sale
from ce_gateway.proxy import cors
from ce_gateway.proxy.exchange import Exchange
from ce_gateway.proxy.sides import UpstreamFailed
from ce_gateway.store import Transaction

#: The statuses with which a runner says that another may do better.
TRY_ELSEWHERE = (429, 502, 503)
#: How many runners may get one request, since it may be what makes them fail.
MAX_DELIVERIES = 3
#: A wait ends this long before its proof expires.
PROOF_MARGIN = 10
#: A body up to this size is read before a wait. A client's leaving would go unseen behind it.
READ_BEFORE_WAIT = 4 << 20


class RoutedCall(Call, kw_only=True):
    """It is priced as a call to its `app`, so its challenge is good on any runner."""

    app: App
    _candidates: Candidates | None = None
    _allowed: frozenset[Runner] | None = None
    _tried: frozenset[Runner] = frozenset()
    _waiter: Waiter | None = None
    _deliveries: int = 0

    async def run_by_model(self, flow: Exchange) -> None:
        """Like `run`, where there is more than one runner to choose from."""
        if (model := await flow.hooks.choose_model.ask(flow)) is not None:
            flow.model = model
            apps = self.calls.fleet.apps.by_name
            self._candidates = candidates = self.calls.fleet.candidates(self.app, flow)
            usable = candidates.apps.intersection(flow.apps) if flow.apps else candidates.apps
            if usable and self.app.name not in usable:
                flow.runner = self.app = apps.get(min(usable), self.app)
                flow.app = self.app.name
        await self.run(flow)

    async def cut(self, reason: str) -> None:
        lost = UpstreamFailed("lost", "the runner has stopped answering")
        if not (reason.startswith("runner_") and self._can_move() and self.flow.give_up(lost)):
            await super().cut(reason)

    @property
    def _offer(self) -> App:
        return self.app

    async def _preflight(self) -> None:
        method, choice = self.flow.client.headers[cors.ASKED_METHOD], self.app.candidates
        await self._require_up(choice)
        self.runner = choice.ranked(self._able(choice, method), None)[0]
        await super()._preflight()

    def _may_be_unservable(self) -> bool:
        return not is_any_up(self._candidates or self.calls.fleet.candidates(self.app, self.flow))

    async def _require_servable(self) -> None:
        await self._require_up(self._choice)

    # Choosing and waiting.

    @property
    def _choice(self) -> Choice:
        candidates = self._candidates or self.calls.fleet.candidates(self.app, self.flow)
        if self._allowed is None and not self._tried:
            return candidates
        return Narrowed(candidates, self._allowed, self._tried)

    def _take_slot(self) -> bool:
        flow, slots = self.flow, self.calls.slots
        if (candidates := self._candidates) is None:
            candidates = self._candidates = (
                self.app.candidates
                if flow.model is None
                else self.calls.fleet.candidates(self.app, flow)
            )
        if slots.queue or flow.apps or flow.hooks.choose_runners.implementations:
            return False
        if (runner := candidates.sole) is not None:
            # `_use`, spelled out for a sidecar: it would add 2% to each request's CPU.
            if runner.hindrance or not runner.has_room:
                return False
            self.slot = slots.take(runner.counts, flow.payer or caller_at(flow.client_ip))
            self.target = runner.endpoint.target
            flow.runner = self.runner = runner
            return True
        if candidates.has_restrictions or (runner := candidates.pick(flow.affinity)) is None:
            return False
        self._use(runner, slots.take(runner.counts, self._caller))
        return True

    async def _wait_for_slot(self) -> None:
        flow, queue = self.flow, self.calls.fleet.queue
        while True:
            preferred = await self._narrow()
            choice = self._choice
            if not queue.has_claim_on(choice, self.app):
                first = next((each for each in preferred if each.is_available), None)
                if runner := first or choice.pick(flow.affinity):
                    return self._use(runner, self.calls.slots.take(runner.counts, self._caller))
            if self._waiter is None:
                await self._prepare_to_wait()
                self._waiter = queue.new_waiter(
                    self.app, self._caller, flow.affinity, flow.priority
                )
            if granted := await self._wait(self._waiter, choice):
                return self._use(*granted)

    async def _narrow(self) -> list[Runner]:
        """Returns a plugin's order of preference, if it has one. Raises if no runner is up."""
        flow, candidates, self._allowed = self.flow, self._candidates, None
        assert candidates is not None
        await self._require_up(self._choice)
        if candidates.has_restrictions or (flow.apps and not candidates.apps.issubset(flow.apps)):
            self._allowed = frozenset(self._able(self._choice, flow.request.method))
        if not flow.hooks.choose_runners.implementations:
            return []
        preferred = ranked = candidates.ranked(self._choice.runners, flow.affinity)
        for plugin in flow.hooks.choose_runners.implementations:
            if (chosen := await plugin.call(flow, list(preferred))) is not None:
                preferred = list(filter(set(preferred).__contains__, chosen))
        if not preferred:
            raise runner_down("no runner that may serve this call is up")
        if len(preferred) < len(ranked) or len(ranked) < len(candidates.runners):
            self._allowed = frozenset(preferred)
        return preferred

    def _able(self, choice: Choice, method: str) -> list[Runner]:
        """Those that are up, and that neither the payer's key nor their own limits rule out."""
        flow, able, refusal = self.flow, [], None
        for runner in choice.runners:
            try:
                if flow.apps and runner.app not in flow.apps:
                    text = f"this key is only for the apps {', '.join(flow.apps)}"
                    raise Refusal(403, text, reason="app_not_allowed")
                runner.check_request(method, flow.request.path)
                able.append(runner)
            except Refusal as error:
                refusal = error.with_traceback(None)
        if not (up := [runner for runner in able if not runner.hindrance]):
            raise refusal if refusal and not able else runner_down("no runner is up")
        return up

    async def _require_up(self, choice: Choice) -> None:
        if not is_any_up(choice):
            await self.calls.fleet.recheck(choice.runners)
            if not is_any_up(choice):
                raise runner_down("no runner is up")

    async def _prepare_to_wait(self) -> None:
        if self.flow.client.has_body and (pending := self.flow.gather(READ_BEFORE_WAIT)):
            await pending
        sale, store = self.sale, self.calls.backlog.store
        if sale is None or not sale.is_from_balance or self._has_begun:
            return
        # A key with no money must not take a place, nor wait to be told so.
        if (opening := await store.transact(sale.forecast)) is not None:
            sale.opened(opening)
            raise await self.calls.sales.refuse_short(self.flow, sale)

    async def _wait(self, waiter: Waiter, choice: Choice) -> tuple[Runner, Slot] | None:
        flow, sale, began = self.flow, self.sale, perf_counter()
        seconds = self.app.settings.max_wait - flow.waited
        if sale is not None and sale.rests_on_proof:
            seconds = min(seconds, sale.expires_at - PROOF_MARGIN - time.time())
        flow.waiting_since = began
        try:
            return await self.calls.fleet.queue.wait(waiter, choice, seconds)
        finally:
            flow.waiting_since = 0.0
            flow.waited += (waited := perf_counter() - began)
            self.app.waits.observe(waited)

    @property
    def _caller(self) -> str:
        return self.flow.payer or caller_at(self.flow.client_ip)

    def _use(self, runner: Runner, slot: Slot) -> None:
        self.slot, self.target = slot, runner.endpoint.target
        self.flow.runner = self.runner = runner
        if self.flow.affinity is not None and self._candidates is not None:
            self._candidates.remember(self.flow.affinity, runner)

    async def _open(self) -> None:
        while True:
            try:
                return await super()._open()
            except CapacityExhausted:
                await self._lost_slot()

    async def _lost_slot(self) -> None:
        """Another replica has claimed it first."""
        await self.calls.backlog.store.sync()
        await asyncio.sleep(RELEASE_LAG * (self._waiter is not None))
        assert self.slot is not None
        self.slot.release()
        await self._wait_for_slot()

    # Asking, and failing over.

    def _ask(self, extra: str) -> Awaitable[Response]:
        assert self._candidates is not None
        if self._candidates.sole is None:
            return self._ask_each(extra)
        return Call._ask(self, extra)

    async def _ask_each(self, extra: str) -> Response:
        flow = self.flow
        flow.may_repeat = is_repeatable = self._is_repeatable
        while True:
            try:
                response = await Call._ask(self, extra)
                if not is_repeatable:
                    return response
                if response.status_code not in TRY_ELSEWHERE or not self._can_move():
                    if flow.request.method == "POST" and not flow.is_answering:
                        await flow.first_bytes()
                    return response
                outcome = f"status_{response.status_code}"
            except UpstreamFailed as failure:
                if failure.outcome == "timeout" or not self._can_move():
                    raise
                self._unanswered(failure)
                outcome = failure.outcome
            await self._move(outcome)

    def _is_all_down(self, error: BaseException) -> bool:
        """The call that finds this out gets the same answer as those after it."""
        was_sent = self.flow.delivered or self._deliveries
        return isinstance(error, UpstreamFailed) and bool(self.runner.outage) and not was_sent

    @property
    def _is_repeatable(self) -> bool:
        flow = self.flow
        is_safe = flow.request.method in ("GET", "HEAD")
        return is_safe or flow.repeatable or self.app.settings.repeatable

    def _gathered(self) -> int:
        """A body must be in memory to be sent again."""
        is_wanted = self.app.settings.repeatable and len(self.app.candidates.runners) > 1
        return self.flow.proxy.settings.max_buffered_body if is_wanted else super()._gathered()

    def _can_move(self) -> bool:
        flow, candidates = self.flow, self._candidates
        if candidates is None or flow.has_streamed or flow.response is not None:
            return False
        if flow.delivered and not (flow.may_repeat and self._deliveries + 1 < MAX_DELIVERIES):
            return False
        return is_any_up(Narrowed(candidates, self._allowed, self._tried | {self.runner}))

    async def _move(self, outcome: str) -> None:
        flow, calls, runner = self.flow, self.calls, self.runner
        runner.stats["app_failovers_total", outcome].value += 1
        self.app.failovers += 1
        flow.tries += ((runner.id, outcome),)
        self._deliveries += flow.delivered
        self._tried |= {runner}
        flow.start_over()
        flow.runner, flow.tally = self.app, None
        self._free_slot()
        if calls.slots.in_store:
            calls.backlog.add(partial(calls.slots.end_lease, name=self._lease))
            self._moves += 1
        calls.accruing.discard(self)
        await self._wait_for_slot()
        while calls.slots.in_store and not await self._claimed():
            await self._lost_slot()
        flow.tally = self.runner.stats
        calls.open.add(self)
        if self.sale is not None:
            self._resume(self.sale)

    async def _claimed(self) -> bool:
        slots, slot, lease = self.calls.slots, self.slot, self._lease
        assert slot is not None

        def claim(tx: Transaction) -> None:
            slots.require_claimable(tx, slot)
            slots.lease(tx, lease, slot)

        with suppress(CapacityExhausted):
            await self.calls.backlog.store.transact(claim)
            return True
        return False

    def _resume(self, sale: Sale) -> None:
        """The time that a failed runner and the wait have taken is not the buyer's to pay for."""
        sale.assign(self.runner)
        self.calls.backlog.add(sale.store_runner)
        if sale.tariff.is_timed:
            sale.started_at = self.calls.clock.now()
        if sale.tariff.accrues:
            self.calls.accruing.add(self)
