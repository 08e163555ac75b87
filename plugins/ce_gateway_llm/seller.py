"""The hooks: which calls are metered, which are free, and which are refused."""

from fractions import Fraction
from typing import Any, Protocol

from ce_gateway import Flow, Price, Refusal, Response, hookimpl
from ce_gateway.metrics import Metrics
from ce_gateway.payments import Usage
from ce_gateway.routing import encode_json
from ce_gateway_llm.catalog import Catalog
from ce_gateway_llm.fields import bad_field
from ce_gateway_llm.meter import Ceiling, Meter
from ce_gateway_llm.orders import read_order
from ce_gateway_llm.routes import HEALTH, METERED, error_shape

_FREE = Ceiling(Fraction(0))
_READS = ("GET", "HEAD")
_JSON = "application/json"


class Runner(Protocol):
    app: str
    mode: str
    price: Price


class Seller:
    def __init__(self, catalog: Catalog, max_request: int, metrics: Metrics) -> None:
        self._catalog = catalog
        self._max_request = max_request
        self._tokens = metrics.counter(
            "llm_tokens_total", "Tokens of metered answers.", ("model", "kind", "estimated")
        )
        self._over_hold = metrics.counter(
            "llm_over_hold_total", "Calls that used more than was held for them.", ("model",)
        )

    @hookimpl
    def requestheaders(self, flow: Flow) -> None:
        runner, request = flow.runner, flow.request
        # A session is paid for by its reservation.
        if flow.kind != "call" or flow.session or not (runner and self._catalog.covers(runner.app)):
            return
        path, headers = request.path.partition("?")[0], request.headers
        flow.error_body = error_shape(path, "Anthropic-Version" in headers)
        if request.method in _READS:
            if (listed := self._listed(request.path_components, runner.app)) is not None:
                flow.response = Response.make(200, encode_json(listed), {"Content-Type": _JSON})
        elif request.method == "POST" and path in METERED:
            length = headers.get("Content-Length", "")
            if length.isdecimal() and int(length) > self._max_request:
                text = f"body: is larger than {self._max_request} bytes"
                raise Refusal(400, text, reason="body_too_large")
            request.stream, request.limit = False, self._max_request
            flow.metadata["metered"] = True

    @hookimpl
    def meter_usage(self, flow: Flow, runner: Runner) -> Usage | None:
        if not self._catalog.covers(runner.app):
            return None
        if flow.kind != "call":
            return self._outside_a_call(flow, runner)
        request = flow.request
        path, headers = request.path.partition("?")[0], request.headers
        if request.method in _READS and path in HEALTH:
            return _FREE
        route = METERED.get(path) if request.method == "POST" else None
        if route is None or request.content is None:
            text = "this route is not for sale: it has no meter and no price rule"
            raise Refusal(403, text, reason="not_for_sale")
        if headers.get("Content-Encoding", "identity").lower() != "identity":
            raise bad_field("Content-Encoding", "the body must not be compressed")
        order = read_order(request.content, route, self._catalog, runner.app)
        # The app must read the body as we did, and we must be able to read its answer.
        request.content = order.body
        headers["Content-Type"], headers["Accept-Encoding"] = _JSON, "identity"
        flow.metadata["model"] = order.model.name
        flow.metadata["llm_meter"] = meter = Meter(order)
        return meter

    @hookimpl
    def response(self, flow: Flow) -> None:
        meter: Meter | None = flow.metadata.get("llm_meter")
        if meter is None or not meter.was_answered:
            return
        cost, model = meter.cost(), meter.order.model.name
        for kind, count in cost.usage.items():
            labels = model, kind.removesuffix("_tokens"), "true" if cost.estimated else "false"
            self._tokens.labels(*labels).value += count
        if cost.usd > meter.ceiling:
            self._over_hold.labels(model).value += 1

    @hookimpl
    def error(self, flow: Flow) -> None:
        self.response(flow)

    @hookimpl
    def discover(self, runners: list[dict[str, Any]], role: str) -> None:
        for record in runners if role == "orchestrator" else ():
            if record.get("mode") == "single-shot" and self._catalog.covers(app := record["app"]):
                record["llm"] = {model.name: model.rates() for model in self._catalog.of(app)}

    def _outside_a_call(self, flow: Flow, runner: Runner) -> Usage | None:
        if runner.mode != "persistent":
            holds = (model.largest_hold for model in self._catalog.of(runner.app))
            return Ceiling(max(holds, default=Fraction(0)))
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
