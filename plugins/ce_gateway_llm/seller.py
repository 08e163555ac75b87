"""The hooks: which calls are metered, which are free, and which are refused."""

import asyncio
import re
from collections.abc import AsyncIterator, Awaitable
from contextlib import asynccontextmanager
from fractions import Fraction
from functools import cache
from typing import Any, Protocol

from ce_gateway import Flow, Price, Refusal, hookimpl
from ce_gateway.metrics import Metrics, Series
from ce_gateway.payments import Entry, Usage
from ce_gateway_llm.answers.errors import error_shape
from ce_gateway_llm.answers.meter import Ceiling, TokenMeter
from ce_gateway_llm.catalog import ROOT, Catalog, Model
from ce_gateway_llm.fitting import fit
from ce_gateway_llm.listings import showing
from ce_gateway_llm.orders import TEMPLATE_TOKENS, Order, model_of, read_order
from ce_gateway_llm.placement import conversation
from ce_gateway_llm.routes import HEALTH, METERED, RESPONSES, SHOW, Route
from ce_gateway_llm.settings import LlmSettings
from ce_gateway_llm.stored import StoredResponses
from ce_gateway_pricing.jobs.ids import Claim
from ce_gateway_pricing.reading.fields import MAX_SMALL_BODY, Fields, bad_field, require_few_values

#: The most that is read of a request whose payer is not known, just to tell it the price.
MAX_UNPAID_BODY = 1 << 20
_FREE = Ceiling(Fraction(0))
_READS = ("GET", "HEAD")
#: Names what the app did not get of a request.
DROPPED, MAX_DROPPED = "Gateway-Dropped", 1000


class Runner(Protocol):
    """What the hooks need to know of a runner."""

    app: str
    mode: str
    price: Price


class TokenSeller:
    """The hooks that read a call's order, give it a meter, and fit it to its server."""

    def __init__(
        self, catalog: Catalog, settings: LlmSettings, metrics: Metrics, stored: StoredResponses
    ) -> None:
        self._stored = stored
        self._catalog = catalog
        self._max_request = settings.max_request
        self._has_affinity = settings.affinity
        self._large_body = asyncio.Lock()
        tokens = metrics.counter(
            "llm_tokens_total", "Tokens of metered answers.", ("model", "kind", "estimated")
        )

        @cache
        def tokens_of(model: str, kind: str, estimated: bool) -> Series:
            return tokens.labels(model, kind.removesuffix("_tokens"), str(estimated).lower())

        self._tokens = tokens_of
        self._over_hold = metrics.counter(
            "llm_over_hold_total", "Calls that used more than was held for them.", ("model",)
        )

    @hookimpl
    def requestheaders(self, flow: Flow) -> None:
        runner, request = flow.runner, flow.request
        # A session is paid for by its reservation.
        if flow.kind != "call" or flow.session or not (runner and self._catalog.covers(runner.app)):
            return
        path = request.path.partition("?")[0]
        headers = request.headers
        app = runner.app if flow.app is None else ROOT
        flow.error_body = error_shape(path, "Anthropic-Version" in headers)
        if request.method == "POST" and path in METERED:
            length = headers.get("Content-Length", "")
            if length.isdecimal() and int(length) > self._max_request:
                text = f"body: is larger than {self._max_request} bytes"
                raise Refusal(400, text, reason="body_too_large")
            if request.stream is not False:
                # Nobody else has asked for the body, so it may go once the app has it.
                request.stream, request.retained = False, False
                # Only the body can tell whether it is for a free model.
                if not self._catalog.has_free_model(app):
                    request.unpaid_limit = MAX_UNPAID_BODY
            request.limit, flow.repeatable = self._max_request, True

    @hookimpl
    def choose_model(self, flow: Flow) -> str | Awaitable[str | None] | None:
        body = flow.request.content
        route = METERED.get(flow.request.path.partition("?")[0])
        if not (body and route and flow.app and self._catalog.covers(flow.app)):
            return None
        if len(body) > MAX_SMALL_BODY:
            return self._large_model(flow, body, route)
        return self._model(flow, body, route)

    @hookimpl
    def meter_usage(self, flow: Flow, runner: Runner) -> Usage | Awaitable[Usage] | None:
        if not self._catalog.covers(runner.app):
            return None
        if flow.kind != "call":
            return self._outside_a_call(flow, runner)
        request = flow.request
        path = request.path.partition("?")[0]
        headers = request.headers
        if request.method in _READS and path in HEALTH:
            return _FREE
        route = METERED.get(path) if request.method == "POST" else None
        if route is None or (request.content is None and request.stream is not False):
            text = "this route is not for sale: it has no meter and no price rule"
            raise Refusal(403, text, reason="not_for_sale")
        if headers.get("Content-Encoding", "identity").lower() != "identity":
            raise bad_field("Content-Encoding", "the body must not be compressed")
        app = runner.app if flow.app is None else ROOT
        if request.content is None:
            return self._unread(flow, route, app)
        if path in RESPONSES:
            return self._responses_meter(flow, request.content, route, app)
        if len(request.content) > MAX_SMALL_BODY:
            return self._large_meter(flow, request.content, route, app)
        return self._meter(flow, request.content, route, app)

    # First, so that other plugins edit the request that the app will get.
    @hookimpl(tryfirst=True)
    def runner_chosen(self, flow: Flow) -> Awaitable[None] | None:
        if (order := flow.notes.get(Order)) is None:
            return None
        if Claim in flow.notes:
            self._stored.require_owner(flow)
        if order.size > MAX_SMALL_BODY:
            return self._fit_large(order, flow)
        fit(order, flow)
        return None

    @hookimpl
    def responseheaders(self, flow: Flow) -> None:
        if (order := flow.notes.get(Order)) is None or (response := flow.response) is None:
            return
        if order.dropped:
            names = (re.sub(r"[^\w.-]", "_", name, flags=re.ASCII) for name in order.dropped)
            response.headers[DROPPED] = ", ".join(sorted(names))[:MAX_DROPPED]
        if order.route is SHOW and response.status_code == 200:
            response.stream = showing(order.model)
        elif flow.notes.get(StoredResponses) and response.status_code == 200:
            self._stored.note_ids(flow, order, response)

    @hookimpl
    def charged(self, entry: Entry) -> None:
        if entry.usage and entry.model in self._catalog:
            for kind, count in entry.usage.items():
                self._tokens(entry.model, kind, entry.estimated).value += count

    @hookimpl
    def discover(self, runners: list[dict[str, Any]], role: str) -> None:
        for record in runners if role == "orchestrator" else ():
            if record.get("mode") == "single-shot" and self._catalog.covers(app := record["app"]):
                record["llm"] = {model.name: model.rates() for model in self._catalog.of(app)}

    def _model(self, flow: Flow, body: bytes, route: Route) -> str | None:
        try:
            fields = Fields(body)
            model = model_of(fields, route, self._catalog, ROOT)
        except Refusal:
            return None  # The meter refuses it, unless a price rule lets it pass unchecked.
        flow.notes[Fields] = body, fields
        if self._has_affinity and route.limit:
            flow.affinity = conversation(fields)
        return model.name

    async def _large_model(self, flow: Flow, body: bytes, route: Route) -> str | None:
        async with self._turn():
            await require_few_values(body)
            return self._model(flow, body, route)

    def _meter(self, flow: Flow, body: bytes, route: Route, app: str) -> TokenMeter | Ceiling:
        parsed, fields = flow.notes.pop(Fields, (None, None))
        order = read_order(body, route, self._catalog, app, fields if parsed is body else None)
        model = order.model
        flow.model = model.name
        flow.notes[Model] = model
        flow.notes[Order] = order
        if route.tally is None:
            # The call costs nothing, but only to a caller who shows that it could pay.
            return Ceiling(model.hold(1, 1))
        return TokenMeter(order, flow, self._count_over_hold)

    async def _large_meter(
        self, flow: Flow, body: bytes, route: Route, app: str
    ) -> TokenMeter | Ceiling:
        async with self._turn():
            if flow.notes.get(Fields, (None,))[0] is not body:
                await require_few_values(body)
                flow.notes[Fields] = body, Fields(body)
                await asyncio.sleep(0)
            meter = self._meter(flow, body, route, app)
        if not route.limit and meter.ceiling > flow.notes.get(Ceiling, meter.ceiling):
            raise bad_field("body", "is too large a batch to be paid for unread; split it")
        return meter

    async def _responses_meter(
        self, flow: Flow, body: bytes, route: Route, app: str
    ) -> TokenMeter | Ceiling:
        is_large = len(body) > MAX_SMALL_BODY
        meter = (
            await self._large_meter(flow, body, route, app)
            if is_large
            else self._meter(flow, body, route, app)
        )
        await self._stored.find(flow, flow.notes[Order])
        flow.notes[StoredResponses] = route.tally is not None
        return meter

    async def _fit_large(self, order: Order, flow: Flow) -> None:
        async with self._turn():
            fit(order, flow)

    @asynccontextmanager
    async def _turn(self) -> AsyncIterator[None]:
        """Large bodies take one step at a time, so that other requests are served between."""
        async with self._large_body:
            await asyncio.sleep(0)
            yield
            await asyncio.sleep(0)

    def _unread(self, flow: Flow, route: Route, app: str) -> Ceiling:
        """For a body that is too large to be read before it is paid for."""
        ceiling = self._largest_hold(app).ceiling
        if route.tally is not None and not route.limit:
            length = flow.request.headers.get("Content-Length", "")
            tokens = TEMPLATE_TOKENS + (int(length) if length.isdecimal() else 0)
            ceiling = max([ceiling, *(each.hold(tokens, 0) for each in self._catalog.of(app))])
        flow.notes[Ceiling] = ceiling
        return Ceiling(ceiling)

    def _count_over_hold(self, model: str) -> None:
        self._over_hold.labels(model).value += 1

    def _largest_hold(self, app: str) -> Ceiling:
        holds = (model.largest_hold for model in self._catalog.of(app))
        return Ceiling(max(holds, default=Fraction(0)))

    def _outside_a_call(self, flow: Flow, runner: Runner) -> Usage | None:
        if runner.mode != "persistent":
            return self._largest_hold(runner.app)
        if flow.kind == "reservation" and not runner.price.usd:
            text = "this app is sold by the token, and a free session of it would not be metered"
            raise Refusal(403, text, reason="not_for_sale")
        return None
