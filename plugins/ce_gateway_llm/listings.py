"""Says what is for sale. The app's own lists would also name what is not."""

from collections.abc import Callable
from fractions import Fraction
from html import escape

import msgspec

from ce_gateway import Flow, Refusal, Response, ServerView, hookimpl
from ce_gateway.money import PARTS_PER_USD, Units
from ce_gateway.payments import PriceLine
from ce_gateway.routing import encode_json
from ce_gateway_llm.catalog import ROOT, Catalog, Model
from ce_gateway_pricing.reading.fields import UNREADABLE

_EPOCH, _NEVER = "1970-01-01T00:00:00Z", "9999-12-31T00:00:00Z"
#: The names under which clients look for the size of the context.
_CONTEXT = ("context_length", "context_window", "max_model_len", "max_input_tokens")
#: What Ollama's clients need of `/api/show`. The rest has the seller's paths and system prompt.
_SHOWN = ("capabilities", "details", "model_info", "projector_info", "parameters", "license")
MAX_SHOWN = 1 << 20
_PAGE = """<!doctype html><html lang="en"><meta charset="utf-8"><title>Models for sale</title>
<meta name="viewport" content="width=device-width"><meta name="color-scheme" content="light dark">
<style>body{font:16px/1.5 system-ui;max-width:48rem;margin:2rem auto;padding:0 1rem}
th,td{text-align:left;padding:.2rem 1rem .2rem 0}</style>
<h1>Models for sale</h1><p>Prices are in US dollars for a million tokens.</p>
<table><tr><th>Model<th>Input<th>Cached input<th>Output<th>Context<th>Longest answer%s</table>
<p>Give this address to an Anthropic or Ollama client, or add <code>/v1</code> for an OpenAI one.
A call with no key or payment is told how to pay.</p>
"""


class Listings:
    """The answers to `/v1/models` and its like, made from the catalog."""

    def __init__(self, catalog: Catalog, shop_url: Callable[[], str | None]) -> None:
        self._catalog = catalog
        self._shop_url = shop_url

    @hookimpl
    def list_prices(self, runner: ServerView) -> list[PriceLine]:
        return list(map(_price_line, self._catalog.of(runner.app)))

    # Last, so that the caller's key has said which models it may use.
    @hookimpl(trylast=True)
    def requestheaders(self, flow: Flow) -> None:
        if flow.request.method not in ("GET", "HEAD") or flow.kind != "call" or flow.session:
            return
        if flow.runner is not None and self._catalog.covers(flow.runner.app):
            flow.response = self._answer(flow, flow.runner.app if flow.app is None else ROOT)

    def _answer(self, flow: Flow, app: str) -> Response | None:
        match flow.request.path_components:
            case ("v1", "models") | ("models",):
                data = [_listing(each, flow.discount) for each in self._usable(flow, app)]
                return _json({"object": "list", "data": data, "has_more": False})
            case ("api", "tags" | "ps"):
                return _json(
                    {"models": [_listing(each, flow.discount) for each in self._usable(flow, app)]}
                )
            case ("v1", "models", *name):
                if (model := self._catalog.find(app, "/".join(name))) in self._usable(flow, app):
                    return _json(_listing(model, flow.discount))
                text = f'model: this key is not for "{model.name}"'
                raise Refusal(404, text, reason="model_not_found")
            case () if "text/html" in flow.request.headers.get("Accept", ""):
                if url := self._shop_url():
                    return Response.make(303, b"", {"Location": url})
                page = _PAGE % "".join(map(_row, self._usable(flow, app)))
                return Response.make(200, page, {"Content-Type": "text/html; charset=utf-8"})
        return None

    def _usable(self, flow: Flow, app: str) -> list[Model]:
        models = [m for m in self._catalog.of(app) if not flow.models or m.name in flow.models]
        goes_to = self._catalog.goes_to
        return [m for m in models if not flow.apps or any(goes_to(m, each) for each in flow.apps)]


def showing(model: Model) -> Callable[[bytes], bytes]:
    """A stream function for the answer to `/api/show`."""
    body = bytearray()

    def feed(chunk: bytes) -> bytes:
        if chunk:
            body.extend(chunk[: MAX_SHOWN - len(body)])
            return b""
        try:
            shown = msgspec.json.decode(body, type=dict[str, object])
        except UNREADABLE:
            return b"{}"
        if isinstance(details := shown.get("details"), dict):
            details["parent_model"] = ""
        # The others would tell what a model with a public name really is.
        names = _SHOWN if model.name == model.upstream_name else _SHOWN[:1]
        return encode_json({name: shown[name] for name in names if name in shown})

    return feed


def _json(value: object) -> Response:
    return Response.make(200, encode_json(value), {"Content-Type": "application/json"})


def _listing(model: Model, discount: Units) -> dict[str, object]:
    """With the fields that OpenAI's, Anthropic's and Ollama's clients each want."""
    rates = model.rates(discount)
    return {
        **dict.fromkeys(("id", "name", "model", "display_name"), model.name),
        "created": 0,
        "created_at": _EPOCH,
        "modified_at": _EPOCH,
        "expires_at": _NEVER,
        "object": "model",
        "type": "model",
        "owned_by": "ce-gateway",
        # `ollama list` prints the first twelve characters of the digest.
        "size": 0,
        "digest": "0" * 64,
        "pricing": rates,
        **dict.fromkeys(_CONTEXT, model.max_input),
        "max_tokens": rates["max_output_tokens"],
    }


def _price_line(model: Model) -> PriceLine:
    parts = {"million input tokens": model.input}
    path = "/v1/embeddings"
    note = f"Context of {model.max_input:,} tokens." if model.knows_context else ""
    if model.cached != model.input:
        parts["million cached input tokens"] = model.cached
    if model.generates:
        parts["million output tokens"] = model.output
        path = "/v1/chat/completions"
        note += f" Answers of up to {model.max_output:,} tokens."
    rates = {per: Fraction(each * 10**6, PARTS_PER_USD) for per, each in parts.items()}
    return PriceLine(model.name, rates, model.name, "POST", path, note.strip(), covers_app=True)


def _row(model: Model) -> str:
    cells = (model.name, *model.rates().values())
    return "\n<tr>" + "".join(f"<td>{escape(str(each or '-'))}" for each in cells)
