"""The hooks: which calls are metered, which are free, and which are refused."""

import asyncio
from collections.abc import Awaitable
from fractions import Fraction
from functools import cache, lru_cache
from typing import Any, Protocol

from ce_gateway import Flow, Price, Refusal, Response, hookimpl
from ce_gateway.gateway import Config
from ce_gateway.metrics import Metrics, Series
from ce_gateway.payments import Entry, Usage
from ce_gateway.routing import encode_json
from ce_gateway_llm.catalog import ROOT, Catalog, Model
from ce_gateway_llm.fields import Fields, bad_field, require_few_values
from ce_gateway_llm.meter import Ceiling, Meter
from ce_gateway_llm.orders import model_of, read_order
from ce_gateway_llm.placement import conversation
from ce_gateway_llm.routes import HEALTH, METERED, Route, error_shape
from ce_gateway_llm.settings import LlmSettings

#: The most that is read of a request whose payer is not known, just to tell it the price.
MAX_UNPAID_BODY = 1 << 20
_FREE = Ceiling(Fraction(0))
_READS = ("GET", "HEAD")
_JSON = "application/json"


class Runner(Protocol):
    app: str
    mode: str
    price: Price


class Seller:
    def __init__(self, catalog: Catalog, settings: LlmSettings, metrics: Metrics) -> None:
        self._catalog = catalog
        self._max_request = settings.max_request
        self._has_affinity = settings.affinity
        self._largest_hold = lru_cache(1024)(self._find_largest_hold)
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

    def configure(self, config: Config) -> None:
        self._catalog.configure(config)
        self._largest_hold.cache_clear()

    @hookimpl
    def requestheaders(self, flow: Flow) -> None:
        runner, request = flow.runner, flow.request
        # A session is paid for by its reservation.
        if flow.kind != "call" or flow.session or not (runner and self._catalog.covers(runner.app)):
            return
        path, headers = request.path.partition("?")[0], request.headers
        app = runner.app if flow.app is None else ROOT
        flow.error_body = error_shape(path, "Anthropic-Version" in headers)
        if request.method in _READS:
            if (listed := self._listed(request.path_components, app)) is not None:
                flow.response = Response.make(200, encode_json(listed), {"Content-Type": _JSON})
        elif request.method == "POST" and path in METERED:
            length = headers.get("Content-Length", "")
            if length.isdecimal() and int(length) > self._max_request:
                text = f"body: is larger than {self._max_request} bytes"
                raise Refusal(400, text, reason="body_too_large")
            if request.stream is not False:
                # Nobody else has asked for the body, so it may go once the app has it.
                request.stream, request.retained = False, False
                # With no price, nothing would make it be read and checked later.
                if self._largest_hold(app).ceiling:
                    request.unpaid_limit = MAX_UNPAID_BODY
            request.limit, flow.repeatable = self._max_request, True

    @hookimpl
    def choose_model(self, flow: Flow) -> str | Awaitable[str | None] | None:
        body, route = flow.request.content, METERED.get(flow.request.path.partition("?")[0])
        if not (body and route and flow.app and self._catalog.covers(flow.app)):
            return None
        if len(body) > MAX_UNPAID_BODY:
            return self._large_model(flow, body, route)
        return self._model(flow, body, route)

    @hookimpl
    def meter_usage(self, flow: Flow, runner: Runner) -> Usage | Awaitable[Usage] | None:
        if not self._catalog.covers(runner.app):
            return None
        if flow.kind != "call":
            return self._outside_a_call(flow, runner)
        request = flow.request
        path, headers = request.path.partition("?")[0], request.headers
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
            # The body is too large to be read before it is paid for.
            return self._largest_hold(app)
        if len(request.content) > MAX_UNPAID_BODY:
            return self._large_meter(flow, request.content, route, app)
        return self._meter(flow, request.content, route, app)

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
        async with self._large_body:
            await require_few_values(body)
            return self._model(flow, body, route)

    def _meter(self, flow: Flow, body: bytes, route: Route, app: str) -> Meter:
        request, (parsed, fields) = flow.request, flow.notes.pop(Fields, (None, None))
        # The app must read the body as we did, and we must be able to read its answer.
        order, request.content = read_order(
            body, route, self._catalog, app, fields if parsed is body else None
        )
        request.headers["Content-Type"], request.headers["Accept-Encoding"] = _JSON, "identity"
        flow.model, flow.notes[Model] = order.model.name, order.model
        return Meter(order, flow.keep, self._count_over_hold)

    async def _large_meter(self, flow: Flow, body: bytes, route: Route, app: str) -> Meter:
        async with self._large_body:  # One at a time, so that other requests get turns between.
            await require_few_values(body)
            return self._meter(flow, body, route, app)

    def _count_over_hold(self, model: str) -> None:
        self._over_hold.labels(model).value += 1

    def _find_largest_hold(self, app: str) -> Ceiling:
        holds = (model.largest_hold for model in self._catalog.of(app))
        return Ceiling(max(holds, default=Fraction(0)))

    def _outside_a_call(self, flow: Flow, runner: Runner) -> Usage | None:
        if runner.mode != "persistent":
            return self._largest_hold(runner.app)
        if flow.kind == "reservation" and not runner.price.usd:
            text = "this app is sold by the token, and a free session of it would not be metered"
            raise Refusal(403, text, reason="not_for_sale")
        return None

    def _listed(self, path: tuple[str, ...], app: str) -> object:
        """Ours, not the app's, whose list also names what is not for sale."""
        match path:
            case ("v1", "models") | ("models",):
                models = [model.listing() for model in self._catalog.of(app)]
                return {"object": "list", "data": models, "has_more": False}
            case ("api", "tags"):
                return {"models": [model.listing() for model in self._catalog.of(app)]}
            case ("v1", "models", *name):
                return self._catalog.find(app, "/".join(name)).listing()
        return None
