"""Writes an order as the request that one kind of server gets."""

import re
from hashlib import blake2s
from typing import Any

import msgspec
from msgspec import Raw

from ce_gateway import Flow
from ce_gateway_llm.orders import MAX_KEPT, Order
from ce_gateway_llm.placement import CONTEXT, KIND, cut_to
from ce_gateway_llm.routes import CHAT, COMPACT, MESSAGES, SHOW
from ce_gateway_llm.servers import OLLAMA, SERVERS, TIMINGS, USAGE, ServerKind
from ce_gateway_pricing.reading.fields import Fields, is_empty

#: With these a caller jumps the queue, picks a worker or an account, or runs on after it has left.
_STEERING = re.compile(
    r"\n(x-(?:vllm|override|sgl|smg|data-parallel|conversation|session-id|body-compressed|litellm)"
    r"[^\n]*|openai-(?:organization|project))"
)
_TRUE = Raw(b"true")
_encode = msgspec.json.Encoder().encode


def fit(order: Order, flow: Flow) -> None:
    """Sets the request for `flow.runner`. It may be done again for another."""
    request, model, route = flow.request, order.model, order.route
    facts = getattr(flow.runner, "facts", {})
    order.server = server = route.server or model.server or SERVERS[facts.get(KIND, "other")]
    order.cut_to = cut_to(facts, model) if server is OLLAMA else None
    values = _own_values(order, request.content or b"")
    if not server.fields.issuperset(values):
        _drop_others(values, order)
    values["model"] = model.upstream_name
    if route.limit and route is not COMPACT:
        _set_limit(values, order, facts.get(CONTEXT))
    # A free call has no meter to take the counts out again.
    if order.is_stream and route.asks_for_usage and not model.is_free:
        _ask_for_counts(values, order, server)
    if "cache_salt" in server.fields and route.tally is not None:
        whose = f"{flow.rail}:{flow.payer or flow.client_ip}:".encode(errors="replace")
        values["cache_salt"] = blake2s(whose + values.get("cache_salt", b"")).hexdigest()
    request.content, headers = _encode(values), request.headers
    # The app must read the body as we did, and we must be able to read its answer.
    headers["Content-Type"], headers["Accept-Encoding"] = "application/json", "identity"
    for name in _STEERING.findall("\n".join(("", *headers)).lower()):
        if name not in model.allowed:
            headers.popall(name, None)


def _own_values(order: Order, body: bytes) -> dict[str, Any]:
    """The order's fields. It must not keep a large body alive, so it gives those values up."""
    if order.size <= MAX_KEPT:
        return order.values.copy()
    if order.large_keys is not None:
        sent = Fields(body).values
        return order.values | {name: sent[name] for name in order.large_keys if name in sent}
    values = order.values
    order.large_keys = [n for n, v in values.items() if isinstance(v, Raw) and len(v) > MAX_KEPT]
    small = {name: value for name, value in values.items() if name not in order.large_keys}
    order.values = Fields(_encode(small)).values
    return values


def _drop_others(values: dict[str, Any], order: Order) -> None:
    for name in values.keys() - order.server.fields - order.model.allowed:
        is_model = name == "name" and order.route is SHOW
        if not is_empty(values.pop(name)) and not is_model and name not in order.dropped:
            order.dropped += (name,)


def _set_limit(values: dict[str, Any], order: Order, context: int | None) -> None:
    """Under one name only, since some servers refuse two."""
    route, server, limit = order.route, order.server, order.limit
    is_covered = context is not None and context * order.choices <= order.max_output
    if order.may_fill_context and server.refuses_overflow and is_covered:
        return
    if not (limit or server.takes_limit_of_zero or route is MESSAGES):
        limit = 1  # The server may take 0 for no limit.
    if route.limit == "num_predict":
        values["options"] = _inner(values, "options") | {route.limit: limit}
    else:
        values[order.model.settings.chat_limit_name if route is CHAT else route.limit] = limit


def _ask_for_counts(values: dict[str, Any], order: Order, server: ServerKind) -> None:
    """Running counts make a call exact wherever it stops. They are of one choice only."""
    running = server.running_counts if order.choices == 1 else None
    order.hides_usage, order.hidden_counts = False, None
    if running is TIMINGS:
        # llama.cpp's timings say all that its usage would, and stay where the client expects them.
        if values.get("timings_per_token") != _TRUE:
            values["timings_per_token"] = True
            order.hidden_counts = running
        return
    values["stream_options"] = options = _inner(values, "stream_options")
    if options.get("include_usage") != _TRUE:
        options.pop("continuous_usage_stats", None)
        options["include_usage"] = order.hides_usage = True
    if running is USAGE and options.get("continuous_usage_stats") != _TRUE:
        options["continuous_usage_stats"] = True
        order.hidden_counts = running


def _inner(values: dict[str, Any], name: str) -> dict[str, Any]:
    value = values.get(name)
    return Fields(value).values if isinstance(value, Raw) else dict(value or ())
