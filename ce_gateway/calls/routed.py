"""A call at the root: it is given a runner, waits for one, and moves if that one fails."""

import asyncio
import time
from collections.abc import Awaitable, Iterable
from contextlib import suppress
from functools import partial
from time import perf_counter

from ce_gateway.apps.app import App
from ce_gateway.apps.choice import Candidates, Choice, Narrowed, is_any_up
from ce_gateway.apps.fleet import runner_down
from ce_gateway.apps.queue import Waiter
from ce_gateway.apps.runner import Runner
from ce_gateway.apps.slots import RELEASE_LAG, CapacityExhausted, Slot, caller_at
from ce_gateway.calls.call import Call
from ce_gateway.errors import Refusal
from ce_gateway.flow import Response
from ce_gateway.money import Price
from ce_gateway.payments.challenges import asked_price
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


class RoutedCall(Call, kw_only=True):
    """It is priced as a call to its `app`, so its challenge is good on any runner."""

    app: App
    _candidates: Candidates | None = None
    #: What a key, a price, a plugin or the runners' own limits leave of those, if any applies.
    _narrowed: Narrowed | None = None
    _tried: frozenset[Runner] = frozenset()
    _waiter: Waiter | None = None
    #: What it had waited when it last moved, and how many runners have had its request.
    _waited_before: float = 0.0
    _deliveries: int = 0

    async def run_by_model(self, flow: Exchange) -> None:
        """Like `run`, where there is more than one runner to choose from."""
        if (model := await flow.hooks.choose_model.ask(flow)) is not None:
            flow.model, fleet = model, self.calls.fleet
            self._candidates = candidates = fleet.candidates(self.app, flow)
            if len(candidates.apps) > 1 or self.app.name not in candidates.apps:
                # The first that is up, so that a challenge and its payment are for the same app.
                usable = (
                    each for each in candidates.runners if not flow.apps or each.app in flow.apps
                )
                name = next((each.app for each in usable if not each.hindrance), "")
                flow.runner = self.app = fleet.apps.by_name.get(name, self.app)
                flow.app = self.app.name
        await self.run(flow)

    async def cut(self, reason: str) -> None:
        """One that is still connecting to a lost runner is left until the next round."""
        if reason.startswith("runner_") and self._can_move():
            self.flow.give_up(UpstreamFailed("lost", "the runner has stopped answering"))
        else:
            await super().cut(reason)

    @property
    def _offer(self) -> App:
        return self.app

    async def _preflight(self) -> None:
        request, candidates = self.flow.request, self.app.candidates
        await self._require_up(candidates)
        able = self._able(candidates.runners, self.flow.client.headers[cors.ASKED_METHOD])
        headers = request.headers
        ranked = candidates.ranked(able, None)[:MAX_DELIVERIES]
        for runner in ranked:
            self.runner, request.headers = runner, headers.copy()
            try:
                return await super()._preflight()
            except UpstreamFailed as failure:
                if runner is ranked[-1]:
                    raise
                self._unanswered(failure)

    async def _read_rest(self) -> None:
        await super()._read_rest()
        if self.flow.model is None:
            self.flow.model = await self.flow.hooks.choose_model.ask(self.flow)

    def _may_be_unservable(self) -> bool:
        candidates = self._candidates or self.calls.fleet.candidates(self.app, self.flow)
        return not (is_any_up(candidates) or self.flow.is_partly_read)

    async def _require_servable(self) -> None:
        await self._require_up(self._candidates or self.calls.fleet.candidates(self.app, self.flow))

    # Choosing and waiting.

    def _take_slot(self) -> bool:
        flow, slots = self.flow, self.calls.slots
        if (candidates := self._candidates) is None:
            candidates = self._candidates = (
                self.app.candidates
                if flow.model is None
                else self.calls.fleet.candidates(self.app, flow)
            )
        if slots.queue or flow.apps or flow.pinned or flow.hooks.choose_runners.implementations:
            return False
        if (runner := candidates.sole) is not None and runner.app == self.app.name:
            # `_use`, spelled out for a sidecar: it would add 2% to each request's CPU.
            if runner.hindrance or not runner.has_room:
                return False
            self.slot = slots.take(runner.counts, flow.payer or caller_at(flow.client_ip))
            self.target = runner.endpoint.target
            flow.runner = self.runner = runner
            return True
        if self._needs_narrowing(candidates) or (runner := candidates.pick(flow.affinity)) is None:
            return False
        self._use(runner, slots.take(runner.counts, self._caller))
        return True

    async def _wait_for_slot(self) -> None:
        flow, queue = self.flow, self.calls.fleet.queue
        while True:
            choice, preferred = await self._choice()
            if not queue.has_claim_on(choice, self.app):
                first = next((each for each in preferred if each.is_available), None)
                if runner := first or choice.pick(flow.affinity):
                    return self._use(runner, self.calls.slots.take(runner.counts, self._caller))
            if self._waiter is None:
                await self._require_funds()
                came = time.time_ns() - round((perf_counter() - flow.began) * 1e9)
                order = (-flow.priority, came, flow.serial)
                has_moved = bool(self._tried)
                self._waiter = Waiter(self.app, self._caller, flow.affinity, order, has_moved)
            if granted := await self._wait(self._waiter, choice):
                return self._use(*granted)

    def _needs_narrowing(self, candidates: Candidates) -> bool:
        """Whether its runners' own limits, or the prices of their other apps, may rule some out."""
        if len(candidates.apps) == 1 and self.app.name in candidates.apps:
            return candidates.has_restrictions
        is_metered = self.sale is not None and self.sale.meter is not None
        has_rules = bool(self.flow.hooks.quote_price.implementations)
        return candidates.has_restrictions or has_rules or not is_metered

    async def _choice(self) -> tuple[Choice, list[Runner]]:
        """Also returns a plugin's order of preference. Raises if no runner is left that is up."""
        flow, candidates, tried = self.flow, self._candidates, self._tried
        assert candidates is not None
        choice: Choice = Narrowed(candidates, None, tried) if tried else candidates
        await self._require_up(choice)
        plugins = flow.hooks.choose_runners.implementations
        if not (plugins or flow.apps or flow.pinned or self._needs_narrowing(candidates)):
            return choice, []
        up = candidates.up()
        able = self._able(choice.runners, flow.request.method)
        if flow.pinned:
            able = [each for each in able if each.id == flow.pinned]
        if len(candidates.apps) > 1 or self.app.name not in candidates.apps:
            names = await self._priced_alike(candidates.apps)
            able = [each for each in able if each.app in names]
        preferred = candidates.ranked(able, flow.affinity)
        for plugin in plugins:
            if (chosen := await plugin.call(flow, list(preferred))) is not None:
                preferred = list(filter(set(preferred).__contains__, chosen))
        if not preferred:
            raise runner_down("no runner that may serve this call is up")
        self._narrowed = choice = Narrowed(candidates, frozenset(preferred), tried, up)
        return choice, preferred if plugins else []

    def _able(self, runners: Iterable[Runner], method: str) -> list[Runner]:
        """Those that are up, and that neither the payer's key nor their own limits rule out."""
        flow, able, refusal = self.flow, [], None
        for runner in runners:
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

    async def _priced_alike(self, names: Iterable[str]) -> list[str]:
        """A model may be on several apps, and a call must not run on one that would ask more."""
        is_metered = self.sale is not None and self.sale.meter is not None

        async def price(app: App) -> Price | None:
            return await asked_price(self.flow, app) or (None if is_metered else app.price)

        ours = await price(self.app)
        apps = self.calls.fleet.apps.by_name
        return [name for name in names if await price(apps.get(name, self.app)) == ours]

    async def _require_up(self, choice: Choice) -> None:
        if not is_any_up(choice):
            await self.calls.fleet.recheck(choice.runners)
            if not is_any_up(choice):
                raise runner_down("no runner is up")

    async def _require_funds(self) -> None:
        sale, store = self.sale, self.calls.backlog.store
        if sale is None or not sale.is_from_balance or self._has_begun:
            return
        # A key with no money must not take a place, nor wait to be told so.
        if (opening := await store.transact(sale.forecast)) is not None:
            sale.opened(opening)
            raise await self.calls.sales.refuse_short(self.flow, sale)

    async def _wait(self, waiter: Waiter, choice: Choice) -> tuple[Runner, Slot] | None:
        flow = self.flow
        sale = self.sale
        began = perf_counter()
        seconds = self.app.settings.max_wait - (flow.waited - self._waited_before)
        if sale is not None and sale.rests_on_proof:
            seconds = min(seconds, sale.expires_at - PROOF_MARGIN - time.time())
        flow.waiting_since = began
        try:
            with flow.reading_ahead():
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
        await asyncio.sleep(RELEASE_LAG)
        self.flow.waited += RELEASE_LAG
        if self.flow.waited - self._waited_before > self.app.settings.max_wait + 1:
            raise CapacityExhausted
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
                    if flow.request.method == "POST" and not flow.is_answering and self._can_move():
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
        others = (self._narrowed or candidates).runners
        return any(not (r.hindrance or r is self.runner or r in self._tried) for r in others)

    async def _move(self, outcome: str) -> None:
        flow, calls, runner = self.flow, self.calls, self.runner
        runner.stats["app_failovers_total", outcome].value += 1
        self.app.failovers += 1
        flow.tries += ((runner.id, outcome),)
        self._deliveries += flow.delivered
        self._tried, self._waited_before = self._tried | {runner}, flow.waited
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
